#include "passes/autodiff/backward_builder.h"

#include <absl/container/flat_hash_set.h>

namespace graphopt {
namespace {

bool IsOfForward(Ref ref) { return ref.index % 2 == 0; }
ValueId ValueOf(Ref ref) { return {ref.index / 2}; }

}  // namespace

BackwardBuilder::BackwardBuilder(PassContext& context, Tape& forward)
    : Builder(forward.ops()),
      module_(context.module()),
      forward_(forward),
      backward_(context, "backward"),
      placeholder_(context.module().pool->Intern(Syntax{.kind = NodeKind::kPlaceholder})) {
  forward_.set_tracking(false);
  const Graph& graph = forward_.graph();
  for (const NodeId id : graph.nodes()) {
    for (const uint32_t index : EffectsOf(graph, id).writes)
      is_written_[graph.operand(id, index)] = true;
  }
  SaveSymbols();
}

// The backward computes sizes from its own inputs, and no saved tensor need have the right one.
void BackwardBuilder::SaveSymbols() {
  Graph& graph = forward_.graph();
  std::vector<ValueId> inputs;
  NodeId body = graph.first();
  for (; graph[body].kind() == NodeKind::kPlaceholder; body = graph.next(body)) {
    inputs.push_back(graph.result(body));
  }
  absl::flat_hash_set<std::string> seen;
  const auto is_new = [&](const Size& size) {
    return size.symbol() != nullptr && seen.insert(size.symbol()->name).second;
  };
  for (const ValueId input : inputs) {
    const Type& type = graph.type(input);
    forward_.Attribute(graph.label(input), body);
    if (type.value && is_new(*type.value)) InBackward(FromForward(input).get<Ref>());
    for (int axis = 0; axis < type.rank(); ++axis) {
      if (!is_new(type.shape[axis])) continue;
      const ValueId size = ToValue(forward_.Record(ops()["sym_size.int"], {ToArg(input), axis}));
      InBackward(FromForward(size).get<Ref>());
    }
  }
}

const Type& BackwardBuilder::type(Ref ref) const {
  return (IsOfForward(ref) ? forward_ : backward_).type({ValueOf(ref).index});
}

void BackwardBuilder::Differentiating(NodeId node) {
  const Graph& graph = forward_.graph();
  NodeId anchor = graph.next(node);
  while (graph[anchor].kind() == NodeKind::kPlaceholder) anchor = graph.next(anchor);
  forward_.Attribute(graph[node].label, anchor);
  backward_.Attribute(graph[node].label);
}

void BackwardBuilder::CreditSibling(NodeId concat, const Arg& gradients, size_t index) {
  const Ref* gradient = gradients.items()[index].get_if<Ref>();
  if (gradient == nullptr || IsOfForward(*gradient) || !module_.keeps_history) return;
  Graph& graph = backward_.graph();
  OriginLog& log = module_.origins;
  const OriginId sibling =
      log.FindSibling(forward_.graph()[concat].label.origin, index, gradients.items().size());
  if (!sibling || !graph[graph.producer(ValueOf(*gradient))].returns_tuple) return;
  Label& label = graph.label(ValueOf(*gradient));
  label.origin = log.Add({.made_by = log[label.origin].made_by}, {sibling});
}

Arg BackwardBuilder::Emit(const Op& op, Args args) {
  if (op.expansion()) return op.expansion()(*this, {op, args, *this, {}});
  size_t operands = 0, of_forward = 0;
  for (const Arg& arg : args) {
    arg.ForEachRef([&](Ref ref) {
      ++operands;
      of_forward += IsOfForward(ref) ? 1 : 0;
    });
  }
  const bool joins_forward = op.is(Trait::kPointwise) && operands > 0 && of_forward == operands;
  for (Arg& arg : args) {
    arg.ReplaceRefs([&](Ref ref) { return ToArg(joins_forward ? ValueOf(ref) : InBackward(ref)); });
  }
  Arg results = (joins_forward ? forward_ : backward_).Emit(op, std::move(args));
  results.ReplaceRefs(
      [&](Ref ref) { return (joins_forward ? FromForward : FromBackward)({ref.index}); });
  return results;
}

ValueId BackwardBuilder::AddTangent(ValueId result) {
  Type type = forward_.graph().type(result);
  if (!DenseOrder(type)) type.strides = ContiguousStrides(type.shape);
  const Label& label = forward_.graph().label(result);
  return backward_.AddInput(
      {.syntax = placeholder_, .label = {.location = label.location, .origin = label.origin}},
      type);
}

bool BackwardBuilder::IsOverwritten(ValueId value) {
  const Graph& graph = forward_.graph();
  while (const ValueId viewed = ViewedOperand(graph, graph.producer(value))) value = viewed;
  return is_written_[value];
}

ValueId BackwardBuilder::InBackward(Ref ref) {
  const ValueId value = ValueOf(ref);
  if (!IsOfForward(ref)) return value;
  if (receivers_[value]) return receivers_[value];
  const ValueId sent =
      IsOverwritten(value) ? ToValue(forward_.Emit("clone", {ToArg(value)})) : value;
  Label label = forward_.graph().label(sent);
  label.meta = {};
  const ValueId received =
      backward_.AddInput({.syntax = placeholder_, .label = label}, forward_.graph().type(sent));
  saved_.emplace_back(sent, received);
  return receivers_[value] = received;
}

}  // namespace graphopt
