#include "ops/conditions.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <utility>

namespace graphopt {
namespace {

using enum Condition::Relation;

// Rules reach the Assume functions through helpers that see shapes alone, and no call.
std::vector<Condition>*& Recording() {
  thread_local std::vector<Condition>* conditions = nullptr;
  return conditions;
}

bool Assume(Truth truth, Condition::Relation relation, const Size& a, const Size& b) {
  if (truth == Truth::kUnknown && Recording() != nullptr) Recording()->push_back({relation, a, b});
  return truth != Truth::kNo;
}

bool SurelyDiffer(const Size& a, const Size& b) { return ProveEqual(a, b) == Truth::kNo; }

}  // namespace

std::vector<Condition> RecordConditions(const std::function<void()>& rule) {
  std::vector<Condition> conditions;
  {
    const absl::Cleanup restore = [outer = std::exchange(Recording(), &conditions)] {
      Recording() = outer;
    };
    rule();
  }
  return conditions;
}

bool AssumeEqual(const Size& a, const Size& b) { return Assume(ProveEqual(a, b), kEqual, a, b); }

bool AssumeEqualShapes(const Shape& a, const Shape& b) {
  return std::ranges::equal(a, b, AssumeEqual);
}

bool AssumeUnequal(const Size& a, const Size& b) {
  return a != b && (SurelyDiffer(a, b) || Assume(Truth::kUnknown, kUnequal, a, b));
}

bool AssumeLessEqual(const Size& a, const Size& b) {
  return Assume(ProveLessEqual(a, b), kLessEqual, a, b);
}

bool AssumeBroadcasts(const Size& from, const Size& to) {
  if (from == 1 || from == to) return true;
  if (SurelyDiffer(from, 1)) return AssumeEqual(from, to);
  if (SurelyDiffer(from, to)) return AssumeEqual(from, 1);
  return AssumeEqual((from - 1) * (from - to), 0);
}

bool AssumeSeveralElements(const Shape& sizes) {
  return std::ranges::any_of(sizes, [](const Size& size) { return SurelyDiffer(size, 1); }) ||
         AssumeUnequal(Product(sizes), 1);
}

}  // namespace graphopt
