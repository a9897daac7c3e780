#include "rewrite/memory_budget.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>

#include <array>
#include <cmath>

#include "ir/error.h"

namespace graphopt {
namespace {

struct Multiple {
  std::string_view suffix;
  double bytes;
};
// Each comes before those that end it.
constexpr auto kMultiples = std::to_array<Multiple>({{"TiB", 0x1p40},
                                                     {"GiB", 0x1p30},
                                                     {"MiB", 0x1p20},
                                                     {"KiB", 0x1p10},
                                                     {"TB", 1e12},
                                                     {"GB", 1e9},
                                                     {"MB", 1e6},
                                                     {"kB", 1e3},
                                                     {"B", 1}});

// NaN for anything else.
double PositiveNumber(std::string_view text) {
  double number = 0;
  const bool is_number = absl::SimpleAtod(std::string(text), &number) && std::isfinite(number);
  return is_number && number > 0 ? number : NAN;
}

}  // namespace

MemoryBudget MemoryBudget::Parse(std::string_view text) {
  if (text.empty()) return {};
  // Documents put a no-break space before a unit.
  std::string word = absl::StrReplaceAll(std::string(text), {{"\u00a0", " "}, {"\u202f", " "}});
  absl::StripAsciiWhitespace(&word);
  if (absl::EqualsIgnoreCase(word, "min")) return {Kind::kLeast};
  for (const auto& [suffix, bytes] : kMultiples) {
    if (!absl::EndsWithIgnoreCase(word, std::string(suffix))) continue;
    const double count = PositiveNumber(word.substr(0, word.size() - suffix.size()));
    if (count > 0) return {Kind::kBytes, count * bytes};
  }
  const bool is_percent = word.ends_with('%');
  if (is_percent) word.pop_back();
  const double number = PositiveNumber(word) / (is_percent ? 100 : 1);
  if (number <= 1) return {Kind::kFraction, number};
  if (!is_percent && number == std::floor(number)) return {Kind::kBytes, number};
  Fail("expected a size such as 600MB or 6GiB, a fraction above 0 and up to 1, or min; got '{}'",
       text);
}

std::string SpellBytes(double bytes) {
  for (const auto& [suffix, unit] : kMultiples) {
    if (suffix.size() != 2 || bytes < unit) continue;
    const double steps = bytes < 10 * unit ? 100 : 10;
    return fmt::format("{}{}", std::ceil(bytes / unit * steps) / steps, suffix);
  }
  return fmt::format("{}B", std::ceil(bytes));
}

}  // namespace graphopt
