// Stores the activations that a training program saves in FP8, and restores them in the backward.
//
//   before:  forward saves h                after:  forward saves to_fp8(h / scale), scale
//            backward reads h                       backward reads to_bf16(q * scale)
//
// Legal:    each use in the backward bears rounding (tolerance.h), or can move to the forward
//           (stand_in.h). The forward's own results never change, and infinities and NaNs come back
//           as they were (fp8_codec.h).
// Pays:     if it frees the original: no input, weight or result shares its storage, and each saved
//           view of it is quantized too. Views of one tensor are stored once.
// Numerics: lossy. A norm's input is centred (centring.h), and probabilities keep their sums.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeActivationQuantization();

}  // namespace graphopt
