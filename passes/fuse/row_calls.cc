#include "passes/fuse/row_calls.h"

#include <algorithm>

#include "analysis/node_call.h"
#include "passes/batch/dropout_masks.h"
#include "runtime/body.h"
#include "runtime/tile_builder.h"

namespace graphopt {
namespace {

// One tile of a tensor then takes 2 MB. Larger weights are a matter for BLAS.
constexpr int64_t kMaxRowElements = 1 << 14, kMaxWeightElements = 1 << 17;

void CheckType(const Type& type, bool is_view) {
  if (!tiles::ElementOf(type.dtype) || type.device != "cpu")
    GiveUp("the runtime takes float32, bfloat16, bool and indices on a CPU");
  const int64_t count = tiles::View::Dense(0, tiles::ExtentsOf(type)).count();
  if (tiles::RowAxis(type) && count > kMaxRowElements)
    GiveUp("a row has over {} elements", kMaxRowElements);
  if (count > kMaxWeightElements && !is_view)
    GiveUp("a weight of over {} elements stays with PyTorch's kernels", kMaxWeightElements);
}

// The axis of a reshape's result that has as many elements before it as the operand's rows have.
int ReshapedRowAxis(const Type& operand, int row_axis, const Shape& result, const Size& rows) {
  const Size leading = Product({operand.shape.begin(), operand.shape.begin() + row_axis});
  Size reached = 1;
  for (int axis = 0; axis < std::ssize(result); reached *= result[axis++]) {
    if (reached == leading && result[axis] == rows) return axis;
  }
  GiveUp("it gives the rows no axis of their own");
}

// Its backward is lowered too, so that no region fails later for want of a derivative.
std::vector<Type> Lower(const Call& call, const Types& operand_types) {
  tiles::TileBuilder builder;
  Args operands, args = call.args;
  for (const Type* type : operand_types) operands.push_back(builder.AddOperand(*type, 0));
  for (Arg& arg : args) arg.ReplaceRefs([&](Ref ref) { return operands[ref.index]; });
  std::vector<Type> results;
  builder.Emit(*call.op, std::move(args)).ForEachLeaf([&](const Arg& result) {
    results.push_back(builder.tensor(result));
    if (tiles::RowAxis(results.back())) builder.Seed(result, 0);
  });
  builder.RunBackward();
  return results;
}

}  // namespace

const Type* RowCalls::RowType(ValueId value, std::optional<int> axis) {
  const Type& type = graph_.type(value);
  const auto [entry, is_new] = row_types_.try_emplace({&type, axis.value_or(-1)});
  if (!is_new || !type.is_tensor()) return entry->second;
  Shape shape = type.shape;
  if (axis) shape[*axis] = 1;
  if (!std::ranges::all_of(shape, &Size::is_constant)) return nullptr;
  if (axis) shape[*axis] = Size::Of(RowSymbol());
  Type row_type = Type::Tensor(type.dtype, std::move(shape), type.device);
  row_type.requires_grad = type.requires_grad;
  return entry->second = pool_.Intern(row_type);
}

Call RowCalls::WithoutRowCount(NodeId id, const Types& operands, const Size& rows) const {
  // A dropout comes here only if it is overlooked.
  if (IsCopy(graph_, id) || IsDrawingDropout(graph_, id))
    return {&OpTable::BuiltIn()["clone"], {Ref{0}, Arg()}};
  Call call = *graph_[id].call;
  const bool expands = call.op->name == "expand";
  if (expands || call.op->layout_kind == LayoutKind::kReshape) {
    Shape shape = graph_.type(graph_.result(id)).shape;
    if (const std::optional<int> axis = tiles::RowAxis(*operands[0])) {
      const int added = static_cast<int>(shape.size()) - operands[0]->rank();
      shape[expands ? *axis + added : ReshapedRowAxis(*operands[0], *axis, shape, rows)] = -1;
    }
    if (!expands) call = {&OpTable::BuiltIn()["reshape"], {Ref{0}, Arg()}};
    call.args[1] = Arg::List(shape);
  }
  for (const Arg& arg : call.args) {
    arg.ForEachLeaf([](const Arg& leaf) {
      if (leaf.is<Size>() && !leaf.get<Size>().is_constant()) GiveUp("an argument is symbolic");
    });
  }
  return call;
}

RowCall RowCalls::Fit(NodeId id, const Types& operands, const Size& rows) {
  if (std::ranges::count(operands, nullptr) > 0)
    GiveUp("an operand is no tensor, or its rows differ in size from call to call");
  const auto [entry, is_new] =
      answers_.try_emplace({graph_[id].call, operands, &graph_.type(graph_.result(id))});
  try {
    if (is_new) {
      for (const Type* operand : operands) CheckType(*operand, IsView(graph_, id));
      RowCall fit{pool_.Intern(WithoutRowCount(id, operands, rows)), operands};
      const std::vector<Type> results = Lower(*fit.call, operands);
      if (results.size() != graph_.num_results(id)) GiveUp("its results cannot be counted");
      for (uint32_t i = 0; i < results.size(); ++i) {
        const ValueId result = graph_.result(id, i);
        const std::optional<int> axis = tiles::RowAxis(results[i]);
        const bool has_rows = !axis || (*axis < graph_.type(result).rank() &&
                                        graph_.type(result).shape[*axis] == rows);
        const Type* row_type = has_rows ? RowType(result, axis) : nullptr;
        if (row_type == nullptr || row_type->shape != results[i].shape) GiveUp("it mixes the rows");
        CheckType(*row_type, IsView(graph_, id));
        fit.results.push_back(row_type);
      }
      entry->second = std::move(fit);
    }
  } catch (const Error& error) {
    entry->second = error.what();
  }
  if (const auto* reason = std::get_if<std::string>(&entry->second)) throw Undecided(*reason);
  return std::get<RowCall>(entry->second);
}

}  // namespace graphopt
