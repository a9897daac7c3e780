// Max pooling.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/entries/common/images.h"
#include "ops/entries/common/lanes.h"
#include "ops/entries/common/optional_tensors.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

Results GradientType(const Invocation& call) {
  const Shape pooled = WithImage(call, PooledImage(call)).shape;
  for (const char* name : {"grad_output", "indices"}) CheckShape(call, name, pooled);
  return {WithImage(call, InputImage(call))};
}

Results MaxPoolType(const Invocation& call) {
  Results results(2, WithImage(call, PooledImage(call)));
  if (ImageRank(call) == 3) {
    RequireNoCpuAutocast(call);
    if (call.input().rank() == 4 && !call.input().is_contiguous())
      GiveUp("one volume may count as channels-last");
  }
  results[1].dtype = DType::kInt64;
  return results;
}

// The second result records `where` each maximum is: in the image, or in its window.
void MaxPool(const Evaluation& call, absl::Span<Tensor> results, int64_t Tap::* where) {
  const Dims pooled = Trailing(results[0].shape, ImageRank(call));
  const std::vector<Tap> taps = PoolingWindow(call).Taps(ToDims(InputImage(call)), pooled);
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
  const Window window = PoolingWindow(call);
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

// With each image as one axis, which is how the indices count.
Term Flattened(const Invocation& call, const Term& images) {
  return images.Call("flatten.using_ints", ImageAxes(call).front());
}

Arg AtMaxima(const Pullback& p, const Term& images, const Term& indices) {
  return Flattened(p, images)
      .Call("gather", -1, Flattened(p, indices))
      .Reshape(indices.type().shape);
}

Arg ScatteredGradient(const Pullback& p) {
  return Flattened(p, p.Zeros("self"))
      .Call("scatter_add", -1, Flattened(p, p.result(1)), Flattened(p, p.grad()))
      .Reshape(p.input().shape);
}

void MaxPoolKernel(const Evaluation& call, absl::Span<Tensor> results) {
  MaxPool(call, results, &Tap::input);
}

// Uneven cells are made as long as the longest, by repeating their last elements.
Term AdaptiveMaxPool(const Term& self, const Invocation& call) {
  const int rank = ImageRank(call);
  if (rank == 1) return OnOneRow("adaptive_max_pool2d", self, call);
  const Shape image = InputImage(call), pooled = AdaptedImage(call);
  Term x = self, places = Iota(self, Product(image)).Reshape(image);
  Shape kernel;
  for (int axis = 0; axis < rank; ++axis) {
    if (!SurelyLessEqual(1, pooled[axis])) GiveUp("the result may be empty");
    const std::optional<Size> even = ExactDiv(image[axis], pooled[axis]);
    kernel.push_back(even.value_or(FloorDiv(image[axis], pooled[axis]) + 2));
    if (even) continue;
    const auto [starts, ends] = AdaptiveCells(self, image[axis], pooled[axis]);
    const Term cells = (Along(starts, 0, 2) + Iota(self, kernel.back()))
                           .Call("minimum", Along(ends - 1, 0, 2))
                           .Reshape({pooled[axis] * kernel.back()});
    x = x.Call("index_select", axis - rank, cells);
    places = places.Call("index_select", axis, cells);
  }
  std::vector<Term> results =
      Unpack(x.Call(fmt::format("max_pool{}d_with_indices", rank), Arg::List(kernel)));
  results[1] =
      places.Reshape({places.type().numel()}).Call("index.Tensor", Arg::List({results[1]}));
  const Shape& shape = results[0].type().shape;
  const Shape strides = rank == 2 ? WithImage(call, pooled).strides : ContiguousStrides(shape);
  return ListOf({WithDenseStrides(results[0], strides), WithDenseStrides(results[1], strides)});
}

void AddAdaptiveMaxPool(OpTable& table, int rank) {
  const std::string name = fmt::format("adaptive_max_pool{}d", rank);
  Define(table,
         fmt::format("aten.{}(Tensor self, int[{}] output_size) -> (Tensor, Tensor)", name, rank),
         AdaptiveMaxPool);
  Define(table,
         fmt::format("torch.nn.functional.{}(Tensor input, int[{}] output_size) -> Tensor", name,
                     rank),
         [name](const Term& x, const Invocation& call) {
           return Unpack(x.Call(name, call["output_size"])).front();
         })
      .Spelled("torch.nn.functional." + name,
               fmt::format("Tensor input, int[{}] output_size, bool return_indices=False", rank));
}

// Where nothing needs the indices, a CPU has a kernel of its own.
Term MaxPoolSequences(const Term& x, const Invocation& call) {
  const Term maxima = OnOneRow("max_pool2d", x, call);
  const bool is_trained = x.type().requires_grad && call.mode().grad;
  return is_trained || x.type().device != "cpu" ? maxima : Contiguous(maxima);
}

std::string PoolSchema(std::string_view suffix, int rank) {
  const bool is_1d = rank == 1;
  return fmt::format(
      "aten.max_pool{0}d{1}(Tensor self, int[{0}] kernel_size, int[{0}] stride=[], "
      "int[{0}] padding={2}, int[{0}] dilation={3}, bool ceil_mode=False) -> {4}",
      rank, suffix, is_1d ? "[0]" : "0", is_1d ? "[1]" : "1",
      suffix.empty() ? "Tensor" : "(Tensor, Tensor)");
}

Op& SpellAsFunction(Op& op, int rank) {
  return op.Spelled("torch.nn.functional." + op.name,
                    fmt::format("Tensor input:self, int[{0}] kernel_size, int[{0}]? stride=None, "
                                "int[{0}] padding=0, int[{0}] dilation=1, bool ceil_mode=False, "
                                "bool return_indices=False",
                                rank));
}

void AddMaxPools(OpTable& table) {
  table.Add(PoolSchema("_with_indices", 2))
      .Typed(MaxPoolType, StrideUse::kChannelsLast)
      .Evaluated(MaxPoolKernel)
      .Derived("self", [](const Pullback& p) {
        return p.grad().Call("max_pool2d_with_indices_backward", p["self"], p["kernel_size"],
                             p["stride"], p["padding"], p["dilation"], p["ceil_mode"], p.result(1));
      });
  table.Add(PoolSchema("_with_indices", 3))
      .Typed(MaxPoolType, StrideUse::kPropagated)
      .Evaluated(MaxPoolKernel)
      .Derived("self", ScatteredGradient);
  Define(table, PoolSchema("_with_indices", 1), [](const Term& x, const Invocation& call) {
    return OnOneRow("max_pool2d_with_indices", x, call);
  });
  SpellAsFunction(Define(table, PoolSchema("", 1), MaxPoolSequences), 1);
  SpellAsFunction(table.Add(PoolSchema("", 2)), 2)
      .LoweredAs([](Builder& builder, const Invocation& call) {
        return ForwardTo("max_pool2d_with_indices")(builder, call).items().front();
      })
      .Strides(StrideUse::kChannelsLast);
  SpellAsFunction(table.Add(PoolSchema("", 3)), 3)
      .TrainedAs([](Builder& builder, const Invocation& call) {
        return ForwardTo("max_pool3d_with_indices")(builder, call).items().front();
      });
  table
      .Add(
          "aten.max_pool2d_with_indices_backward(Tensor grad_output, Tensor self, "
          "int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode, "
          "Tensor indices) -> Tensor")
      .Typed(GradientType, StrideUse::kChannelsLast)
      .Evaluated(MaxPoolBackward)
      .Derived("grad_output", [](const Pullback& p) { return AtMaxima(p, p.grad(), p["indices"]); })
      .Derived("self", NoGradient)
      .ToleratesRounding({"grad_output", "self"});  // Of `self` it reads only the shape.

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
            Type indices = call.Fresh(DType::kInt64, WithImage(call, InputImage(call)).shape);
            indices.strides = PreservedStrides(call.input());
            return Results{std::move(indices)};
          },
          StrideUse::kPropagated)
      .Evaluated(OffsetsToIndices);
}

}  // namespace

void AddPoolingOps(OpTable& table) {
  AddMaxPools(table);
  for (const int rank : {1, 2, 3}) AddAdaptiveMaxPool(table, rank);
}

}  // namespace graphopt
