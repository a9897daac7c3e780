// Turns a matmul with a concatenation into a sum of matmuls, which spares the copy.
//
//   before:  x = cat([a, b], -1)        after:  u, v = split(w, [3, 5], 1)
//            y = linear(x, w, bias)             y = addmm(addmm(bias, a, u.T), b, v.T)
//
// It takes the `addmm` or `mm` that a linear lowers to. Where a training program saves the cat for
// the weight's gradient, it saves the parts instead, or copies of those that are the caller's.
//
// Legal:    in 32 bits or more, since 16-bit partial sums would be rounded. The parts have the
//           cat's dtype, and nobody writes to them later.
// Pays:     if the parts are few and wide, and the result is narrow: each matmul copies that.
// Numerics: reassociating.
#include <algorithm>

#include "rewrite/pair_editor.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

constexpr Reason kNarrowSums{"narrow-sums", "A sum of matmuls would round each to 16 bits.",
                             "Run this layer in float32, or leave the cat."};

// The cat whose last axis is the columns of `rows`, if that is read through `rows` alone.
NodeId FindCat(const Graph& graph, ValueId rows) {
  ValueId concatenated = rows;
  const std::string_view name = OpName(graph, graph.producer(rows));
  if (name == "reshape" || name == "view") concatenated = graph.operand(graph.producer(rows), 0);
  const NodeId cat = graph.producer(concatenated);
  if (OpName(graph, cat) != "cat" || graph[cat].has_recorded_types || graph.num_operands(cat) < 2 ||
      (concatenated != rows && !graph.has_one_use(concatenated)))
    return {};
  const Type& type = graph.type(concatenated);
  const bool is_along_columns = NodeCall(graph, cat).axis("dim") == type.rank() - 1;
  return is_along_columns && type.shape.back() == graph.type(rows).shape.back() ? cat : NodeId();
}

bool IsTranspose(const Graph& graph, NodeId id) {
  return OpName(graph, id) == "permute" && NodeCall(graph, id).axes("dims") == std::vector{1, 0};
}

// Measured on a CPU, narrower parts make the matmuls slower by more than the cat takes.
bool IsMostlyCopying(const Type& weight, uint32_t parts, const PassContext& context) {
  constexpr int64_t kPartWidthPerColumn = 16;
  const Size &width = weight.shape[0], &columns = weight.shape[1];
  return context.IsAtMost(columns,
                          context.option_or("max_columns", context.target().narrow_columns)) &&
         context.IsAtMost(columns * kPartWidthPerColumn * parts, width);
}

// The left operand, if the node is a matmul of two matrices.
ValueId RowsOf(const Graph& graph, NodeId id) {
  const MatmulForm* form = MatmulFormOf(graph, id);
  return form != nullptr && form->rank == 2 ? NodeCall(graph, id).operand(form->left) : ValueId();
}

// Stages the matmul `id` as a sum. A cat that `is_saved` is not shared with its parts.
Outcome StageSum(Rewriter& rewriter, NodeId id, NodeId cat, bool is_saved) {
  const Graph& graph = rewriter.graph();

  const Args args = rewriter.ArgumentsOf(id);
  const Invocation call(*graph[id].call->op, args, rewriter, graph[id].mode);
  const bool adds = call.has("beta");
  const Arg& rows = call[call.op().matmul->left];
  const Type& type = rewriter.tensor(rows);
  PassContext& context = rewriter.context();
  const Policy policy = context.policies().Judge(context.pass().name, graph, id);
  if (policy == Policy::kNever) return TunedOff();
  if (policy == Policy::kEstimate &&
      !IsMostlyCopying(call.tensor("mat2"), graph.num_operands(cat), context)) {
    return Missed(
        kUnprofitable,
        "the parts are narrow or the result is wide, so the cat is a small part of the time");
  }
  if (call.mode().autocast || ByteWidth(type.dtype) < 4) {
    return Missed(kNarrowSums, "each partial sum would be rounded to 16 bits");
  }
  if (graph[cat].mode != call.mode() || graph[graph.producer(ToValue(rows))].mode != call.mode()) {
    return Missed(kStopsGradient, "the cat runs in another mode");
  }
  Shape widths;
  for (const ValueId part : graph.operands(cat)) {
    if (graph.type(part).dtype != type.dtype ||
        graph.type(part).rank() != graph.type(graph.result(cat)).rank()) {
      return Missed(kTypeChanges, "the cat converts or skips {}", ToString(graph.type(part)));
    }
    Storage& storage = rewriter.facts().storage();
    if (is_saved ? storage.IsWrittenAfter(part, cat) || !storage.InSameRegion(cat, id)
                 : !storage.CanShare(graph.result(cat), part)) {
      return Missed(kCopyObservable, "the cat stays: {}",
                    rewriter.blame().Sharing(graph.result(cat), part));
    }
    widths.push_back(graph.type(part).shape.back());
  }

  const Args operands =
      rewriter.Emit("split_with_sizes", {call["mat2"], Arg::List(widths), 0}).items();
  Arg sum = adds ? call["self"] : Arg();
  for (uint32_t i = 0; i < widths.size(); ++i) {
    const Arg part = rewriter.Reshape(ToArg(graph.operand(cat, i)), {type.shape[0], widths[i]});
    sum = sum.is_none()
              ? rewriter.Emit("mm", {part, operands[i]})
              : rewriter.Emit("addmm", {sum, part, operands[i], adds && i == 0 ? call["beta"] : 1,
                                        adds ? call["alpha"] : 1});
  }
  rewriter.Replace(graph.result(id), sum);
  return Applied("sum-of-matmuls");
}

