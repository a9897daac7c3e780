#include "ops/entries/common/norms.h"

#include <algorithm>

#include "ops/entries/common/optional_tensors.h"

namespace graphopt {

void CheckNormOperands(const Invocation& call, std::initializer_list<const char*> names,
                       const Shape& shape) {
  const Type& input = call.tensor("input");
  if (CategoryOf(input.dtype) < Category::kFloat) {
    if (input.numel() == 0) GiveUp("only some kernels refuse an empty {} input", Name(input.dtype));
    Fail("it takes no {} input", Name(input.dtype));
  }
  for (const char* name : names) CheckShape(call, name, shape);
}

DType StatisticsDType(const Invocation& call) {
  const Type& input = call.tensor("input");
  if (input.device != "cpu") return std::max(input.dtype, DType::kFloat32);
  for (const char* name : {"weight", "bias", "running_mean"}) {
    if (call.has(name)) return call.tensor(name).dtype;
  }
  return input.dtype;
}

Arg WithCenteredInput(Builder& builder, const Invocation& call, std::string_view mean,
                      const Shape& mean_shape) {
  const Term input(builder, call["input"]);
  const Term centered = input - builder.Reshape(call[mean], mean_shape);
  Args args(call.args().begin(), call.args().end());
  args[call.op().schema.Find("input")] = centered.Cast(input.type().dtype);
  args[call.op().schema.Find(mean)] = ZerosLike(builder, call.tensor(mean));
  return builder.Emit(call.op(), std::move(args));
}

void Standardize(Elements& lane, double mean, double inverse_deviation) {
  for (double& x : lane) x = (x - mean) * inverse_deviation;
}

void UnstandardizeGradient(Elements& grad, const Elements& standardized, double inverse_deviation) {
  const double mean = Mean(grad);
  const double slope = Dot(grad, standardized) / static_cast<double>(grad.size());
  for (size_t i = 0; i < grad.size(); ++i) {
    grad[i] = (grad[i] - mean - slope * standardized[i]) * inverse_deviation;
  }
}

Term UnstandardizedGradient(const Term& grad, const Term& standardized,
                            const Term& inverse_deviation, const std::vector<int>& axes) {
  const auto mean = [&](const Term& x) { return x.Call("mean.dim", Arg::List(axes), true); };
  return (grad - mean(grad) - standardized * mean(grad * standardized)) * inverse_deviation;
}

}  // namespace graphopt
