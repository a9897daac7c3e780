// Seeded random numbers that are the same with every standard library.
#pragma once

#include <random>

#include "ops/tensor.h"

namespace graphopt {

class Rng {
 public:
  // Each purpose has its own stream, so that one's draws do not shift another's.
  enum class Purpose : uint8_t { kInputs, kTangents, kOps, kJitter };

  Rng(uint64_t seed, Purpose purpose) {
    std::seed_seq sequence{seed, seed >> 32, static_cast<uint64_t>(purpose)};
    engine_.seed(sequence);
  }

  // From [low, high).
  Elements Uniform(int64_t count, double low = 0, double high = 1) {
    Elements draws(count);
    for (double& draw : draws) {
      draw = low + (high - low) * static_cast<double>(engine_() >> 11) * 0x1p-53;
    }
    return draws;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace graphopt
