// Pooling over the last two axes of an image, or of a batch of images.
#include <cmath>
#include <limits>

#include "ops/entries/common/lanes.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/common/window.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

std::vector<int> ImageAxes(const Invocation& call) {
  const Type& self = call.tensor("self");
  if (self.rank() != 3 && self.rank() != 4) {
    Fail("the input must be 3-d or 4-d, not {}", ToString(self.shape));
  }
  return AxisRange(self.rank() - 2, self.rank());
}

// The input's batch, channels and memory format, with images of the shape `image`.
Type PooledType(const Invocation& call, const Shape& image) {
  const Type& self = call.tensor("self");
  Shape shape = self.shape;
  std::ranges::copy(image, shape.begin() + ImageAxes(call).front());
  Type result = call.Fresh(self.dtype, std::move(shape));
  result.strides = SuggestedStrides(result.shape, self);
  return result;
}

Shape InputImage(const Invocation& call) {
  return Trailing(call.tensor("self").shape, ImageAxes(call).size());
}

Results GradientType(const Invocation& call) { return {PooledType(call, InputImage(call))}; }

Window WindowOf(const Invocation& call) { return {call, PerAxis(call, "kernel_size", 2)}; }

Results MaxPoolType(const Invocation& call) {
  const Window window = WindowOf(call);
  for (size_t axis = 0; axis < 2; ++axis) {
    if (!AssumeLessEqual(Size(window.padding[axis]) * 2, window.kernel[axis])) {
      Fail("the padding is over half the kernel's size");
    }
  }
  Results results(2, PooledType(call, window.Slide(InputImage(call), call.flag("ceil_mode"))));
  results[1].dtype = DType::kInt64;
  return results;
}

// The second result records `where` each maximum is: in the image, or in its window.
void MaxPool(const Evaluation& call, absl::Span<Tensor> results, int64_t Tap::* where) {
  const Dims pooled = Trailing(results[0].shape, 2);
  const std::vector<Tap> taps = WindowOf(call).Taps(ToDims(InputImage(call)), pooled);
  Lanes maxima, places;
  for (const Elements& image : ReadLanes(call.data("self"), ImageAxes(call))) {
    Elements& largest =
        maxima.emplace_back(CountElements(pooled), -std::numeric_limits<double>::infinity());
    Elements& place = places.emplace_back(largest.size(), -1);
    for (const Tap& tap : taps) {
      const double x = image[tap.input];
      if (place[tap.output] >= 0 && x <= largest[tap.output]) continue;
      if (std::isnan(largest[tap.output]) && !std::isnan(x)) continue;
      largest[tap.output] = x;
      place[tap.output] = static_cast<double>(tap.*where);
    }
  }
  WriteLanes(results[0], ImageAxes(call), maxima);
  WriteLanes(results[1], ImageAxes(call), places);
}

void MaxPoolBackward(const Evaluation& call, absl::Span<Tensor> results) {
  const std::vector<int> axes = ImageAxes(call);
  const Lanes grads = ReadLanes(call.data("grad_output"), axes);
  const Lanes places = ReadLanes(call.data("indices"), axes);
  Lanes images = ReadLanes(results[0], axes);
  for (size_t i = 0; i < images.size(); ++i) {
    for (size_t at = 0; at < grads.at(i).size(); ++at) {
      const double place = places.at(i).at(at);
      if (place < 0 || place >= static_cast<double>(images[i].size()))
        GiveUp("an index is out of range");
      images[i][static_cast<size_t>(place)] += grads[i][at];
    }
  }
  WriteLanes(results[0], axes, images);
}

