#include "passes/layout/view.h"

#include <algorithm>
#include <numeric>

namespace graphopt {

// One run, or one axis of length one, and its place among the view's own.
struct View::Slot {
  const Run* run;
  int place;
};

View::View(ValueId source, const Shape& shape)
    : source_(source), starts_(shape.size(), 0), axes_(shape.size()) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1) axes_[axis].push_back({static_cast<int>(axis), shape[axis], 1});
  }
}

Size View::Length(absl::Span<const Run> runs) {
  Size length = 1;
  for (const Run& run : runs) length *= run.length;
  return length;
}

void View::Coalesce(Runs& runs) {
  for (size_t i = runs.size(); i-- > 1;) {
    Run &outer = runs[i - 1], &inner = runs[i];
    if (outer.axis != inner.axis || outer.step != inner.length * inner.step) continue;
    outer = {inner.axis, outer.length * inner.length, inner.step};
    runs.erase(runs.begin() + i);
  }
}

bool View::Narrow(int axis, const Size& start, const Size& length, const Size& step) {
  Runs& runs = axes_[axis];
  if (runs.empty()) return length == 1;
  Run& outer = runs.front();
  const Size inner = Length(absl::MakeSpan(runs).subspan(1));
  const std::optional<Size> first = ExactDiv(start, inner), count = ExactDiv(length, inner);
  if (first && count && (step == 1 || runs.size() == 1)) {
    starts_[outer.axis] += *first * outer.step;
    outer = {outer.axis, *count, outer.step * step};
    if (*count == 1) runs.erase(runs.begin());
    return true;
  }
  // Otherwise it must lie within one index of the outermost run.
  if (!start.is_constant() || !inner.is_constant()) return false;
  const Size within = Mod(start, inner);
  if (!SurelyLessEqual(within + (length - 1) * step, inner - 1)) return false;
  starts_[outer.axis] += FloorDiv(start, inner) * outer.step;
  runs.erase(runs.begin());
  return Narrow(axis, within, length, step);
}

bool View::Reshape(const Shape& shape) {
  Runs all;
  for (const Runs& runs : axes_) all.insert(all.end(), runs.begin(), runs.end());
  Coalesce(all);
  axes_.assign(shape.size(), {});
  auto* next = all.begin();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    for (Size wanted = shape[axis]; wanted != 1;) {
      if (next == all.end()) return false;
      if (const std::optional<Size> left = ExactDiv(wanted, next->length)) {
        axes_[axis].push_back(*next++);
        wanted = *left;
      } else if (const std::optional<Size> rest = ExactDiv(next->length, wanted)) {
        axes_[axis].push_back({next->axis, std::exchange(wanted, 1), next->step * *rest});
        next->length = *rest;
      } else {
        return false;
      }
    }
  }
  return next == all.end();
}

void View::Permute(const std::vector<int>& order) {
  const auto before = axes_;
  for (size_t axis = 0; axis < axes_.size(); ++axis) axes_[axis] = before[order[axis]];
}

void View::MoveAxis(int from, int to) {
  Runs moved = std::move(axes_[from]);
  axes_.erase(axes_.begin() + from);
  axes_.insert(axes_.begin() + to, std::move(moved));
}

bool View::Append(const View& next, int axis) {
  if (source_ != next.source_) return false;
  for (size_t other = 0; other < axes_.size(); ++other) {
    if (static_cast<int>(other) != axis && axes_[other] != next.axes_[other]) return false;
  }
  // The two must be a fixed distance apart along one axis of the source.
  int along = -1;
  for (size_t i = 0; i < starts_.size(); ++i) {
    if (starts_[i] == next.starts_[i]) continue;
    if (along >= 0) return false;
    along = static_cast<int>(i);
  }
  if (along < 0) return false;
  const Size distance = next.starts_[along] - starts_[along];
  if (!SurelyLessEqual(0, distance)) return false;

  // Each is read as an outermost run on that axis, perhaps of length one, over equal inner runs.
  const absl::Span<const Run> mine = axes_[axis], theirs = next.axes_[axis];
  for (const auto& [my_outer, their_outer] :
       {std::pair(true, true), {true, false}, {false, true}, {false, false}}) {
    if ((my_outer && mine.empty()) || (their_outer && theirs.empty())) continue;
    const absl::Span<const Run> inner = mine.subspan(my_outer ? 1 : 0);
    if (inner != theirs.subspan(their_outer ? 1 : 0)) continue;
    const Run a = my_outer ? mine.front() : Run{along, 1, distance};
    const Run b = their_outer ? theirs.front() : Run{along, 1, a.step};
    if (a.axis != along || b.axis != along || a.step != b.step || a.length * a.step != distance)
      continue;
    Runs merged = {{along, a.length + b.length, a.step}};
    merged.insert(merged.end(), inner.begin(), inner.end());
    Coalesce(merged);
    axes_[axis] = std::move(merged);
    return true;
  }
  return false;
}

