#include "ops/entries/common/siblings.h"

#include <algorithm>

#include "ops/entries/common/lanes.h"

namespace graphopt {

Shape StackedShape(const Siblings& siblings, Shape shape) {
  shape.insert(shape.begin(), siblings.count());
  return shape;
}

Arg StackedToRank(Builder& builder, const Siblings& siblings, std::string_view name, int rank) {
  Shape shape = siblings.tensor(name).shape;
  const size_t missing = rank - shape.size();
  const Arg stacked = siblings.Stacked(name);
  if (missing == 1) return builder.Emit("unsqueeze", {stacked, 1});
  shape.insert(shape.begin(), missing, 1);
  return builder.Reshape(stacked, StackedShape(siblings, std::move(shape)));
}

Arg SharedOrStacked(Builder& builder, const Siblings& siblings, std::string_view name, int rank) {
  if (!siblings.is_tensor(name) || siblings.shared(name)) return siblings[name];
  return StackedToRank(builder, siblings, name, rank);
}

Shape LengthsOf(const Siblings& siblings, std::string_view name, int axis) {
  Shape lengths;
  for (const Arg& operand : siblings.Each(name)) {
    const Type& type = siblings.scope().tensor(operand);
    lengths.push_back(type.shape[WrapAxis(axis, type.rank())]);
  }
  return lengths;
}

Arg SplitAmong(Builder& builder, const Arg& wide, int axis, const Shape& lengths) {
  Shape shape = builder.tensor(wide).shape;
  axis = WrapAxis(axis, static_cast<int>(shape.size()));
  if (std::ranges::count(lengths, lengths.front()) < std::ssize(lengths))
    return builder.Emit("split_with_sizes", {wide, Arg::List(lengths), axis});
  shape[axis] = lengths.front();
  shape.insert(shape.begin() + axis, std::ssize(lengths));
  return builder.MoveAxis(builder.Reshape(wide, shape), axis, 0);
}

Arg CopyForBackward(Builder& builder, const Siblings& siblings, const Arg& operand) {
  const bool is_differentiated = std::ranges::any_of(siblings.args(), [&](const Arg& arg) {
    return arg.is<Ref>() && builder.type(arg.get<Ref>()).requires_grad;
  });
  const bool may_be_saved = is_differentiated && siblings.mode().grad && operand.is<Ref>();
  return may_be_saved ? builder.Emit("clone", {operand}) : operand;
}

Arg EmitWith(Builder& builder, const Siblings& siblings,
             const std::vector<std::pair<std::string_view, Arg>>& args) {
  Args all(siblings.args().begin(), siblings.args().end());
  for (const auto& [name, arg] : args) all[siblings.op().schema.Find(name)] = arg;
  return builder.Emit(siblings.op(), std::move(all));
}

bool IsAlignedWidth(const Op& op, Mode mode, const Type& operand, const Size& width) {
  constexpr int64_t kAlignment = 16;
  return operand.device == "cpu" ||
         ExactDiv(width * ByteWidth(AutocastDType(op, mode, operand)), kAlignment).has_value();
}

bool WideningMisaligns(const Siblings& siblings) {
  const auto& [weight, axis] = siblings.op().wide_varying.front();
  return !siblings.op().is(Trait::kConvolution) &&
         !IsAlignedWidth(siblings.op(), siblings.mode(), siblings.tensor(weight),
                         siblings.count()) &&
         std::ranges::count(LengthsOf(siblings, weight, *axis), Size(1)) == siblings.count();
}

BatchRule WidenAlong(int result_axis) {
  return [result_axis](Builder& builder, const Siblings& siblings) {
    const std::vector<VaryingArgument>& varying = siblings.op().wide_varying;
    if (siblings.tensor(varying[0].parameter).rank() < 2) GiveUp("the weight is a vector");
    if (WideningMisaligns(siblings)) GiveUp("the concatenated rows would not be aligned");
    const Shape widths = LengthsOf(siblings, varying[0].parameter, *varying[0].axis);
    std::vector<std::pair<std::string_view, Arg>> concatenated;
    for (const auto& [name, axis] : varying) {
      if (!siblings.has(name)) continue;
      // One that broadcasts would spill into its neighbours' columns.
      const int rank = siblings.tensor(name).rank();
      if (rank == 0 || LengthsOf(siblings, name, *axis) != widths)
        GiveUp("the {} broadcasts", name);
      concatenated.emplace_back(name, siblings.Concatenated(name, WrapAxis(*axis, rank)));
    }
    return SplitAmong(builder, EmitWith(builder, siblings, concatenated), result_axis, widths);
  };
}

Arg BatchAlongAxes(Builder& builder, const Siblings& siblings) {
  if (siblings.input().rank() == 0) GiveUp("a 0-d operand has no axis to work along");
  std::vector<int> axes = WorkingAxes(siblings);
  for (int& axis : axes) ++axis;
  Args args(siblings.args().begin(), siblings.args().end());
  const int dim = siblings.op().schema.Find("dim");
  const bool takes_list = siblings.op().schema.parameters[dim].is_list;
  if (!takes_list && axes.size() > 1) GiveUp("it works along one axis or all, and not along some");
  args[dim] = takes_list ? Arg::List(axes) : Arg(axes.front());
  args.front() = siblings.Stacked("self");
  return builder.Emit(siblings.op(), std::move(args));
}

}  // namespace graphopt
