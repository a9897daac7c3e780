#include "passes/quantize/curves.h"

#include <algorithm>
#include <cmath>

namespace graphopt {
namespace {

// Neighbours on the grid are as far apart as those in e4m3, and the smallest stands next to zero.
constexpr double kStep = 0.1;
constexpr double kSmallest = 1e-4, kLargest = 1e4;
// A fourth power magnifies a relative error four times, and is the steepest that passes.
constexpr double kMaxMagnification = 4;

}  // namespace

Curves::Curves(const OpTable& ops) : machine_(ops, /*seed=*/0, Dropouts::kKeepAll), grid_{0} {
  const auto count = static_cast<int>(std::log(kLargest / kSmallest) / std::log1p(kStep));
  for (int i = 0; i <= count; ++i) {
    const double x = kSmallest * std::pow(1 + kStep, i);
    grid_.insert(grid_.end(), {x, -x});
  }
  std::ranges::sort(grid_);
  Add(grid_);
}

// A change is judged against the curve's value there, or else against how much it varies near zero.
CurveId Curves::Add(const Elements& samples) {
  double low = INFINITY, high = -INFINITY;
  for (size_t i = 0; i < grid_.size(); ++i) {
    if (std::abs(grid_[i]) > 1) continue;
    low = std::fmin(low, samples[i]);
    high = std::fmax(high, samples[i]);
  }
  const auto leaps = [&](double a, double b) {
    const double scale = std::max({std::abs(a), std::abs(b), high - low});
    return std::isinf(a) || std::isinf(b) || std::abs(a - b) > kMaxMagnification * kStep * scale;
  };
  Value value = Value::Zeros(Type::Tensor(DType::kFloat64, {std::ssize(samples)}));
  value.tensor.Write(samples);
  curves_.push_back(
      {std::move(value), std::ranges::adjacent_find(samples, leaps) == samples.end()});
  return {static_cast<uint32_t>(curves_.size() - 1)};
}

CurveId Curves::Constant(double value) {
  CurveId& curve = constants_[value];
  if (!curve) curve = Add(Elements(grid_.size(), value));
  return curve;
}

CurveId Curves::Apply(const Call& call, const std::vector<CurveId>& operands) {
  if (call.op->is(Trait::kCast)) return operands.front();
  const auto [entry, is_new] = calls_.try_emplace({&call, operands});
  if (!is_new) return entry->second;
  std::vector<Value> values;
  values.reserve(operands.size());
  for (const CurveId operand : operands) values.push_back(curves_[operand.index].samples);
  try {
    return entry->second = Add(machine_.Run(*call.op, call.args, values, {}).front().tensor.Read());
  } catch (const Error&) {
    return {};
  }
}

}  // namespace graphopt
