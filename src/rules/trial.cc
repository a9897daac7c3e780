// What must agree is set out in docs/rules.md, under "What is checked".
#include "rules/trial.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "eval/precision.h"
#include "rules/resolve.h"
#include "rules/tape.h"

namespace graphopt::rules {
namespace {

// Constants that are written to float32's precision still pass in float64.
constexpr double kLeastTolerance = 1e-7;
constexpr double kFloorShare = 0.01;  // Of the tolerance, for results that should be zero.
constexpr int kShakenRuns = 12;
constexpr double kNoiseMargin = 4;

bool IsFinite(double element) { return std::isfinite(element); }
bool IsNaN(double element) { return std::isnan(element); }

double LastPlace(DType dtype) {
  double place = 1;
  while (RoundTo(dtype, 1 + place / 2) != 1) place /= 2;
  return place;
}

// One side's run.
class Side {
 public:
  Side(const Example& example, const Data& data, ReferenceMachine& machine)
      : tape(machine, example.mode), bindings_(example.bindings), inputs_(data.tensors.size()) {
    for (size_t i = 0; i < inputs_; ++i) tape.Add(example.tensors[i], data.tensors[i]);
    bindings_.BindSymbols(tape);
  }

  void Run(const Block& block) {
    bindings_.ComputeBlock(block, tape);
    results_ = bindings_.Get(block.results);
    for (const Arg& result : results_) {
      if (!result.is<Ref>() || !tape.type(result.get<Ref>()).is_tensor())
        Fail("it returns {}, which is no tensor", ToString(result));
    }
  }

  const Type& TypeOf(size_t result) const { return tape.tensor(results_[result]); }
  Elements ValuesOf(size_t result) const { return tape.data(results_[result].get<Ref>()).Read(); }
  std::vector<std::optional<Elements>> GradientsOf(size_t result) {
    Elements tangent(CountElements(ToDims(TypeOf(result).shape)));
    for (size_t i = 0; i < tangent.size(); ++i)
      tangent[i] = 1 + std::sin(static_cast<double>(i * i)) / 2;
    return tape.Gradients(results_[result].get<Ref>(), tangent, inputs_);
  }

  Tape tape;

 private:
  Bindings bindings_;
  size_t inputs_;
  Args results_;
};

// A result, or its gradient with respect to one tensor.
struct Subject {
  size_t result;
  std::optional<size_t> input;
  bool is_lenient = false;  // Where the pattern's is not finite.
};

class Trial {
 public:
  Trial(const Example& example, const Data& data, ReferenceMachine& machine)
      : example_(example),
        rule_(example.bindings.rule()),
        data_(data),
        machine_(machine),
        pattern_(example, data, machine),
        replacement_(example, data, machine) {}

  Finding Run() && {
    if (!RunSide(pattern_, rule_.pattern) || IsVoid()) return std::move(finding_);
    if (!RunSide(replacement_, rule_.replacement) || HasOverflowed()) return std::move(finding_);
    const size_t count = rule_.pattern.results.size();
    for (size_t i = 0; i < count && finding_.difference.empty(); ++i) CompareResult(i);
    finding_.is_in_gradient = finding_.difference.empty();
    try {
      for (size_t i = 0; i < count && finding_.difference.empty(); ++i) CompareGradients(i);
    } catch (const Error& error) {
      finding_.undifferentiated = error.what();
    }
    return std::move(finding_);
  }

 private:
  bool is_exact() const { return rule_.numerics == Numerics::kBitExact; }
  bool is_extreme() const { return data_.flavour >= Flavour::kLarge; }
  bool has_floats() const { return std::ranges::any_of(example_.tensors, IsFloat, &Type::dtype); }
  bool has_exact_data() const { return data_.flavour >= Flavour::kSpecial && !is_extreme(); }

  bool RunSide(Side& side, const Block& block) {
    try {
      side.Run(block);
      return true;
    } catch (const Invalid& error) {  // Data on which the pattern raises claim nothing.
      if (&side == &replacement_)
        finding_.difference = fmt::format("the replacement raises, in {}", error.what());
    } catch (const Undecided& error) {
      finding_.unevaluated = error.what();
    } catch (const std::out_of_range&) {
      finding_.unevaluated = "a call reaches outside a tensor's storage";
    }
    return false;
  }

