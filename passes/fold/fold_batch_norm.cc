// Moves a batch norm that uses its running statistics into the convolution or linear before it.
//
//   before:  h = conv2d(x, w, b)                  after:  s = gain / sqrt(var + eps)
//            y = batch_norm(h, gain, shift, ...)          y = conv2d(x, w * s, (b - mean) * s +
//            shift)
//
// Legal:    nothing else reads the layer's result, whose features are the norm's channels.
// Pays:     where the new weights are computed once, so all of them must be frozen.
// Numerics: reassociating.
#include "analysis/node_call.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

constexpr Reason kNormStays{
    "norm-stays", "A batch norm uses the batch's statistics, or no frozen layer can absorb it.",
    "Call eval() before capturing. Only the norm may read the convolution or linear before it."};

// Which of a layer's parameters make its features.
struct Layer {
  std::string_view weight, bias;
  int feature_axis = 0;  // Of the weight.
  Size groups = 1;       // That split its other axis, if the features are not its first.
};

std::optional<Layer> AsLayer(const Graph& graph, NodeId id) {
  if (graph[id].call == nullptr || graph.num_results(id) != 1) return std::nullopt;
  const NodeCall call(graph, id);
  const Op& op = call.op();
  const int rank = graph.type(graph.result(id)).rank();
  if (op.is(Trait::kConvolution) && op.schema.Find("bias") >= 0 &&
      call.tensor("weight").rank() == rank) {
    return call.flag("transposed") ? Layer{"weight", "bias", 1, call.size("groups")}
                                   : Layer{"weight", "bias"};
  }
  if (!op.matmul || rank != 2 || call.tensor(op.matmul->right).rank() != 2) return std::nullopt;
  if (op.matmul->transposes_right) return Layer{"weight", "bias"};
  if (!call.has("beta")) return Layer{op.matmul->right, "", 1};
  return call["beta"] == Arg(1) ? std::optional(Layer{op.matmul->right, "self", 1}) : std::nullopt;
}

bool IsBatchNorm(const Graph& graph, NodeId id) {
  const std::string_view name = OpName(graph, id);
  return name == "batch_norm" || name == "native_batch_norm" ||
         name == "_native_batch_norm_legit" || name == "_native_batch_norm_legit_no_training";
}

Term ScaleFeatures(const Term& weight, const Layer& layer, const Term& scale) {
  const Shape shape = weight.type().shape;
  Shape spread(shape.size(), 1);
  spread[layer.feature_axis] = shape[layer.feature_axis];
  if (layer.groups == 1) return weight * scale.Reshape(spread);
  Shape grouped = shape;
  grouped.front() = FloorDiv(shape.front(), layer.groups);
  grouped.insert(grouped.begin(), layer.groups);
  spread.insert(spread.begin(), layer.groups);
  return (weight.Reshape(grouped) * scale.Reshape(spread)).Reshape(shape);
}

Arg EmitFolded(Rewriter& rewriter, NodeId layer_id, const Layer& layer, NodeId norm_id) {
  const Graph& graph = rewriter.graph();
  const Op& op = *graph[layer_id].call->op;
  const Args norm_args = rewriter.ArgumentsOf(norm_id);
  const Invocation norm(*graph[norm_id].call->op, norm_args, rewriter, {});
  const DType dtype = norm.input().dtype;
  const auto wide = [&](const Arg& x) {
    return Term(rewriter, x).Cast(std::max(dtype, DType::kFloat32));
  };
  Term scale = (wide(norm["running_var"]) + norm["eps"]).Call("rsqrt");
  if (norm.has("weight")) scale = scale * wide(norm["weight"]);

  Args args = rewriter.ArgumentsOf(layer_id);
  Arg& weight = args[op.schema.Find(layer.weight)];
  weight = ScaleFeatures(wide(weight), layer, scale).Cast(dtype);
  Arg absent;
  Arg& bias = layer.bias.empty() ? absent : args[op.schema.Find(layer.bias)];
  const Term mean = wide(norm["running_mean"]);
  Term shift = (bias.is_none() ? -mean : wide(bias) - mean) * scale;
  if (norm.has("bias")) shift = shift + wide(norm["bias"]);
  bias = shift.Cast(dtype);
  return layer.bias.empty() ? rewriter.Emit("addmm", {bias, args[0], args[1]})
                            : rewriter.Emit(op, args);
}

// Whether all that `id` reads, but for its input, is constant.
bool HasFrozenWeights(Rewriter& rewriter, NodeId id, uint32_t input) {
  const Graph& graph = rewriter.graph();
  for (uint32_t i = 0; i < graph.num_operands(id); ++i) {
    if (i != input && !rewriter.facts().constants()[graph.producer(graph.operand(id, i))])
      return false;
  }
  return true;
}

Outcome FoldBatchNorm(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  // A pair's types no longer say which weights are trained.
  if (!IsBatchNorm(graph, id) || rewriter.context().module().backward) return {};
  const NodeCall norm(graph, id);
  if (norm.flag("training")) return Missed(kNormStays, "it normalizes by the batch's statistics");
  const NodeId before = graph.producer(norm.operand("input"));
  const std::optional<Layer> layer = AsLayer(graph, before);
  if (!layer) return Missed(kNormStays, "no convolution or linear makes its channels");
  if (graph.num_uses(before) != 1)
    return Missed(kNormStays, "another call reads the layer's result too");
  if (graph[id].mode.autocast) return Missed(kNormStays, "it runs under autocast");
  if (!(norm.number("eps") > 0))
    return Missed(kNormStays, "without eps, its scale may be infinite");
  for (const ValueId statistic : graph.results(id) | std::views::drop(1)) {
    if (graph.has_uses(statistic)) return Missed(kNormStays, "its statistics are read");
  }
  if (!HasFrozenWeights(rewriter, id, 0) ||
      !HasFrozenWeights(rewriter, before, layer->bias == "self" ? 1 : 0))
    return Missed(kNormStays, "a weight is trained, written, or an input");
  rewriter.RelyOn(before);
  const ValueId result = graph.result(id);
  rewriter.Replace(result, EmitFolded(rewriter, before, *layer, id));
  rewriter.Remove(id);
  return Applied("into-layer");
}

}  // namespace

Pass MakeFoldBatchNorm() {
  return {.name = "fold_batch_norm",
          .summary = "Moves a batch norm into the weights of the convolution or linear before it",
          .numerics = Numerics::kReassociating,
          .reasons = {kNormStays},
          .run = ForEachCall({FoldBatchNorm}),
          .is_opt_in = true,
          .needs_normal_form = true};
}

}  // namespace graphopt
