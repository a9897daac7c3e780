// Ops that work along axes of a row: reductions, softmax and layer norm.
#include <algorithm>
#include <limits>

#include "ops/entries/common/lanes.h"
#include "runtime/lowerings/lowering.h"

namespace graphopt::tiles {
namespace {

// Its results keep the axes, with a length of one.
class Reducer {
 public:
  Reducer(const Site& s, const Type& input, const std::vector<int>& axes)
      : steps_(s.steps), kept_(ExtentsOf(input)) {
    for (const int axis : axes) {
      if (RowAxis(input) == axis) GiveUp("it mixes the rows");
      length_ *= static_cast<double>(std::exchange(kept_[axis], 1));
    }
  }
  explicit Reducer(const Site& s) : Reducer(s, s.input(), WorkingAxes(s)) {}

  Tile Sum(const Tile& x) const {
    const View sums = steps_.NewTile(kept_);
    steps_.Sum({sums}, x.view);
    return {steps_, sums};
  }
  Tile Dot(const Tile& a, const Tile& b) const {
    const View sums = steps_.NewTile(kept_);
    steps_.SumProducts({sums}, a.view, b.view);
    return {steps_, sums};
  }
  Tile Extremum(Function function, const Tile& x) const {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    const View best = steps_.NewTile(kept_);
    steps_.MapInto(best, Function::kCopy,
                   {steps_.Constant(function == Function::kMax ? -kInfinity : kInfinity)});
    steps_.MapInto(best, function, {best, x.view});
    return {steps_, best};
  }
  double length() const { return length_; }

 private:
  Steps& steps_;
  Extents kept_;
  double length_ = 1;
};

Reducer OverLastAxes(const Site& s) {
  const Type& input = s.tensor("input");
  return {
      s, input,
      AxisRange(input.rank() - static_cast<int>(s.sizes("normalized_shape").size()), input.rank())};
}

Tile Softmax(const Site& s, bool zeroes_masked_lanes) {
  const Reducer lanes(s);
  const Tile largest = lanes.Extremum(Function::kMax, s("self"));
  const Tile powers = Exp(s("self") - largest);
  const Tile shares = powers * (1 / lanes.Sum(powers));
  if (!zeroes_masked_lanes) return shares;
  return Select(Equal(largest, -std::numeric_limits<double>::infinity()), 0, shares);
}

Tile LogSoftmax(const Site& s) {
  const Reducer lanes(s);
  const Tile shifted = s("self") - lanes.Extremum(Function::kMax, s("self"));
  return shifted - Apply(Function::kLog, {lanes.Sum(Exp(shifted))});
}

// The composite leaves this one no weight and no bias.
Views LayerNorm(const Site& s) {
  if (s.has("weight") || s.has("bias")) GiveUp("the runtime takes layer_norm, not its primitive");
  const Reducer lanes = OverLastAxes(s);
  const Tile mean = lanes.Sum(s("input")) / lanes.length(), centred = s("input") - mean;
  const Tile factor =
      Apply(Function::kRsqrt, {MulAdd(lanes.Dot(centred, centred), 1 / lanes.length(), s("eps"))});
  return {(centred * factor).view, mean.view, factor.view};
}

Views LayerNormBackward(const Site& s) {
  const Reducer lanes = OverLastAxes(s);
  const Tile grad = s("grad_out"), factor = s("rstd"), centred = s("input") - s("mean");
  const Tile share = factor * (-1 / lanes.length());
  const Tile slope = lanes.Dot(grad, centred) * factor * factor * share;
  return {MulAdd(grad, factor, MulAdd(centred, slope, lanes.Sum(grad) * share)).view};
}

}  // namespace

void AddReductionLowerings(Lowerings& lowerings) {
  const auto add = [&](std::string_view name, Tile (*formula)(const Site&)) {
    const auto emit = [formula](const Site& s) {
      if (s.has("dtype") && s.results[0].dtype != s.input().dtype) GiveUp("it casts its operand");
      if (s.results[0].dtype == DType::kBool) GiveUp("its result is not a number");
      return Views{*formula(s).view.Reshape(s.extents())};
    };
    lowerings[name] = {emit, /*uses_derivatives=*/true};
  };
  add("sum.dim_IntList", [](const Site& s) { return Reducer(s).Sum(s("self")); });
  add("mean.dim", [](const Site& s) { return Reducer(s).Sum(s("self")) / Reducer(s).length(); });
  add("amax", [](const Site& s) { return Reducer(s).Extremum(Function::kMax, s("self")); });
  add("amin", [](const Site& s) { return Reducer(s).Extremum(Function::kMin, s("self")); });
  add("linalg_vector_norm", [](const Site& s) {
    if (s.number("ord") != 2) GiveUp("the runtime has only the norm of order 2");
    return Sqrt(Reducer(s).Dot(s("self"), s("self")));
  });
  add("_softmax", [](const Site& s) { return Softmax(s, /*zeroes_masked_lanes=*/false); });
  add("_safe_softmax", [](const Site& s) { return Softmax(s, /*zeroes_masked_lanes=*/true); });
  add("_log_softmax", LogSoftmax);
  add("_softmax_backward_data", [](const Site& s) {
    return s("output") * (s("grad_output") - Reducer(s).Dot(s("grad_output"), s("output")));
  });
  add("_log_softmax_backward_data", [](const Site& s) {
    return s("grad_output") - Exp(s("output")) * Reducer(s).Sum(s("grad_output"));
  });
  lowerings["native_layer_norm"] = {LayerNorm, /*uses_derivatives=*/true};
  lowerings["native_layer_norm_backward"] = {LayerNormBackward};
}

}  // namespace graphopt::tiles
