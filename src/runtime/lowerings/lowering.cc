#include "runtime/lowerings/lowering.h"

#include <algorithm>

namespace graphopt::tiles {

Tile Apply(Function function, std::initializer_list<Tile> operands) {
  Steps& steps = *std::ranges::find_if(operands, &Tile::steps)->steps;
  absl::InlinedVector<View, 3> views;
  for (const Tile& operand : operands)
    views.push_back(operand.steps != nullptr ? operand.view : steps.Constant(operand.number));
  return {steps, steps.Map(function, std::move(views))};
}

const Lowering* FindLowering(const Op& op) {
  static const auto* const kLowerings = [] {
    auto* lowerings = new Lowerings;
    AddPointwiseLowerings(*lowerings);
    AddLayoutLowerings(*lowerings);
    AddReductionLowerings(*lowerings);
    AddMatmulLowerings(*lowerings);
    AddEmbeddingLowerings(*lowerings);
    AddCompositeLowerings(*lowerings);
    return lowerings;
  }();
  const auto found = kLowerings->find(op.name);
  return found != kLowerings->end() ? &found->second : nullptr;
}

bool IsView(const Op& op) {
  return (op.layout_kind != LayoutKind::kNone && !op.is(Trait::kCopy)) || op.name == "expand" ||
         op.name == "detach";
}

}  // namespace graphopt::tiles
