#include "eval/precision.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <ranges>

namespace graphopt {
namespace {

// Cancellation magnifies FP8's error in some gradients, to 0.4 for the bias of BERT's keys. A lost
// scale or a wrong operand gives 1 or more.
constexpr double kWorstQuantizedError = 0.5;

Elements ElementsOf(const Value& value) {
  return value.type.is_tensor() ? value.tensor.Read() : Elements{ToNumber(value.literal)};
}

// Of the finite elements.
double RootMeanSquare(const Elements& elements) {
  double norm = 0, count = 0;
  for (const double element : elements) {
    if (!std::isfinite(element)) continue;
    norm = std::hypot(norm, element);
    ++count;
  }
  return count == 0 ? 0 : norm / std::sqrt(count);
}

// The median, because a mask's huge constants must not excuse the elements beside them.
double TypicalSize(Elements elements) {
  std::erase_if(elements, [](double element) { return element == 0 || !std::isfinite(element); });
  if (elements.empty()) return 0;
  const auto middle = elements.begin() + (std::ssize(elements) - 1) / 2;
  std::ranges::nth_element(elements, middle, {}, [](double element) { return std::abs(element); });
  return std::abs(*middle);
}

// The gradient of a bias before a softmax or a batch norm is zero but for rounding, so a sum has to
// be judged by its terms.
double FloorOf(const Op& op, absl::Span<const Value> operands, const Value& result) {
  if (operands.empty() || !operands[0].type.is_tensor() || !result.type.is_tensor()) return 0;
  const Value& source = operands[0];
  const double terms = source.type.numel().Estimate() / result.type.numel().Estimate();
  if (terms == 1 && operands.size() == 1 && op.stride_use != StrideUse::kIgnored &&
      (op.is_no_op || source.tensor.storage == result.tensor.storage)) {
    return source.precision.floor;  // A view or a cast.
  }
  const bool is_sum = op.is(Trait::kSum), is_mean = op.is(Trait::kMean);
  if ((!is_sum && !is_mean) || !std::isnormal(terms)) return 0;
  return TypicalSize(source.tensor.Read()) * std::pow(terms, is_sum ? 0.5 : -0.5);
}

// Below it, the last place shrinks no further.
double LeastNormal(DType dtype) {
  return dtype == DType::kFloat64 ? 0x1p-1022 : dtype == DType::kFloat16 ? 0x1p-14 : 0x1p-126;
}

std::string DescribeElement(const Value& value, int64_t position) {
  Dims index = value.tensor.shape;
  if (index.empty()) return "the value";
  for (int64_t& coordinate : index | std::views::reverse) {
    position /= std::exchange(coordinate, position % coordinate);
  }
  return fmt::format("element [{}]", fmt::join(index, ", "));
}

}  // namespace

// Kernels round once, so the orders of two programs differ by a last place for each op on the way.
// The 16-bit formats get eight last places, and the wider ones can afford far more.
double ToleranceOf(const Type& type) {
  if (!type.is_tensor() || !IsFloat(type.dtype)) return 0;
  switch (type.dtype) {
    case DType::kFloat64:
      return 1e-10;
    case DType::kFloat32:
      return 1e-4;
    case DType::kFloat16:
      return 0x1p-7;
    case DType::kBFloat16:
      return 0x1p-4;
    default:
      return 2 * kQuantizedError;
  }
}

Precision PrecisionOf(const Op& op, absl::Span<const Value> operands, const Value& result) {
  double tolerance = ToleranceOf(result.type);
  int fp8_matmuls = 0;
  for (const Value& operand : operands) {
    tolerance = std::max(tolerance, operand.precision.tolerance);
    fp8_matmuls = std::max(fp8_matmuls, operand.precision.fp8_matmuls);
  }
  const bool multiplies_fp8 = op.is(Trait::kAccumulates) && op.flops &&
                              IsFloat(operands.front().type.dtype) &&
                              ByteWidth(operands.front().type.dtype) == 1;
  return {tolerance, FloorOf(op, operands, result), fp8_matmuls + (multiplies_fp8 ? 1 : 0)};
}

bool HasFiniteElement(const Value& value) {
  return std::ranges::any_of(ElementsOf(value), [](double x) { return std::isfinite(x); });
}

double RelativeError(const Value& expected, const Value& actual) {
  const Elements wanted = ElementsOf(expected);
  Elements errors = ElementsOf(actual);
  for (size_t at = 0; at < errors.size(); ++at) {
    if (std::isfinite(wanted[at]) && !std::isfinite(errors[at])) return HUGE_VAL;
    errors[at] -= wanted[at];
  }
  const double error = RootMeanSquare(errors);
  return error == 0 ? 0 : error / std::max(RootMeanSquare(wanted), expected.precision.floor);
}

std::optional<std::string> FindDisagreement(const Value& expected, const Value& actual,
                                            Closeness closeness) {
  const Elements wanted = ElementsOf(expected), got = ElementsOf(actual);
  if (!expected.type.is_tensor() || !IsFloat(expected.type.dtype)) closeness = Closeness::kEqual;
  const bool gains_fp8_matmuls = actual.precision.fp8_matmuls > expected.precision.fp8_matmuls;
  if (closeness == Closeness::kRounded && gains_fp8_matmuls) closeness = Closeness::kQuantized;
  const double tolerance = std::max(expected.precision.tolerance, ToleranceOf(expected.type));
  const double scale =
      std::max({TypicalSize(wanted), expected.precision.floor, LeastNormal(expected.type.dtype)});
  const auto describe = [&](int64_t at) {
    return fmt::format("{} is {}, not {}", DescribeElement(expected, at), got[at], wanted[at]);
  };

  Elements errors(wanted.size());
  for (int64_t at = 0; at < std::ssize(wanted); ++at) {
    if (wanted[at] == got[at] || (std::isnan(wanted[at]) && std::isnan(got[at]))) continue;
    if (closeness == Closeness::kQuantized && !std::isfinite(wanted[at])) continue;
    errors[at] = std::abs(wanted[at] - got[at]);
    if (closeness == Closeness::kEqual || !std::isfinite(errors[at]) ||
        (closeness == Closeness::kRounded &&
         errors[at] > tolerance * (std::abs(wanted[at]) + scale))) {
      return describe(at);
    }
  }
  if (closeness != Closeness::kQuantized) return std::nullopt;
  const double error = RelativeError(expected, actual);
  if (error <= kWorstQuantizedError) return std::nullopt;
  return fmt::format("the relative error is {:.3g}; {}", error,
                     describe(std::ranges::max_element(errors) - errors.begin()));
}

}  // namespace graphopt
