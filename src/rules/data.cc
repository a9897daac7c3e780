#include "rules/data.h"

#include <algorithm>
#include <cmath>

namespace graphopt::rules {
namespace {

// A number that the rule mentions is special up to the first, and beyond the second is a mask's.
constexpr double kModerate = 16, kHuge = 1e6;

// Beyond this magnitude, exp gives infinity or zero.
double RangeOfExp(DType dtype) {
  if (dtype == DType::kFloat16) return 18;
  return dtype == DType::kFloat64 ? 745 : 104;
}

class Drawer {
 public:
  Drawer(const Example& example, Flavour flavour, Rng& rng) : flavour_(flavour), rng_(rng) {
    const Rule& rule = example.bindings.rule();
    std::ranges::for_each(rule.literals, [&](double literal) { Mention(literal); });
    for (const Arg& value : example.bindings.Get(rule.signature.results)) {
      if (IsNumber(value)) Mention(ToNumber(value));
    }
  }

  Elements Draw(const Type& type) {
    Elements elements(CountElements(ToDims(type.shape)));
    for (double& element : elements)
      element = RoundTo(type.dtype,
                        IsFloat(type.dtype) ? DrawFloat(type.dtype) : DrawInteger(type.dtype));
    return elements;
  }

  size_t Below(size_t count) { return static_cast<size_t>(Between(0, static_cast<double>(count))); }
  double DrawNonFinite() { return Pick({HUGE_VAL, -HUGE_VAL, HUGE_VAL, -HUGE_VAL, std::nan("")}); }

 private:
  double Between(double low, double high) { return rng_.Uniform(1, low, high).front(); }
  double Pick(const Elements& choices) { return choices[Below(choices.size())]; }
  double Signed(double magnitude) { return Below(2) == 0 ? magnitude : -magnitude; }

  void Mention(double number) {
    if (std::abs(number) <= kHuge)
      (std::abs(number) <= kModerate ? special_ : large_).push_back(number);
  }

  double DrawLarge(double scale = 1) {
    if (large_.empty() || Below(2) == 0) return Signed(Between(3, large_limit_ * scale));
    return Signed(Pick(large_) * Pick({1, 1, 0.75, 2}));
  }

  double DrawFloat(DType dtype) {
    switch (flavour_) {
      case Flavour::kPositive:
        return Between(0.1, 1) * positive_scale_;
      case Flavour::kNonFinite:
        return Below(3) == 0 ? DrawNonFinite() : Signed(Pick(special_));
      case Flavour::kSpecial:
        return Signed(Pick(special_));
      case Flavour::kLarge:
        return DrawLarge(dtype == DType::kFloat64 ? 8 : 1);  // There exp overflows at 710.
      case Flavour::kTiny:
        return Between(-1e-3, 1e-3);
      case Flavour::kFar:
        return far_ * RangeOfExp(dtype) + Between(-3, 3);
      default:
        return Between(-3, 3);
    }
  }

  double DrawInteger(DType dtype) {
    if (dtype == DType::kBool || flavour_ == Flavour::kPositive)
      return static_cast<double>(Below(2));
    if (flavour_ == Flavour::kLarge) return std::round(DrawLarge());
    if (flavour_ == Flavour::kFar) return std::round(Signed(std::exp2(Between(0, far_bits_))));
    if (flavour_ == Flavour::kSpecial) return std::round(Signed(Pick(special_)));
    return std::floor(Between(flavour_ == Flavour::kTiny ? 1 : -5, 6));
  }

  Flavour flavour_;
  Rng& rng_;
  Elements special_ = {0, 0, 1, 2}, large_;
  double positive_scale_ = Pick({1, 1, 3});
  double large_limit_ = Pick({30, 200, 200, 200});  // In float32, exp overflows at 89.
  double far_ = Signed(Between(1.2, 1.5));
  double far_bits_ = Pick({26, 40, 40});  // Products of the first are still exact in a double.
};

}  // namespace

bool Data::is_finite() const {
  return std::ranges::all_of(tensors | std::views::join, [](double x) { return std::isfinite(x); });
}

Data DrawData(const Example& example, Flavour flavour, Rng& rng) {
  Drawer drawer(example, flavour, rng);
  Data data{flavour};
  for (const Type& type : example.tensors) data.tensors.push_back(drawer.Draw(type));
  if (data.tensors.empty()) return data;
  const size_t chosen = drawer.Below(data.tensors.size());
  Elements& elements = data.tensors[chosen];
  if (flavour == Flavour::kOneZero) std::ranges::fill(elements, 0);
  if (flavour == Flavour::kOneNonFinite && !elements.empty() &&
      IsFloat(example.tensors[chosen].dtype))
    elements[drawer.Below(elements.size())] = drawer.DrawNonFinite();
  return data;
}

}  // namespace graphopt::rules
