// Decides which calls are alike enough to batch.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "rewrite/pass.h"

namespace graphopt {

// The engine takes calls of equal shape, then those of unequal width, and last the writes to
// buffers, which the first two add to.
enum class Round : uint8_t { kEven, kWide, kWrites };

// The running pass that takes an op, or null.
using Selector = std::function<const Pass*(const Op&)>;

// Calls have the same signature if they agree in op, attributes, mode, each operand's type but for
// strides, and the outputs that send them gradients. The op may leave some of that free.
struct Signatures {
  static constexpr uint32_t kNone = 0;
  SideTable<NodeId, uint32_t> of;  // kNone for a node that has no siblings.
  std::vector<uint32_t> counts = {0};
};

// Reports the look-alikes that it has to keep apart.
Signatures FindSignatures(PassContext& context, Unit& unit, Round round, const Selector& selector);

}  // namespace graphopt
