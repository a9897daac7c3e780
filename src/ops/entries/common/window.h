// The sliding window of a convolution or a pooling, over the axes that follow the channels.
#pragma once

#include <vector>

#include "ops/tensor.h"

namespace graphopt {

// One element of the input that one place of the window covers, as row-major indices.
struct Tap {
  int64_t output, kernel, input;
};

struct Window {
  // Reads `stride`, `padding` and `dilation`. An empty stride means the kernel's size.
  Window(const Invocation& call, Shape kernel_shape);

  // The number of places on each axis. With `ceil_mode` a last one may overhang the padding.
  Shape Slide(const Shape& input, bool ceil_mode = false) const;
  // The smallest input with these numbers of places.
  Shape Unslide(const Shape& output) const;
  // Sorted by output, then kernel. Those that fall in the padding are left out.
  std::vector<Tap> Taps(const Dims& input, const Dims& output) const;

  Shape kernel;
  Dims stride, padding, dilation;
};

// A list argument with one entry for each of `count` axes, or one for all.
Shape PerAxis(const Invocation& call, std::string_view name, size_t count);

// The last `count` sizes.
template <class Sizes>
Sizes Trailing(const Sizes& sizes, size_t count) {
  return Sizes(sizes.end() - count, sizes.end());
}

}  // namespace graphopt
