// The vector kernels that regions run on, one set for each instruction set.
//
// A tile holds kRows rows of a tensor as [element][row]. So the rows fill the vector lanes whatever
// a layer's width, no lane ever meets another, and a weight is broadcast from where it lies.
// Strides count floats.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace graphopt::tiles {

inline constexpr int64_t kRows = 32;
// Kernels work in whole chunks of lanes. Those past the last row hold junk.
inline constexpr int64_t kChunk = 16;

constexpr int64_t WholeChunks(int64_t count) { return (count + kChunk - 1) / kChunk * kChunk; }

// Of the operands a, b and c. A truth value is zero or one.
enum class Function : uint8_t {
  kCopy,
  kRelu,
  kAbs,
  kSqrt,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kTanh,
  kSigmoid,
  kErf,
  kRoundToBFloat16,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,  // It and the next give NaN if either operand is.
  kMin,
  kLess,
  kLessEqual,
  kEqual,
  kMulAdd,
  kSelect,       // a ? b : c
  kZeroIfAtMost  // b <= c ? 0 : a
};

constexpr int ArityOf(Function function) {
  return function < Function::kAdd ? 1 : function < Function::kMulAdd ? 2 : 3;
}

// A matrix of a tile's elements, or of single floats that all rows share.
struct Matrix {
  float* data = nullptr;
  int64_t outer = 0, inner = 0;  // Strides.
  bool is_shared = false;
};

// Two nested loops over up to four matrices.
struct Loops {
  Matrix out;
  std::array<Matrix, 3> in;
  int64_t outer = 1, inner = 1;
  int64_t rows = kRows;
  Function function = Function::kCopy;
  bool adds = false;  // To what `out` holds.
};

struct Kernels {
  const char* name;
  // out = function(in...). With strides of zero in `out` it is a reduction.
  void (*map)(const Loops&);
  // out[o] = function(in[2][o] + the sum over i of in[0][o, i] * in[1][i]). The function is kCopy
  // or kRelu, in[0] is shared, and so is in[2] if it is there.
  void (*matmul)(const Loops&);
  // The shared out[o, i] += the sum over the rows of in[0][o, i].
  void (*sum_rows)(const Loops&);
  // The shared out[o, i] += the sum over the rows of in[0][o] * in[1][i]. The inner axis of `out`
  // is dense, and padded to whole chunks.
  void (*outer_product)(const Loops&);
  // to[c][r] = from[r][c]
  void (*transpose)(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                    int64_t rows, int64_t columns);
};

// Those that this machine runs, best first. It may run none.
std::span<const Kernels> SupportedKernels();

}  // namespace graphopt::tiles
