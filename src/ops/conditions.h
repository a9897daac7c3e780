// What a call needs of its symbolic sizes in order not to raise.
//
// A type rule states each such need through an Assume function, which answers false only if the
// need is provably not met. One that is neither proved nor refuted is a condition. A rewrite that
// removes the call must assert it, or the program would stop raising.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "ir/size.h"

namespace graphopt {

struct Condition {
  enum class Relation : uint8_t { kEqual, kUnequal, kLessEqual };
  Relation relation;
  Size left, right;

  bool operator==(const Condition&) const = default;
  template <class H>
  friend H AbslHashValue(H state, const Condition& condition) {
    return H::combine(std::move(state), condition.relation, condition.left, condition.right);
  }
};

// Runs `rule`, and returns the conditions that it assumed.
std::vector<Condition> RecordConditions(const std::function<void()>& rule);

bool AssumeEqual(const Size& a, const Size& b);
bool AssumeEqualShapes(const Shape& a, const Shape& b);
bool AssumeUnequal(const Size& a, const Size& b);
bool AssumeLessEqual(const Size& a, const Size& b);
// That `from` is one or `to`.
bool AssumeBroadcasts(const Size& from, const Size& to);
// That not all of them are one.
bool AssumeSeveralElements(const Shape& sizes);

}  // namespace graphopt
