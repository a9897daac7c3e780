// Stands for the rounding of another order of arithmetic. A result that it moves far is too
// sensitive to tell two programs apart.
#pragma once

#include "eval/rng.h"
#include "ops/tensor.h"

namespace graphopt {

class Jitter {
 public:
  // What the other program rounds to FP8.
  struct Quantized {
    bool saved_values = false, linears = false;
  };

  Jitter(uint64_t seed, Quantized quantized)
      : rng_(seed, Rng::Purpose::kJitter), quantized_(quantized) {}

  // Moves each element by up to a last place.
  void ShakeResult(const Tensor& result);
  // If they are quantized, adds what FP8 factors would do to a linear's result.
  void ShakeLinear(const Tensor& result);
  // If they are quantized, gives the tensor a storage of its own, with the error of FP8.
  void ShakeSaved(Tensor& saved);

 private:
  void Shake(const Tensor& tensor, double share);

  Rng rng_;
  Quantized quantized_;
};

}  // namespace graphopt
