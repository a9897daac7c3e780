#include "ops/entries/common/siblings.h"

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
