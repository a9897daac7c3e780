#include "pass/settings.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <cmath>

#include "ir/error.h"

namespace graphopt {
namespace {

OptionValue Parse(const std::string& text, const OptionValue& like, bool may_be_negative) {
  if (std::holds_alternative<std::string>(like)) return text;
  if (std::holds_alternative<bool>(like)) {
    bool flag = false;
    if (!absl::SimpleAtob(text, &flag)) Fail("expected true or false, not '{}'", text);
    return flag;
  }
  double number = 0;
  if (!absl::SimpleAtod(text, &number) || !std::isfinite(number) ||
      (number < 0 && !may_be_negative)) {
    Fail("expected a number{}, not '{}'", may_be_negative ? "" : " that is not negative", text);
  }
  if (std::holds_alternative<double>(like)) return number;
  if (number != std::trunc(number) || std::abs(number) > 0x1p53)
    Fail("expected an integer, not '{}'", text);
  return static_cast<int64_t>(number);
}

}  // namespace

std::string ToString(const OptionValue& value) {
  return std::visit([](const auto& held) { return fmt::to_string(held); }, value);
}

void Settings::Declare(const std::string& key, const Option& option) {
  entries_[key] = {option.fallback, option.choices, option.may_be_negative};
}

void Settings::Set(std::string_view key, std::string_view text) {
  auto& entry = const_cast<Entry&>(Find(key));
  At([&] { return fmt::format("option '{}'", key); },
     [&] {
       if (!entry.choices.empty() && std::ranges::count(entry.choices, text) == 0) {
         Fail("unknown value '{}'{}", text, Suggest(text, entry.choices));
       }
       entry.value = Parse(std::string(text), entry.value, entry.may_be_negative);
     });
  entry.was_set = true;
}

std::map<std::string, OptionValue> Settings::All() const {
  std::map<std::string, OptionValue> values;
  for (const auto& [key, entry] : entries_) values.emplace(key, entry.value);
  return values;
}

const Settings::Entry& Settings::Find(std::string_view key) const {
  const auto found = entries_.find(key);
  if (found != entries_.end()) return found->second;
  // If the pass is known, only its own options are worth offering.
  const std::string pass(key.substr(0, key.find('.')));
  std::vector<std::string> keys;
  for (const auto& [known, entry] : entries_) {
    if (!entries_.contains(pass) || known.starts_with(pass)) keys.push_back(known);
  }
  Fail("unknown option '{}'{}", key, Suggest(key, keys));
}

}  // namespace graphopt
