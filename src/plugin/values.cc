// The table's functions on values.
#include "plugin/session.h"

namespace graphopt::host {
namespace {

GraphoptValue MakeBool(Session& session, int flag) { return session.Hold(flag != 0); }
GraphoptValue MakeInt(Session& session, int64_t integer) { return session.Hold(integer); }
GraphoptValue MakeFloat(Session& session, double number) { return session.Hold(number); }

GraphoptValue MakeText(Session& session, int kind, const char* text) {
  if (kind == GRAPHOPT_STRING) return session.Hold(text);
  if (kind != GRAPHOPT_DTYPE) return session.Hold(Named{Named::Kind(kind - GRAPHOPT_DEVICE), text});
  const std::optional<DType> dtype = FindDType(text);
  if (!dtype) Misuse("there is no dtype '{}'", text);
  return session.Hold(*dtype);
}

GraphoptValue MakeList(Session& session, const GraphoptValue* items, size_t count) {
  Args list;
  for (const GraphoptValue item : absl::MakeSpan(items, count)) list.push_back(session.Get(item));
  return session.Hold(Compound{Compound::Kind::kList, std::move(list)});
}

// An int that a node computes is its size expression, if it has one.
Arg Literal(const Session& session, GraphoptValue handle) {
  Arg value = session.Get(handle);
  if (!value.is<Ref>()) return value;
  const std::optional<Size>& size = session.scope->type(value.get<Ref>()).value;
  return size ? Arg(*size) : value;
}

int KindOf(Session& session, GraphoptValue handle) {
  const Arg value = Literal(session, handle);
  if (value.is_none()) return GRAPHOPT_NONE;
  if (value.is<bool>()) return GRAPHOPT_BOOL;
  if (value.is<Size>())
    return value.get<Size>().is_constant() ? GRAPHOPT_INT : GRAPHOPT_SYMBOLIC_SIZE;
  if (value.is<Float>()) return GRAPHOPT_FLOAT;
  if (value.is<std::string>()) return GRAPHOPT_STRING;
  if (value.is<DType>()) return GRAPHOPT_DTYPE;
  if (value.is<Named>() && !value.is(Named::Kind::kEllipsis))
    return GRAPHOPT_DEVICE + static_cast<int>(value.get<Named>().kind);
  if (value.is_sequence()) return GRAPHOPT_LIST;
  const bool is_tensor = value.is<Ref>() && session.scope->type(value.get<Ref>()).is_tensor();
  return is_tensor ? GRAPHOPT_TENSOR : GRAPHOPT_OTHER;
}

Size SizeOf(const Session& session, GraphoptValue handle) {
  const Arg value = Literal(session, handle);
  if (value.is<bool>()) return value.get<bool>() ? 1 : 0;
  if (!value.is<Size>()) GiveUp("an argument is not a size");
  return value.get<Size>();
}

int64_t IntegerOf(Session& session, GraphoptValue handle) {
  return SizeOf(session, handle).constant();
}

double NumberOf(Session& session, GraphoptValue handle) {
  return ToNumber(Literal(session, handle));
}

const char* TextOf(Session& session, GraphoptValue handle) {
  const Arg value = session.Get(handle);
  if (value.is<DType>()) return session.HoldText(Name(value.get<DType>()));
  if (value.is<Named>()) return session.HoldText(value.get<Named>().name);
  if (!value.is<std::string>()) GiveUp("an argument is not a string");
  return session.HoldText(value.get<std::string>());
}

size_t CountItems(Session& session, GraphoptValue list) { return session.Items(list).size(); }

GraphoptValue ItemOf(Session& session, GraphoptValue list, size_t index) {
  return session.Hold(session.Items(list).at(index));
}

Arg GraphFact(Rewriter& rewriter, const Arg& arg, int fact) {
  if (!arg.is<Ref>()) return {};
  const Graph& graph = rewriter.graph();
  const ValueId value = ToValue(arg);
  switch (fact) {
    case GRAPHOPT_VALUE_PRODUCER:
      return graph[graph.producer(value)].is_call() ? Arg(graph.producer(value).index) : Arg();
    case GRAPHOPT_VALUE_USERS: {
      std::vector<NodeId> users;
      for (const Graph::UseId use : graph.uses(value)) {
        if (graph[graph[use].user].is_call()) users.push_back(graph[use].user);
      }
      std::ranges::sort(users, [&](NodeId a, NodeId b) { return graph.Precedes(a, b); });
      return Arg::List(users | std::views::transform(&NodeId::index));
    }
    case GRAPHOPT_VALUE_IS_RETURNED:
      return rewriter.facts().storage().IsReturned(value);
    case GRAPHOPT_VALUE_IS_WRITTEN:
      return rewriter.facts().storage().IsWritten(value);
    default:
      Misuse("there is no fact {} of a value", fact);
  }
}

GraphoptValue ValueFact(Session& session, GraphoptValue handle, int fact) {
  if (fact == GRAPHOPT_VALUE_ESTIMATE) return session.Hold(SizeOf(session, handle).Estimate());
  if (fact > GRAPHOPT_VALUE_ESTIMATE)
    return session.Hold(GraphFact(In(session.rewriter, "a pass"), session.Get(handle), fact));
  const Type& type = In(session.scope, "a rule").tensor(session.Get(handle));
  switch (fact) {
    case GRAPHOPT_VALUE_DTYPE:
      return session.Hold(type.dtype);
    case GRAPHOPT_VALUE_SHAPE:
      return session.Hold(Arg::List(type.shape));
    case GRAPHOPT_VALUE_STRIDES:
      return session.Hold(Arg::List(type.strides));
    case GRAPHOPT_VALUE_DEVICE:
      return session.Hold(type.device);
    case GRAPHOPT_VALUE_REQUIRES_GRAD:
      return session.Hold(type.requires_grad);
    default:
      return session.Hold(IsFloat(type.dtype));
  }
}

GraphoptValue Compute(Session& session, int operation, GraphoptValue left, GraphoptValue right) {
  if (operation == GRAPHOPT_SURELY_EQUAL) {
    const Arg a = Literal(session, left), b = Literal(session, right);
    return session.Hold(a.is<Size>() && b.is<Size>()
                            ? ProveEqual(a.get<Size>(), b.get<Size>()) == Truth::kYes
                            : a == b);
  }
  const Size a = SizeOf(session, left), b = SizeOf(session, right);
  switch (operation) {
    case GRAPHOPT_ADD:
      return session.Hold(a + b);
    case GRAPHOPT_SUBTRACT:
      return session.Hold(a - b);
    case GRAPHOPT_MULTIPLY:
      return session.Hold(a * b);
    case GRAPHOPT_FLOOR_DIVIDE:
      return session.Hold(FloorDiv(a, b));
    case GRAPHOPT_SURELY_UNEQUAL:
      return session.Hold(ProveEqual(a, b) == Truth::kNo);
    case GRAPHOPT_SURELY_AT_MOST:
      return session.Hold(SurelyLessEqual(a, b));
    default:
      Misuse("there is no operation {}", operation);
  }
}

}  // namespace

void AddValueFunctions(GraphoptApi& api) {
  api.make_bool = kEntry<MakeBool>;
  api.make_int = kEntry<MakeInt>;
  api.make_float = kEntry<MakeFloat>;
  api.make_text = kEntry<MakeText>;
  api.make_list = kEntry<MakeList>;
  api.kind_of = kEntry<KindOf>;
  api.integer_of = kEntry<IntegerOf>;
  api.number_of = kEntry<NumberOf>;
  api.text_of = kEntry<TextOf>;
  api.count_items = kEntry<CountItems>;
  api.item_of = kEntry<ItemOf>;
  api.value_fact = kEntry<ValueFact>;
  api.compute = kEntry<Compute>;
}

}  // namespace graphopt::host
