// Times the runtime's matmul of one tile beside the kernel that LIBXSMM generates for its shape.
#include <libxsmm.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <limits>
#include <utility>

#include "kernels/tiles/kernels.h"

namespace {

using namespace graphopt::tiles;

constexpr int kMaxSide = 512, kCalls = 20, kRounds = 500;
alignas(64) float tile[kMaxSide * kRows], result[kMaxSide * kRows], weight[kMaxSide * kMaxSide];

template <class Call>
double Seconds(const Call& call) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kCalls; ++i) call();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

template <class Ours, class Theirs>
double SpeedUp(const Ours& ours, const Theirs& theirs) {
  double our_best = std::numeric_limits<double>::infinity(), their_best = our_best;
  for (int round = 0; round < kRounds; ++round) {
    our_best = std::min(our_best, Seconds(ours));
    their_best = std::min(their_best, Seconds(theirs));
  }
  return their_best / our_best;
}

void Compare(const Kernels& kernels, int depth, int width) {
  const auto generate = [&](float beta) {
    return libxsmm_smmdispatch(kRows, width, depth, nullptr, nullptr, nullptr, nullptr, &beta,
                               nullptr, nullptr);
  };
  const libxsmm_smmfunction sets = generate(0), adds = generate(1);
  Loops matmul{{{{kRows, 0}, {depth, 1, true}, {0, kRows}, {1, 0, true}}}, width, depth};
  const auto ours = [&] { kernels.matmul(matmul, {result, weight, tile, weight}, kRows); };
  const double bare = SpeedUp(ours, [&] { sets(tile, weight, result); });

  const auto map = [&](Function function, Matrix source, float* from) {
    kernels.maps[static_cast<size_t>(function)]({{{{0, kRows}, source}}, 1, width}, {result, from},
                                                kRows);
  };
  matmul.function = Function::kRelu;
  const double layer = SpeedUp(ours, [&] {
    map(Function::kCopy, {0, 1, true}, weight);
    adds(tile, weight, result);
    map(Function::kRelu, {0, kRows}, result);
  });
  std::printf("%3d -> %2d: %.2fx alone, %.2fx with a bias and a ReLU\n", depth, width, bare, layer);
}

}  // namespace

int main() {
  for (const auto& [depth, width] :
       {std::pair(1, 32), {16, 16}, {32, 32}, {64, 1}, {64, 64}, {192, 16}, {512, 64}})
    Compare(SupportedKernels().front(), depth, width);
}
