#include "passes/layout/layout.h"

#include <algorithm>

#include "analysis/gradient_observer.h"
#include "ir/limits.h"
#include "ir/long_sizes.h"
#include "ops/geometry.h"

namespace graphopt {
namespace {

// Longer chains shrink a few links at a time, and the bound keeps each rewrite's cost constant.
constexpr size_t kMaxChain = 8;

// Merged parts cost a few views each, so a concat that has many is better made whole.
constexpr size_t kOperandsPerPart = 4;

LayoutKind LayoutKindOf(const Graph& graph, NodeId node) {
  const Call* call = graph[node].call;
  return call != nullptr ? call->op->layout_kind : LayoutKind::kNone;
}

bool IsFilled(const Type& type) {
  return type.is_tensor() && std::ranges::count(type.shape, Size(0)) == 0;
}

// A non-negative index, if it provably lies within `size` or at its end.
std::optional<Size> IndexWithin(const Size& index, const Size& size) {
  const Size wrapped = SurelyLessEqual(index, -1) ? index + size : index;
  const bool is_within =
      SurelyLessEqual(0, wrapped) && (SurelyLessEqual(0, index) || wrapped != index);
  return is_within && SurelyLessEqual(wrapped, size) ? std::optional(wrapped) : std::nullopt;
}

}  // namespace

bool IsLayoutOp(const Graph& graph, NodeId node) {
  return LayoutKindOf(graph, node) != LayoutKind::kNone;
}

const Shape& Layout::OffsetsOf(NodeId split) {
  Shape& offsets = offsets_[split];
  if (offsets.empty()) {
    const int axis = NodeCall(graph_, split).axis("dim");
    offsets.emplace_back(0);
    for (const ValueId result : graph_.results(split)) {
      if (CountTerms(offsets.back()) > kMaxInferredTerms) break;
      offsets.push_back(offsets.back() + graph_.type(result).shape[axis]);
    }
  }
  return offsets;
}

std::optional<Slice> Layout::SliceOf(ValueId value) {
  const NodeId node = graph_.producer(value);
  if (LayoutKindOf(graph_, node) != LayoutKind::kSlice || graph_[node].has_recorded_types)
    return std::nullopt;
  const std::string_view name = OpName(graph_, node);
  const NodeCall call(graph_, node);
  const int axis = call.axis("dim");
  const uint32_t index = graph_.result_index(value);
  if (name == "unbind.int") return Slice{axis, index, 1, 1, /*drops_axis=*/true};
  if (name == "split_with_sizes") {
    if (index >= OffsetsOf(node).size()) return std::nullopt;
    return Slice{axis, OffsetsOf(node)[index], graph_.type(value).shape[axis]};
  }

  const Size& size = call.input().shape[axis];
  if (name == "select.int") {
    // An index that may be out of range must still raise.
    const std::optional<Size> start = IndexWithin(call.size("index"), size);
    if (!start || !SurelyLessEqual(*start + 1, size)) return std::nullopt;
    return Slice{axis, *start, 1, 1, /*drops_axis=*/true};
  }
  const std::optional<Size> start = IndexWithin(call.has("start") ? call.size("start") : 0, size);
  if (!start) return std::nullopt;
  return Slice{axis, *start, graph_.type(value).shape[axis], call.size("step")};
}

bool Layout::CanSeeThrough(ValueId value, NodeId reader) {
  const NodeId node = graph_.producer(value);
  if (!IsLayoutOp(graph_, node) || graph_[node].has_recorded_types) return false;
  const ValueId operand = graph_.operand(node, 0);
  if (!IsFilled(graph_.type(operand)) || !IsFilled(graph_.type(value))) return false;
  if (!graph_[node].mode.grad && graph_.type(operand).requires_grad) return false;
  Storage& storage = rewriter_.facts().storage();
  return storage.InSameRegion(node, reader) && !storage.IsWrittenAfter(operand, node) &&
         !storage.IsWrittenAfter(value, node);
}

// Whether the link that makes `value` may be what keeps it apart from a tensor of the caller's.
bool Layout::MayCopyCallers(ValueId value) {
  const NodeId link = graph_.producer(value);
  const ValueId operand = graph_.operand(link, 0);
  if (!rewriter_.facts().storage().IsHeldByCaller(rewriter_.Current(operand))) return false;
  if (graph_[link].call->op->stride_use != StrideUse::kViewOrCopy)
    return EffectsOf(graph_, link).aliases.empty();
  const Type &from = graph_.type(operand), &to = graph_.type(value);
  return from.shape == to.shape ? !SameStrides(from, to) : !IsViewable(from, to.shape);
}

// Turns the view for the operand of `value`'s producer into the view for `value`.
bool Layout::Apply(ValueId value, View& view) {
  const NodeId node = graph_.producer(value);
  const LayoutKind map = LayoutKindOf(graph_, node);
  if (map == LayoutKind::kPermute) {
    view.Permute(NodeCall(graph_, node).axes("dims"));
    return true;
  }
  if (map == LayoutKind::kSlice) {
    const std::optional<Slice> slice = SliceOf(value);
    if (!slice || !view.Narrow(slice->axis, slice->start, slice->length, slice->step)) return false;
    if (slice->drops_axis) view.RemoveAxis(slice->axis);
    return true;
  }
  return view.Reshape(graph_.type(value).shape);
}

View Layout::Describe(ValueId value, NodeId reader, size_t links) {
  absl::InlinedVector<ValueId, kMaxChain> chain;
  const bool is_saved = static_cast<bool>(rewriter_.facts().storage().Saver(value));
  while (chain.size() < std::min(links, kMaxChain) && CanSeeThrough(value, reader) &&
         !(is_saved && MayCopyCallers(value))) {
    chain.push_back(value);
    value = rewriter_.Current(graph_.operand(graph_.producer(value), 0));
  }
  View view(value, graph_.type(value).shape);
  for (size_t link = chain.size(); link-- > 0;) {
    if (Apply(chain[link], view)) continue;
    // The map starts afresh: before this link if it can, and otherwise after it.
    const ValueId operand = rewriter_.Current(graph_.operand(graph_.producer(chain[link]), 0));
    view = View(operand, graph_.type(operand).shape);
    if (!Apply(chain[link], view)) view = View(chain[link], graph_.type(chain[link]).shape);
  }
  return view;
}

// A stack of all that an unbind gave only moves an axis. Each link of a batched chain is one.
std::optional<View> Layout::Restack(absl::Span<const ValueId> operands, int axis, NodeId reader) {
  if (operands.size() < 2) return std::nullopt;
  const NodeId unbind = graph_.producer(operands.front());
  if (OpName(graph_, unbind) != "unbind.int" ||
      !std::ranges::equal(operands, graph_.results(unbind)) ||
      !CanSeeThrough(operands.front(), reader))
    return std::nullopt;
  View view = Describe(rewriter_.Current(graph_.operand(unbind, 0)), reader, kMaxChain - 1);
  view.MoveAxis(NodeCall(graph_, unbind).axis("dim"), axis);
  if (!view.IsEmittable(graph_.type(view.source()).shape)) return std::nullopt;
  return view;
}

std::vector<Layout::Part> Layout::Merge(absl::Span<const ValueId> operands, ConcatKind concat,
                                        int axis, NodeId reader) {
  if (concat == ConcatKind::kStack) {
    if (std::optional<View> whole = Restack(operands, axis, reader))
      return {{0, operands.size(), std::move(whole)}};
  }
  std::vector<Part> parts;
  // A part that did not grow, or cannot be emitted, goes with the plain operands before it.
  const auto close_last = [&] {
    if (parts.empty()) return;
    Part& last = parts.back();
    if (last.view && (last.count > 1 || operands.size() == 1) &&
        last.view->IsEmittable(rewriter_.graph().type(last.view->source()).shape))
      return;
    last.view.reset();
    if (parts.size() == 1 || parts[parts.size() - 2].view) return;
    parts[parts.size() - 2].count += last.count;
    parts.pop_back();
  };
  for (size_t i = 0; i < operands.size(); ++i) {
    const bool may_merge = operands.size() == 1 || IsLayoutOp(graph_, graph_.producer(operands[i]));
    if (!may_merge || !IsFilled(graph_.type(operands[i]))) {
      close_last();
      if (parts.empty() || parts.back().view) parts.push_back({i, 0});
      ++parts.back().count;
      continue;
    }
    View view = Describe(operands[i], reader);
    if (concat == ConcatKind::kStack) view.InsertAxis(axis);
    if (!parts.empty() && parts.back().view && parts.back().view->Append(view, axis)) {
      ++parts.back().count;
      continue;
    }
    close_last();
    parts.push_back({i, 1, std::move(view)});
  }
  close_last();
  return parts;
}

Arg Layout::Emit(const std::vector<Part>& parts, absl::Span<const ValueId> operands,
                 ConcatKind concat, int axis, bool fresh) {
  const bool is_alone = parts.size() == 1;
  Args emitted;
  for (const auto& [first, count, view] : parts) {
    if (view) {
      emitted.push_back(view->Emit(rewriter_, ToArg(view->source()), fresh && is_alone));
      if (is_alone) return emitted.front();
      continue;
    }
    Args plain;
    std::ranges::transform(operands.subspan(first, count), std::back_inserter(plain), ToArg);
    if (concat == ConcatKind::kCat) {
      emitted.insert(emitted.end(), plain.begin(), plain.end());
    } else if (count == 1 && !is_alone) {
      emitted.push_back(rewriter_.Emit("unsqueeze", {plain.front(), axis}));
    } else {
      emitted.push_back(rewriter_.Emit("stack", {Arg::List(plain), axis}));
      if (is_alone) return emitted.front();
    }
  }
  return rewriter_.Emit("cat", {Arg::List(emitted), axis});
}

void Layout::RequireUnseenGradient(ValueId value) {
  if (const NodeId observer = GradientObserver(graph_, value)) {
    throw Declined(kStridesVisible,
                   fmt::format("the backward of {} would see another layout of its gradient",
                               rewriter_.blame().Call(observer)));
  }
}

Arg Layout::EmitConcat(absl::Span<const ValueId> operands, ConcatKind concat, int axis,
                       NodeId reader) {
  for (const ValueId operand : operands) RequireUnseenGradient(operand);
  std::vector<Part> parts = Merge(operands, concat, axis, reader);
  if (parts.size() > 1 + operands.size() / kOperandsPerPart) parts = {{0, operands.size()}};
  if (parts.size() == 1 && !parts.front().view) {
    if (std::optional<Arg> emitted = ConcatBeforeViews(operands, concat, axis, reader))
      return *std::move(emitted);
  }
  return Emit(parts, operands, concat, axis);
}

std::optional<Arg> Layout::ConcatBeforeViews(absl::Span<const ValueId> operands, ConcatKind concat,
                                             int axis, NodeId reader) {
  const NodeId first = graph_.producer(operands.front());
  const std::string_view name = OpName(graph_, first);
  if (operands.size() < 2 || (name != "permute" && name != "unsqueeze")) return std::nullopt;
  Args sources;
  for (const ValueId operand : operands) {
    const NodeId view = graph_.producer(operand);
    if (graph_[view].call != graph_[first].call || !CanSeeThrough(operand, reader))
      return std::nullopt;
    sources.push_back(ToArg(rewriter_.Current(graph_.operand(view, 0))));
  }
  if (name == "unsqueeze") {
    if (concat != ConcatKind::kCat || NodeCall(graph_, first).axis("dim") != axis)
      return std::nullopt;
    return rewriter_.Emit("stack", {Arg::List(sources), axis});
  }
  std::vector<int> order = NodeCall(graph_, first).axes("dims");
  if (concat == ConcatKind::kCat)
    return rewriter_.Permute(rewriter_.Emit("cat", {Arg::List(sources), order[axis]}), order);
  for (int& each : order) ++each;
  order.insert(order.begin() + axis, 0);
  return rewriter_.Permute(rewriter_.Emit("stack", {Arg::List(sources), 0}), order);
}

}  // namespace graphopt
