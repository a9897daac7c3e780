// Average pooling, over a sliding window or over cells that adapt to the input.
#include <algorithm>

#include "ops/entries/common/images.h"
#include "ops/entries/common/lanes.h"
#include "ops/entries/common/optional_tensors.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

bool IsAdaptive(const Invocation& call) { return call.op().schema.Find("kernel_size") < 0; }

// Only the 2-d kernels keep the memory format.
Type AveragedType(const Invocation& call, const Shape& image) {
  Type result = WithImage(call, image);
  if (ImageRank(call) == 2) return result;
  RequireNoCpuAutocast(call);
  if (call.mode().autocast && call.op().autocast == Autocast::kFloat32 && result.device != "cpu")
    GiveUp("autocast widens its operand on a CPU alone");
  return call.Fresh(result.dtype, result.shape);
}

Results AverageType(const Invocation& call) {
  if (call.has("divisor_override") && call.integer("divisor_override") == 0)
    Fail("the divisor is zero");
  return {AveragedType(call, IsAdaptive(call) ? AdaptedImage(call) : PooledImage(call))};
}

Type GradientType(const Invocation& call) {
  const Shape& grad = call.tensor("grad_output").shape;
  if (std::ssize(grad) != call.tensor("self").rank())
    Fail("'grad_output' must have as many axes as 'self', and not be {}", ToString(grad));
  const Shape image = IsAdaptive(call) ? Trailing(grad, ImageAxes(call).size()) : PooledImage(call);
  CheckShape(call, "grad_output", WithImage(call, image).shape);
  return AveragedType(call, InputImage(call));
}

// For each place of one axis of the result: the range of the input that it sums, and by how much
// that axis divides the sum.
struct Cells {
  Term starts, ends, counts;
};

Cells CellsOf(const Term& like, const Invocation& call, int axis, const Size& count) {
  const Size length = InputImage(call)[axis];
  if (IsAdaptive(call)) {
    const auto [starts, ends] = AdaptiveCells(like, length, count);
    return {starts, ends, ends - starts};
  }
  const Window window = PoolingWindow(call);
  const Term first = Iota(like, count) * window.stride[axis] - window.padding[axis];
  const Term end =
      (first + window.kernel[axis]).Call("clamp", Arg(), length + window.padding[axis]);
  const Term starts = first.Call("clamp", 0), ends = end.Call("clamp", Arg(), length);
  if (call.has("divisor_override")) {
    return {starts, ends, first.Call("full_like", axis == 0 ? call["divisor_override"] : Arg(1))};
  }
  return {starts, ends, call.flag("count_include_pad") ? end - first : ends - starts};
}

// Visits the rest of the axes from `axis` on, for one cell of those before it.
struct Averager {
  std::vector<int> axes;
  std::vector<Elements> starts, ends, counts;

  void Fill(size_t axis, const Tensor& covered, const Tensor& pixels, double divisor) const {
    if (axis == axes.size()) {
      Elements means;
      for (const Elements& lane : ReadLanes(covered, axes)) means.push_back(Sum(lane) / divisor);
      return pixels.Write(means);
    }
    for (int64_t i = 0; i < pixels.shape[axes[axis]]; ++i) {
      const auto start = static_cast<int64_t>(starts[axis][i]);
      Fill(axis + 1, covered.Narrow(axes[axis], start, static_cast<int64_t>(ends[axis][i]) - start),
           pixels.Narrow(axes[axis], i, 1), divisor * counts[axis][i]);
    }
  }
};

void Average(const Evaluation& call, absl::Span<Tensor> results) {
  Averager averager{ImageAxes(call)};
  for (int axis = 0; axis < std::ssize(averager.axes); ++axis) {
    const auto [starts, ends, counts] =
        CellsOf({call.machine(), call["self"]}, call, axis, results[0].shape[averager.axes[axis]]);
    averager.starts.push_back(call.data(starts).Read());
    averager.ends.push_back(call.data(ends).Read());
    averager.counts.push_back(call.data(counts).Read());
  }
  averager.Fill(0, call.data("self"), results[0], 1);
}

// Along each axis, by a matrix that holds each input's share in each cell.
Term SpreadOverCells(const Term& grad, const Invocation& call) {
  const std::vector<int> axes = ImageAxes(call);
  Term spread = AtLeastFloat32(grad);
  for (int axis = 0; axis < std::ssize(axes); ++axis) {
    const auto [starts, ends, counts] = CellsOf(grad, call, axis, grad.type().shape[axes[axis]]);
    const Term places = Iota(grad, InputImage(call)[axis]);
    const Term inside = places.Call("ge.Tensor", Along(starts, 0, 2))
                            .Call("logical_and", places.Call("lt.Tensor", Along(ends, 0, 2)));
    const Term shares = inside.Cast(spread.type().dtype) / Along(counts, 0, 2);
    spread = Moved(Moved(spread, axes[axis], axes.back()).Call("matmul", shares), axes.back(),
                   axes[axis]);
  }
  return spread;
}