Outcome Decompose(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  const ValueId rows = RowsOf(graph, id);
  const NodeId cat = rows && graph.has_one_use(rows) ? FindCat(graph, rows) : NodeId();
  if (!cat) return {};
  const Outcome outcome = StageSum(rewriter, id, cat, /*is_saved=*/false);
  return outcome.applied ? rewriter.RefuseIfUnprofitable().value_or(outcome) : outcome;
}

// Stages the backward's matmuls with `whole` as cats of matmuls with `parts`, which are its
// columns, or its rows if `is_transposed`. Says whether nothing else reads it.
bool StageGradients(Rewriter& backward, ValueId whole, bool is_transposed, const Args& parts) {
  const Graph& graph = backward.graph();
  std::vector<Use> uses;
  for (const Graph::UseId use : graph.uses(whole)) uses.push_back(graph[use]);
  return std::ranges::all_of(uses, [&](const Use& use) {
    const NodeId id = use.user;
    if (IsTranspose(graph, id)) {
      return !IsTranspose(graph, graph.producer(whole)) &&
             StageGradients(backward, graph.result(id), !is_transposed, parts);
    }
    if (OpName(graph, id) != "mm" || use.operand != (is_transposed ? 0 : 1)) return false;
    backward.InsertBefore(id);
    const Term other(backward, ToArg(graph.operand(id, 1 - use.operand)));
    Args matmuls;
    for (const Arg& part : parts) {
      matmuls.push_back(is_transposed ? Term(backward, part).Transposed().Call("mm", other)
                                      : other.Call("mm", part));
    }
    backward.Replace(graph.result(id),
                     backward.Emit("cat", {Arg::List(matmuls), is_transposed ? 0 : 1}));
    return true;
  });
}

// The backward of a training program gets the parts in place of the cat.
Outcome DecomposeSaved(PairEditor& editor, const Link& link) {
  Rewriter& forward = editor.forward();
  const Graph& graph = forward.graph();
  const NodeId maker = graph.producer(link.sent);
  const bool is_transposed = IsTranspose(graph, maker) && graph.has_one_use(link.sent);
  const ValueId rows = is_transposed ? graph.operand(maker, 0) : link.sent;
  const NodeId cat = FindCat(graph, rows);
  if (!cat || graph.num_uses(graph.producer(rows)) != 2 || editor.MayChange(link)) return {};
  NodeId matmul;
  for (const Graph::UseId use : graph.uses(rows)) {
    if (RowsOf(graph, graph[use].user) == rows) matmul = graph[use].user;
  }
  if (!matmul) return {};
  forward.InsertBefore(matmul);
  const Outcome outcome = StageSum(forward, matmul, cat, /*is_saved=*/true);
  if (!outcome.applied) return outcome;

  // The caller may refill a tensor of theirs, and a view would keep all of its base.
  const auto needs_copy = [&](ValueId value) {
    return editor.IsHeldByCaller(value) || ViewedOperand(graph, graph.producer(value));
  };
  Args parts;
  for (const ValueId value : graph.operands(cat)) {
    Term part(forward, ToArg(value));
    if (needs_copy(value)) part = part.Call("clone", Arg::MemoryFormat("contiguous_format"));
    parts.push_back(
        editor.Save(part.Reshape({graph.type(rows).shape[0], part.type().shape.back()})));
  }
  if (!StageGradients(editor.backward(), link.received, is_transposed, parts)) return {};
  PassContext& context = forward.context();
  if (context.policies().Judge(context.pass().name, graph, matmul) == Policy::kAlways)
    return outcome;
  if (std::ranges::all_of(graph.operands(cat), needs_copy))
    return Missed(kUnprofitable, "the backward would need a copy of every part");
  CostChange change = forward.Estimate();
  const CostChange later = editor.backward().Estimate();
  change.added += later.added;
  change.removed += later.removed;
  change.removed += context.backend().Price(graph, cat);
  return change.pays() ? outcome : Missed(kUnprofitable, "{}", change.ToString());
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
          .reasons = {kNarrowSums},
          .run = DecomposeAll,
          .needs_normal_form = true};
}

}  // namespace graphopt
