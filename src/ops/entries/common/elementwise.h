// All that elementwise ops share. An entry gives a schema, a promotion and a formula; it gets a
// type rule, a kernel and a batch rule.
#pragma once

#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "ops/op_table.h"

namespace graphopt {

// From the operands' common dtype to the result's.
enum class Promotion : uint8_t {
  kCommon,
  kNumeric,   // The same, but bool is refused.
  kFloating,  // The same, but only floats are taken.
  kIntegral,  // The same, but only integers and bool are taken.
  kToFloat,   // Integers and bool become float32.
  kToBool,
};

// One element of the result, from one element of each tensor or number in the schema, in order.
class Formula {
 public:
  template <class Lambda>
  Formula(Lambda lambda) : apply_(Spread(+lambda)) {}

  double operator()(const double* point) const { return apply_(point); }

 private:
  template <class Result, class... Doubles>
  static std::function<double(const double*)> Spread(Result (*function)(Doubles...)) {
    return [function](const double* point) {
      return [&]<size_t... I>(std::index_sequence<I...>) {
        return static_cast<double>(function(point[I]...));
      }(std::index_sequence_for<Doubles...>());
    };
  }

  std::function<double(const double*)> apply_;
};

Op& AddElementwise(OpTable& table, std::string_view schema, Promotion promotion, Formula formula);

// For an op whose last argument, a string or None, chooses what it computes.
struct Variant {
  std::string_view name;
  Promotion promotion;
  Formula formula;
};
Op& AddElementwise(OpTable& table, std::string_view schema, const std::vector<Variant>& variants);

// The parts, for the few ops that depart from the pattern.
Op& AddElementwise(OpTable& table, std::string_view schema, TypeRule type_rule, Kernel kernel);
Type ElementwiseType(const Invocation& call, Promotion promotion);
// The operands are cast to `dtype`, and the numbers among them to `number_dtype`.
void MapElements(const Evaluation& call, const Args& operands, DType dtype, DType number_dtype,
                 const Formula& formula, const Tensor& result);

// Python's operators with a tensor on the left, and with a number on the left of a tensor that the
// op takes first. Operators on two numbers are other ops.
inline constexpr std::string_view kTensorFirst = "Tensor self, TensorLike other";
inline constexpr std::string_view kReflected = "Scalar other, Tensor self";

// The larger and the smaller of two numbers, or NaN if either is.
double Larger(double a, double b);
double Smaller(double a, double b);

}  // namespace graphopt
