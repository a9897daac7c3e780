// Typed indices, and dense tables keyed by them.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <utility>
#include <vector>

namespace graphopt {

template <class Tag>
struct Id {
  static constexpr uint32_t kNone = UINT32_MAX;
  uint32_t index = kNone;

  explicit operator bool() const { return index != kNone; }
  auto operator<=>(const Id&) const = default;

  template <class H>
  friend H AbslHashValue(H state, Id id) {
    return H::combine(std::move(state), id.index);
  }
};

using NodeId = Id<struct NodeTag>;
using ValueId = Id<struct ValueTag>;
using LocationId = Id<struct LocationTag>;
using OriginId = Id<struct OriginTag>;

// Facts kept beside a graph. It grows with the graph, so an id never seen reads as `T{}`; growing
// invalidates references.
template <class Key, class T>
class SideTable {
 public:
  T& operator[](Key key) {
    if (key.index >= slots_.size()) Grow(key.index);
    return slots_[key.index].value;
  }

 private:
  struct Slot {  // Keeps bool out of std::vector's packed form.
    T value{};
  };

  // Room that is only reserved costs no page faults.
  [[gnu::noinline]] void Grow(size_t index) {
    const size_t size = index + 1 + std::min<size_t>(index, 256);
    if (size > slots_.capacity()) slots_.reserve(2 * size);
    slots_.resize(size);
  }

  std::vector<Slot> slots_;
};

}  // namespace graphopt
