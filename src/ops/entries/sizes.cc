// Questions about a tensor's shape, and Python's arithmetic on the answers.
#include <algorithm>
#include <cmath>

#include "ops/entries/common/movement.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

using Kind = Type::Kind;

// A query's normal form is its answer.
Op& AddQuery(OpTable& table, std::string_view schema, Arg (*answer)(const Invocation&)) {
  return AddMovement(table, schema, {})
      .Strides(StrideUse::kIgnored)
      .NormalizedAs([answer](Builder&, const Invocation& call) { return answer(call); });
}

int QueriedAxis(const Invocation& call) {
  if (call.input().rank() == 0) Fail("a 0-d tensor has no axes");
  return call.axis("dim");
}

Size StrideOf(const Type& type, int axis) {
  if (type.shape[axis] == 1 || type.numel() == 0) {
    GiveUp("a stride that addresses nothing is not tracked");
  }
  return type.strides[axis];
}

void AddQueries(OpTable& table) {
  AddQuery(table, "aten.sym_size.int(Tensor self, Axis dim) -> SymInt",
           [](const Invocation& call) -> Arg { return call.input().shape[QueriedAxis(call)]; })
      .Spelled(".size");
  AddQuery(table, "aten.sym_size(Tensor self) -> SymInt[]",
           [](const Invocation& call) { return Arg::List(call.input().shape); })
      .Spelled(".size")
      .Spelled("builtins.getattr", "Tensor self, str name='shape'");
  AddQuery(table, "aten.sym_numel(Tensor self) -> SymInt",
           [](const Invocation& call) -> Arg { return call.input().numel(); })
      .Spelled(".numel")
      .Spelled("torch.numel");
  AddQuery(table, "aten.dim(Tensor self) -> int", [](const Invocation& call) -> Arg {
    return call.input().rank();
  }).Spelled("builtins.getattr", "Tensor self, str name='ndim'");
  AddQuery(table, "aten.sym_stride.int(Tensor self, Axis dim) -> SymInt",
           [](const Invocation& call) -> Arg { return StrideOf(call.input(), QueriedAxis(call)); })
      .Spelled(".stride")
      .Strides(StrideUse::kObserved);
  AddQuery(table, "aten.sym_stride(Tensor self) -> SymInt[]",
           [](const Invocation& call) {
             Shape strides;
             for (int axis = 0; axis < call.input().rank(); ++axis) {
               strides.push_back(StrideOf(call.input(), axis));
             }
             return Arg::List(strides);
           })
      .Spelled(".stride")
      .Strides(StrideUse::kObserved);
  AddQuery(table, "torch.Size(SymInt[] sizes) -> SymInt[]",
           [](const Invocation& call) { return Arg::List(call.sizes("sizes")); });
}

// One of Python's functions of two numbers. A function of one is given it twice.
struct NumberFunction {
  std::string_view signature;
  double (*on_floats)(double, double);
  // If there is one, the result is an int unless an operand is a float.
  Size (*on_ints)(const Size&, const Size&) = nullptr;
  Kind otherwise = Kind::kFloat;
};

double Divide(double a, double b) {
  if (b == 0) Fail("division by zero");
  return a / b;
}

bool IsFloatNumber(const Scope& scope, const Arg& arg) {
  if (arg.is<Compound>()) GiveUp("a number is complex");
  return arg.is<Float>() || (arg.is<Ref>() && scope.type(arg.get<Ref>()).kind == Kind::kFloat);
}

void AddNumberFunction(OpTable& table, const NumberFunction& function) {
  const auto fold = [function](const Invocation& call) {
    return function.on_ints(call.scope().size(call.args().front()),
                            call.scope().size(call.args().back()));
  };
  const auto type_rule = [function, fold](const Invocation& call) -> Results {
    const auto is_float = [&](const Arg& arg) { return IsFloatNumber(call.scope(), arg); };
    if (std::ranges::any_of(call.args(), is_float) || function.on_ints == nullptr) {
      return {{.kind = function.otherwise}};
    }
    try {
      return {Type::Int(fold(call))};
    } catch (const Undecided&) {
      return {Type::Int(std::nullopt)};
    }
  };
  Op& op = table.Add(fmt::format("{} -> Scalar", function.signature))
               .Typed(type_rule, StrideUse::kIgnored)
               .Evaluated([function](const Evaluation& call, absl::Span<Tensor> results) {
                 results[0].Write({function.on_floats(ToNumber(call.args().front()),
                                                      ToNumber(call.args().back()))});
               });
  if (function.on_ints == nullptr) return;
  op.NormalizedAs([fold](Builder&, const Invocation& call) -> Arg { return fold(call); });
}

template <class Operation>
NumberFunction Arithmetic(std::string_view signature) {
  return {signature, [](double a, double b) { return Operation()(a, b); },
          [](const Size& a, const Size& b) { return Operation()(a, b); }};
}

template <class Relation>
NumberFunction Comparing(std::string_view signature) {
  return {signature, [](double a, double b) { return Relation()(a, b) ? 1.0 : 0.0; }, nullptr,
          Kind::kBool};
}

}  // namespace

void AddSizeOps(OpTable& table) {
  AddQueries(table);
  const std::initializer_list<NumberFunction> functions = {
      Arithmetic<std::plus<>>("operator.add(Scalar a, Scalar b)"),
      Arithmetic<std::minus<>>("operator.sub(Scalar a, Scalar b)"),
      Arithmetic<std::multiplies<>>("operator.mul(Scalar a, Scalar b)"),
      {"operator.neg(Scalar a)", [](double a, double) { return -a; },
       [](const Size& a, const Size&) { return a * -1; }},
      {"operator.truediv(Scalar a, Scalar b)", Divide},
      {"operator.floordiv(Scalar a, Scalar b)",
       [](double a, double b) { return std::floor(Divide(a, b)); }, FloorDiv},
      {"operator.mod(Scalar a, Scalar b)",
       [](double a, double b) { return a - std::floor(Divide(a, b)) * b; }, Mod},
      {"torch.sym_max(Scalar a, Scalar b)", [](double a, double b) { return std::max(a, b); }, Max},
      {"torch.sym_min(Scalar a, Scalar b)", [](double a, double b) { return std::min(a, b); }, Min},
      {"torch.sym_float(Scalar a)", [](double a, double) { return a; }},
      Comparing<std::equal_to<>>("operator.eq(Scalar a, Scalar b)"),
      Comparing<std::not_equal_to<>>("operator.ne(Scalar a, Scalar b)"),
      Comparing<std::less<>>("operator.lt(Scalar a, Scalar b)"),
      Comparing<std::less_equal<>>("operator.le(Scalar a, Scalar b)"),
      Comparing<std::greater<>>("operator.gt(Scalar a, Scalar b)"),
      Comparing<std::greater_equal<>>("operator.ge(Scalar a, Scalar b)"),
  };
  for (const NumberFunction& function : functions) AddNumberFunction(table, function);
}

}  // namespace graphopt
