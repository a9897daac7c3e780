// What graphopt refuses, so that no input can exhaust the stack or the memory: docs/format.md.
#pragma once

#include <cstddef>
#include <cstdint>

namespace graphopt {

inline constexpr size_t kMaxFileBytes = size_t{2} << 30;
inline constexpr int kMaxNesting = 200;  // Parsers and printers recurse over it.
inline constexpr int kMaxRank = 64;      // Most of PyTorch's kernels stop there too.
// Each part of a split costs a type, and one short line could ask for billions.
inline constexpr int64_t kMaxParts = int64_t{1} << 20;
inline constexpr int64_t kMaxPartAxes = 4 * kMaxParts;
// Likewise a name may stand for all those parts. The results and operands of a whole file, beyond
// those that it spells out. A part counts once more for each `kLengthPerValue` of its sizes' text.
inline constexpr size_t kMaxImpliedValues = size_t{1} << 21, kLengthPerValue = 64;

// Products of sums grow exponentially; real sizes have a handful of terms.
inline constexpr size_t kMaxTerms = 4096;
inline constexpr size_t kMaxDegree = 64;
inline constexpr size_t kMaxAtomLength = 2000;  // Nested minima double in length at each level.
// Each node's type is stored and written, so along a chain a growing size would cost its square.
// A call may have one more term for each operand.
inline constexpr size_t kMaxInferredTerms = 128, kMaxInferredLength = 1 << 16;

// The evaluator holds eight bytes for each element.
inline constexpr int64_t kMaxElements = int64_t{1} << 28;
inline constexpr int64_t kMaxEvaluatorBytes = int64_t{16} << 30;

}  // namespace graphopt
