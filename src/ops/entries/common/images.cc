#include "ops/entries/common/images.h"

#include <algorithm>

#include "ops/entries/common/lanes.h"
#include "ops/rules.h"

namespace graphopt {

int ImageRank(const Invocation& call) {
  const auto says = [&](const char* rank) {
    return call.op().name.find(rank) != std::string::npos;
  };
  return says("3d") ? 3 : says("1d") ? 1 : 2;
}

std::vector<int> ImageAxes(const Invocation& call) {
  const Type& self = call.tensor("self");
  const int rank = ImageRank(call);
  if (self.rank() != rank + 1 && self.rank() != rank + 2)
    Fail("the input must be {}-d or {}-d, not {}", rank + 1, rank + 2, ToString(self.shape));
  return AxisRange(self.rank() - rank, self.rank());
}

Shape InputImage(const Invocation& call) {
  return Trailing(call.tensor("self").shape, ImageAxes(call).size());
}

Type WithImage(const Invocation& call, const Shape& image) {
  const Type& self = call.tensor("self");
  const int first = ImageAxes(call).front();
  Shape shape = self.shape;
  std::ranges::copy(image, shape.begin() + first);
  Type result = call.Fresh(self.dtype, std::move(shape));
  if (first == 2) result.strides = SuggestedStrides(result.shape, self);
  return result;
}

Window PoolingWindow(const Invocation& call) {
  return {call, PerAxis(call, "kernel_size", ImageRank(call))};
}

Shape PooledImage(const Invocation& call) {
  const Window window = PoolingWindow(call);
  for (size_t axis = 0; axis < window.kernel.size(); ++axis) {
    if (!AssumeLessEqual(Size(window.padding[axis]) * 2, window.kernel[axis]))
      Fail("the padding is over half the kernel's size");
  }
  return window.Slide(InputImage(call), call.flag("ceil_mode"));
}

Shape AdaptedImage(const Invocation& call) {
  Shape image = call.sizes("output_size");
  if (std::ssize(image) != ImageRank(call) ||
      std::ranges::any_of(image, [](const Size& size) { return SurelyLessEqual(size, -1); })) {
    Fail("the output size {} is not that of an image", ToString(image));
  }
  return image;
}

std::pair<Term, Term> AdaptiveCells(const Term& like, const Size& length, const Size& count) {
  const Term scaled = Iota(like, count) * length;
  return {scaled.Call("div.Tensor_mode", count, "floor"),
          (scaled + (length + count - 1)).Call("div.Tensor_mode", count, "floor")};
}

Term OnOneRow(std::string_view target, const Term& sequences, const Invocation& call) {
  const int row = ImageAxes(call).front();
  Args args(call.args().begin(), call.args().end());
  args.front() = sequences.Call("unsqueeze", row);
  for (size_t i = 1; i < args.size(); ++i) {
    if (!args[i].is_sequence() || args[i].items().empty()) continue;
    const std::string& name = call.op().schema.parameters[i].name;
    args[i] = Arg::List({name == "padding" ? 0 : 1, PerAxis(call, name, 1).front()});
  }
  Builder& builder = sequences.builder();
  Arg results = builder.Emit(target, std::move(args));
  results.ReplaceRefs([&](Ref ref) { return builder.Emit("squeeze.dim", {ref, row}); });
  return {builder, results};
}

}  // namespace graphopt
