#pragma once

#include <string_view>

namespace graphopt {

// What a model's author can do about a refusal. Empty for a code that we do not know.
std::string_view AdviceFor(std::string_view code);

}  // namespace graphopt