void OffsetsToIndices(const Evaluation& call, absl::Span<Tensor> results) {
  const Window window = WindowOf(call);
  const Dims kernel = ToDims(window.kernel), image = ToDims(PerAxis(call, "input_size", 2));
  const Dims pooled = Trailing(results[0].shape, 2);
  Elements elements = call.data("self").Read();
  for (int64_t at = 0; at < std::ssize(elements); ++at) {
    const auto offset = static_cast<int64_t>(elements[at]);
    const auto coordinate = [&](int axis, int64_t place, int64_t k) {
      return place * window.stride[axis] - window.padding[axis] + k * window.dilation[axis];
    };
    elements[at] = static_cast<double>(
        coordinate(0, at / pooled[1] % pooled[0], offset / kernel[1]) * image[1] +
        coordinate(1, at % pooled[1], offset % kernel[1]));
  }
  results[0].Write(elements);
}

void AddMaxPools(OpTable& table) {
  constexpr std::string_view kParameters =
      "Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, int[2] dilation=1, "
      "bool ceil_mode=False";
  table.Add(fmt::format("aten.max_pool2d_with_indices({}) -> (Tensor, Tensor)", kParameters))
      .Typed(MaxPoolType, StrideUse::kChannelsLast)
      .Evaluated([](const Evaluation& call, absl::Span<Tensor> results) {
        MaxPool(call, results, &Tap::input);
      })
      .Derived("self", [](const Pullback& p) {
        return p.grad().Call("max_pool2d_with_indices_backward", p["self"], p["kernel_size"],
                             p["stride"], p["padding"], p["dilation"], p["ceil_mode"], p.result(1));
      });
  table.Add(fmt::format("aten.max_pool2d({}) -> Tensor", kParameters))
      .Spelled("torch.nn.functional.max_pool2d",
               "Tensor input:self, int[2] kernel_size, int[2]? stride=None, int[2] padding=0, "
               "int[2] dilation=1, bool ceil_mode=False, bool return_indices=False")
      .LoweredAs([](Builder& builder, const Invocation& call) {
        return ForwardTo("max_pool2d_with_indices")(builder, call).items().front();
      })
      .Strides(StrideUse::kChannelsLast);
  table
      .Add(
          "aten.max_pool2d_with_indices_backward(Tensor grad_output, Tensor self, "
          "int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode, "
          "Tensor indices) -> Tensor")
      .Typed(GradientType, StrideUse::kChannelsLast)
      .Evaluated(MaxPoolBackward)
      .BearsRounding({"grad_output", "self"});  // Of `self` it reads only the shape.

  // Inductor saves a byte for each maximum, its place in the window, rather than an index.
  table
      .Add(
          "prims._low_memory_max_pool_with_offsets(Tensor self, SymInt[] kernel_size, "
          "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool ceil_mode) -> (Tensor, "
          "Tensor)")
      .Typed(
          [](const Invocation& call) {
            if (call["kernel_size"].items().size() != 2) GiveUp("the window is not 2-d");
            Results results = MaxPoolType(call);
            results[1].dtype = DType::kInt8;
            return results;
          },
          StrideUse::kChannelsLast)
      .Evaluated([](const Evaluation& call, absl::Span<Tensor> results) {
        MaxPool(call, results, &Tap::kernel);
      });
  table
      .Add(
          "prims._low_memory_max_pool_offsets_to_indices(Tensor self, SymInt[] kernel_size, "
          "SymInt[] input_size, SymInt[] stride, SymInt[] padding, SymInt[] dilation) -> Tensor")
      .Typed(
          [](const Invocation& call) {
            if (call["kernel_size"].items().size() != 2) GiveUp("the window is not 2-d");
            Type indices = call.Fresh(DType::kInt64, PooledType(call, InputImage(call)).shape);
            indices.strides = PreservedStrides(call.input());
            return Results{std::move(indices)};
          },
          StrideUse::kPropagated)
      .Evaluated(OffsetsToIndices);
}

Results AdaptivePoolType(const Invocation& call) {
  const Shape pooled = call.sizes("output_size");
  if (pooled.size() != 2 || SurelyLessEqual(Min(pooled[0], pooled[1]), -1)) {
    Fail("the output size {} is not that of an image", ToString(pooled));
  }
  return {PooledType(call, pooled)};
}

