#include "runtime/view.h"

#include <algorithm>
#include <numeric>

#include "ops/geometry.h"

namespace graphopt::tiles {
namespace {

// A tile of such rows takes 128 MB.
constexpr double kMaxRowElements = 1 << 20;
constexpr double kMaxWeightElements = 1 << 28;

}  // namespace

std::optional<int> RowAxis(const Type& type) {
  std::optional<int> found;
  for (int axis = 0; axis < type.rank(); ++axis) {
    if (type.shape[axis].is_constant()) continue;
    if (found || type.shape[axis].symbol() == nullptr) GiveUp("it mixes the rows");
    found = axis;
  }
  return found;
}

Extents ExtentsOf(const Type& type) {
  Extents extents;
  double count = 1;
  for (const Size& size : type.shape)
    count *= static_cast<double>(extents.emplace_back(size.is_constant() ? size.constant() : 1));
  if (count == 0) GiveUp("a tensor of {} is empty", ToString(type.shape));
  if (count > (RowAxis(type) ? kMaxRowElements : kMaxWeightElements))
    GiveUp("a tensor of {} is too large for a tile", ToString(type.shape));
  return extents;
}

Extents Broadcast(Extents a, const Extents& b) {
  if (a.size() < b.size()) a.insert(a.begin(), b.size() - a.size(), 1);
  std::transform(b.rbegin(), b.rend(), a.rbegin(), a.rbegin(), std::ranges::max);
  return a;
}

View View::Dense(int buffer, Extents extents, int64_t offset) {
  Extents strides(extents.size(), 1);
  for (size_t axis = extents.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * extents[axis];
  return {buffer, offset, std::move(extents), std::move(strides)};
}

int64_t View::count() const {
  return std::reduce(extents.begin(), extents.end(), int64_t{1}, std::multiplies());
}

bool View::is_dense() const {
  int64_t expected = 1;
  for (int axis = rank(); axis-- > 0; expected *= extents[axis]) {
    if (extents[axis] > 1 && strides[axis] != expected) return false;
  }
  return true;
}

int View::CountRepeatingAxes() const {
  int count = 0;
  for (int axis = 0; axis < rank(); ++axis) count += extents[axis] > 1 && strides[axis] == 0;
  return count;
}

View View::BroadcastTo(const Extents& target) const {
  View view{buffer, offset, target, Extents(target.size(), 0)};
  for (int axis = 0; axis < rank(); ++axis) {
    const int place = view.rank() - rank() + axis;
    if (place < 0 || (extents[axis] > 1 && extents[axis] != target[place]))
      GiveUp("its operands' shapes do not fit");
    if (extents[axis] > 1) view.strides[place] = strides[axis];
  }
  return view;
}

View View::Narrow(int axis, int64_t start, int64_t length, int64_t step) const {
  View view = *this;
  view.offset += start * strides[axis];
  view.extents[axis] = length;
  if (length > 1) view.strides[axis] *= step;
  return view;
}

View View::Squeeze(int axis) const {
  View view = *this;
  view.extents.erase(view.extents.begin() + axis);
  view.strides.erase(view.strides.begin() + axis);
  return view;
}

View View::Permute(const std::vector<int>& order) const {
  View view = *this;
  for (int axis = 0; axis < rank(); ++axis) {
    view.extents[axis] = extents[order[axis]];
    view.strides[axis] = strides[order[axis]];
  }
  return view;
}

std::optional<View> View::Reshape(const Extents& target) const {
  if (Dense(buffer, target).count() != count()) GiveUp("its operands' shapes do not fit");
  if (is_dense()) return Dense(buffer, target, offset);
  const Type source{.kind = Type::Kind::kTensor,
                    .shape = {extents.begin(), extents.end()},
                    .strides = {strides.begin(), strides.end()}};
  const std::optional<Shape> found = ViewStrides(source, {target.begin(), target.end()});
  if (!found) return std::nullopt;
  View view{buffer, offset, target};
  std::ranges::transform(*found, std::back_inserter(view.strides), &Size::constant);
  return view;
}

}  // namespace graphopt::tiles
