#include "rules/terms.h"

#include <algorithm>
#include <array>

#include "rules/rule.h"

namespace graphopt::rules {
namespace {

constexpr uint32_t kFirstTerm = 1U << 31;

// A pointwise kernel takes its numbers as float32, unless it works in float64.
void RoundNumbers(const Op& op, Args& args, DType dtype) {
  for (size_t i = 0; i < args.size(); ++i) {
    if (!IsNumber(args[i]) || op.schema.parameters[i].kind > Parameter::Kind::kScalar) continue;
    args[i] = RoundTo(std::max(dtype, DType::kFloat32), ToNumber(args[i]));
  }
}

}  // namespace

bool IsCommutative(const Op& op) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"add.Tensor", "mul.Tensor", "maximum", "minimum", "eq.Tensor", "ne.Tensor", "logical_and",
       "logical_or", "logical_xor", "bitwise_and.Tensor", "bitwise_or.Tensor", "bitwise_xor.Tensor",
       "logaddexp"});
  return std::ranges::count(kNames, op.name) > 0;
}

bool IsTransparent(const Op& op) {
  return op.layout_kind == LayoutKind::kReshape || op.layout_kind == LayoutKind::kPermute ||
         op.is(Trait::kCast) || op.name == "expand";
}

Arg ExpandingBuilder::Emit(const Op& op, Args args) {
  if (const Expansion& expansion = lowers_ ? op.expansion() : op.normal_form) {
    try {
      if (op.type_rule)
        InferResults(ops(), {op, args, *this, mode_});  // It may assume a valid call.
      return expansion(*this, {op, args, *this, mode_});
    } catch (const Undecided&) {  // Then a graph keeps the call as it is, too.
    }
  }
  return EmitExpanded(op, std::move(args));
}

const Type& Terms::type(Ref ref) const {
  return ref.index < kFirstTerm ? leaves_.type(ref) : terms_[ref.index - kFirstTerm].type;
}

const Call* Terms::CallOf(const Arg& term) const {
  const uint32_t index = term.get<Ref>().index;
  return index < kFirstTerm ? nullptr : &terms_[index - kFirstTerm].call;
}

Arg Terms::EmitExpanded(const Op& op, Args args) {
  const Invocation call(op, args, *this, mode());
  for (size_t i = 0; i < args.size(); ++i) {
    const Parameter& parameter = op.schema.parameters[i];
    if (!parameter.is_axis()) continue;
    args[i].ForEachLeaf([&](Arg& leaf) {
      if (IsNumber(leaf) && ToNumber(leaf) < 0)
        leaf = WrapAxis(size(leaf).constant(), call.AxisRank(parameter.name));
    });
  }
  return depth_ == Depth::kCanonical ? Canonical(op, std::move(args)) : Intern(op, std::move(args));
}

Arg Terms::Canonical(const Op& op, Args args) {
  // Without the copies, a view's operand may have other strides than it had.
  const bool needs_strides = op.name == "view" || op.name == "_unsafe_view";
  const Invocation call(needs_strides ? ops()["reshape"] : op, args, *this, mode());
  if (op.is_no_op && op.is_no_op(call)) return args.front();
  if (op.layout_kind == LayoutKind::kPermute) return Permuted(args.front(), call.axes("dims"));
  if (!IsTransparent(op) && !op.is(Trait::kPointwise)) return Intern(op, std::move(args));

  const Type result = InferResults(ops(), call).front();
  if (op.is(Trait::kCast)) {
    if (result.device != call.input().device) return Intern(op, std::move(args));
    return Intern(ops()["_to_copy"], {args.front(), result.dtype, {}, {}, {}, false, {}});
  }
  if (IsTransparent(op)) {
    if (op.layout_kind == LayoutKind::kReshape || result.numel() == call.input().numel())
      return Reshaped(args.front(), result.shape);
    args[1] = Arg::List(result.shape);
    return Intern(op, std::move(args));
  }
  const bool commutes =
      IsCommutative(op) &&
      (!call.has("alpha") || (IsNumber(call["alpha"]) && call.number("alpha") == 1));
  const auto rank = [](const Arg& arg) {
    return arg.is<Ref>() ? arg.get<Ref>().index : UINT32_MAX;
  };
  if (commutes && rank(args[1]) < rank(args[0])) std::swap(args[0], args[1]);
  if (IsFloat(result.dtype)) RoundNumbers(op, args, result.dtype);
  if (result.dtype == DType::kBool && IsFloat(call.input().dtype))
    RoundNumbers(op, args, DType::kFloat64);
  return Intern(op, std::move(args));
}

Arg Terms::Reshaped(const Arg& x, const Shape& shape) {
  const Call* inner = CallOf(x);
  const Arg source = inner != nullptr && inner->op->name == "reshape" ? inner->args.front() : x;
  return tensor(source).shape == shape ? source
                                       : Intern(ops()["reshape"], {source, Arg::List(shape)});
}

Arg Terms::Permuted(const Arg& x, std::vector<int> order) {
  if (const Call* inner = CallOf(x); inner != nullptr && inner->op->name == "permute") {
    if (order.size() != inner->args[1].items().size()) Fail("it needs each axis once");
    for (int& axis : order) axis = static_cast<int>(ToNumber(inner->args[1].items()[axis]));
    return Permuted(inner->args.front(), std::move(order));
  }
  const Arg permuted = Intern(ops()["permute"], {x, Arg::List(order)});
  std::erase_if(order, [&](int axis) { return tensor(x).shape[axis] == 1; });
  return std::ranges::is_sorted(order) ? Reshaped(x, tensor(permuted).shape) : permuted;
}

Arg Terms::Intern(const Op& op, Args args) {
  Call call{&op, std::move(args)};
  if (const auto known = known_.find(call); known != known_.end()) return known->second;
  Args results;
  for (Type& type : InferResults(ops(), {op, call.args, *this, mode()})) {
    results.emplace_back(Ref{kFirstTerm + static_cast<uint32_t>(terms_.size())});
    terms_.push_back({call, std::move(type)});
  }
  return known_[std::move(call)] = op.schema.returns_tuple ? Arg::List(results) : results.front();
}

}  // namespace graphopt::rules
