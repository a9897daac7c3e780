#include "runtime/steps.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace graphopt::tiles {

View Steps::NewTile(Extents extents) {
  View view = View::Dense(static_cast<int>(buffers.size()), std::move(extents));
  buffers.push_back({Buffer::Kind::kTile, view.count()});
  return view;
}

View Steps::Constant(double value) {
  return value == 0 && !std::signbit(value) ? Zero() : Constants({static_cast<float>(value)}, {});
}

View Steps::Constants(const std::vector<float>& values, Extents extents) {
  const int64_t offset = std::ssize(constants);
  constants.insert(constants.end(), values.begin(), values.end());
  return View::Dense(0, std::move(extents), offset);
}

View Steps::Import(Slot slot, Extents extents) {
  View view = NewTile(std::move(extents));
  Buffer& buffer = buffers.back();
  buffer.slot = slot;
  buffer.awaits_load = slot.row_axis >= 0;
  if (slot.row_axis < 0)
    buffer.kind =
        slot.role == Slot::kOperandGradient ? Buffer::Kind::kWeightGradient : Buffer::Kind::kWeight;
  return view;
}

void Steps::Store(Slot slot, View view) {
  if (IsShared(view) || !view.is_dense()) view = Map(Function::kCopy, {view});
  Append({.kind = Step::Kind::kStore, .in = {std::move(view)}, .slot = slot});
}

View Steps::Map(Function function, absl::InlinedVector<View, 3> in) {
  Extents extents;
  for (const View& view : in) extents = Broadcast(extents, view.extents);
  View out = NewTile(std::move(extents));
  MapInto(out, function, std::move(in));
  return out;
}

void Steps::MapInto(const View& out, Function function, absl::InlinedVector<View, 3> in) {
  Append({Step::Kind::kMap, out, std::move(in), function});
}

void Steps::Place(const View& out, const View& source) {
  Append({.kind = Step::Kind::kMap, .out = out, .in = {source}, .may_be_elided = true});
}

void Steps::Sum(const Destination& out, const View& terms) {
  if (IsShared(out.view)) return Append({Step::Kind::kSumRows, out.view, {AsTile(terms)}});
  Append({Step::Kind::kMap, out.view, {terms}, Function::kCopy, out.adds}, &out.view);
}

void Steps::SumProducts(const Destination& out, View a, View b, const View& bias) {
  if (IsShared(out.view))
    return Append({Step::Kind::kSumRows, out.view, {AsTile(a), AsTile(b)}, Function::kMul});
  if (IsShared(b)) std::swap(a, b);
  const bool is_matmul = IsShared(a) && !IsShared(b);
  const bool takes_bias = is_matmul && IsShared(bias) && !out.adds;
  Append(is_matmul ? Step{Step::Kind::kMatmul,
                          out.view,
                          {a, b, takes_bias ? bias : Zero()},
                          Function::kCopy,
                          out.adds}
                   : Step{Step::Kind::kMap, out.view, {a, b}, Function::kMul, out.adds},
         &out.view);
  if (!takes_bias && bias != Zero()) Sum({out.view, /*adds=*/true}, bias);
}

std::vector<int> Steps::CountMentions() const {
  std::vector<int> mentions(buffers.size());
  for (const Step& step : list) {
    ++mentions[step.out.buffer];
    for (const View& view : step.in) ++mentions[view.buffer];
  }
  return mentions;
}

// A kernel sums over one axis, so a sum over more starts from zeros.
void Steps::Append(Step step, const View* zeroed_first) {
  Extents extents = step.out.extents;
  for (const View& view : step.in) extents = Broadcast(extents, view.extents);
  const auto prepare = [&](View& view) {
    Buffer& buffer = buffers[view.buffer];
    if (std::exchange(buffer.awaits_load, false)) {
      list.push_back({.kind = Step::Kind::kLoad,
                      .out = View::Dense(view.buffer, {buffer.count}),
                      .slot = buffer.slot});
    }
    view = view.BroadcastTo(extents);
  };
  std::ranges::for_each(step.in, prepare);
  prepare(step.out);
  if (zeroed_first != nullptr && !step.adds && step.out.CountRepeatingAxes() > 1) {
    MapInto(*zeroed_first, Function::kCopy, {Zero()});
    step.adds = true;
  }
  list.push_back(std::move(step));
}

}  // namespace graphopt::tiles
