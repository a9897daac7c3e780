// Stands for the rounding of another order of arithmetic. A result that it moves far is too
// sensitive to tell two programs apart.
#pragma once

#include "eval/chance.h"
#include "ops/tensor.h"

namespace graphopt {

class Jitter {
 public:
  Jitter(uint64_t seed, bool quantizes)
      : chance_(seed, Chance::Purpose::kJitter), quantizes_(quantizes) {}

  // Moves each element by up to a last place.
  void ShakeResult(const Tensor& result);
  // If it quantizes, gives the tensor a storage of its own, with the error of FP8.
  void ShakeSaved(Tensor& saved);

 private:
  void Shake(const Tensor& tensor, double share);

  Chance chance_;
  bool quantizes_;
};

}  // namespace graphopt
