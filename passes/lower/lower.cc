// Takes a graph from pre-grad to post-grad by breaking up composite ops.
//
//   before:  y = linear(x, w, b)
//   after:   t = permute(w, [1, 0])
//            y = addmm(b, x, t)
//
// Legal:    the op table gives each lowering, and the types must come out the same.
// Pays:     not by itself; it is the form that code generators take.
// Numerics: reassociating, since PyTorch may pick other kernels for the composite.
#include <algorithm>

#include "analysis/recorded_types.h"
#include "ops/geometry.h"
#include "rewrite/op_set.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

// Its lowering takes a call for each element.
bool HoldAsConstant(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  Args elements;
  graph[id].call->args.front().ForEachLeaf([&](const Arg& leaf) { elements.push_back(leaf); });
  const auto is_integer = [](const Arg& leaf) {
    return leaf.is<Size>() && leaf.get<Size>().is_constant();
  };
  const Type& type = graph.type(graph.result(id));
  if (elements.size() < 2 || type.dtype != DType::kInt64 ||
      !std::ranges::all_of(elements, is_integer))
    return false;
  rewriter.Replace(graph.result(id), ToArg(rewriter.AddConstant(type, std::move(elements))));
  return true;
}

// `contiguous` copies nothing once the axes that were out of order have a length of one.
bool MayShowThatItIsNoCopy(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  const Op& op = *graph[id].call->op;
  if (op.stride_use != StrideUse::kViewOrCopy || !op.is_no_op || op.is_no_op(NodeCall(graph, id)))
    return false;
  const ValueId result = graph.result(id);
  Storage& storage = rewriter.facts().storage();
  const bool stops_gradient =
      !graph[id].mode.grad && graph.type(graph.operand(id, 0)).requires_grad;
  return std::ranges::any_of(graph.type(result).shape, MayVanish) &&
         (storage.IsWritten(result) || storage.Escapes(result) || stops_gradient);
}

Outcome Lower(Rewriter& rewriter, NodeId id) {
  const Call* call = rewriter.graph()[id].call;
  if (call == nullptr || !call->op->lowering) return {};
  const Graph& graph = rewriter.graph();
  if (graph[id].has_recorded_types && OpName(graph, id) == "contiguous") {
    return Missed(kNotProvable, "its operand's strides are not known for sure");
  }
  if (OpName(graph, id) == "torch.tensor" && HoldAsConstant(rewriter, id))
    return Applied("constant");
  // Eager may fold a batch into a copy, where the lowering would save the operand itself.
  const auto is_overwritten = [&](ValueId operand) {
    Storage& storage = rewriter.facts().storage();
    return storage.IsWrittenAfter(operand, id) && !storage.IsExposed(operand);
  };
  if (call->op->matmul && call->op->matmul->broadcasts() &&
      graph.type(graph.result(id)).requires_grad) {
    for (const ValueId operand : graph.operands(id) | std::views::filter(is_overwritten)) {
      return Missed(kOperandWritten, "not lowered: the backward may need an operand that is {}",
                    rewriter.blame().Write(operand));
    }
  }
  if (MayShowThatItIsNoCopy(rewriter, id))
    return Missed(kNotProvable, "whether it copies depends on a size that may be 1");
  rewriter.ExpandNode(id, call->op->lowering);
  return Applied("lowering");
}

void LowerAll(PassContext& context) {
  const OpSet taken(context.settings());
  ForEachCall({[&](Rewriter& rewriter, NodeId id) {
    const bool stays = !taken.empty() && taken.Has(TargetOf(rewriter.graph()[id]));
    return stays ? Outcome() : Lower(rewriter, id);
  }})(context);
  // A copy that might have been a view is now known for what it is.
  for (Unit& unit : context.units()) {
    if (unit.edits > 0) ReviewUnreliableTypes(unit.graph, context.typer());
  }
}

}  // namespace

Pass MakeLower() {
  return {
      .name = "lower",
      .summary = "Breaks composite ops such as linear into ATen's core, ending the stage pre_grad",
      .numerics = Numerics::kReassociating,
      .run = LowerAll,
      .kind = Pass::Kind::kLowering,
      .needs_normal_form = true,
      .produces = Stage::kPostGrad};
}

}  // namespace graphopt
