#include "passes/decompose/decompose_cat.h"

#include <algorithm>

#include "passes/saved/pair_editor.h"

namespace graphopt {
namespace {

// The cat whose last axis is the columns of `rows`, if that is read through `rows` alone.
NodeId FindCat(const Graph& graph, ValueId rows) {
  ValueId joined = rows;
  const std::string_view name = OpName(graph, graph.producer(rows));
  if (name == "reshape" || name == "view") joined = graph.operand(graph.producer(rows), 0);
  const NodeId cat = graph.producer(joined);
  if (OpName(graph, cat) != "cat" || graph[cat].has_recorded_types || graph.num_operands(cat) < 2 ||
      (joined != rows && !graph.has_one_use(joined)))
    return {};
  const Type& type = graph.type(joined);
  const bool joins_columns = NodeCall(graph, cat).axis("dim") == type.rank() - 1;
  return joins_columns && type.shape.back() == graph.type(rows).shape.back() ? cat : NodeId();
}

bool IsTranspose(const Graph& graph, NodeId id) {
  return OpName(graph, id) == "permute" && NodeCall(graph, id).axes("dims") == std::vector{1, 0};
}

// Measured on a CPU, narrower pieces make the products slower by more than the cat takes.
bool IsMostlyCopying(const Type& weight, uint32_t pieces, const PassContext& context) {
  constexpr int64_t kPieceWidthPerColumn = 16;
  const Size &width = weight.shape[0], &columns = weight.shape[1];
  return context.IsAtMost(columns,
                          context.option_or("max_columns", context.target().narrow_columns)) &&
         context.IsAtMost(columns * kPieceWidthPerColumn * pieces, width);
}

// The left factor, if the node is a product of two matrices.
ValueId RowsOf(const Graph& graph, NodeId id) {
  const std::string_view name = OpName(graph, id);
  if (name != "addmm" && name != "mm") return {};
  return NodeCall(graph, id).operand(name == "addmm" ? "mat1" : "self");
}

// Stages the product `id` as a sum. A cat that `is_saved` is not shared with its pieces.
Outcome StageSum(Rewriter& rewriter, NodeId id, NodeId cat, bool is_saved) {
  const Graph& graph = rewriter.graph();
  const bool adds = OpName(graph, id) == "addmm";
  const Args args = rewriter.ArgumentsOf(id);
  const Invocation call(*graph[id].call->op, args, rewriter, graph[id].mode);
  const Arg& rows = call[adds ? "mat1" : "self"];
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
    Storage& storage = rewriter.facts().storage();
    if (is_saved ? storage.IsWrittenAfter(piece, cat) || !storage.InSameRegion(cat, id)
                 : !storage.CanShare(graph.result(cat), piece)) {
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
  return Applied("sum-of-products");
}

Outcome Decompose(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  const ValueId rows = RowsOf(graph, id);
  const NodeId cat = rows && graph.has_one_use(rows) ? FindCat(graph, rows) : NodeId();
  if (!cat) return {};
  const Outcome outcome = StageSum(rewriter, id, cat, /*is_saved=*/false);
  return outcome.applied ? rewriter.RefuseIfUnprofitable().value_or(outcome) : outcome;
}

// Stages the backward's products with `whole` as cats of products with `pieces`, which are its
// columns, or its rows if `is_transposed`. Says whether nothing else reads it.
bool StageGradients(Rewriter& backward, ValueId whole, bool is_transposed, const Args& pieces) {
  const Graph& graph = backward.graph();
  std::vector<Use> uses;
  for (const Graph::UseId use : graph.uses(whole)) uses.push_back(graph[use]);
  return std::ranges::all_of(uses, [&](const Use& use) {
    const NodeId id = use.user;
    if (IsTranspose(graph, id)) {
      return !IsTranspose(graph, graph.producer(whole)) &&
             StageGradients(backward, graph.result(id), !is_transposed, pieces);
    }
    if (OpName(graph, id) != "mm" || use.operand != (is_transposed ? 0 : 1)) return false;
    backward.InsertBefore(id);
    const Term other(backward, ToArg(graph.operand(id, 1 - use.operand)));
    Args products;
    for (const Arg& piece : pieces) {
      products.push_back(is_transposed ? Term(backward, piece).Transposed().Call("mm", other)
                                       : other.Call("mm", piece));
    }
    backward.ReplaceWithFresh(graph.result(id),
                              backward.Emit("cat", {Arg::List(products), is_transposed ? 0 : 1}));
    return true;
  });
}

// The backward of a training program gets the pieces in place of the cat.
Outcome DecomposeSaved(PairEditor& editor, const Link& link) {
  Rewriter& forward = editor.forward();
  const Graph& graph = forward.graph();
  const NodeId maker = graph.producer(link.sent);
  const bool is_transposed = IsTranspose(graph, maker) && graph.has_one_use(link.sent);
  const ValueId rows = is_transposed ? graph.operand(maker, 0) : link.sent;
  const NodeId cat = FindCat(graph, rows);
  if (!cat || graph.num_uses(graph.producer(rows)) != 2 || editor.MayChange(link)) return {};
  NodeId product;
  for (const Graph::UseId use : graph.uses(rows)) {
    if (RowsOf(graph, graph[use].user) == rows) product = graph[use].user;
  }
  if (!product) return {};
  forward.InsertBefore(product);
  const Outcome outcome = StageSum(forward, product, cat, /*is_saved=*/true);
  if (!outcome.applied) return outcome;

  // The caller may refill a tensor of theirs, and a view would keep all of its base.
  const auto needs_copy = [&](ValueId value) {
    return editor.IsHeldByCaller(value) || ViewedOperand(graph, graph.producer(value));
  };
  Args pieces;
  for (const ValueId value : graph.operands(cat)) {
    Term piece(forward, ToArg(value));
    if (needs_copy(value)) piece = piece.Call("clone", Arg::MemoryFormat("contiguous_format"));
    pieces.push_back(
        editor.Save(piece.Reshape({graph.type(rows).shape[0], piece.type().shape.back()})));
  }
  if (!StageGradients(editor.backward(), link.received, is_transposed, pieces)) return {};
  PassContext& context = forward.context();
  if (context.referee().Judge(context.pass().name, graph, product) == Ruling::kAlways)
    return outcome;
  if (std::ranges::all_of(graph.operands(cat), needs_copy))
    return Missed("unprofitable", "the backward would need a copy of every piece");
  Trade trade = forward.Estimate();
  const Trade later = editor.backward().Estimate();
  trade.added += later.added;
  trade.removed += later.removed;
  trade.removed += EstimateCost(graph, cat, context.target(), context.runtime());
  return trade.pays() ? outcome : Missed("unprofitable", "{}", trade.ToString());
}

void DecomposeAll(PassContext& context) {
  ForEachCall({Decompose})(context);
  if (!context.module().backward) return;
  PairEditor editor(context);
  bool has_changed = false;
  for (const Link& link : editor.Links()) {
    if (context.module().graph.is_erased(context.module().graph.producer(link.sent))) continue;
    has_changed |= editor.Try(link.sent, [&] {
      Outcome outcome = DecomposeSaved(editor, link);
      if (outcome.applied) editor.FollowReplacements();
      return outcome;
    });
  }
  if (has_changed) editor.Finish();
}

}  // namespace

Pass MakeDecomposeCat() {
  return {.name = "decompose_cat",
          .summary = "Turns a linear of a cat into a sum of linears",
          .numerics = Numerics::kReassociating,
          .options = {OptionByTarget("max_columns", &Target::narrow_columns,
                                     "A wider result is left alone"),
                      UndecidedOption()},
          .run = DecomposeAll,
          .needs_normal_form = true};
}

}  // namespace graphopt
