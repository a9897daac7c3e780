// Typed options. A key is a global option, a pass's name, or `pass.option`.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace graphopt {

using OptionValue = std::variant<bool, int64_t, double, std::string>;

struct Option {
  std::string name;
  OptionValue fallback;  // Gives the type too.
  std::string help;
  std::vector<std::string> choices;  // For a string; empty allows any.
  bool may_be_negative = false;
};

std::string ToString(const OptionValue& value);

class Settings {
 public:
  void Declare(const std::string& key, const Option& option);
  // Throws Invalid for an unknown key, or a value of the wrong type.
  void Set(std::string_view key, std::string_view text);

  template <class T>
  const T& Get(std::string_view key) const {
    return std::get<T>(ValueOf(key));
  }
  const OptionValue& ValueOf(std::string_view key) const { return Find(key).value; }
  bool WasSet(std::string_view key) const { return Find(key).was_set; }
  std::map<std::string, OptionValue> All() const;

 private:
  struct Entry {
    OptionValue value;
    std::vector<std::string> choices;
    bool may_be_negative = false, was_set = false;
  };
  const Entry& Find(std::string_view key) const;

  std::map<std::string, Entry, std::less<>> entries_;
};

}  // namespace graphopt
