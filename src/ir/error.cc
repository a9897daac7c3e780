#include "ir/error.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

namespace graphopt {
namespace {

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string Suggest(std::string_view typed, const std::vector<std::string>& choices) {
  if (choices.empty()) return "";
  const auto distance = [&](const std::string& choice) { return EditDistance(typed, choice); };
  const std::string& nearest = *std::ranges::min_element(choices, {}, distance);
  if (distance(nearest) <= 1 + typed.size() / 4)
    return fmt::format("; did you mean '{}'?", nearest);
  return fmt::format("; expected one of: {}", fmt::join(choices, ", "));
}

}  // namespace graphopt
