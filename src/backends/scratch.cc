// The rules follow what PyTorch's profiler shows each kernel to allocate.
#include "backends/scratch.h"

#include <algorithm>

#include "analysis/node_call.h"

namespace graphopt {
namespace {

bool IsExpanded(const Type& type) {
  return std::ranges::any_of(std::views::iota(0, type.rank()), [&](int axis) {
    return type.strides[axis] == 0 && type.shape[axis] != 1;
  });
}

// A CPU's pointwise kernel first casts its operands to their common dtype.
double BytesOfCasts(const Graph& graph, NodeId node) {
  const DType dtype = graph.type(graph.result(node)).dtype;
  if (!IsFloat(dtype) || Is(graph, node, Trait::kCast)) return 0;
  const Schema& schema = graph[node].call->op->schema;
  const bool selects =
      schema.Find("condition") >= 0 || (schema.Find("mask") >= 0 && schema.Find("value") >= 0);
  double bytes = 0;
  for (const ValueId operand : graph.operands(node)) {
    const Type& type = graph.type(operand);
    if (type.dtype != dtype && !(selects && type.dtype == DType::kBool))
      bytes += type.bytes() / ByteWidth(type.dtype) * ByteWidth(dtype);
  }
  return bytes;
}

// oneDNN copies a convolution's operands and results to and from blocked layouts.
double BytesOfReorders(const Graph& graph, NodeId node) {
  double bytes = 0;
  for (const ValueId operand : graph.operands(node)) bytes += graph.type(operand).bytes();
  return std::max(bytes, graph.type(graph.result(node)).bytes());
}

}  // namespace

double ScratchBytes(const Backend& backend, const Graph& graph, NodeId node) {
  if (graph[node].call == nullptr || graph.num_results(node) == 0) return 0;
  const Op& op = *graph[node].call->op;
  const bool is_on_cpu = graph.type(graph.result(node)).device == "cpu";
  if (op.is(Trait::kConvolution) || op.name == "convolution_backward")
    return is_on_cpu && !backend.behaviour.picks_layouts ? BytesOfReorders(graph, node) : 0;
  if (backend.behaviour.fuses_pointwise && !op.flops) return 0;
  if (op.is(Trait::kPointwise)) return is_on_cpu ? BytesOfCasts(graph, node) : 0;
  // Its draws are 32-bit numbers, and then its mask is cast.
  if (op.name == "native_dropout")
    return is_on_cpu ? 4 * graph.type(graph.result(node, 1)).bytes() : 0;
  double bytes = 0;
  for (const ValueId operand : graph.operands(node)) {
    const Type& type = graph.type(operand);
    if (op.matmul ? type.rank() > 1 && IsExpanded(type) && type.strides.end()[-2] == 0
                  : op.stride_use == StrideUse::kIgnored && !op.is(Trait::kSum) &&
                        op.is(Trait::kReduction) && !type.is_contiguous())
      bytes += type.bytes();
  }
  return bytes;
}

}  // namespace graphopt
