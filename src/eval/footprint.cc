#include "eval/footprint.h"

#include <algorithm>

#include "analysis/liveness.h"
#include "ir/error.h"
#include "ir/limits.h"

namespace graphopt {
namespace {

// Zero for a tensor that the evaluator would leave as a gap.
double BytesOf(const Type& type, const SizeBinding& sizes) {
  if (!type.is_tensor()) return 0;
  double extent = 1;
  try {
    for (int axis = 0; axis < type.rank(); ++axis) {
      const auto length = static_cast<double>(sizes.Resolve(type.shape[axis]));
      if (length <= 0) return 0;
      extent +=
          (length - 1) * std::max(0.0, static_cast<double>(sizes.Resolve(type.strides[axis])));
    }
  } catch (const Error&) {
    return 0;
  }
  return extent > kMaxElements ? 0 : extent * sizeof(double);
}

double PeakBytes(const Graph& graph, const SizeBinding& sizes) {
  Liveness liveness(graph, {}, [&](const Type& type) { return BytesOf(type, sizes); });
  return liveness.input_bytes() +
         std::ranges::max(liveness.LiveBytes(Liveness::Inputs::kKeptByCaller));
}

}  // namespace

double PeakEvaluatorBytes(const Module& module, const SizeBinding& sizes) {
  const double forward = PeakBytes(module.graph, sizes);
  return module.backward ? forward + PeakBytes(module.backward->graph, sizes) : forward;
}

}  // namespace graphopt
