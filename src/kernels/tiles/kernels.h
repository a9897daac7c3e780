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

constexpr int64_t CountTiles(int64_t rows) { return (rows + kRows - 1) / kRows; }

// Of the operands a, b and c. A truth value is zero or one.
enum class Function : uint8_t {
  kCopy,
  kRelu,
  kAbs,
  kSqrt,
  kRsqrt,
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

inline constexpr size_t kFunctions = static_cast<size_t>(Function::kZeroIfAtMost) + 1;

constexpr int ArityOf(Function function) {
  return function < Function::kAdd ? 1 : function < Function::kMulAdd ? 2 : 3;
}

// The strides of a tile's elements, or of single floats that all rows share.
struct Matrix {
  int32_t outer = 0, inner = 0;
  bool is_shared = false;
};

// A kernel's result, and then its operands.
enum Place : uint8_t { kOut, kA, kB, kC, kD, kPlaces };
using Pointers = std::array<float*, kPlaces>;

// Two nested loops over up to five matrices. It is small, since a region streams hundreds.
struct Loops {
  std::array<Matrix, kPlaces> matrices;
  int32_t outer = 1, inner = 1;
  Function function = Function::kCopy;
  bool adds = false;  // To what the result holds.
};

using Kernel = void (*)(const Loops&, const Pointers&, int64_t rows);

struct Kernels {
  const char* name;
  // out = function(a, b, c), by function. Where `out` has no inner stride, kCopy and kMul sum, and
  // kMax and kMin fold b into a.
  std::array<Kernel, kFunctions> maps;
  // out[o] = function(c[o] + the sum over i of a[o, i] * b[i], d[o], 0). If it adds, `out` stands
  // for c. Of the operands c is shared, and so is a, unless the function is kCopy. Otherwise that
  // is kRelu, kAdd, kMul or kZeroIfAtMost.
  Kernel matmul;
  // The shared out[o, i] += the sum over the rows of a[o, i], times b[o, i] if the function is
  // kMul. The inner axis of `out` is dense.
  Kernel sum_rows;
  // The shared out[o, i] += the sum over the rows of a[o] * b[i]. The inner axis of `out` is dense,
  // and padded to whole chunks.
  Kernel outer_product;
  // to[c][r] = from[r][c]
  void (*transpose)(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                    int64_t rows, int64_t columns);
};

// Those that this machine runs, best first. It may run none.
std::span<const Kernels> SupportedKernels();

}  // namespace graphopt::tiles
