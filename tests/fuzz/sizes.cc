// Takes two sizes with a comma between them. Each reads back from its text, and what is proved of
// the two holds at the ends of their symbols' ranges.
#include <stdexcept>

#include "formats/scanner.h"
#include "ir/error.h"
#include "tests/fuzz/targets.h"

namespace graphopt {
namespace {

const Symbols& Declared() {
  constexpr int64_t kBeyondDoubles = (int64_t{1} << 53) + 1;
  static const Symbols symbols = {{"m", {"m", 2, 10}},
                                  {"s", {"s", -3, 49}},
                                  {"big", {"big", kBeyondDoubles - 2, kBeyondDoubles}}};
  return symbols;
}

void ExpectReadBack(const Size& size) {
  const std::string text = size.ToString();
  try {
    Scanner scanner(text);
    if (ScanSize(scanner, Declared()) == size && scanner.AtEnd()) return;
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("levels deep") != std::string_view::npos) return;
  }
  throw std::logic_error(text + " does not read back");
}

void ExpectSoundProofs(const Size& a, const Size& b, const Size::Binding& binding) {
  const Truth equal = ProveEqual(a, b), ordered = ProveLessEqual(a, b);
  const std::optional<Size> quotient = ExactDiv(a, b);
  const std::optional<int64_t> x = a.Evaluate(binding), y = b.Evaluate(binding);
  if (!x || !y) return;
  const auto expect = [&](bool holds, std::string_view what) {
    if (!holds) throw std::logic_error(fmt::format("{} fails for {} and {}", what, a, b));
  };
  expect(equal != (*x == *y ? Truth::kNo : Truth::kYes), "==");
  expect(ordered != (*x <= *y ? Truth::kNo : Truth::kYes), "<=");
  expect(!quotient || (*quotient * b).Evaluate(binding) == x, "exact division");
  for (const auto function : {Min, Max, FloorDiv, Mod}) {
    expect(function(a, b).Evaluate(binding) == function(*x, *y).constant(), "a function");
  }
}

}  // namespace

bool FuzzSizes(std::string_view input) {
  Size a, b;
  try {
    Scanner scanner(input);
    a = ScanSize(scanner, Declared());
    if (scanner.Take(",")) b = ScanSize(scanner, Declared());
  } catch (const Error&) {
    return false;
  }
  ExpectReadBack(a);
  ExpectReadBack(b);
  for (const bool is_high : {false, true}) {
    try {
      ExpectSoundProofs(a, b, [&](const Symbol& symbol) {
        return is_high ? symbol.max.value_or(7) : symbol.min;
      });
    } catch (const Error&) {  // It overflows there, or divides by zero.
    }
  }
  return true;
}

}  // namespace graphopt
