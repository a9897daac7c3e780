// Makes one input of the parameters that batching would join on every run.
//
//   before:  graph(x, u @parameter, v @parameter)
//              a = linear(x, u)
//              b = linear(x, v)
//   after:   graph(x, pack @parameter @members("u", "v"))
//              u, v = unbind(reshape(pack))
//              ...
//
// Batching then cancels its join against that cut. A graph that already has packs keeps its layout:
// where it still has their members too, those are read from the packs.
//
// Legal:    the host stores the weights that way. Nothing writes a member, returns it or gives it a
//           sparse gradient, and all of a pack are frozen or none. The same results reach each of
//           them, so a gradient that was None stays None.
// Pays:     no join, and one gradient and one update for each pack.
// Numerics: bit-exact.
// Cost:     one more run of the batching engine.
#pragma once

#include "pass/pass.h"

namespace graphopt {

inline constexpr std::string_view kPackWeights = "pack_weights";

Pass MakePackWeights();

// Gives `module` the packs of `packed` that it lacks, for the pass to fill. Returns whether it did.
bool DeclarePacks(Module& module, const Module& packed);

}  // namespace graphopt
