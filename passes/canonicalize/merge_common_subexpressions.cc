// Computes equal calls once.
//
//   before:  a = cat([s, u], 1)        after:  a = cat([s, u], 1)
//            b = cat([s, u], 1)                y = add(a, a)
//            y = add(a, b)
//
// Legal:    the op has no effects, no operand is written after the first call, neither result is
//           written, and they do not both reach the caller.
// Pays:     one call fewer.
// Numerics: bit-exact; gradients may be summed in another order.
#include <absl/container/flat_hash_set.h>

#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

constexpr Reason kBothReturned{
    "both-returned", "The caller gets the results of both equal calls.",
    "If the caller never writes to them, compute it once and return that twice."};

// Hashes and compares nodes by what they compute. A visited node's operands no longer change.
struct Expression {
  const Graph& graph;

  size_t operator()(NodeId id) const {
    size_t hash = absl::HashOf(graph[id].call);
    for (const ValueId operand : graph.operands(id)) hash = absl::HashOf(hash, operand);
    return hash;
  }
  bool operator()(NodeId a, NodeId b) const {
    return graph[a].call == graph[b].call && graph[a].mode == graph[b].mode &&
           graph.num_results(a) == graph.num_results(b) &&
           std::ranges::equal(graph.operands(a), graph.operands(b));
  }
};

Outcome Merge(Rewriter& rewriter, NodeId first, NodeId repeat) {
  const Graph& graph = rewriter.graph();
  Storage& storage = rewriter.facts().storage();
  const auto refuse = [&](Outcome refusal) {
    refusal.message = fmt::format("not merged with the equal call at {}: {}",
                                  rewriter.blame().Where(first), refusal.message);
    return refusal;
  };
  if (std::optional<Outcome> refusal = rewriter.WhyNotMove(first, repeat))
    return refuse(*std::move(refusal));
  const bool is_view = !EffectsOf(graph, first).aliases.empty() &&
                       graph[first].call->op->stride_use != StrideUse::kViewOrCopy;
  Args results;
  for (uint32_t i = 0; i < graph.num_results(first); ++i) {
    const ValueId a = graph.result(first, i), b = graph.result(repeat, i);
    if (storage.IsWrittenAfter(b, repeat))
      return refuse(Missed(kResultWritten, "one result is {}", rewriter.blame().Write(b)));
    if (is_view ? storage.IsReturned(a) && storage.IsReturned(b)
                : storage.Escapes(a) && storage.Escapes(b)) {
      return refuse(
          Missed(kBothReturned, "the caller gets both results, which must stay separate"));
    }
    if (storage.WouldSaveCallers(a, b) || storage.WouldSaveCallers(b, a)) {
      return refuse(Missed(kCopyObservable,
                           "autograd may save one result, and the caller may write to the other"));
    }
    if (graph.type(a).requires_grad && !rewriter.context().option<bool>("across_results") &&
        rewriter.facts().gradient_paths()[a] != rewriter.facts().gradient_paths()[b]) {
      return refuse(
          Missed(kGradientPathsDiffer,
                 "the two feed different results, each of which may get a backward of its own"));
    }
    results.push_back(ToArg(a));
  }
  rewriter.ReplaceNode(repeat, Arg::List(results));
  rewriter.MergeOrigins();
  return Applied("repeat");
}

class Merger {
 public:
  Merger(PassContext& context, Unit& unit)
      : graph_(unit.graph), rewriter_(context, unit), seen_(0, {graph_}, {graph_}) {}

  void Run() {
    rewriter_.Sweep([this](NodeId id) { Visit(id); });
  }

 private:
  // A call that has a value to itself has no equal, which keeps most calls out of the table.
  bool MayRepeat(NodeId id) const {
    return graph_[id].call != nullptr && graph_.num_results(id) > 0 &&
           std::ranges::none_of(graph_.operands(id),
                                [this](ValueId operand) { return graph_.has_one_use(operand); });
  }

  void Visit(NodeId id) {
    if (!MayRepeat(id)) return;
    const auto [entry, is_new] = seen_.insert(id);
    if (is_new || !EffectsOf(graph_, id).is_pure()) return;
    const NodeId first = *entry;
    std::vector<NodeId> sole_users;
    for (const ValueId result : graph_.results(first)) {
      if (graph_.has_one_use(result)) sole_users.push_back(graph_[*graph_.uses(result)].user);
    }
    const auto merge = [&] { return Merge(rewriter_, first, id); };
    if (graph_.is_erased(first) || !rewriter_.Try(rewriter_.context().pass(), id, merge)) {
      // Later calls have the better chance with the nearer one.
      seen_.erase(entry);
      seen_.insert(id);
      return;
    }
    for (const NodeId user : sole_users) {
      if (!graph_.is_erased(user) && graph_.Precedes(user, id) && MayRepeat(user))
        seen_.insert(user);
    }
  }

  const Graph& graph_;
  Rewriter rewriter_;
  absl::flat_hash_set<NodeId, Expression, Expression> seen_;
};

void MergeAll(PassContext& context) {
  for (Unit& unit : context.units()) Merger(context, unit).Run();
}

}  // namespace

Pass MakeMergeCommonSubexpressions() {
  return {.name = "merge_common_subexpressions",
          .summary = "Computes equal calls once",
          .options = {{"across_results", true,
                       "Merge calls that feed different results, which then need one backward"}},
          .reasons = {kBothReturned},
          .run = MergeAll,
          .needs_normal_form = true,
          .removes_calls = true};
}

}  // namespace graphopt
