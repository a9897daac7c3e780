#include "passes/batch/dropout_masks.h"

#include <algorithm>

#include "ops/op_table.h"

namespace graphopt {
namespace {

// Either way the masks lie one after another, each in row-major order, and so are the same.
Args DrawMasks(Rewriter& rewriter, const Dropouts& dropouts) {
  const Graph& graph = rewriter.graph();
  const NodeCall first(graph, dropouts.front());
  const Type& type = MaskTypeOf(graph, dropouts.front());
  const auto draw = [&](const Shape& shape) {
    const Arg ones = rewriter.Emit("ones", {Arg::List(shape), type.dtype, /*layout=*/Arg(),
                                            Named{Named::Kind::kDevice, type.device}});
    return rewriter.Emit("dropout", {ones, first["p"], true});
  };
  const auto shape_of = [&](NodeId id) { return MaskTypeOf(graph, id).shape; };
  Shape shape = type.shape;
  if (dropouts.size() == 1) return {draw(shape)};
  if (std::ranges::all_of(dropouts, [&](NodeId id) { return shape_of(id) == shape; })) {
    shape.insert(shape.begin(), std::ssize(dropouts));
    return rewriter.Emit("unbind.int", {draw(shape), 0}).items();
  }
  Shape lengths;
  Size total;
  for (const NodeId id : dropouts) total += lengths.emplace_back(Product(shape_of(id)));
  Args masks = rewriter.Emit("split_with_sizes", {draw({total}), Arg::List(lengths), 0}).items();
  for (size_t i = 0; i < masks.size(); ++i)
    masks[i] = rewriter.Reshape(masks[i], shape_of(dropouts[i]));
  return masks;
}

Arg ApplyMask(Rewriter& rewriter, NodeId id, const Arg& mask) {
  const Graph& graph = rewriter.graph();
  const Type& type = MaskTypeOf(graph, id);
  const bool is_in_place = OpName(graph, id) == "dropout_";
  std::string_view name = is_in_place ? "mul_.Tensor" : "mul.Tensor";
  Args args = {ToArg(rewriter.Current(graph.operand(id, 0))), mask};
  // A GPU's fused dropout scales in float32, whereas a mask of 16 bits holds the scale rounded.
  if (type.device != "cpu" && ByteWidth(type.dtype) < 4 && !is_in_place) {
    const double kept = 1 - NodeCall(graph, id).number("p");
    name = "native_dropout_backward";
    args = {args[0], rewriter.Emit("ne.Scalar", {mask, 0}), kept == 0 ? 0 : 1 / kept};
  }
  const Op& op = rewriter.ops()[name];
  return graph[id].has_recorded_types ? rewriter.EmitWithType(op, args, type)
                                      : rewriter.Emit(op, args);
}

}  // namespace

// One that was inlined from a Function is out of sight in the graph with gradients.
bool IsDrawingDropout(const Graph& graph, NodeId id) {
  const std::string_view name = OpName(graph, id);
  return (name == "dropout" || name == "dropout_") && EffectsOf(graph, id).random &&
         graph[id].label.meta.find("\"inlined_from_function\"") == std::string_view::npos;
}

bool CanBecomeProduct(const Graph& graph, NodeId id, const InputSymbols& symbols) {
  const Type& type = MaskTypeOf(graph, id);
  const auto can_compute = [&](const Size& size) { return symbols.CanCompute(size); };
  if (graph.num_operands(id) > 1 || !type.is_tensor() || !IsFloat(type.dtype) ||
      !std::ranges::all_of(type.shape, can_compute))
    return false;
  // PyTorch hands an empty operand back as it is, so that keeps its gradient under no_grad.
  const bool may_hand_back = graph.type(graph.operand(id, 0)).requires_grad &&
                             !graph[id].mode.grad && !SurelyLessEqual(1, type.numel());
  const bool is_mask = OpName(graph, graph.producer(graph.operand(id, 0))) == "ones";
  return type.numel() != 0 && !may_hand_back && !is_mask;
}

void DrawMasksApart(Rewriter& rewriter, const Dropouts& dropouts) {
  const Args masks = DrawMasks(rewriter, dropouts);
  for (size_t i = 0; i < dropouts.size(); ++i) {
    const NodeId id = dropouts[i];
    rewriter.InsertBefore(id);
    rewriter.Replace(rewriter.graph().result(id), ApplyMask(rewriter, id, masks[i]));
    rewriter.Remove(id);
  }
}

}  // namespace graphopt