  // Another order of arithmetic overflows elsewhere, so a pattern that has overflowed binds
  // nothing.
  bool HasOverflowed() const {
    const Tape& tape = pattern_.tape;
    if (is_exact()) return false;
    // In float16, any product of large numbers is near overflow, and any of tiny ones is subnormal.
    const bool leaves_float16 =
        tape.has_float16 && (data_.flavour == Flavour::kTiny ||
                             (data_.flavour == Flavour::kLarge && replacement_.tape.made_infinity));
    if (is_extreme())
      return tape.made_infinity || tape.made_nan || tape.has_subnormal || leaves_float16;
    return tape.made_infinity && (tape.has_float16 || !has_exact_data());
  }

  bool IsVoid() {
    for (size_t i = 0; i < rule_.pattern.results.size(); ++i)
      has_finite_results_ &= std::ranges::all_of(pattern_.ValuesOf(i), IsFinite);
    const bool needs_finite = rule_.assumes_finite || rule_.numerics == Numerics::kLossy;
    return HasOverflowed() || (needs_finite && !(has_finite_results_ && data_.is_finite()));
  }

  std::string NameOf(const Subject& subject) const {
    const std::string result =
        rule_.pattern.results.size() > 1 ? fmt::format("result {}", subject.result) : "the result";
    if (!subject.input) return result;
    return fmt::format("the gradient of {} with respect to {}", result,
                       example_.NameOf(*subject.input));
  }

  void Differ(const std::string& what, const auto& wanted, const auto& got) {
    finding_.difference =
        fmt::format("{} is {} in the pattern, but {} in the replacement", what, wanted, got);
  }

  void CompareResult(size_t result) {
    const auto plain = [](Type type) {
      type.strides = ContiguousStrides(type.shape);
      return type;
    };
    const Type wanted = plain(pattern_.TypeOf(result)), got = plain(replacement_.TypeOf(result));
    const bool is_alike =
        wanted.shape == got.shape && wanted.dtype == got.dtype && wanted.device == got.device;
    if (!is_alike)
      return Differ(NameOf({result}), graphopt::ToString(wanted), graphopt::ToString(got));
    const Elements values = pattern_.ValuesOf(result);
    finding_.has_compared |=
        values.empty() ? example_.CountElements() == 0 : std::ranges::any_of(values, IsFinite);
    Compare({result}, wanted, values, replacement_.ValuesOf(result));
  }

  void CompareGradients(size_t result) {
    const bool wants = pattern_.TypeOf(result).requires_grad;
    if (wants != replacement_.TypeOf(result).requires_grad)
      return Differ(fmt::format("the gradient of {}", NameOf({result})),
                    wants ? "computed" : "None", wants ? "None" : "computed");
    if (!wants || !example_.mode.grad || (!has_finite_results_ && !data_.is_finite())) return;
    auto wanted = pattern_.GradientsOf(result);
    const auto got = replacement_.GradientsOf(result);
    if (HasOverflowed()) return;
    const bool is_lenient = !has_finite_results_ || !data_.is_finite() || rule_.assumes_finite;
    for (size_t input = 0; input < wanted.size() && finding_.difference.empty(); ++input) {
      const Subject subject{result, input, is_lenient};
      if (!wanted[input] && got[input] && GetsAnyGradient(input)) {
        finding_.joins_gradients = true;
        wanted[input].emplace(got[input]->size());
      }
      if (wanted[input].has_value() != got[input].has_value())
        return Differ(NameOf(subject), wanted[input] ? "a tensor" : "None",
                      got[input] ? "a tensor" : "None");
      if (wanted[input]) Compare(subject, example_.tensors[input], *wanted[input], *got[input]);
    }
  }

  bool GetsAnyGradient(size_t input) {
    return std::ranges::any_of(
        std::views::iota(size_t{0}, rule_.pattern.results.size()),
        [&](size_t result) { return pattern_.GradientsOf(result)[input].has_value(); });
  }

  double Allowance(const Type& type, const Elements& wanted) const {
    if (is_exact() || !IsFloat(type.dtype)) return 0;
    // Such numbers cancel badly, and are there only to show overflow.
    if (data_.flavour == Flavour::kFar && has_floats()) return DBL_MAX;
    double largest = 0;
    for (const double element : wanted | std::views::filter(IsFinite))
      largest = std::max(largest, std::abs(element));
    if (rule_.numerics == Numerics::kLossy) return kQuantizedError * (largest + 1);
    const double tolerance = ToleranceOf(Type::Tensor(pattern_.tape.coarsest, {}));
    const bool is_coarser = replacement_.tape.coarsest != pattern_.tape.coarsest;
    return std::max(tolerance, is_coarser ? 0 : kLeastTolerance) * (largest + kFloorShare);
  }

