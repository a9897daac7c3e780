#include "passes/batch/operands.h"

#include <algorithm>

#include "analysis/shared_gradients.h"

namespace graphopt {
namespace {

// A gather takes a constant and a call, and the view that it gathers from.
constexpr size_t kMinGathered = 6;

}  // namespace

Args GroupOperands::Each(std::string_view name) const {
  const int index = op().schema.Find(name);
  Args each;
  each.reserve(members_.size());
  for (const NodeId id : members_) {
    each.emplace_back(graph_[id].call->args[index]).ReplaceRefs([&](Ref ref) {
      return ToArg(rewriter_.Current(graph_.operand(id, ref.index)));
    });
  }
  return each;
}

bool GroupOperands::AreOnlyReaders(std::string_view name) const {
  return std::ranges::all_of(Each(name), [&](const Arg& operand) {
    const NodeId producer = graph_.producer(ToValue(operand));
    return !graph_[producer].is_call() && graph_[producer].syntax->alias_group.empty() &&
           graph_.has_one_use(ToValue(operand));
  });
}

Arg GroupOperands::Stack(const Args& tensors, int axis) const {
  std::vector<ValueId> values;
  std::ranges::transform(tensors, std::back_inserter(values), ToValue);
  if (std::optional<Arg> gathered = Gather(values, axis)) return *std::move(gathered);
  return WithOwnGradient(layout_.EmitConcat(values, ConcatKind::kStack, axis, members_.back()),
                         tensors);
}

// The weights of a call that is itself a batch are concatenated once, and not twice.
Arg GroupOperands::Cat(const Args& tensors, int axis) const {
  std::vector<ValueId> values;
  for (const Arg& tensor : tensors) {
    const ValueId value = ToValue(tensor);
    const NodeId inner = graph_.producer(value);
    const auto is_plain_input = [&](ValueId operand) {
      return graph_[graph_.producer(operand)].kind() == NodeKind::kPlaceholder &&
             graph_.type(operand).dtype == graph_.type(value).dtype;
    };
    if (OpName(graph_, inner) == "cat" && graph_.has_one_use(value) &&
        NodeCall(graph_, inner).axis("dim") == axis &&
        std::ranges::all_of(graph_.operands(inner), is_plain_input) &&
        rewriter_.CanMove(inner, members_.back())) {
      std::ranges::copy(graph_.operands(inner), std::back_inserter(values));
    } else {
      values.push_back(value);
    }
  }
  const Arg concatenated = layout_.EmitConcat(values, ConcatKind::kCat, axis, members_.back());
  // A wide bias lacks the result's rows, so its gradient is a sum even over one.
  const bool is_summed =
      rewriter_.tensor(concatenated).rank() < graph_.type(graph_.result(members_[0])).rank();
  return is_summed ? concatenated : WithOwnGradient(concatenated, tensors);
}

// See analysis/shared_gradients.h. The derivative of a product with one makes a copy.
Arg GroupOperands::WithOwnGradient(const Arg& concatenated, const Args& tensors) const {
  if (!rewriter_.tensor(concatenated).requires_grad || tensors.size() != members_.size())
    return concatenated;
  for (size_t i = 0; i < members_.size(); ++i) {
    const NodeId member = members_[i];
    const ValueId tensor = ToValue(tensors[i]);
    int receivers = 0;
    bool is_receiver = false;
    for (const ValueId operand : graph_.operands(member)) {
      if (!GetsGradientOf(graph_, operand, member)) continue;
      ++receivers;
      is_receiver |= rewriter_.Current(operand) == tensor;
    }
    if (is_receiver && (receivers > 1 || MayShareGradient(graph_, graph_.result(member))) &&
        MayBecomeInputsGradient(graph_, rewriter_.facts().gradient_paths(), tensor, member))
      return rewriter_.Emit("mul.Tensor", {concatenated, 1});
  }
  return concatenated;
}

Arg GroupOperands::Integers(const Shape& values) const {
  if (!CanHoldConstants()) GiveUp("it needs a constant, which cannot be added after autograd");
  // PyTorch's tracers would fix the symbols at their present values.
  if (!std::ranges::all_of(values, &Size::is_constant))
    GiveUp("it needs a table of symbolic sizes");
  const std::string& device = input().device;
  // On a GPU, a literal is copied from the host at every call, which waits for the device.
  if (device != "cpu") {
    const Type type = Type::Tensor(DType::kInt64, {std::ssize(values)}, device);
    return ToArg(rewriter_.AddConstant(type, Args(values.begin(), values.end())));
  }
  return rewriter_.Emit("torch.tensor",
                        {Arg::List(values), DType::kInt64, Named{Named::Kind::kDevice, device}});
}

// For values that repeat or permute the slices of one tensor.
std::optional<Arg> GroupOperands::Gather(const std::vector<ValueId>& values, int axis) const {
  if (values.size() < kMinGathered || !CanHoldConstants()) return std::nullopt;
  if (std::ranges::adjacent_find(values, std::greater_equal()) == values.end()) return std::nullopt;
  std::vector<ValueId> distinct = values;
  std::ranges::sort(distinct);
  distinct.erase(std::ranges::unique(distinct).begin(), distinct.end());
  const auto start_of = [&](ValueId value) {
    const std::optional<Slice> slice = layout_.SliceOf(value);
    return slice ? slice->start.Estimate() : 0;
  };
  std::ranges::stable_sort(distinct, {}, start_of);
  if (distinct.size() < 2 || distinct == values) return std::nullopt;
  const std::vector<Layout::Part> parts =
      layout_.Merge(distinct, ConcatKind::kStack, axis, members_.back());
  if (parts.size() > 1 || !parts.front().view) return std::nullopt;

  absl::flat_hash_map<ValueId, int64_t> places;
  for (const ValueId value : distinct) places.emplace(value, std::ssize(places));
  Shape indices;
  for (const ValueId value : values) indices.emplace_back(places[value]);
  const Arg source = layout_.Emit(parts, distinct, ConcatKind::kStack, axis);
  return rewriter_.Emit("index_select", {source, axis, Integers(indices)});
}

}  // namespace graphopt
