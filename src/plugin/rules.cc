// The table's functions that change a graph. They check for the mistakes that would break one.
#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>

#include <algorithm>

#include "plugin/session.h"

namespace graphopt::host {
namespace {

Outcome Attempt(Session& session, const GraphoptCallback& rule, NodeId root) {
  RuleAttempt attempt{root};
  session.attempt = &attempt;
  session.builder = session.rewriter;
  const absl::Cleanup leave = [&] {
    session.attempt = nullptr;
    session.builder = nullptr;
  };
  session.Run(rule, root.index);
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
      const auto place = [&] { return rewriter.PlaceBetweenUses(id, attempt); };
      if (rewriter.Try(rewriter.context().pass(), id, place)) return;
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
    const NodeId user = graph[use].user;
    if (!rewriter.IsStaged(user) || graph.Precedes(graph.producer(new_value), user)) continue;
    Misuse("it would break the graph: the result of {} is used before its replacement is computed",
           rewriter.blame().Where(producer));
  }
}

void Replace(Session& session, GraphoptValue old_handle, GraphoptValue new_handle) {
  In(session.attempt, "a rule of a sweep");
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
    const Arg replacement = ToArg(session.rewriter->Current({news[i].index}));
    CheckReplacement(*session.rewriter, {olds[i].index}, ToValue(replacement));
    session.rewriter->Replace({olds[i].index}, replacement);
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

void AddRuleFunctions(GraphoptApi& api) {
  api.sweep = kEntry<Sweep>;
  api.replace = kEntry<Replace>;
  api.remove = kEntry<Remove>;
  api.why_unprofitable = kEntry<WhyUnprofitable>;
  api.set_outcome = kEntry<SetOutcome>;
}

}  // namespace graphopt::host
