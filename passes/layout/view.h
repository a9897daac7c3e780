// The layout algebra's one idea: a view, described as a source and an index map.
//
// Splits, slices, permutes and reshapes only change the map, and neighbouring views of one source
// merge into one view. So no pattern is needed for each shape of split and cat: compose the maps,
// and emit the result. Maps are over logical indices, so strides play no part.
#pragma once

#include <absl/container/inlined_vector.h>

#include <optional>
#include <vector>

#include "ir/id.h"
#include "ops/invocation.h"

namespace graphopt {

// `length` indices of one axis of the source, `step` apart.
struct Run {
  int axis;
  Size length;
  Size step;
  bool operator==(const Run&) const = default;
};

class View {
 public:
  // All of `source`.
  View(ValueId source, const Shape& shape);

  ValueId source() const { return source_; }

  // Those that return false could not be expressed, and leave the view unusable.
  bool Narrow(int axis, const Size& start, const Size& length, const Size& step);
  bool Reshape(const Shape& shape);
  void Permute(const std::vector<int>& order);
  void MoveAxis(int from, int to);
  void InsertAxis(int axis) { axes_.emplace(axes_.begin() + axis); }
  void RemoveAxis(int axis) { axes_.erase(axes_.begin() + axis); }  // Of length one.

  // Concatenates `next` along `axis`, if the two make one view. Otherwise changes nothing.
  bool Append(const View& next, int axis);

  // Whether slices, a permute and reshapes can produce it: it has no gaps inside, and no repeats.
  // It must also be known whether they slice an inner axis, or PyTorch would guard on that.
  bool IsEmittable(const Shape& source) const;
  // With `fresh`, the result is contiguous and shares no storage; otherwise it is a view if it can
  // be. `source` is the builder's name for the source.
  Arg Emit(Builder& builder, const Arg& source, bool fresh) const;

 private:
  // An axis counts through its runs as through digits, the last fastest. Length one has none.
  using Runs = absl::InlinedVector<Run, 1>;
  struct Slot;

  static void Coalesce(Runs& runs);
  static Size Length(absl::Span<const Run> runs);
  std::vector<Slot> SlotsInSourceOrder() const;
  static Run SliceOf(int axis, const std::vector<Slot>& slots);
  Arg EmitSlices(Builder& builder, Arg source, const std::vector<Slot>& slots) const;

  ValueId source_;
  Shape starts_;  // On each axis of the source.
  absl::InlinedVector<Runs, 4> axes_;
};

}  // namespace graphopt
