#include "rewrite/pair_editor.h"

#include <algorithm>

namespace graphopt {
namespace {

std::vector<std::string_view> SymbolsOf(const Type& type) {
  std::vector<std::string_view> names;
  for (const Size& size : type.value ? Shape{*type.value} : type.shape) {
    const Symbol* symbol = size.symbol();
    if (symbol != nullptr && std::ranges::count(names, symbol->name) == 0)
      names.push_back(symbol->name);
  }
  return names;
}

}  // namespace

PairEditor::PairEditor(PassContext& context)
    : context_(context),
      module_(context.module()),
      forward_(context, context.units()[0]),
      backward_(context, context.units()[1]) {
  const Graph& graph = module_.graph;
  const Backward& pair = *module_.backward;
  for (size_t i = 0; i < pair.saved.size(); ++i) {
    links_.push_back({module_.saved_value(i), pair.graph.result(pair.saved[i])});
  }
  result_count_ = graph.num_operands(graph.last()) - links_.size();
  for (const ValueId result : graph.operands(graph.last()) | std::views::take(result_count_)) {
    result_storages_.insert(forward_.facts().storage().Root(result));
  }
  for (NodeId id = pair.graph.first(); pair.graph[id].kind() == NodeKind::kPlaceholder;
       id = pair.graph.next(id)) {
    for (const std::string_view name : SymbolsOf(pair.graph.type(pair.graph.result(id))))
      ++symbol_sources_[name];
  }
}

std::vector<Link> PairEditor::Links() const { return links_; }

bool PairEditor::IsHeldByCaller(ValueId sent) {
  Storage& storage = forward_.facts().storage();
  return storage.IsExternal(sent) || result_storages_.contains(storage.Root(sent));
}

bool PairEditor::MayChange(const Link& link) {
  return forward_.facts().storage().IsWrittenAfter(link.sent, module_.graph.producer(link.sent)) ||
         backward_.facts().storage().IsWritten(link.received);
}

Outcome PairEditor::RefuseAsWritten(const Link& link) {
  const bool in_backward = backward_.facts().storage().IsWritten(link.received);
  return Missed(
      kWritten, "saved as it is: {}",
      in_backward ? backward_.blame().Write(link.received) : forward_.blame().Write(link.sent));
}

bool PairEditor::IsOnlySourceOfSymbol(ValueId received) const {
  return std::ranges::any_of(SymbolsOf(backward_.graph().type(received)),
                             [&](std::string_view name) { return symbol_sources_.at(name) == 1; });
}

NodeId PairEditor::FirstUser(absl::Span<const ValueId> received) const {
  const Graph& graph = backward_.graph();
  NodeId first = graph.last();
  for (const ValueId value : received) {
    for (const Graph::UseId use : graph.uses(value)) {
      if (graph.Precedes(graph[use].user, first)) first = graph[use].user;
    }
  }
  return first;
}

NodeId PairEditor::AfterLastUse(ValueId sent) const {
  const Graph& graph = module_.graph;
  NodeId last = graph.producer(sent);
  for (std::vector<ValueId> open = {sent}; !open.empty();) {
    const ValueId value = open.back();
    open.pop_back();
    for (const Graph::UseId use : graph.uses(value)) {
      const NodeId user = graph[use].user;
      if (user == graph.last()) continue;
      if (graph.Precedes(last, user)) last = user;
      if (ViewedOperand(graph, user) == value)
        std::ranges::copy(graph.results(user), std::back_inserter(open));
    }
  }
  NodeId anchor = graph.next(last);
  while (graph[anchor].kind() == NodeKind::kPlaceholder) anchor = graph.next(anchor);
  return anchor;
}

Arg PairEditor::Save(const Arg& sent) {
  const ValueId value = ToValue(sent);
  forward_.Keep(value);
  links_.push_back(
      {value, backward_.AddInput(module_.graph.type(value), backward_.graph().first())});
  // A value that is only staged has no origin yet.
  if (const OriginId origin = module_.graph.label(value).origin)
    backward_.CreditAlone(links_.back().received, origin);
  return ToArg(links_.back().received);
}

void PairEditor::FollowReplacements() {
  for (Link& link : links_) {
    const ValueId current = forward_.Current(link.sent);
    if (std::exchange(link.sent, current) != current) forward_.Keep(current);
  }
}

// An input stands on no line, so work on it is also put down to the first call that reads it.
OriginId PairEditor::ReaderOfInput(ValueId value) const {
  const Graph& graph = module_.graph;
  if (graph[graph.producer(value)].is_call()) return {};
  NodeId first = graph.last();
  for (const Graph::UseId use : graph.uses(value)) {
    if (graph.Precedes(graph[use].user, first)) first = graph[use].user;
  }
  return first == graph.last() ? OriginId() : graph[first].label.origin;
}

bool PairEditor::Try(ValueId subject, const std::function<Outcome()>& edit) {
  if (context_.is_spent()) return false;
  const size_t before = links_.size();
  const Label label = module_.graph.label(subject);
  const OriginId reader = ReaderOfInput(subject);
  Outcome outcome = Rewriter::Attempt(edit);
  const bool applied = outcome.applied;
  if (applied) {
    for (Rewriter* rewriter : {&forward_, &backward_}) {
      rewriter->Credit(label.origin);
      if (reader) rewriter->Credit(reader);
    }
    for (size_t i = before; i < links_.size(); ++i) {
      for (const std::string_view name : SymbolsOf(backward_.graph().type(links_[i].received)))
        ++symbol_sources_[name];
    }
  } else {
    links_.resize(before);
  }
  for (Rewriter* rewriter : {&forward_, &backward_}) {
    if (applied) {
      rewriter->Commit({context_.pass().name, outcome.code});
    } else {
      rewriter->Discard();
    }
  }
  context_.Report(context_.pass(), label, std::move(outcome));
  return applied;
}

void PairEditor::Finish() {
  const Graph& graph = module_.graph;
  Backward& pair = *module_.backward;
  backward_.Sweep([](NodeId) {});  // Brings types up to date with any new strides.
  Values operands;
  std::ranges::copy(graph.operands(graph.last()) | std::views::take(result_count_),
                    std::back_inserter(operands));
  std::vector<NodeId> receivers;
  for (const auto& [sent, received] : links_) {
    const Type& type = pair.graph.type(received);
    if (pair.graph.has_uses(received) || !type.is_tensor() || IsOnlySourceOfSymbol(received)) {
      operands.push_back(sent);
      receivers.push_back(pair.graph.producer(received));
      continue;
    }
    for (const std::string_view name : SymbolsOf(type)) --symbol_sources_[name];
    backward_.Remove(pair.graph.producer(received));
  }
  if (receivers == pair.saved) return;
  backward_.Commit({context_.pass().name, "unused"});
  forward_.SetOperands(graph.last(), operands);
  pair.saved = std::move(receivers);
}

}  // namespace graphopt
