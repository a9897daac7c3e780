// The most arithmetic that a core does: independent multiply-adds on its widest registers.
#ifdef __AVX512F__
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(4 * kLanes)));

// Returns the flops. They seem to depend on the sums, so the compiler keeps those.
extern "C" double MultiplyAndAdd(float half) {
  constexpr int kChains = 12, kRounds = 100000;
  const Vector term = Vector{} + half;
  Vector chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = term * static_cast<float>(i);
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vector& chain : chains) chain = chain * term + term;
  }
  Vector total = {};
  for (const Vector& chain : chains) total += chain;
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += total[lane];
  return sum < 0 ? 0 : 2.0 * kLanes * kChains * kRounds;
}
