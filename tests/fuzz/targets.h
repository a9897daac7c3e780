// What the fuzzers run. Each target may refuse its input, and throws std::logic_error where it
// accepts one and then breaks a promise. tools/fuzz runs them.
#pragma once

#include <array>
#include <string_view>

namespace graphopt {

// They return whether the input was accepted.
bool FuzzJson(std::string_view input);
bool FuzzText(std::string_view input);
bool FuzzSizes(std::string_view input);
bool FuzzOptions(std::string_view input);
bool FuzzRules(std::string_view input);

struct FuzzTarget {
  std::string_view name;  // Also that of its folder in seeds/.
  bool (*run)(std::string_view input);
};
inline constexpr std::array<FuzzTarget, 5> kFuzzTargets = {{{"json", FuzzJson},
                                                            {"text", FuzzText},
                                                            {"sizes", FuzzSizes},
                                                            {"options", FuzzOptions},
                                                            {"rules", FuzzRules}}};

}  // namespace graphopt
