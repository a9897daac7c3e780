#include "passes/decompose/decompose_cat.h"

#include <algorithm>

#include "pass/rewriter.h"

namespace graphopt {
namespace {

// The cat whose last axis is the columns of `rows`, if nothing else reads it.
NodeId FindCat(const Graph& graph, ValueId rows) {
  ValueId joined = rows;
  if (OpName(graph, graph.producer(rows)) == "reshape")
    joined = graph.operand(graph.producer(rows), 0);
  const NodeId cat = graph.producer(joined);
  if (OpName(graph, cat) != "cat" || graph[cat].has_recorded_types || !graph.has_one_use(rows) ||
      !graph.has_one_use(joined))
    return {};
  const Type& type = graph.type(joined);
  const bool joins_columns = NodeCall(graph, cat).axis("dim") == type.rank() - 1;
  return joins_columns && type.shape.back() == graph.type(rows).shape.back() ? cat : NodeId();
}

// Measured on a CPU, narrower pieces make the products slower by more than the cat takes.
bool IsMostlyCopying(const Type& weight, uint32_t pieces, const PassContext& context) {
  constexpr int64_t kPieceWidthPerColumn = 16;
  const Size &width = weight.shape[0], &columns = weight.shape[1];
  return context.IsAtMost(columns,
                          context.option_or("max_columns", context.target().narrow_columns)) &&
         context.IsAtMost(columns * kPieceWidthPerColumn * pieces, width);
}

Outcome Decompose(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  const bool adds = OpName(graph, id) == "addmm";
  if (!adds && OpName(graph, id) != "mm") return {};
  const Args args = rewriter.ArgumentsOf(id);
  const Invocation call(*graph[id].call->op, args, rewriter, graph[id].mode);
  const Arg& rows = call[adds ? "mat1" : "self"];
  const NodeId cat = FindCat(graph, ToValue(rows));
  if (!cat || graph.num_operands(cat) < 2) return {};

  const Type& type = rewriter.tensor(rows);
  PassContext& context = rewriter.context();
  const Ruling ruling = context.referee().Judge(context.pass().name, graph, id);
  if (ruling == Ruling::kNever) return TunedOff();
  if (ruling == Ruling::kEstimate &&
      !IsMostlyCopying(call.tensor("mat2"), graph.num_operands(cat), context)) {
    return Missed(
        "unprofitable",
        "the pieces are narrow or the result is wide, so the cat is a small part of the time");
  }
  if (call.mode().autocast || ByteWidth(type.dtype) < 4) {
    return Missed("narrow-sums", "each partial sum would be rounded to 16 bits");
  }
  if (graph[cat].mode != call.mode() || graph[graph.producer(ToValue(rows))].mode != call.mode()) {
    return Missed("stops-gradient", "the cat runs in another mode");
  }
  Shape widths;
  for (const ValueId piece : graph.operands(cat)) {
    if (graph.type(piece).dtype != type.dtype ||
        graph.type(piece).rank() != graph.type(graph.result(cat)).rank()) {
      return Missed("type-changes", "the cat converts or skips {}", ToString(graph.type(piece)));
    }
    if (!rewriter.facts().storage().CanShare(graph.result(cat), piece)) {
      return Missed("copy-observable", "the cat stays: {}",
                    rewriter.blame().Sharing(graph.result(cat), piece));
    }
    widths.push_back(graph.type(piece).shape.back());
  }

  const Args factors =
      rewriter.Emit("split_with_sizes", {call["mat2"], Arg::List(widths), 0}).items();
  Arg sum = adds ? call["self"] : Arg();
  for (uint32_t i = 0; i < widths.size(); ++i) {
    const Arg piece = rewriter.Reshape(ToArg(graph.operand(cat, i)), {type.shape[0], widths[i]});
    sum = sum.is_none()
              ? rewriter.Emit("mm", {piece, factors[i]})
              : rewriter.Emit("addmm", {sum, piece, factors[i], adds && i == 0 ? call["beta"] : 1,
                                        adds ? call["alpha"] : 1});
  }
  rewriter.ReplaceWithFresh(graph.result(id), sum);
  return rewriter.RefuseIfUnprofitable().value_or(Applied("sum-of-products"));
}

}  // namespace

Pass MakeDecomposeCat() {
  return {.name = "decompose_cat",
          .summary = "Turns a linear of a cat into a sum of linears",
          .numerics = Numerics::kReassociating,
          .options = {OptionByTarget("max_columns", &Target::narrow_columns,
                                     "A wider result is left alone"),
                      UndecidedOption()},
          .run = ForEachCall({Decompose}),
          .needs_normal_form = true};
}

}  // namespace graphopt
