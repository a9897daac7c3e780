#include "backends/cost.h"

#include <algorithm>
#include <cmath>

#include "analysis/node_call.h"

namespace graphopt {
namespace {

// Null unless the table knows the node, and it has operands and results.
const Op* OpWithData(const Graph& graph, NodeId node) {
  const bool has_data = graph.num_operands(node) > 0 && graph.num_results(node) > 0;
  return graph[node].call != nullptr && has_data ? graph[node].call->op : nullptr;
}

// An expanded axis is read from the cache.
double DistinctBytes(const Type& type) {
  double bytes = type.bytes();
  for (int axis = 0; axis < type.rank(); ++axis) {
    if (type.strides[axis] == 0) bytes /= std::max(type.shape[axis].Estimate(), 1.0);
  }
  return bytes;
}

int InnermostAxis(const Type& type) {
  for (int axis = type.rank(); axis-- > 0;) {
    if (type.strides[axis] == 1 && type.shape[axis] != 1) return axis;
  }
  return -1;
}

// How many matrices an operand of `matmul` holds.
double MatricesOf(const Type& operand) {
  double count = 1;
  for (int axis = 0; axis < operand.rank() - 2; ++axis) count *= operand.shape[axis].Estimate();
  return count;
}

// Whether eager `matmul` takes the rows of a whole batch in one mm. With the single matrix on the
// left that takes transposed copies, so it does so only to spare a gradient for each of the batch.
bool Folds(const Type& a, const Type& b) {
  const auto is_weight = [](const Type& operand) {
    return operand.requires_grad && operand.rank() <= 3 && MatricesOf(operand) == 1;
  };
  const bool is_shallow = a.rank() <= 3 && b.rank() <= 3;
  return b.rank() <= 2 || (is_weight(a) && (a.rank() <= 2 || is_shallow)) ||
         (is_weight(b) && is_shallow);
}

// How many matrices the node multiplies in a bmm, if it does.
std::optional<double> BatchOf(const Graph& graph, NodeId node) {
  const MatmulForm* form = MatmulFormOf(graph, node);
  if (form == nullptr) return std::nullopt;
  const Type& result = graph.type(graph.result(node));
  if (form->rank == 3) return result.shape[0].Estimate();
  if (!form->broadcasts()) return std::nullopt;
  const Type &a = graph.type(graph.operand(node, 0)), &b = graph.type(graph.operand(node, 1));
  if (!a.is_tensor() || !b.is_tensor() || Folds(a, b)) return std::nullopt;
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
  for (const Type* operand : {&a, &b}) {
    const double own = MatricesOf(*operand);
    if (own == 0 || own >= *batch) continue;
    // One matrix is repeated by a stride of zero, but several are copied. The gradient is always
    // made at full size, and then summed.
    const int copies = (own > 1 ? 1 : 0) + (has_backward && operand->requires_grad ? 1 : 0);
    bytes += 2 * copies * operand->bytes() / own * *batch;
  }
  return bytes;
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

// Only what fits moves at the cache's rate, so one large call costs more than its parts would.
double MovingSeconds(double bytes, const Target& target) {
  const double cached = std::min(bytes, target.cache_bytes);
  return cached / target.cache_bytes_per_second + (bytes - cached) / target.memory_bytes_per_second;
}

// Those that lie evenly spaced in the result and in every operand.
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

double LoopSeconds(const Graph& graph, NodeId node, double flops, const Target& target) {
  if (OpWithData(graph, node) == nullptr) return 0;
  const Op& op = *graph[node].call->op;
  const Type &first = graph.type(graph.operand(node, 0)), &result = graph.type(graph.result(node));
  if (!first.is_tensor() || !result.is_tensor()) return 0;
  // An index, or a division of integers, is taken one element at a time.
  if (op.is(Trait::kGathers))
    return graph.type(graph.operand(node, 1)).numel().Estimate() * target.row_seconds;
  if (op.is(Trait::kChecksData) && !IsFloat(result.dtype))
    return result.numel().Estimate() * target.row_seconds;
  if (op.is(Trait::kPointwise))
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
  const bool copies = op.stride_use == StrideUse::kViewOrCopy || op.is(Trait::kCopy);
  if (axis < 0 || (!op.is(Trait::kReduction) && (!copies || first.is_contiguous()))) return 0;
  const double rows = first.numel().Estimate() / std::max(first.shape[axis].Estimate(), 1.0);
  // Adding along a row, and not across rows, ends each with a reduction inside one vector.
  const bool is_along =
      !copies && (result.shape.empty() || result.shape.back() != first.shape[axis]);
  return rows * target.row_seconds * (is_along ? 2 : 1);
}

Cost MeasureWork(const Graph& graph, NodeId node, const Target& target, bool allows_tf32,
                 bool has_backward) {
  Cost cost{.calls = 1};
  const auto touch = [&](ValueId value) {
    const Type& type = graph.type(value);
    cost.bytes += DistinctBytes(type);
    cost.flops = std::max(cost.flops, type.bytes() / ByteWidth(type.dtype));
  };
  const bool gathers = Is(graph, node, Trait::kGathers);
  std::ranges::for_each(graph.operands(node) | std::views::drop(gathers ? 1 : 0), touch);
  std::ranges::for_each(graph.results(node), touch);
  if (gathers) {
    touch(graph.result(node));
    const Type& source = graph.type(graph.operand(node, 0));
    if (source.is_tensor() && !source.is_contiguous())
      cost.bytes += kTrafficOfStridedCopy * source.bytes();
  }
  double rate = target.flops_per_second;
  if (const Op* op = OpWithData(graph, node); op != nullptr && op->flops) {
    // Under autocast the result has the dtype that the operands are cast to. cuDNN takes TF32
    // unasked.
    const ValueId typical =
        op->autocast == Autocast::kNone ? graph.operand(node, 0) : graph.result(node);
    rate = FlopsPerSecond(target, graph.type(typical).dtype,
                          allows_tf32 || op->is(Trait::kConvolution));
    try {
      cost.flops = op->flops(NodeCall(graph, node), graph.type(graph.result(node)));
      if (op->matmul && op->matmul->broadcasts())
        cost.bytes += HiddenBytesOfMatmul(graph, node, has_backward);
    } catch (const Undecided&) {
      cost.flops = 0;  // An operand's type is unknown.
    }
  }
  cost.work_seconds = MovingSeconds(cost.bytes, target) + cost.flops / rate;
  return cost;
}

}  // namespace graphopt
