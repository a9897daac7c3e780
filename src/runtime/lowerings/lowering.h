// How each op becomes steps: the runtime's instruction selection.
#pragma once

#include <string_view>

#include "runtime/tile_builder.h"

namespace graphopt::tiles {

// A view or a number that knows its steps, so that formulas can be written as formulas.
struct Tile {
  Tile(Steps& owner, View at) : steps(&owner), view(std::move(at)) {}
  Tile(double constant) : number(constant) {}

  Steps* steps = nullptr;
  View view;
  double number = 0;
};

// At least one operand must be no number.
Tile Apply(Function function, std::initializer_list<Tile> operands);
inline Tile operator+(const Tile& a, const Tile& b) { return Apply(Function::kAdd, {a, b}); }
inline Tile operator-(const Tile& a, const Tile& b) { return Apply(Function::kSub, {a, b}); }
inline Tile operator*(const Tile& a, const Tile& b) { return Apply(Function::kMul, {a, b}); }
inline Tile operator/(const Tile& a, const Tile& b) { return Apply(Function::kDiv, {a, b}); }
inline Tile operator<(const Tile& a, const Tile& b) { return Apply(Function::kLess, {a, b}); }
inline Tile operator<=(const Tile& a, const Tile& b) { return Apply(Function::kLessEqual, {a, b}); }
inline Tile Equal(const Tile& a, const Tile& b) { return Apply(Function::kEqual, {a, b}); }
inline Tile Exp(const Tile& x) { return Apply(Function::kExp, {x}); }
inline Tile Sqrt(const Tile& x) { return Apply(Function::kSqrt, {x}); }
inline Tile MulAdd(const Tile& a, const Tile& b, const Tile& c) {
  return Apply(Function::kMulAdd, {a, b, c});
}
inline Tile Select(const Tile& holds, const Tile& a, const Tile& b) {
  return Apply(Function::kSelect, {holds, a, b});
}

// A call that is being lowered.
class Site : public Invocation {
 public:
  Site(const Invocation& call, TileBuilder& owner, const Results& types)
      : Invocation(call), builder(owner), steps(owner.steps), results(types) {}

  Tile operator()(std::string_view name) const { return {steps, builder.Read((*this)[name])}; }
  Extents extents(size_t result = 0) const { return ExtentsOf(results[result]); }

  TileBuilder& builder;
  Steps& steps;
  const Results& results;
};

using Views = absl::InlinedVector<View, 1>;

struct Lowering {
  // Unless the op is a view, each result is all of a new buffer.
  std::function<Views(const Site&)> emit;
  bool uses_derivatives =
      false;            // Those of the op's entry. Otherwise `emit` sees to the gradients.
  Expansion expansion;  // In place of `emit`.
};
using Lowerings = absl::flat_hash_map<std::string_view, Lowering>;

void AddPointwiseLowerings(Lowerings& lowerings);
void AddLayoutLowerings(Lowerings& lowerings);
void AddReductionLowerings(Lowerings& lowerings);
void AddMatmulLowerings(Lowerings& lowerings);
void AddEmbeddingLowerings(Lowerings& lowerings);
void AddCompositeLowerings(Lowerings& lowerings);

// Null if it has none. Its entry may still expand to ops that have.
const Lowering* FindLowering(const Op& op);
// Whether it is only addressing, where the strides allow that.
bool IsView(const Op& op);

}  // namespace graphopt::tiles
