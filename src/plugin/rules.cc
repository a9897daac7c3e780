// The table's functions that change a graph. They check what a built-in rule is trusted with.
#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>

#include <algorithm>

#include "plugin/session.h"

namespace graphopt::host {
namespace {

// What a rule has read of another call is computed again at its own, and must be the same there.
std::optional<Outcome> RefuseToMove(Rewriter& rewriter, NodeId root, NodeId other) {
  const Graph& graph = rewriter.graph();
  Storage& storage = rewriter.facts().storage();
  Blame blame = rewriter.blame();
  const auto [first, last] =
      std::minmax(root, other, [&](NodeId a, NodeId b) { return graph.Precedes(a, b); });
  const auto refuse = [&](std::string_view code, const std::string& reason) {
    return Missed(code, "it relies on the call at {}, but {}", blame.Where(other), reason);
  };
  if (graph[root].mode != graph[other].mode)
    return refuse("not-provable", "that runs under another grad mode or autocast");
  for (const ValueId operand : graph.operands(other)) {
    if (storage.IsWrittenAfter(operand, first))
      return refuse("operand-written", "an operand of that is " + blame.Write(operand));
  }
  for (const ValueId result : graph.results(other)) {
    if (other == first && storage.IsWrittenAfter(result, other))
      return refuse("result-written", "its result is " + blame.Write(result));
  }
  if (storage.InSameRegion(first, last)) return std::nullopt;
  return refuse("operand-written", "an operand of that is " + blame.Barrier(first, last));
}

Outcome Attempt(Session& session, const GraphoptCallback& rule, NodeId root) {
  RuleAttempt attempt{root};
  session.attempt = &attempt;
  session.builder = session.rewriter;
  const absl::Cleanup leave = [&] {
    session.attempt = nullptr;
    session.builder = nullptr;
  };
  session.Run(rule, root.index);
  if (!attempt.outcome.applied) return attempt.outcome;
  for (const NodeId other : attempt.read) {
    if (session.rewriter->IsStaged(other)) continue;
    if (auto refusal = RefuseToMove(*session.rewriter, root, other)) return *std::move(refusal);
  }
  return attempt.outcome;
}

void Sweep(Session& session, const char* const* ops, const GraphoptCallback* rules, size_t count) {
  Rewriter& rewriter = In(session.rewriter, "a pass");
  if (session.attempt != nullptr) Misuse("it began a sweep inside a rule");
  std::vector<OpPattern> patterns;
  for (const char* op : absl::MakeSpan(ops, count)) patterns.emplace_back(rewriter.ops(), op);
  rewriter.Sweep([&](NodeId id) {
    if (!rewriter.graph()[id].is_call()) return;
    for (size_t i = 0; i < count; ++i) {
      if (!patterns[i].Matches(rewriter.graph()[id])) continue;
      const auto attempt = [&] { return Attempt(session, rules[i], id); };
      if (rewriter.Try(rewriter.context().pass(), id, attempt)) return;
    }
  });
}

void CheckReplacement(Rewriter& rewriter, ValueId old_value, ValueId new_value) {
  const Graph& graph = rewriter.graph();
  const NodeId producer = graph.producer(old_value);
  if (!graph[producer].is_call() || rewriter.IsStaged(producer) || old_value == new_value ||
      rewriter.Current(old_value) != old_value) {
    Misuse(
        "it would break the graph: only a result of an existing call is replaced, once, by another "
        "value");
  }
  const Type &was = graph.type(old_value), &now = graph.type(new_value);
  if (was.is_tensor() && now.is_tensor() &&
      (was.dtype != now.dtype || was.device != now.device || !MayBeEqual(was.shape, now.shape))) {
    Misuse("it would break the graph: {} would become {}", ToString(was), ToString(now));
  }
  for (const Graph::UseId use : graph.uses(old_value)) {
    if (graph.Precedes(graph.producer(new_value), graph[use].user)) continue;
    Misuse("it would break the graph: the result of {} is used before its replacement is computed",
           rewriter.blame().Where(producer));
  }
}

void ReplaceOne(Rewriter& rewriter, RuleAttempt& attempt, ValueId old_value, const Arg& new_value) {
  const Graph& graph = rewriter.graph();
  CheckReplacement(rewriter, old_value, ToValue(new_value));
  Storage& storage = rewriter.facts().storage();
  const ValueId root = storage.Root(ToValue(new_value));
  const Effects effects = EffectsOf(graph, graph.producer(old_value));
  if (!graph.type(old_value).is_tensor()) return rewriter.Replace(old_value, new_value);
  if (!effects.aliases.empty()) {
    if (root == storage.Root(old_value)) return rewriter.Replace(old_value, new_value);
    if (!storage.CanShare(old_value, ToValue(new_value))) {
      throw Declined("alias-observable",
                     "it must share its source's storage, since " +
                         rewriter.blame().Sharing(old_value, ToValue(new_value)));
    }
  }
  // Autograd restricts writes to views, even to those of a fresh tensor.
  const bool is_fresh = rewriter.IsStaged(graph.producer(root)) &&
                        std::ranges::count(attempt.claimed, root) == 0 &&
                        (root == ToValue(new_value) ||
                         (!storage.IsWritten(old_value) && !storage.OffsetObserver(old_value)));
  attempt.claimed.push_back(root);
  is_fresh ? rewriter.ReplaceWithFresh(old_value, new_value)
           : rewriter.ReplaceWithShared(old_value, new_value);
}

void Replace(Session& session, GraphoptValue old_handle, GraphoptValue new_handle) {
  RuleAttempt& attempt = In(session.attempt, "a rule of a sweep");
  const auto leaves_of = [&](GraphoptValue handle) {
    std::vector<Ref> leaves;
    session.Get(handle).ForEachLeaf([&](const Arg& leaf) {
      if (!leaf.is<Ref>()) Misuse("it would break the graph: only a tensor replaces a tensor");
      leaves.push_back(leaf.get<Ref>());
    });
    return leaves;
  };
  const std::vector<Ref> olds = leaves_of(old_handle), news = leaves_of(new_handle);
  if (olds.size() != news.size())
    Misuse("it would break the graph: {} values cannot replace {}", news.size(), olds.size());
  for (size_t i = 0; i < olds.size(); ++i) {
    ReplaceOne(*session.rewriter, attempt, {olds[i].index}, Available(session, news[i]));
    session.RelyOn(session.rewriter->graph().producer({olds[i].index}));
  }
}

void Remove(Session& session, GraphoptCall handle) {
  In(session.attempt, "a rule of a sweep");
  Rewriter& rewriter = *session.rewriter;
  const NodeId id = session.Node(handle);
  for (const ValueId result : rewriter.graph().results(id)) {
    if (!rewriter.graph().has_uses(result) || rewriter.Current(result) != result) continue;
    Misuse("it would break the graph: it removed {}, whose result is still used",
           rewriter.blame().Where(id));
  }
  rewriter.Remove(id);
}

const char* WhyUnprofitable(Session& session) {
  In(session.attempt, "a rule of a sweep");
  const std::optional<Outcome> refusal = session.rewriter->RefuseIfUnprofitable();
  return refusal ? session.HoldText(refusal->message) : nullptr;
}

void SetOutcome(Session& session, int applied, const char* text, const char* message) {
  RuleAttempt& attempt = In(session.attempt, "a rule of a sweep");
  const std::string_view code = text;
  if (code.empty() && applied == 0) return;
  const auto is_allowed = [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_'; };
  if (code.empty() || !std::ranges::all_of(code, is_allowed))
    Misuse("the code '{}' is not made of letters, digits, '-' and '_'", code);
  PassContext& context = session.rewriter->context();
  // A remark outlives the session.
  const Cause* cause = context.module().pool->Intern(Cause{context.pass().name, code});
  attempt.outcome = {applied != 0, cause->rule, message};
}

}  // namespace

Arg Available(const Session& session, Ref value) {
  const Graph& graph = session.rewriter->graph();
  const ValueId current = session.rewriter->Current({value.index});
  if (!graph.Precedes(graph.producer(current), session.attempt->root)) {
    Misuse("it would break the graph: the result of {} is not yet computed there",
           session.rewriter->blame().Where(graph.producer(current)));
  }
  return ToArg(current);
}

void AddRuleFunctions(GraphoptApi& api) {
  api.sweep = kEntry<Sweep>;
  api.replace = kEntry<Replace>;
  api.remove = kEntry<Remove>;
  api.why_unprofitable = kEntry<WhyUnprofitable>;
  api.set_outcome = kEntry<SetOutcome>;
}

}  // namespace graphopt::host
