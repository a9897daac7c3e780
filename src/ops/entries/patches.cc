// Ops that cut a tensor into patches or runs, or lay those out in another way.
#include "ops/entries/common/images.h"
#include "ops/entries/common/lanes.h"
#include "ops/entries/common/movement.h"
#include "ops/entries/common/resampling.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

Shape Joined(Shape shape, const Shape& more) {
  shape.insert(shape.end(), more.begin(), more.end());
  return shape;
}

Shape WithoutLast(const Shape& shape, int count) { return {shape.begin(), shape.end() - count}; }

// Reorders the last axes.
Term PermutedLast(const Term& x, const std::vector<int>& order) {
  const int first = x.type().rank() - static_cast<int>(order.size());
  std::vector<int> all = AxisRange(0, first);
  for (const int axis : order) all.push_back(first + axis);
  return Permuted(x, all);
}

// Each of `rows` steps of `row_step`, with each of `columns` steps of `column_step`.
Sources Grid(const Term& like, const Size& rows, const Size& row_step, const Size& columns,
             const Size& column_step) {
  const Term grid = Along(Iota(like, rows) * row_step, 0, 2) + Iota(like, columns) * column_step;
  return {{grid.Reshape({rows * columns})}};
}

// How a window's patches lie in a padded image.
struct Patches {
  Patches(const Invocation& call, const Shape& image)
      : window(call, PerAxis(call, "kernel_size", 2)), places(window.Slide(image)) {}

  Sources Along(const Term& like, int axis) const {
    return Grid(like, window.kernel[axis], window.dilation[axis], places[axis],
                window.stride[axis]);
  }
  Arg Padding(int sign) const {
    const int64_t rows = sign * window.padding[0], columns = sign * window.padding[1];
    return Arg::List({columns, columns, rows, rows});
  }

  Window window;
  Shape places;
};

Term ImageToColumns(const Term& images, const Invocation& call) {
  const std::vector<int> axes = ImageAxes(call);
  const Patches patches(call, InputImage(call));
  const Shape &kernel = patches.window.kernel, &places = patches.places;
  Term x = images.Call("constant_pad_nd", patches.Padding(1));
  for (const int axis : {0, 1}) x = Resample(x, axes[axis], patches.Along(x, axis));
  Shape leading = WithoutLast(images.type().shape, 2);
  x = PermutedLast(x.Reshape(Joined(leading, {kernel[0], places[0], kernel[1], places[1]})),
                   {0, 2, 1, 3});
  leading.back() *= Product(kernel);
  return Contiguous(x.Reshape(Joined(leading, {Product(places)})));
}

Term ColumnsToImage(const Term& columns, const Invocation& call) {
  const Type& type = columns.type();
  const Shape image = PerAxis(call, "output_size", 2);
  const Patches patches(call, image);
  const Shape &kernel = patches.window.kernel, &places = patches.places;
  if ((type.rank() != 2 && type.rank() != 3) || !AssumeEqual(type.shape.back(), Product(places)) ||
      !AssumeEqual(Mod(type.shape.end()[-2], Product(kernel)), 0)) {
    Fail("{} does not hold the patches of an image of {}", ToString(type.shape), ToString(image));
  }
  Shape leading = WithoutLast(type.shape, 1);
  leading.back() = FloorDiv(leading.back(), Product(kernel));
  Term x = PermutedLast(columns.Reshape(Joined(Joined(leading, kernel), places)), {0, 2, 1, 3})
               .Reshape(Joined(leading, {kernel[0] * places[0], kernel[1] * places[1]}));
  for (const int axis : {0, 1}) {
    x = ResampleBack(x, type.rank() - 1 + axis, image[axis] + 2 * patches.window.padding[axis],
                     patches.Along(x, axis));
  }
  return Contiguous(x.Call("constant_pad_nd", patches.Padding(-1)));
}

void AddColumns(OpTable& table) {
  constexpr std::string_view kWindow =
      "int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride";
  constexpr std::string_view kDefaults =
      "int[2] kernel_size, int[2] dilation=1, int[2] padding=0, int[2] stride=1";
  Define(table, fmt::format("aten.im2col(Tensor self, {}) -> Tensor", kWindow), ImageToColumns)
      .Spelled("torch.nn.functional.unfold", fmt::format("Tensor input:self, {}", kDefaults))
      .Strides(StrideUse::kIgnored)
      .Derived("self", [](const Pullback& p) {
        return p.grad().Call("col2im", Arg::List(InputImage(p)), p["kernel_size"], p["dilation"],
                             p["padding"], p["stride"]);
      });
  Define(table,
         fmt::format("aten.col2im(Tensor self, SymInt[2] output_size, {}) -> Tensor", kWindow),
         ColumnsToImage)
      .Spelled("torch.nn.functional.fold",
               fmt::format("Tensor input:self, SymInt[2] output_size, {}", kDefaults))
      .Strides(StrideUse::kIgnored)
      .Derived("self", [](const Pullback& p) {
        return p.grad().Call("im2col", p["kernel_size"], p["dilation"], p["padding"], p["stride"]);
      });
}