// Axes of length one come first.
std::vector<View::Slot> View::SlotsInSourceOrder() const {
  std::vector<Slot> slots;
  for (const Runs& runs : axes_) {
    if (runs.empty()) slots.push_back({nullptr, static_cast<int>(slots.size())});
    for (const Run& run : runs) slots.push_back({&run, static_cast<int>(slots.size())});
  }
  std::ranges::stable_sort(slots, {}, [](const Slot& slot) {
    return slot.run == nullptr ? std::pair(-1, 0.0)
                               : std::pair(slot.run->axis, -slot.run->step.Estimate());
  });
  return slots;
}

// What the slots take of one axis of the source, if they leave no gaps.
Run View::SliceOf(int axis, const std::vector<Slot>& slots) {
  Run slice{axis, 1, 1};
  for (const Slot& slot : slots) {
    if (slot.run == nullptr || slot.run->axis != axis) continue;
    slice = {axis, slice.length * slot.run->length, slot.run->step};
  }
  return slice;
}

bool View::IsEmittable(const Shape& source) const {
  const auto has_gap = [](const Slot& outer, const Slot& inner) {
    return outer.run != nullptr && outer.run->axis == inner.run->axis &&
           outer.run->step != inner.run->length * inner.run->step;
  };
  const std::vector<Slot> slots = SlotsInSourceOrder();
  for (int axis = 1; axis < static_cast<int>(source.size()); ++axis) {
    const Size length = SliceOf(axis, slots).length;
    if (length != 1 && ProveEqual(length, source[axis]) == Truth::kUnknown) return false;
  }
  return std::ranges::adjacent_find(slots, has_gap) == slots.end();
}

Arg View::EmitSlices(Builder& builder, Arg source, const std::vector<Slot>& slots) const {
  const Shape whole = builder.tensor(source).shape;
  for (int axis = static_cast<int>(whole.size()) - 1; axis >= 0; --axis) {
    const auto [_, length, step] = SliceOf(axis, slots);
    const Size& start = starts_[axis];
    if (length == 1 && builder.tensor(source).shape.size() > slots.size()) {
      source = builder.Emit("select.int", {source, axis, start});
    } else if (length != whole[axis]) {
      source = builder.Emit("slice.Tensor",
                            {source, axis, start, start + (length - 1) * step + 1, step});
      if (builder.tensor(source).shape[axis] != length) GiveUp("a slice's length is not provable");
    }
  }
  return source;
}

Arg View::Emit(Builder& builder, const Arg& source, bool fresh) const {
  std::vector<Slot> slots = SlotsInSourceOrder();
  Arg x = EmitSlices(builder, source, slots);

  // Where the slices left axes of length one, ours may as well stand: that can spare a reshape.
  const auto is_unit = [](const Slot& slot) { return slot.run == nullptr; };
  const Shape sliced = builder.tensor(x).shape;
  if (sliced.size() == slots.size() &&
      std::ranges::count(sliced, Size(1)) == std::ranges::count_if(slots, is_unit)) {
    const std::vector<Slot> sorted = slots;
    auto unit = sorted.begin(), other = std::ranges::find_if_not(sorted, is_unit);
    for (size_t axis = 0; axis < slots.size(); ++axis)
      slots[axis] = sliced[axis] == 1 ? *unit++ : *other++;
  }

  Shape unpacked, shape;
  std::vector<int> order(slots.size()), moved;
  for (size_t axis = 0; axis < slots.size(); ++axis) {
    unpacked.push_back(is_unit(slots[axis]) ? 1 : slots[axis].run->length);
    order[slots[axis].place] = static_cast<int>(axis);
    if (!is_unit(slots[axis])) moved.push_back(slots[axis].place);
  }
  for (const Runs& runs : axes_) shape.push_back(Length(runs));
  if (!std::ranges::is_sorted(moved)) x = builder.Permute(builder.Reshape(x, unpacked), order);
  if (!fresh) return builder.Reshape(x, shape);

  // Unlike a reshape's, this result is no view as far as autograd knows.
  x = builder.Emit("clone", {x, Arg::MemoryFormat("contiguous_format")});
  return builder.tensor(x).shape == shape ? x : builder.Emit("_unsafe_view", {x, Arg::List(shape)});
}

}  // namespace graphopt
