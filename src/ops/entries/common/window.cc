#include "ops/entries/common/window.h"

#include <algorithm>

#include "ops/conditions.h"

namespace graphopt {

Shape PerAxis(const Invocation& call, std::string_view name, size_t count) {
  const Shape given = call.sizes(name);
  if (given.size() == 1) return Shape(count, given.front());
  if (given.size() != count) Fail("'{}' must have 1 or {} entries", name, count);
  return given;
}

Window::Window(const Invocation& call, Shape kernel_shape) : kernel(std::move(kernel_shape)) {
  const size_t rank = kernel.size();
  stride = ToDims(call["stride"].items().empty() ? kernel : PerAxis(call, "stride", rank));
  padding = ToDims(PerAxis(call, "padding", rank));
  dilation = call.has("dilation") ? ToDims(PerAxis(call, "dilation", rank)) : Dims(rank, 1);
  for (size_t axis = 0; axis < rank; ++axis) {
    if (SurelyLessEqual(kernel[axis], 0) || stride[axis] <= 0 || dilation[axis] <= 0) {
      Fail("the kernel's size, the stride and the dilation must be positive");
    }
    if (padding[axis] < 0) Fail("the padding is negative");
  }
}

Shape Window::Slide(const Shape& input, bool ceil_mode) const {
  Shape output;
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    const Size extent = (kernel[axis] - 1) * dilation[axis] + 1;
    const Size slack = input[axis] + Size(padding[axis]) * 2 - extent;
    Size last = FloorDiv(slack + (ceil_mode ? stride[axis] - 1 : 0), stride[axis]);
    // No window starts in the padding that follows the input.
    if (ceil_mode) last = Min(last, FloorDiv(input[axis] + padding[axis] - 1, stride[axis]));
    if (!AssumeLessEqual(0, last)) {
      Fail("a kernel of {} does not fit in an input of {}", ToString(kernel), ToString(input));
    }
    output.push_back(last + 1);
  }
  return output;
}

Shape Window::Unslide(const Shape& output) const {
  Shape input;
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    input.push_back((output[axis] - 1) * stride[axis] + (kernel[axis] - 1) * dilation[axis] + 1 -
                    Size(padding[axis]) * 2);
  }
  return input;
}

std::vector<Tap> Window::Taps(const Dims& input, const Dims& output) const {
  std::vector<Tap> taps = {{0, 0, 0}};
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    const int64_t length = kernel[axis].constant();
    CountElements({std::ssize(taps), output[axis], length});  // Gives up on too many.
    for (const Tap& outer : std::exchange(taps, {})) {
      for (int64_t place = 0; place < output[axis]; ++place) {
        for (int64_t k = 0; k < length; ++k) {
          const int64_t at = place * stride[axis] - padding[axis] + k * dilation[axis];
          if (at < 0 || at >= input[axis]) continue;
          taps.push_back({outer.output * output[axis] + place, outer.kernel * length + k,
                          outer.input * input[axis] + at});
        }
      }
    }
  }
  std::ranges::stable_sort(taps, {}, &Tap::output);
  return taps;
}

}  // namespace graphopt