// Moves squares of pixels out of the channels, or into them.
Term ShufflePixels(const Term& x, const Invocation& call) {
  const Type& self = x.type();
  const bool is_up = call.has("upscale_factor");
  const int64_t factor = call.integer(is_up ? "upscale_factor" : "downscale_factor");
  if (self.rank() < 3 || factor < 1) Fail("it takes images with channels, and a positive factor");
  const auto part = [](const Size& size, const Size& parts) {
    if (!AssumeEqual(Mod(size, parts), 0)) Fail("{} is no multiple of {}", size, parts);
    return FloorDiv(size, parts);
  };
  const Shape leading = WithoutLast(self.shape, 3), image = Trailing(self.shape, 3);
  const Size area = Size(factor) * factor;
  const Shape shape = is_up
                          ? Shape{part(image[0], area), image[1] * factor, image[2] * factor}
                          : Shape{image[0] * area, part(image[1], factor), part(image[2], factor)};
  const Term squares =
      is_up
          ? PermutedLast(x.Reshape(Joined(leading, {shape[0], factor, factor, image[1], image[2]})),
                         {2, 0, 3, 1})
          : PermutedLast(x.Reshape(Joined(leading, {image[0], shape[1], factor, shape[2], factor})),
                         {1, 3, 0, 2});
  const Term y =
      squares.Call("clone", Arg::MemoryFormat("contiguous_format")).Reshape(Joined(leading, shape));
  return WithDenseStrides(y, SuggestedStrides(y.type().shape, self));
}

Term RepeatEach(const Term& self, const Invocation& call) {
  const Term x =
      call.has("dim") && self.type().rank() > 0 ? self : self.Reshape({self.type().numel()});
  const int axis = call.has("dim") ? call.axis("dim") : 0;
  Shape shape = x.type().shape, repeated = shape;
  repeated.insert(repeated.begin() + axis + 1, call.size("repeats"));
  shape[axis] *= call.size("repeats");
  if (!AssumeLessEqual(0, call.size("repeats")) ||
      (call.has("output_size") && !AssumeEqual(call.size("output_size"), shape[axis]))) {
    Fail("the count is negative, or does not give output_size");
  }
  return Expanded(x.Call("unsqueeze", axis + 1), repeated)
      .Call("clone", Arg::MemoryFormat("contiguous_format"))
      .Reshape(shape);
}

Type WindowsType(const Invocation& call) {
  Type view = call.tensor("self");
  if (view.rank() == 0) GiveUp("its operand has no axes");
  const int axis = call.axis("dimension");
  const Size size = call.size("size"), step = call.size("step");
  if (!AssumeLessEqual(0, size) || !AssumeLessEqual(size, view.shape[axis]) ||
      !AssumeLessEqual(1, step)) {
    Fail("windows of {}, {} apart, do not fit axis {} of {}", size, step, axis, ToString(view));
  }
  view.shape[axis] = FloorDiv(view.shape[axis] - size, step) + 1;
  view.shape.push_back(size);
  view.strides.push_back(Size(view.strides[axis]));
  view.strides[axis] *= step;
  return view;
}

Arg WindowsGradient(const Pullback& p) {
  const int axis = p.axis("dimension");
  const Size count = p.grad().type().shape[axis], size = p.size("size");
  const Term runs =
      Moved(p.grad(), p.input().rank(), axis + 1).Call("flatten.using_ints", axis, axis + 1);
  return ResampleBack(runs, axis, p.input().shape[axis],
                      Grid(runs, count, p.size("step"), size, 1));
}

}  // namespace

void AddPatchOps(OpTable& table) {
  AddColumns(table);
  for (const char* schema : {"aten.pixel_shuffle(Tensor self, int upscale_factor) -> Tensor",
                             "aten.pixel_unshuffle(Tensor self, int downscale_factor) -> Tensor"}) {
    Op& op = Define(table, schema, ShufflePixels).Strides(StrideUse::kChannelsLast);
    op.Spelled("torch.nn.functional." + op.name);
  }
  Define(table,
         "aten.repeat_interleave.self_int(Tensor self, SymInt repeats, Axis? dim=None, *, "
         "SymInt? output_size=None) -> Tensor",
         RepeatEach)
      .Strides(StrideUse::kIgnored);
  AddView(table, "aten.unfold(Tensor(a) self, Axis dimension, int size, int step) -> Tensor(a)")
      .Typed([](const Invocation& call) { return Results{WindowsType(call)}; },
             StrideUse::kPropagated)
      .Evaluated(ShareStorage)
      .Derived("self", WindowsGradient)
      .TrainedAs([](Builder& builder, const Invocation& call) {
        const Type view = WindowsType(call);
        return builder.Emit("as_strided",
                            {call["self"], Arg::List(view.shape), Arg::List(view.strides)});
      });
}

}  // namespace graphopt
