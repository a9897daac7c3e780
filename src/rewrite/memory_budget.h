// The value of the option `memory_budget`.
#pragma once

#include <string>
#include <string_view>

#include "rewrite/settings.h"

namespace graphopt {

struct MemoryBudget {
  enum class Kind : uint8_t { kNone, kBytes, kFraction, kLeast };
  Kind kind = Kind::kNone;
  double amount = 0;

  // Throws Invalid.
  static MemoryBudget Parse(std::string_view text);
};

// With a budget, the planner chooses which saved values are packed or quantized.
inline bool HasMemoryBudget(const Settings& settings) {
  return !settings.Get<std::string>("memory_budget").empty();
}

// As a budget is written, and rounded up, so that it holds that many.
std::string SpellBytes(double bytes);

}  // namespace graphopt
