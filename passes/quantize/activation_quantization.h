// FP8 storage as one of the memory planner's choices. The running pass must be
// activation_quantization, whose options both functions read.
#pragma once

#include <functional>
#include <vector>

#include "passes/memory/codec.h"

namespace graphopt {

// Saved values of the forward that are stored as one tensor.
struct Offer {
  std::vector<ValueId> sent;
  Codec codec;
};
std::vector<Offer> OfferFp8(PassContext& context);

using IsChosen = std::function<bool(ValueId sent)>;
void SaveInFp8(PassContext& context, const IsChosen& is_chosen);

}  // namespace graphopt