  // A gradient may cancel to zero. A real kernel then leaves the rounding of its terms, which
  // shaking cannot show.
  double Residue(const Subject& subject) const {
    if (!subject.input || is_exact() || !CallsCustomOp(rule_, machine_.ops())) return 0;
    double largest = 1;
    for (const double element : data_.tensors | std::views::join | std::views::filter(IsFinite))
      largest = std::max(largest, std::abs(element));
    const DType dtype = std::max(pattern_.tape.coarsest, DType::kFloat32);
    return largest * ToleranceOf(Type::Tensor(dtype, {}));
  }

  // Infinite if only one is finite. Which of inf and NaN an infinity leads to depends on the order.
  double Distance(double a, double b) const {
    if (IsFinite(a) && IsFinite(b)) return std::abs(a - b);
    if (a == b || (IsNaN(a) && IsNaN(b))) return 0;
    return !is_exact() && !IsFinite(a) && !IsFinite(b) && (IsNaN(a) || IsNaN(b)) ? 0 : HUGE_VAL;
  }

  void Compare(const Subject& subject, const Type& type, const Elements& wanted,
               const Elements& got) {
    const double allowance = Allowance(type, wanted);
    // Once an infinity has spoilt a result, it may spoil more of it.
    const bool is_spoilt =
        !is_exact() && (subject.input ? !has_finite_results_
                                      : !data_.is_finite() && std::ranges::any_of(wanted, IsNaN));
    std::optional<Elements> noise;
    for (size_t i = 0; i < wanted.size(); ++i) {
      const double a = wanted[i], b = got[i], distance = Distance(a, b);
      const bool flips_zero = is_exact() && !subject.input && IsFloat(type.dtype) && a == 0 &&
                              std::signbit(a) != std::signbit(b);
      if ((distance <= allowance && !flips_zero) || (subject.is_lenient && !IsFinite(a)) ||
          (is_spoilt && !IsFinite(b)))
        continue;
      if (distance < allowance + Residue(subject)) continue;
      if (!noise) noise = FindNoise(subject, wanted, got);
      if (!flips_zero && (*noise)[i] > 0 && distance <= allowance + kNoiseMargin * (*noise)[i])
        continue;
      const std::string element = wanted.size() > 1 ? fmt::format("element {} of ", i) : "";
      const auto spell = [&](double x) {
        return IsNaN(x)                     ? "nan"
               : ByteWidth(type.dtype) == 8 ? fmt::to_string(x)
                                            : fmt::to_string(static_cast<float>(x));
      };
      return Differ(element + NameOf(subject), spell(a), spell(b));
    }
  }

  // How far rounding at the pattern's precision moves each element, on either side.
  Elements FindNoise(const Subject& subject, const Elements& wanted, const Elements& got) const {
    Elements noise(wanted.size());
    const DType dtype = pattern_.tape.coarsest;
    // Shaking would break the ties that special values are there to make.
    if (is_exact() || (has_exact_data() && dtype == DType::kFloat64)) return noise;
    Rng rng(0, Rng::Purpose::kJitter);
    for (int run = 0; run < 2 * kShakenRuns; ++run) {
      const bool is_pattern = run % 2 == 0;
      Side side(example_, data_, machine_);
      side.tape.ShakeBy(LastPlace(dtype), rng, has_exact_data());
      try {
        side.Run(is_pattern ? rule_.pattern : rule_.replacement);
        const Elements moved =
            subject.input ? side.GradientsOf(subject.result)[*subject.input].value_or(wanted)
                          : side.ValuesOf(subject.result);
        for (size_t i = 0; i < std::min(noise.size(), moved.size()); ++i)
          noise[i] = std::max(noise[i], Distance((is_pattern ? wanted : got)[i], moved[i]));
      } catch (const Error&) {  // An index has moved out of its range.
      }
    }
    return noise;
  }

  const Example& example_;
  const Rule& rule_;
  const Data& data_;
  ReferenceMachine& machine_;
  Side pattern_, replacement_;
  bool has_finite_results_ = true;
  Finding finding_;
};

}  // namespace

Finding RunTrial(const Example& example, const Data& data, ReferenceMachine& machine) {
  return Trial(example, data, machine).Run();
}

bool Raises(const Example& example, const Block& side, const Data& data,
            ReferenceMachine& machine) {
  try {
    Side(example, data, machine).Run(side);
    return false;
  } catch (const Invalid&) {
    return true;
  }
}

}  // namespace graphopt::rules