void AddSlidingAverage(OpTable& table, int rank) {
  const std::string name = fmt::format("avg_pool{}d", rank), backward = name + "_backward";
  table
      .Add(fmt::format(
          "aten.{0}(Tensor self, int[{1}] kernel_size, int[{1}] stride=[], int[{1}] padding=0, "
          "bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> "
          "Tensor",
          name, rank))
      .Spelled("torch.nn.functional." + name,
               fmt::format("Tensor self, int[{0}] kernel_size, int[{0}]? stride=None, "
                           "int[{0}] padding=0, bool ceil_mode=False, bool count_include_pad=True, "
                           "int? divisor_override=None",
                           rank))
      .Typed(AverageType, StrideUse::kChannelsLast)
      .Evaluated(Average)
      .Derived("self",
               [backward](const Pullback& p) {
                 Args args(p.args().begin(), p.args().end());
                 args.insert(args.begin(), p.grad());
                 return p.builder().Emit(backward, std::move(args));
               })
      .UnderAutocast(rank == 3 ? Autocast::kFloat32 : Autocast::kNone)
      .ToleratesRounding({"self"});
  Define(table,
         fmt::format("aten.{0}(Tensor grad_output, Tensor self, int[{1}] kernel_size, "
                     "int[{1}] stride, int[{1}] padding, bool ceil_mode, bool count_include_pad, "
                     "int? divisor_override) -> Tensor",
                     backward, rank),
         GradientType, SpreadOverCells)
      .Strides(StrideUse::kChannelsLast)
      .Derived("grad_output",
               [name](const Pullback& p) {
                 Args args(p.args().begin() + 1, p.args().end());
                 args.front() = p.grad();
                 return p.builder().Emit(name, std::move(args));
               })
      .Derived("self", NoGradient)
      .ToleratesRounding({"grad_output", "self"});  // Of `self` it reads only the shape.
}

void AddAdaptiveAverage(OpTable& table, int rank) {
  const std::string name = fmt::format("adaptive_avg_pool{}d", rank), kernel = "_" + name;
  const std::string rest = fmt::format("(Tensor self, SymInt[{}] output_size) -> Tensor", rank);
  const Op& op = table.Add("aten." + kernel + rest)
                     .Typed(AverageType, StrideUse::kChannelsLast)
                     .Evaluated(Average)
                     .Derived("self",
                              [kernel](const Pullback& p) {
                                return p.grad().Call(kernel + "_backward", p["self"]);
                              })
                     .ToleratesRounding({"self"});
  AddLike(table, op, "aten." + name + rest)
      .Spelled("torch.nn.functional." + name)
      .LoweredAs([&op, rank](Builder& builder, const Invocation& call) {
        if (call.sizes("output_size") != Shape(rank, 1))
          return builder.Emit(op, {call["self"], call["output_size"]});
        return builder.Emit("mean.dim", {call["self"], Arg::List(ImageAxes(call)), true});
      });
  Define(table, fmt::format("aten.{}_backward(Tensor grad_output, Tensor self) -> Tensor", kernel),
         GradientType, SpreadOverCells)
      .Strides(StrideUse::kChannelsLast)
      .Derived("grad_output",
               [kernel, rank](const Pullback& p) {
                 return p.grad().Call(kernel, Arg::List(Trailing(p.input().shape, rank)));
               })
      .Derived("self", NoGradient)
      .ToleratesRounding({"grad_output", "self"});
}

}  // namespace

void AddAveragePoolingOps(OpTable& table) {
  for (const int rank : {2, 3}) {
    AddSlidingAverage(table, rank);
    AddAdaptiveAverage(table, rank);
  }
  Define(table,
         "aten.avg_pool1d(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=0, "
         "bool ceil_mode=False, bool count_include_pad=True) -> Tensor",
         [](const Term& x, const Invocation& call) { return OnOneRow("avg_pool2d", x, call); })
      .Spelled("torch.nn.functional.avg_pool1d")
      .Strides(StrideUse::kPropagated);
  Define(table, "aten.adaptive_avg_pool1d(Tensor self, int[1] output_size) -> Tensor",
         [](const Term& x, const Invocation& call) {
           return OnOneRow("adaptive_avg_pool2d", x, call);
         })
      .Spelled("torch.nn.functional.adaptive_avg_pool1d")
      .Strides(StrideUse::kPropagated);
}

}  // namespace graphopt
