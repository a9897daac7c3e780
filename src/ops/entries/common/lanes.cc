#include "ops/entries/common/lanes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/op.h"

namespace graphopt {
namespace {

Tensor MoveLast(const Tensor& tensor, const std::vector<int>& axes) {
  std::vector<int> order = AxisRange(0, static_cast<int>(tensor.shape.size()));
  std::ranges::stable_partition(order, [&](int axis) { return !std::ranges::count(axes, axis); });
  return tensor.Permute(order);
}

}  // namespace

std::vector<int> AxisRange(int first, int end) {
  std::vector<int> axes(std::max(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

std::vector<int> WorkingAxes(const Invocation& call) {
  std::vector<int> axes;
  if (call.has("dim")) {
    axes = call["dim"].is_sequence() ? call.axes("dim") : std::vector{call.axis("dim")};
  }
  const int rank = call.input().rank();
  return axes.empty() || rank == 0 ? AxisRange(0, rank) : axes;
}

Lanes ReadLanes(const Tensor& tensor, const std::vector<int>& axes) {
  const Tensor moved = MoveLast(tensor, axes);
  const absl::Span<const int64_t> shape = moved.shape;
  const int64_t length = CountElements(shape.last(axes.size()));
  const Elements elements = moved.Read();
  Lanes lanes(CountElements(shape.first(shape.size() - axes.size())));
  for (auto next = elements.begin(); Elements & lane : lanes) {
    lane.assign(next, next + length);
    next += length;
  }
  return lanes;
}

void WriteLanes(const Tensor& tensor, const std::vector<int>& axes, const Lanes& lanes) {
  Elements elements;
  for (const Elements& lane : lanes) elements.insert(elements.end(), lane.begin(), lane.end());
  MoveLast(tensor, axes).Write(elements);
}

double Sum(const Elements& lane) { return std::accumulate(lane.begin(), lane.end(), 0.0); }

double Mean(const Elements& lane) { return Sum(lane) / static_cast<double>(lane.size()); }

double Dot(const Elements& a, const Elements& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double Variance(const Elements& lane, double correction) {
  const double mean = Mean(lane);
  double squares = 0;
  for (const double x : lane) squares += (x - mean) * (x - mean);
  return squares / std::max(static_cast<double>(lane.size()) - correction, 0.0);
}

double LogSumExp(const Elements& lane) {
  const double largest = lane.empty() ? 0 : std::ranges::max(lane);
  const double shift = std::isinf(largest) ? 0 : largest;
  double sum = 0;
  for (const double x : lane) sum += std::exp(x - shift);
  return std::log(sum) + shift;
}

void LogSoftmax(Elements& lane) {
  // Shifting first keeps the precision of a lane of huge, equal elements, as masks make.
  const double largest = lane.empty() ? 0 : std::ranges::max(lane);
  for (double& x : lane) x -= largest;
  const double total = LogSumExp(lane);
  for (double& x : lane) x -= total;
}

void Softmax(Elements& lane) {
  LogSoftmax(lane);
  for (double& x : lane) x = std::exp(x);
}

}  // namespace graphopt