// Calls `visit(covered, pixel)` with each pixel of `pooled`, and the part of `image` that it
// averages. Output i of n covers the inputs from floor(i * size / n) up to ceil((i + 1) * size /
// n).
template <class Visit>
void ForEachCell(const std::vector<int>& axes, const Tensor& image, const Tensor& pooled,
                 const Visit& visit) {
  const auto cell = [&](const Tensor& tensor, int axis, int64_t i) {
    const int64_t size = tensor.shape[axis], n = pooled.shape[axis], first = i * size / n;
    return tensor.Narrow(axis, first, ((i + 1) * size + n - 1) / n - first);
  };
  for (int64_t row = 0; row < pooled.shape[axes[0]]; ++row) {
    for (int64_t column = 0; column < pooled.shape[axes[1]]; ++column) {
      visit(cell(cell(image, axes[0], row), axes[1], column),
            pooled.Narrow(axes[0], row, 1).Narrow(axes[1], column, 1));
    }
  }
}

void AdaptivePool(const Evaluation& call, absl::Span<Tensor> results) {
  const std::vector<int> axes = ImageAxes(call);
  ForEachCell(axes, call.data("self"), results[0], [&](const Tensor& covered, const Tensor& pixel) {
    Elements means;
    for (const Elements& lane : ReadLanes(covered, axes)) means.push_back(Mean(lane));
    pixel.Write(means);
  });
}

void AdaptivePoolBackward(const Evaluation& call, absl::Span<Tensor> results) {
  const std::vector<int> axes = ImageAxes(call);
  ForEachCell(
      axes, results[0], call.data("grad_output"), [&](const Tensor& covered, const Tensor& pixel) {
        const auto area = static_cast<double>(covered.shape[axes[0]] * covered.shape[axes[1]]);
        const Elements grads = pixel.BroadcastTo(covered.shape).Read();
        Elements sums = covered.Read();
        for (size_t i = 0; i < sums.size(); ++i) sums[i] += grads[i] / area;
        covered.Write(sums);
      });
}

Arg LowerAdaptivePool(Builder& builder, const Invocation& call) {
  if (call.sizes("output_size") != Shape{1, 1})
    return ForwardTo("_adaptive_avg_pool2d")(builder, call);
  return builder.Emit("mean.dim", {call["self"], Arg::List(ImageAxes(call)), true});
}

}  // namespace

void AddPoolingOps(OpTable& table) {
  AddMaxPools(table);

  const Op& adaptive =
      table.Add("aten._adaptive_avg_pool2d(Tensor self, SymInt[2] output_size) -> Tensor")
          .Typed(AdaptivePoolType, StrideUse::kChannelsLast)
          .Evaluated(AdaptivePool)
          .Derived("self",
                   [](const Pullback& p) {
                     return p.grad().Call("_adaptive_avg_pool2d_backward", p["self"]);
                   })
          .BearsRounding({"self"});
  AddLike(table, adaptive, "aten.adaptive_avg_pool2d(Tensor self, SymInt[2] output_size) -> Tensor")
      .Spelled("torch.nn.functional.adaptive_avg_pool2d")
      .LoweredAs(LowerAdaptivePool);
  table.Add("aten._adaptive_avg_pool2d_backward(Tensor grad_output, Tensor self) -> Tensor")
      .Typed(GradientType, StrideUse::kChannelsLast)
      .Evaluated(AdaptivePoolBackward)
      .BearsRounding({"grad_output", "self"});
  table
      .Add(
          "aten.avg_pool2d(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, "
          "bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> "
          "Tensor")
      .Spelled("torch.nn.functional.avg_pool2d")
      .Typed([](const Invocation& call) { return Results{MaxPoolType(call).front()}; },
             StrideUse::kChannelsLast)
      .BearsRounding({"self"});
}

}  // namespace graphopt
