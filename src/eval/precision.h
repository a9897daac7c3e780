// How closely two values must agree.
#pragma once

#include <optional>
#include <string>

#include "eval/value.h"
#include "ops/op.h"

namespace graphopt {

// The relative error that a value of this type may have.
double ToleranceOf(const Type& type);

// The precision of a result that `op` has computed from `operands`.
Precision PrecisionOf(const Op& op, absl::Span<const Value> operands, const Value& result);

enum class Closeness : uint8_t {
  kEqual,
  kRounded,    // Each element is within the expected value's precision.
  kQuantized,  // The tensors are close as wholes.
};

// The most by which e5m2, the coarser format of saved activations, can miss a normal number.
inline constexpr double kQuantizedError = 0.125;

// In the L2 norm, over the elements that are finite in `expected`. Infinite if one of them is not
// finite in `actual`.
double RelativeError(const Value& expected, const Value& actual);

bool HasFiniteElement(const Value& value);

// Says where two numbers, or two tensors of one shape, differ by more than they may. Where only
// `actual` has come through an FP8 matmul, kRounded means kQuantized.
std::optional<std::string> FindDisagreement(const Value& expected, const Value& actual,
                                            Closeness closeness);

}  // namespace graphopt
