#include "passes/cleanup/merge_common_subexpressions.h"

#include <absl/container/flat_hash_set.h>

#include "pass/rewriter.h"

namespace graphopt {
namespace {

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
  const auto refuse = [&](std::string_view code, const std::string& reason) {
    return Missed(code, "not merged with the equal call at {}: {}", rewriter.blame().Where(first),
                  reason);
  };
  for (const ValueId operand : graph.operands(first)) {
    if (storage.IsWrittenAfter(operand, first))
      return refuse("operand-written", "an operand is " + rewriter.blame().Write(operand));
  }
  if (!storage.InSameRegion(first, repeat)) {
    return refuse("operand-written", "an operand is " + rewriter.blame().Barrier(first, repeat));
  }
  const bool is_view = !EffectsOf(graph, first).aliases.empty() &&
                       graph[first].call->op->stride_use != StrideUse::kViewOrCopy;
  Args results;
  for (uint32_t i = 0; i < graph.num_results(first); ++i) {
    const ValueId a = graph.result(first, i), b = graph.result(repeat, i);
    if (storage.IsWrittenAfter(a, first) || storage.IsWrittenAfter(b, repeat)) {
      return refuse(
          "result-written",
          "one result is " + rewriter.blame().Write(storage.IsWrittenAfter(a, first) ? a : b));
    }
    if (is_view ? storage.IsReturned(a) && storage.IsReturned(b)
                : storage.Escapes(a) && storage.Escapes(b)) {
      return refuse("both-returned", "the caller gets both results, which must stay separate");
    }
    if (storage.WouldSaveCallers(a, b) || storage.WouldSaveCallers(b, a)) {
      return refuse("copy-observable",
                    "autograd may save one result, and the caller may write to the other");
    }
    if (graph.type(a).requires_grad && !rewriter.context().option<bool>("across_results") &&
        rewriter.facts().gradient_paths()[a] != rewriter.facts().gradient_paths()[b]) {
      return refuse("gradient-paths-differ",
                    "the two feed different results, each of which may get a backward of its own");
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
          .run = MergeAll,
          .needs_normal_form = true,
          .removes_calls = true};
}

}  // namespace graphopt
