// Takes out what the rows of a norm's input have in common, so that only the rest is rounded.
//
// A trained model has channels that are large in every row. Their error would swamp the gradient of
// the norm's gain, in which most of that common part cancels.
#pragma once

#include "passes/quantize/tolerance.h"

namespace graphopt {

// Which values of the backward are worth centring.
class Centring {
 public:
  Centring(const Graph& backward, Tolerance& tolerance);

  bool IsWanted(ValueId value) { return needs_[value].is_wanted; }
  // A centred value comes back without its exact zeros and the signs of its small elements.
  bool IsAllowed(ValueId value) { return !needs_[value].is_forbidden; }

 private:
  struct Needs {
    bool is_wanted = false, is_forbidden = false;
  };
  SideTable<ValueId, Needs> needs_;
};

// x = rest + lengths * centre. Rows differ in length by orders of magnitude, so the centre is the
// mean of their directions.
struct Centred {
  Arg rest, lengths, centre;
};

// Whether the lengths and the centre are small beside the tensor.
bool IsWorthCentring(const Type& type);
Centred Centre(const Term& x);
Term Uncentre(Builder& builder, const Centred& parts, DType dtype);

Term ZeroUnlessFinite(const Term& x);
// A difference could overflow float16. `Narrowed` casts back, and is infinite only where `rest` is.
Term WithRoomToCentre(const Term& x);
Term Narrowed(const Term& x, const Term& rest, DType dtype);

}  // namespace graphopt
