// Memory for a region's tensors, laid out in random ways.
#pragma once

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "graphopt/region_types.h"
#include "ops/tensor.h"
#include "runtime/transfer.h"

namespace graphopt {

// Its gaps, and all that has not been written, hold NaN.
class Floats {
 public:
  Floats(Dims shape, std::mt19937& rng) : shape_(std::move(shape)), strides_(shape_.size()) {
    std::vector<size_t> order(shape_.size());
    std::iota(order.rbegin(), order.rend(), 0);
    const bool is_odd = rng() % 3 == 0;
    if (is_odd) std::ranges::shuffle(order, rng);
    int64_t size = 1;
    for (const size_t axis : order) {
      strides_[axis] = size + (is_odd ? static_cast<int64_t>(rng() % 2) : 0);
      size = strides_[axis] * std::max<int64_t>(shape_[axis], 1);
    }
    memory_.assign(size, std::numeric_limits<float>::quiet_NaN());
  }

  TensorView view() {
    return {memory_.data(), TensorView::Element::kFloat32, static_cast<int>(shape_.size()),
            shape_.data(), strides_.data()};
  }
  Elements Read() {
    std::vector<float> floats(CountElements(shape_));
    if (!floats.empty()) tiles::ReadAll(view(), floats.data());
    return {floats.begin(), floats.end()};
  }
  // With numbers between -1 and 1, and no zeros.
  Floats& Fill(std::mt19937& rng) {
    std::vector<float> floats(CountElements(shape_));
    for (float& each : floats) each = (static_cast<float>(rng() % 2048) - 1023.5F) / 1024;
    if (!floats.empty()) tiles::WriteAll(floats.data(), view());
    return *this;
  }

 private:
  Dims shape_, strides_;
  std::vector<float> memory_;
};

inline std::vector<TensorView> ViewsOf(std::vector<Floats>& tensors) {
  std::vector<TensorView> views(tensors.size());
  std::ranges::transform(tensors, views.begin(), &Floats::view);
  return views;
}

}  // namespace graphopt
