// Typed indices, and dense tables keyed by them.
#pragma once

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
    if (key.index >= slots_.size()) slots_.resize(key.index + 1 + slots_.size() / 2);
    return slots_[key.index].value;
  }

 private:
  struct Slot {  // Keeps bool out of std::vector's packed form.
    T value{};
  };
  std::vector<Slot> slots_;
};

}  // namespace graphopt
