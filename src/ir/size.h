// Symbolic sizes: integer polynomials in a canonical form, over symbols and opaque atoms.
//
// Equal forms are equal values, so `==` is a proof of equality, and `!=` proves nothing. The Prove
// functions answer yes, no or unknown. Arithmetic that overflows 64 bits throws Invalid.
#pragma once

#include <absl/container/inlined_vector.h>
#include <fmt/format.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace graphopt {

struct Symbol {
  std::string name;
  int64_t min = 0;
  std::optional<int64_t> max;
  std::optional<int64_t> example;  // May guide profit, never legality.
};

enum class Truth : uint8_t { kNo, kYes, kUnknown };

struct SizeTerm;

class Size {
 public:
  Size(int64_t constant = 0) : constant_(constant) {}
  static Size Of(const Symbol& symbol);
  // An expression that we do not understand. It equals only the same text.
  static Size Opaque(std::string text);

  bool is_constant() const { return terms_ == nullptr; }
  // Throws Undecided for a symbolic size.
  int64_t constant() const;
  // The symbol, if the size is exactly one.
  const Symbol* symbol() const;

  // Replaces each symbol with `value(symbol)`. Empty if any has no value, or an atom is opaque.
  using Binding = std::function<std::optional<int64_t>(const Symbol&)>;
  std::optional<int64_t> Evaluate(const Binding& value) const;
  // False if an atom is opaque.
  bool DependsOnlyOn(const std::function<bool(const Symbol&)>& is_allowed) const;
  // A plausible value, for the cost model.
  double Estimate() const;

  std::string ToString() const;

  friend Size operator+(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  friend Size operator-(const Size& a, const Size& b) { return a + b * -1; }
  Size& operator+=(const Size& other) { return *this = *this + other; }
  Size& operator*=(const Size& other) { return *this = *this * other; }

  friend bool operator==(const Size& a, const Size& b) {
    return a.constant_ == b.constant_ && (a.terms_ == b.terms_ || SameTerms(a, b));
  }
  template <class H>
  friend H AbslHashValue(H state, const Size& size) {
    return H::combine(std::move(state), size.constant_, size.is_constant() ? 0 : size.HashTerms());
  }

 private:
  friend struct Polynomial;
  static bool SameTerms(const Size& a, const Size& b);
  size_t HashTerms() const;

  int64_t constant_;
  std::shared_ptr<const std::vector<SizeTerm>> terms_;
};

// Python's `//` and `%`.
Size FloorDiv(const Size& a, const Size& b);
Size Mod(const Size& a, const Size& b);
Size Min(const Size& a, const Size& b);
Size Max(const Size& a, const Size& b);
// The q with a == q * b, if it can be found.
std::optional<Size> ExactDiv(const Size& a, const Size& b);

Truth ProveEqual(const Size& a, const Size& b);
Truth ProveLessEqual(const Size& a, const Size& b);
inline bool SurelyLessEqual(const Size& a, const Size& b) {
  return ProveLessEqual(a, b) == Truth::kYes;
}

using Shape = absl::InlinedVector<Size, 4>;

Size Product(const Shape& sizes);
// False only if they provably differ.
bool MayBeEqual(const Shape& a, const Shape& b);
std::string ToString(const Shape& sizes);  // "[n, 8]"

}  // namespace graphopt

template <>
struct fmt::formatter<graphopt::Size> : fmt::formatter<std::string> {
  auto format(const graphopt::Size& size, fmt::format_context& context) const {
    return fmt::formatter<std::string>::format(size.ToString(), context);
  }
};
