#include "ir/size.h"

#include <absl/hash/hash.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include "ir/error.h"
#include "ir/limits.h"
#include "ir/long_sizes.h"

namespace graphopt {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// What the cost model assumes of a symbol without an example: a typical batch.
constexpr int64_t kAssumedSize = 32;

struct Range {
  double low = -kInfinity, high = kInfinity;
};

// Doubles round large integers, so there a bound gives way by more than any rounding.
Range Outward(Range range) {
  const auto margin = [](double bound) {
    return std::abs(bound) < 0x1p50 || std::isinf(bound) ? 0 : std::abs(bound) * 0x1p-50;
  };
  return {std::min(range.low - margin(range.low), std::numeric_limits<double>::max()),
          std::max(range.high + margin(range.high), std::numeric_limits<double>::lowest())};
}

Range operator*(Range a, Range b) {
  const auto times = [](double x, double y) { return x == 0 || y == 0 ? 0 : x * y; };
  const auto [low, high] = std::minmax(
      {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return Outward({low, high});
}

Range Around(int64_t value) {
  return Outward({static_cast<double>(value), static_cast<double>(value)});
}

int64_t CheckedAdd(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) Fail("the size {} + {} overflows 64 bits", a, b);
  return sum;
}

int64_t CheckedMul(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) Fail("the size {} * {} overflows 64 bits", a, b);
  return product;
}

int64_t FloorQuotient(int64_t a, int64_t b) {
  if (b == 0) Fail("a size is divided by zero");
  if (b == -1) return CheckedMul(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

}  // namespace

// A symbol, a function of two sizes, or opaque text. Its text identifies it.
struct SizeAtom {
  std::string text;
  Range range;
  std::optional<Symbol> symbol;
  Size (*function)(const Size&, const Size&) = nullptr;
  Size left, right;
};

struct SizeFactor {
  std::shared_ptr<const SizeAtom> atom;
  bool operator==(const SizeFactor& other) const { return atom->text == other.atom->text; }
  auto operator<=>(const SizeFactor& other) const { return atom->text <=> other.atom->text; }
};

struct SizeTerm {
  int64_t coefficient;
  std::vector<SizeFactor> factors;  // Sorted.
  bool operator==(const SizeTerm&) const = default;
};

// Converts between a Size and its list of terms, in which the constant is a term without factors.
struct Polynomial {
  static std::vector<SizeTerm> Terms(const Size& size) {
    std::vector<SizeTerm> terms;
    if (size.terms_) terms = *size.terms_;
    if (size.constant_ != 0) terms.push_back({size.constant_, {}});
    return terms;
  }

  static std::span<const SizeTerm> SymbolicTerms(const Size& size) {
    return size.terms_ ? std::span(*size.terms_) : std::span<const SizeTerm>();
  }

  static Size Sum(std::vector<SizeTerm> terms) {
    std::ranges::sort(terms, {}, &SizeTerm::factors);
    return SumSorted(std::move(terms));
  }

  // The constants may stand anywhere.
  static Size SumSorted(std::vector<SizeTerm> terms) {
    Size sum;
    std::vector<SizeTerm> merged;
    for (SizeTerm& term : terms) {
      if (term.factors.empty()) {
        sum.constant_ = CheckedAdd(sum.constant_, term.coefficient);
      } else if (!merged.empty() && merged.back().factors == term.factors) {
        merged.back().coefficient = CheckedAdd(merged.back().coefficient, term.coefficient);
      } else {
        merged.push_back(std::move(term));
      }
    }
    std::erase_if(merged, [](const SizeTerm& term) { return term.coefficient == 0; });
    if (merged.size() > kMaxTerms) GiveUp("a size has over {} terms", kMaxTerms);
    if (!merged.empty()) sum.terms_ = std::make_shared<std::vector<SizeTerm>>(std::move(merged));
    return Printable(std::move(sum));
  }

  // The text of a term is a sign and a magnitude, and the least integer's magnitude does not fit.
  static Size Printable(Size size) {
    const auto is_least = [](int64_t each) { return each == std::numeric_limits<int64_t>::min(); };
    if (size.terms_ && (is_least(size.constant_) ||
                        std::ranges::any_of(*size.terms_, is_least, &SizeTerm::coefficient))) {
      Fail("the size {} overflows 64 bits", size);
    }
    return size;
  }

  static Range RangeOf(const Size& size) {
    Range sum = Around(size.constant_);
    if (!size.terms_) return sum;
    for (const SizeTerm& term : *size.terms_) {
      Range product = Around(term.coefficient);
      for (const SizeFactor& factor : term.factors) product = product * factor.atom->range;
      sum = Outward({sum.low + product.low, sum.high + product.high});
    }
    return sum;
  }
};

namespace {

Size FromAtom(SizeAtom atom) {
  if (atom.text.size() > kMaxAtomLength)
    GiveUp("a size's expression is over {} characters", kMaxAtomLength);
  return Polynomial::Sum({{1, {{std::make_shared<SizeAtom>(std::move(atom))}}}});
}

std::string Grouped(const Size& size) {
  const bool is_simple = size.symbol() != nullptr || (size.is_constant() && size.constant() >= 0);
  return is_simple ? size.ToString() : fmt::format("({})", size);
}

// Splits a into quotient * b + remainder, taking each term that b divides.
std::pair<Size, Size> DivideTerms(const Size& a, const Size& b) {
  const std::vector<SizeTerm> divisor = Polynomial::Terms(b);
  if (divisor.size() != 1)
    return a == b && b != 0 ? std::pair<Size, Size>(1, 0) : std::pair(Size(), a);
  const auto& [coefficient, factors] = divisor.front();
  std::vector<SizeTerm> quotient, remainder;
  for (const SizeTerm& term : Polynomial::Terms(a)) {
    const int64_t ratio = FloorQuotient(term.coefficient, coefficient);
    if (CheckedMul(ratio, coefficient) != term.coefficient ||
        !std::ranges::includes(term.factors, factors)) {
      remainder.push_back(term);
      continue;
    }
    quotient.push_back({ratio, {}});
    std::ranges::set_difference(term.factors, factors, std::back_inserter(quotient.back().factors));
  }
  return {Polynomial::Sum(std::move(quotient)), Polynomial::Sum(std::move(remainder))};
}

Size Extremum(std::string_view name, Size (*function)(const Size&, const Size&), const Size& a,
              const Size& b, Range range) {
  const std::string left = a.ToString(), right = b.ToString();
  return FromAtom({fmt::format("{}({}, {})", name, std::min(left, right), std::max(left, right)),
                   range, std::nullopt, function, a, b});
}

std::optional<int64_t> EvaluateAtom(const SizeAtom& atom, const Size::Binding& value) {
  if (atom.symbol) return value(*atom.symbol);
  if (atom.function == nullptr) return std::nullopt;
  const auto left = atom.left.Evaluate(value), right = atom.right.Evaluate(value);
  if (!left || !right) return std::nullopt;
  return atom.function(*left, *right).constant();
}

}  // namespace

Size Size::Of(const Symbol& symbol) {
  const Range range = {Around(symbol.min).low, symbol.max ? Around(*symbol.max).high : kInfinity};
  return FromAtom({.text = symbol.name, .range = range, .symbol = symbol});
}

Size Size::Opaque(std::string text) { return FromAtom({.text = std::move(text)}); }

int64_t Size::constant() const {
  if (!is_constant()) GiveUp("the size {} is symbolic", *this);
  return constant_;
}

const Symbol* Size::symbol() const {
  if (!terms_ || constant_ != 0 || terms_->size() != 1) return nullptr;
  const auto& [coefficient, factors] = terms_->front();
  if (coefficient != 1 || factors.size() != 1) return nullptr;
  const std::optional<Symbol>& symbol = factors.front().atom->symbol;
  return symbol ? &*symbol : nullptr;
}

std::optional<int64_t> Size::Evaluate(const Binding& value) const {
  int64_t sum = constant_;
  if (!terms_) return sum;
  for (const SizeTerm& term : *terms_) {
    int64_t product = term.coefficient;
    for (const SizeFactor& factor : term.factors) {
      const std::optional<int64_t> known = EvaluateAtom(*factor.atom, value);
      if (!known) return std::nullopt;
      product = CheckedMul(product, *known);
    }
    sum = CheckedAdd(sum, product);
  }
  return sum;
}

bool Size::DependsOnlyOn(const std::function<bool(const Symbol&)>& is_allowed) const {
  return !terms_ || std::ranges::all_of(*terms_, [&](const SizeTerm& term) {
    return std::ranges::all_of(term.factors, [&](const SizeFactor& factor) {
      const SizeAtom& atom = *factor.atom;
      if (atom.symbol) return is_allowed(*atom.symbol);
      return atom.function != nullptr && atom.left.DependsOnlyOn(is_allowed) &&
             atom.right.DependsOnlyOn(is_allowed);
    });
  });
}

double Size::Estimate() const {
  if (is_constant()) return static_cast<double>(constant_);
  const auto plausible = [](const Symbol& symbol) {
    return symbol.example.value_or(
        std::max(symbol.min, std::min(kAssumedSize, symbol.max.value_or(kAssumedSize))));
  };
  return static_cast<double>(Evaluate(plausible).value_or(kAssumedSize));
}

std::string Size::ToString() const {
  if (is_constant()) return std::to_string(constant_);
  std::string text;
  for (const auto& [coefficient, factors] : Polynomial::Terms(*this)) {
    if (!text.empty()) text += coefficient < 0 ? " - " : " + ";
    if (text.empty() && coefficient < 0) text += '-';
    std::vector<std::string> parts;
    const std::string magnitude = std::to_string(coefficient).substr(coefficient < 0 ? 1 : 0);
    if (magnitude != "1" || factors.empty()) parts.push_back(magnitude);
    for (const SizeFactor& factor : factors) parts.push_back(factor.atom->text);
    text += fmt::to_string(fmt::join(parts, "*"));
  }
  return text;
}

bool Size::SameTerms(const Size& a, const Size& b) {
  return a.terms_ && b.terms_ && *a.terms_ == *b.terms_;
}

size_t Size::HashTerms() const {
  size_t hash = 0;
  for (const SizeTerm& term : *terms_) {
    hash = absl::HashOf(hash, term.coefficient);
    for (const SizeFactor& factor : term.factors) hash = absl::HashOf(hash, factor.atom->text);
  }
  return hash;
}

Size operator+(const Size& a, const Size& b) {
  if (a.is_constant() && b.is_constant()) return CheckedAdd(a.constant_, b.constant_);
  if (a.is_constant() || b.is_constant()) {
    Size sum = a.is_constant() ? b : a;
    sum.constant_ = CheckedAdd(a.constant_, b.constant_);
    return Polynomial::Printable(std::move(sum));
  }
  std::vector<SizeTerm> terms = {{CheckedAdd(a.constant_, b.constant_), {}}};
  std::ranges::merge(*a.terms_, *b.terms_, std::back_inserter(terms), {}, &SizeTerm::factors,
                     &SizeTerm::factors);
  return Polynomial::SumSorted(std::move(terms));
}

Size operator*(const Size& a, const Size& b) {
  if (a.is_constant() && b.is_constant()) return CheckedMul(a.constant_, b.constant_);
  if (a == 1 || b == 1) return a == 1 ? b : a;
  const std::vector<SizeTerm> left = Polynomial::Terms(a), right = Polynomial::Terms(b);
  if (left.size() * right.size() > kMaxTerms) Fail("a size has over {} terms", kMaxTerms);
  std::vector<SizeTerm> terms;
  for (const SizeTerm& x : left) {
    for (const SizeTerm& y : right) {
      terms.push_back({CheckedMul(x.coefficient, y.coefficient), {}});
      std::ranges::merge(x.factors, y.factors, std::back_inserter(terms.back().factors));
      if (terms.back().factors.size() > kMaxDegree) Fail("a size's degree is over {}", kMaxDegree);
    }
  }
  return Polynomial::Sum(std::move(terms));
}

Size FloorDiv(const Size& a, const Size& b) {
  if (b == 0 || (a.is_constant() && b.is_constant())) {
    return FloorQuotient(a.is_constant() ? a.constant() : 0, b.constant());
  }
  const auto [quotient, rest] = DivideTerms(a, b);
  if (rest == 0) return quotient;
  if (rest.is_constant() && b.is_constant()) return quotient + FloorDiv(rest, b);
  const Range top = Polynomial::RangeOf(rest), bottom = Polynomial::RangeOf(b);
  Range range;
  if (bottom.low >= 0) {  // A divisor of zero raises, so it is at least one.
    const Range exact = top * Range{1 / bottom.high, 1 / std::max(bottom.low, 1.0)};
    range = {std::floor(exact.low), std::ceil(exact.high)};
  }
  return quotient + FromAtom({fmt::format("({}//{})", Grouped(rest), Grouped(b)), range,
                              std::nullopt, FloorDiv, rest, b});
}

Size Mod(const Size& a, const Size& b) {
  if (b == 0 || (a.is_constant() && b.is_constant())) return a - FloorDiv(a, b) * b;
  const Size rest = DivideTerms(a, b).second;
  if (rest == 0) return 0;
  if (rest.is_constant() && b.is_constant()) return Mod(rest, b);
  const Range bottom = Polynomial::RangeOf(b);
  const Range range = bottom.low >= 0 ? Range{0, bottom.high - 1} : Range{};
  return FromAtom(
      {fmt::format("({}%{})", Grouped(rest), Grouped(b)), range, std::nullopt, Mod, rest, b});
}

Size Min(const Size& a, const Size& b) {
  if (SurelyLessEqual(a, b)) return a;
  if (SurelyLessEqual(b, a)) return b;
  const Range x = Polynomial::RangeOf(a), y = Polynomial::RangeOf(b);
  return Extremum("min", Min, a, b, {std::min(x.low, y.low), std::min(x.high, y.high)});
}

Size Max(const Size& a, const Size& b) {
  if (SurelyLessEqual(a, b)) return b;
  if (SurelyLessEqual(b, a)) return a;
  const Range x = Polynomial::RangeOf(a), y = Polynomial::RangeOf(b);
  return Extremum("max", Max, a, b, {std::max(x.low, y.low), std::max(x.high, y.high)});
}

std::optional<Size> ExactDiv(const Size& a, const Size& b) {
  if (b == 0) return std::nullopt;
  if (b == 1) return a;
  if (a.is_constant() && b.is_constant()) {
    return Mod(a, b) == 0 ? std::optional(FloorDiv(a, b)) : std::nullopt;
  }
  const std::vector<SizeTerm> divisor = Polynomial::Terms(b);
  // If the quotient is one term, it is some term of a over the first of b.
  if (divisor.size() > 1) {
    for (const SizeTerm& term : Polynomial::Terms(a)) {
      const Size guess = DivideTerms(Polynomial::Sum({term}), Polynomial::Sum({divisor[0]})).first;
      if (guess * b == a) return guess;
    }
  }
  const auto [quotient, rest] = DivideTerms(a, b);
  return rest == 0 ? std::optional(quotient) : std::nullopt;
}

Truth ProveEqual(const Size& a, const Size& b) {
  if (a == b) return Truth::kYes;
  const bool differ = ProveLessEqual(a, b) == Truth::kNo || ProveLessEqual(b, a) == Truth::kNo;
  return differ ? Truth::kNo : Truth::kUnknown;
}

Truth ProveLessEqual(const Size& a, const Size& b) {
  if (a.is_constant() && b.is_constant()) {
    return a.constant() <= b.constant() ? Truth::kYes : Truth::kNo;
  }
  // Every size fits in 64 bits; slices use the largest integer to mean "to the end".
  if (b == std::numeric_limits<int64_t>::max()) return Truth::kYes;
  if (a == std::numeric_limits<int64_t>::max()) return Truth::kUnknown;
  Range slack;
  try {
    slack = Polynomial::RangeOf(b - a);
  } catch (const Error&) {
    return Truth::kUnknown;  // Two sizes may be within the limits, and their difference not.
  }
  if (slack.low >= 0) return Truth::kYes;
  return slack.high < 0 ? Truth::kNo : Truth::kUnknown;
}

bool MayBeEqual(const Shape& a, const Shape& b) {
  return std::ranges::equal(
      a, b, [](const Size& x, const Size& y) { return ProveEqual(x, y) != Truth::kNo; });
}

Size Sum(Shape sizes) {
  for (size_t step = 1; step < sizes.size(); step *= 2) {
    for (size_t i = 0; i + step < sizes.size(); i += 2 * step)
      sizes[i] += std::exchange(sizes[i + step], 0);
  }
  return sizes.empty() ? 0 : sizes.front();
}

size_t CountTerms(const Size& size) { return Polynomial::SymbolicTerms(size).size(); }

size_t SymbolicLength(const Size& size) {
  size_t length = 0;
  for (const SizeTerm& term : Polynomial::SymbolicTerms(size)) {
    for (const SizeFactor& factor : term.factors) length += factor.atom->text.size() + 1;
  }
  return length;
}

Size Product(const Shape& sizes) {
  Size product = 1;
  for (const Size& size : sizes) product *= size;
  return product;
}

std::string ToString(const Shape& sizes) { return fmt::format("[{}]", fmt::join(sizes, ", ")); }

}  // namespace graphopt
