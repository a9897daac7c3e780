// The cost of one call: docs/batching.md.
#include <algorithm>
#include <cmath>

#include "analysis/node_call.h"
#include "target/target.h"

namespace graphopt {
namespace {

// What is left of a call's overhead, and of its traffic, once it is part of a generated kernel.
constexpr double kFusedOverhead = 0.15, kFusedTraffic = 0.4;

// The elements of a generated loop's step. A row that ends within one takes a masked step, which
// is as slow as starting several loops.
constexpr double kFusedLanes = 16, kLoopsPerMaskedStep = 4;

// Making a tensor takes this many times as long as passing one.
constexpr double kItemsPerResult = 3;

// A gather first copies a strided source, at about half the speed of a dense one.
constexpr double kTrafficOfStridedCopy = 4;

// In plain calls: what an op does before it reaches its data.
double OverheadOf(const Op& op) {
  if (op.overhead) return *op.overhead;
  if (op.name.ends_with(".Scalar")) return 2;
  if (!op.batch_rule) return 1;
  switch (op.family) {
    case Family::kConvolution:
      return 20;
    case Family::kAttention:
    case Family::kPerChannel:
      return 3.5;
    case Family::kEmbedding:
      return op.schema.returns_tuple ? 3.5 : 2;
    case Family::kLayerNorm:
    case Family::kLinear:
    case Family::kReduction:
      return 2;
    default:
      return 1;
  }
}

// An expanded axis is read from the cache.
double DistinctBytes(const Type& type) {
  double bytes = type.bytes();
  for (int axis = 0; axis < type.rank(); ++axis) {
    if (type.strides[axis] == 0) bytes /= std::max(type.shape[axis].Estimate(), 1.0);
  }
  return bytes;
}

// Only what fits moves at the cache's rate, so one large call costs more than its parts would.
double MovingSeconds(double bytes, const Target& target) {
  const double cached = std::min(bytes, target.cache_bytes);
  return cached / target.cache_bytes_per_second + (bytes - cached) / target.memory_bytes_per_second;
}

int InnermostAxis(const Type& type) {
  for (int axis = type.rank(); axis-- > 0;) {
    if (type.strides[axis] == 1 && type.shape[axis] != 1) return axis;
  }
  return -1;
}

// How many elements an elementwise kernel takes in its innermost loop: those that lie evenly spaced
// in the result and in every operand.
double RowLength(const Graph& graph, NodeId node) {
  const Type& result = graph.type(graph.result(node));
  const auto stride_of = [&](const Type& type, int axis) {
    axis -= result.rank() - type.rank();
    return axis < 0 || type.shape[axis] == 1 ? Size(0) : type.strides[axis];
  };
  double length = 1;
  for (int axis = InnermostAxis(result); axis >= 0;) {
    length *= result.shape[axis].Estimate();
    const auto continues = [&](const Type& type, int outer) {
      return !type.is_tensor() ||
             stride_of(type, outer) == stride_of(type, axis) * result.shape[axis];
    };
    int outer = result.rank();
    while (--outer >= 0 &&
           (outer == axis || result.shape[outer] == 1 || !continues(result, outer))) {
    }
    const auto follows = [&](ValueId operand) { return continues(graph.type(operand), outer); };
    axis =
        outer >= 0 && result.shape[axis] != 0 && std::ranges::all_of(graph.operands(node), follows)
            ? outer
            : -1;
  }
  return std::max(length, 1.0);
}

// How many matrices a factor of `matmul` holds.
double MatricesOf(const Type& factor) {
  double count = 1;
  for (int axis = 0; axis < factor.rank() - 2; ++axis) count *= factor.shape[axis].Estimate();
  return count;
}

// Whether eager `matmul` takes the rows of a whole batch in one mm. With the single matrix on the
// left that takes transposed copies, so it does so only to spare a gradient for each of the batch.
bool Folds(const Type& a, const Type& b) {
  const auto is_weight = [](const Type& factor) {
    return factor.requires_grad && factor.rank() <= 3 && MatricesOf(factor) == 1;
  };
  const bool is_shallow = a.rank() <= 3 && b.rank() <= 3;
  return b.rank() <= 2 || (is_weight(a) && (a.rank() <= 2 || is_shallow)) ||
         (is_weight(b) && is_shallow);
}

// How many matrices the node multiplies in a bmm, if it does.
std::optional<double> BatchOf(const Graph& graph, NodeId node) {
  const std::string_view name = OpName(graph, node);
  const Type& result = graph.type(graph.result(node));
  if (name == "bmm" || name == "baddbmm") return result.shape[0].Estimate();
  if (name != "matmul") return std::nullopt;
  const Type &a = graph.type(graph.operand(node, 0)), &b = graph.type(graph.operand(node, 1));
  if (Folds(a, b)) return std::nullopt;
  return MatricesOf(a.rank() == 1 ? b : result);
}

// What `matmul` moves besides its operands and its result.
double HiddenBytesOfMatmul(const Graph& graph, NodeId node, bool has_backward) {
  const Type &a = graph.type(graph.operand(node, 0)), &b = graph.type(graph.operand(node, 1));
  const std::optional<double> batch = BatchOf(graph, node);
  if (!batch) {
    const bool transposes = MatricesOf(b) > 1 && b.shape.back() != 1;
    return transposes ? 2 * (b.bytes() + graph.type(graph.result(node)).bytes()) : 0;
  }
  double bytes = 0;
  for (const Type* factor : {&a, &b}) {
    const double own = MatricesOf(*factor);
    if (own == 0 || own >= *batch) continue;
    // One matrix is repeated by a stride of zero, but several are copied. The gradient is always
    // made at full size, and then summed.
    const int copies = (own > 1 ? 1 : 0) + (has_backward && factor->requires_grad ? 1 : 0);
    bytes += 2 * copies * factor->bytes() / own * *batch;
  }
  return bytes;
}

// Starting a loop takes longer than running a short one.
double LoopSeconds(const Graph& graph, NodeId node, double flops, const Target& target) {
  const Op& op = *graph[node].call->op;
  const Type &first = graph.type(graph.operand(node, 0)), &result = graph.type(graph.result(node));
  if (!first.is_tensor() || !result.is_tensor()) return 0;
  // An index, or a division of integers, is taken one element at a time.
  if (op.gathers) return graph.type(graph.operand(node, 1)).numel().Estimate() * target.row_seconds;
  if (op.checks_data && !IsFloat(result.dtype))
    return result.numel().Estimate() * target.row_seconds;
  if (op.is_elementwise())
    return result.numel().Estimate() / RowLength(graph, node) * target.row_seconds;
  if (const std::optional<double> matrices = BatchOf(graph, node)) {
    const double batch = *matrices, terms = flops / 2;
    const bool is_plain = ByteWidth(result.dtype) >= 4 && terms < batch * target.plain_loop_terms;
    const bool is_outer = terms == result.numel().Estimate();  // No kernel is tuned for these.
    return is_plain || (is_outer && ByteWidth(result.dtype) >= 4)
               ? terms * target.plain_term_seconds
               : batch * target.matrix_seconds;
  }
  const int axis = InnermostAxis(first);
  const bool copies = op.stride_use == StrideUse::kViewOrCopy || op.name == "clone";
  if (axis < 0 || (op.family != Family::kReduction && (!copies || first.is_contiguous()))) return 0;
  const double rows = first.numel().Estimate() / std::max(first.shape[axis].Estimate(), 1.0);
  // Adding along a row, and not across rows, ends each with a reduction inside one vector.
  const bool is_along =
      !copies && (result.shape.empty() || result.shape.back() != first.shape[axis]);
  return rows * target.row_seconds * (is_along ? 2 : 1);
}

// Under autocast the result has the dtype that the factors are cast to. cuDNN takes TF32 unasked.
double RateOf(const Graph& graph, NodeId node, const Target& target, Runtime runtime) {
  const Op* op = graph[node].call != nullptr ? graph[node].call->op : nullptr;
  if (op == nullptr || !op->flops || graph.num_operands(node) == 0 || graph.num_results(node) == 0)
    return target.flops_per_second;
  const ValueId factor =
      op->autocast == Autocast::kNone ? graph.operand(node, 0) : graph.result(node);
  return FlopsPerSecond(target, graph.type(factor).dtype,
                        runtime.allows_tf32 || op->family == Family::kConvolution);
}

// The gradient of a view is a view, unless the view leaves elements out or repeats them.
void AddBackwardOfView(const Graph& graph, NodeId node, const Target& target, Runtime runtime,
                       Cost& cost) {
  const double whole = graph.type(graph.operand(node, 0)).bytes();
  cost.seconds *= 2;
  const double viewed = graph.type(graph.result(node)).bytes();
  if (graph.num_results(node) == 1 && viewed == whole) return;
  cost.work_seconds =
      MovingSeconds(2 * std::max(whole, viewed), target) * (runtime.fuses ? kFusedTraffic : 1);
  cost.seconds += cost.work_seconds + target.call_seconds * (runtime.fuses ? kFusedOverhead : 1);
}

}  // namespace

double FlopsPerSecond(const Target& target, DType dtype, bool allows_tf32) {
  if (ByteWidth(dtype) == 1 && target.multiplies_fp8) return 2 * target.flops_per_second;
  if (dtype == DType::kFloat32 && allows_tf32 && target.tf32_flops_per_second > 0)
    return target.tf32_flops_per_second;
  const bool is_slower = ByteWidth(dtype) >= 4 && target.float32_flops_per_second > 0;
  return is_slower ? target.float32_flops_per_second : target.flops_per_second;
}

Cost& Cost::operator+=(const Cost& other) {
  calls += other.calls;
  bytes += other.bytes;
  flops += other.flops;
  seconds += other.seconds;
  work_seconds += other.work_seconds;
  return *this;
}

Cost EstimateCost(const Graph& graph, NodeId node, const Target& target, Runtime runtime) {
  if (!graph[node].is_call()) return {};
  const auto requires_grad = [&](ValueId value) { return graph.type(value).requires_grad; };
  const bool has_backward = runtime.differentiates && graph[node].mode.grad &&
                            std::ranges::any_of(graph.results(node), requires_grad);
  const double items = std::max(graph.num_operands(node), 1U) - 1 +
                       kItemsPerResult * (std::max(graph.num_results(node), 1U) - 1);
  const double handling = target.item_seconds * items;
  Cost cost{.calls = 1};
  if (ViewedOperand(graph, node) && EffectsOf(graph, node).writes.empty()) {
    cost.seconds = (target.view_seconds + handling) * (runtime.fuses ? kFusedOverhead : 1);
    if (has_backward) AddBackwardOfView(graph, node, target, runtime, cost);
    return cost;
  }

  const auto touch = [&](ValueId value) {
    const Type& type = graph.type(value);
    cost.bytes += DistinctBytes(type);
    cost.flops = std::max(cost.flops, type.bytes() / ByteWidth(type.dtype));
  };
  const Op* op = graph[node].call != nullptr ? graph[node].call->op : nullptr;
  const bool gathers = op != nullptr && op->gathers;
  std::ranges::for_each(graph.operands(node) | std::views::drop(gathers ? 1 : 0), touch);
  std::ranges::for_each(graph.results(node), touch);
  if (gathers) {
    touch(graph.result(node));
    const Type& source = graph.type(graph.operand(node, 0));
    if (source.is_tensor() && !source.is_contiguous())
      cost.bytes += kTrafficOfStridedCopy * source.bytes();
  }
  const bool is_library = op == nullptr || op->flops;
  double loops = 0;
  try {
    if (op != nullptr && graph.num_results(node) > 0 && graph.num_operands(node) > 0) {
      if (op->flops) cost.flops = op->flops(NodeCall(graph, node), graph.type(graph.result(node)));
      if (op->name == "matmul") cost.bytes += HiddenBytesOfMatmul(graph, node, has_backward);
      if (is_library || !runtime.fuses) loops = LoopSeconds(graph, node, cost.flops, target);
    }
  } catch (const Undecided&) {
    cost.flops = 0;  // An operand's type is unknown.
  }
  const bool is_fused = runtime.fuses && !is_library;
  double overhead = target.call_seconds * (is_fused        ? kFusedOverhead
                                           : op != nullptr ? OverheadOf(*op)
                                                           : 1) +
                    handling;
  cost.work_seconds =
      MovingSeconds(cost.bytes, target) + cost.flops / RateOf(graph, node, target, runtime) + loops;

  const bool joins = op != nullptr && (op->name == "cat" || op->name == "stack");
  if (is_fused) cost.work_seconds *= kFusedTraffic;
  // Generated code makes a view for each piece of a join, and so does its backward.
  const double pieces = graph.num_operands(node) * kItemsPerResult * target.item_seconds;
  if (runtime.fuses && joins) overhead += pieces;
  if (has_backward && joins) {
    overhead += pieces + target.view_seconds;
  } else if (has_backward) {
    // Each gradient is a call, and a product's has a transpose too. At most two are large.
    const auto gradients =
        static_cast<double>(std::ranges::count_if(graph.operands(node), requires_grad));
    overhead += std::max(
        overhead, gradients * (is_fused ? overhead : target.call_seconds * (is_library ? 2 : 1)));
    cost.work_seconds *= 1 + std::min(gradients, 2.0);
  }
  cost.seconds = overhead + cost.work_seconds;
  return cost;
}

Cost EstimateStridedRead(const Graph& graph, NodeId reader, const Type& operand,
                         const Target& target) {
  const Call* call = graph[reader].call;
  if (call == nullptr || !call->op->copies_strided || operand.is_contiguous()) return {};
  const double rows = operand.numel().Estimate() / std::max(operand.shape.back().Estimate(), 1.0);
  Cost cost{.bytes = kTrafficOfStridedCopy * operand.bytes()};
  cost.seconds = cost.work_seconds = MovingSeconds(cost.bytes, target) + rows * target.row_seconds;
  return cost;
}

Cost EstimateMaskedSteps(const Graph& graph, NodeId node, const Target& target) {
  if (std::fmod(RowLength(graph, node), kFusedLanes) == 0) return {};
  const double seconds = kLoopsPerMaskedStep * LoopSeconds(graph, node, 0, target);
  return {.seconds = seconds, .work_seconds = seconds};
}

Cost EstimateCost(const Module& module, const Target& target) {
  Cost total;
  for (const Graph* graph : module.AllGraphs()) {
    for (const NodeId id : graph->nodes()) total += EstimateCost(*graph, id, target);
  }
  return total;
}

}  // namespace graphopt
