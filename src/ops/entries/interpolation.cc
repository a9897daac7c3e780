// Resizing images, one axis after another.
#include <algorithm>
#include <array>
#include <cmath>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/optional_tensors.h"
#include "ops/entries/common/resampling.h"
#include "ops/entries/common/window.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

enum class Filter : uint8_t { kNearest, kNearestExact, kLinear, kCubic };

struct Method {
  std::string_view mode, op;
  int rank;
  Filter filter;

  bool blends() const { return filter >= Filter::kLinear; }
};

constexpr auto kMethods = std::to_array<Method>({
    {"nearest", "upsample_nearest1d", 1, Filter::kNearest},
    {"nearest", "upsample_nearest2d", 2, Filter::kNearest},
    {"nearest", "upsample_nearest3d", 3, Filter::kNearest},
    {"nearest-exact", "_upsample_nearest_exact1d", 1, Filter::kNearestExact},
    {"nearest-exact", "_upsample_nearest_exact2d", 2, Filter::kNearestExact},
    {"nearest-exact", "_upsample_nearest_exact3d", 3, Filter::kNearestExact},
    {"linear", "upsample_linear1d", 1, Filter::kLinear},
    {"bilinear", "upsample_bilinear2d", 2, Filter::kLinear},
    {"trilinear", "upsample_trilinear3d", 3, Filter::kLinear},
    {"bicubic", "upsample_bicubic2d", 2, Filter::kCubic},
});

Size Scaled(const Size& length, double factor) {
  if (!(factor > 0 && factor < 0x1p31)) GiveUp("a scale factor is {}", factor);
  if (length.is_constant()) {
    const double scaled = static_cast<double>(length.constant()) * factor;
    if (scaled > 0x1p53) Fail("the result is too large");
    return static_cast<int64_t>(scaled);
  }
  constexpr int64_t kUnit = 1024;  // Products with multiples of its inverse are exact.
  const double units = factor * kUnit;
  if (units != std::floor(units)) GiveUp("the product of {} and {} is rounded", length, factor);
  if (factor == std::floor(factor)) return length * static_cast<int64_t>(factor);
  return FloorDiv(length * static_cast<int64_t>(units), kUnit);
}

// The scale factor of an axis, or None. The overloads give them as a list, or as last arguments.
Arg FactorOf(const Invocation& call, int rank, int axis) {
  if (call.op().schema.Find("scale_factors") < 0) return call.args().last(rank)[axis];
  return call.has("scale_factors") ? call["scale_factors"].items()[axis] : Arg();
}

Shape OutputImage(const Invocation& call, int rank) {
  const Type& input = call.input();
  if (input.rank() != rank + 2)
    Fail("the input must be {}-d, not {}", rank + 2, ToString(input.shape));
  if (call.has("output_size") == call.has("scale_factors"))
    Fail("it takes either a size or scale factors");
  if (std::ssize(call[call.has("output_size") ? "output_size" : "scale_factors"].items()) != rank)
    Fail("it takes a size or a scale factor for each of {} axes", rank);
  if (call.has("output_size")) return call.sizes("output_size");
  Shape image;
  for (int axis = 0; axis < rank; ++axis)
    image.push_back(Scaled(input.shape[2 + axis], ToNumber(FactorOf(call, rank, axis))));
  return image;
}

Type ResizedType(const Invocation& call, const Method& method) {
  const Type& input = call.input();
  Shape shape = OutputImage(call, method.rank);
  for (int axis = 0; axis < method.rank; ++axis) {
    if (!AssumeLessEqual(1, shape[axis]) || !AssumeLessEqual(1, input.shape[2 + axis]))
      Fail("the input's and the output's sizes must be positive");
  }
  if (method.blends() && !IsFloat(input.dtype)) GiveUp("it blends integers");
  shape.insert(shape.begin(), {input.shape[0], input.shape[1]});
  Type result = call.Fresh(input.dtype, std::move(shape));
  result.strides = SuggestedStrides(result.shape, input);
  return result;
}

Sources SourcesOf(const Term& x, const Invocation& call, const Method& method, int axis,
                  const Size& from, const Size& to) {
  const Arg factor = FactorOf(call, method.rank, axis);
  const bool aligns = call.flag("align_corners");
  const bool is_scaled = !aligns && !factor.is_none() && ToNumber(factor) > 0;
  if (from == to && (!is_scaled || method.filter == Filter::kLinear)) return {};

  // As PyTorch rounds them, since a last place can decide which pixel is the nearest.
  const Term places = Iota(x, to, std::max(x.type().dtype, DType::kFloat32));
  const auto number = [&](const Arg& value) {
    return places.Call("new_full", Arg::List({}), value);
  };
  const Term step = is_scaled ? number(1 / ToNumber(factor))
                    : aligns  ? number(from - 1) / Max(to - 1, 1)
                              : number(from) / to;
  const auto index = [&](const Term& place) {
    return place.Cast(DType::kInt64).Call("clamp", 0, from - 1);
  };
  if (method.filter == Filter::kNearest) return {{index(places * step)}};
  if (method.filter == Filter::kNearestExact) return {{index((places + 0.5) * step)}};

  Term position = aligns ? places * step : (places + 0.5) * step - 0.5;
  if (method.filter == Filter::kLinear) position = position.Call("clamp", 0);
  const Term left = position.Call("floor"), fraction = position - left;
  if (method.filter == Filter::kLinear)
    return {{index(left), 1 - fraction}, {index(left + 1), fraction}};
  Sources sources;
  int offset = -1;
  for (const Term& weight : CubicWeights(fraction))
    sources.push_back({index(left + offset++), weight});
  return sources;
}

Term Resize(const Term& input, const Invocation& call, const Method& method) {
  const Shape image = OutputImage(call, method.rank);
  Term x = method.blends() ? AtLeastFloat32(input) : input;
  for (int axis = method.rank; axis-- > 0;) {
    const Size from = input.type().shape[2 + axis];
    x = Resample(x, 2 + axis, SourcesOf(x, call, method, axis, from, image[axis]));
  }
  return x;
}

Type GradientType(const Invocation& call, const Method& method) {
  const Type& grad = call.input();
  Type result = call.Fresh(grad.dtype, call.sizes("input_size"));
  if (grad.rank() != method.rank + 2 || result.rank() != grad.rank())
    Fail("the gradient and the input must be {}-d", method.rank + 2);
  Shape resized = call.sizes("output_size");
  resized.insert(resized.begin(), {result.shape[0], result.shape[1]});
  CheckShape(call, "grad_output", resized);
  const bool keeps_format =
      method.filter == Filter::kLinear || (!method.blends() && method.rank == 2);
  if (keeps_format) result.strides = SuggestedStrides(result.shape, grad);
  return result;
}

Term ResizeBack(const Term& grad, const Invocation& call, const Method& method) {
  const Shape input = call.sizes("input_size");
  Term sum = AtLeastFloat32(grad);
  for (int axis = 0; axis < method.rank; ++axis) {
    const Size &from = input[2 + axis], to = grad.type().shape[2 + axis];
    sum = ResampleBack(sum, 2 + axis, from, SourcesOf(sum, call, method, axis, from, to));
  }
  return sum;
}

Arg Gradient(const Pullback& p, const Method& method) {
  Args args = {p.grad(), Arg::List(OutputImage(p, method.rank)), Arg::List(p.input().shape)};
  if (method.blends()) args.push_back(p["align_corners"]);
  for (int axis = 0; axis < method.rank; ++axis) args.push_back(FactorOf(p, method.rank, axis));
  return p.builder().Emit(fmt::format("{}_backward", method.op), std::move(args));
}

void AddMethod(OpTable& table, const Method& method) {
  constexpr auto kScales = std::to_array<std::string_view>(
      {"float? scales=None", "float? scales_h=None, float? scales_w=None",
       "float? scales_d=None, float? scales_h=None, float? scales_w=None"});
  const std::string_view corners = method.blends() ? "bool align_corners, " : "";
  const std::string options = fmt::format("{}{}", corners, kScales[method.rank - 1]);
  const auto add = [&](const std::string& overload, std::string_view input) {
    Define(
        table, fmt::format("aten.{}.{} -> Tensor", method.op, overload),
        [&method](const Invocation& call) { return ResizedType(call, method); },
        [&method](const Term& x, const Invocation& call) { return Resize(x, call, method); })
        .Derived(input, [&method](const Pullback& p) { return Gradient(p, method); })
        .Strides(StrideUse::kChannelsLast)
        .UnderAutocast(Autocast::kFloat32OnGpu);
  };
  add(fmt::format("vec(Tensor input, SymInt[]? output_size, {}float[]? scale_factors)", corners),
      "input");
  add(fmt::format("default(Tensor self, SymInt[{}] output_size, {})", method.rank, options),
      "self");
  Define(
      table,
      fmt::format("aten.{}_backward(Tensor grad_output, SymInt[{}] output_size, "
                  "SymInt[{}] input_size, {}) -> Tensor",
                  method.op, method.rank, method.rank + 2, options),
      [&method](const Invocation& call) { return GradientType(call, method); },
      [&method](const Term& grad, const Invocation& call) {
        return ResizeBack(grad, call, method);
      });
}

// A list with an entry for each axis, or None.
Arg ForEachAxis(const Arg& given, int rank) {
  if (given.is_none()) return given;
  const Args items = given.is_sequence() ? given.items() : Args(rank, given);
  if (std::ssize(items) != rank)
    Fail("it takes a size or a scale factor for each of {} axes", rank);
  return Arg::List(items);
}

Term Interpolate(const Term& x, const Invocation& call) {
  const int rank = x.type().rank() - 2;
  const std::string_view mode = call.text("mode");
  if (rank < 1 || rank > 3) Fail("the input must have 3 to 5 axes");
  if (call.flag("antialias")) GiveUp("it smooths its input");
  if (call.has("size") == call.has("scale_factor")) Fail("it takes either a size or scale factors");
  Arg size = ForEachAxis(call["size"], rank), factors = ForEachAxis(call["scale_factor"], rank);
  if (size.is_none() && (mode == "area" || call.flag("recompute_scale_factor"))) {
    Shape image = Trailing(x.type().shape, rank);
    for (int axis = 0; axis < rank; ++axis)
      image[axis] = Scaled(image[axis], ToNumber(factors.items()[axis]));
    size = Arg::List(image);
    factors = Arg();
  }
  factors.ForEachLeaf([](Arg& factor) { factor = factor.is_none() ? factor : ToNumber(factor); });
  if (mode == "area") return x.Call(fmt::format("adaptive_avg_pool{}d", rank), size);
  const auto* method = std::ranges::find_if(
      kMethods, [&](const Method& each) { return each.mode == mode && each.rank == rank; });
  if (method == kMethods.end()) GiveUp("the mode '{}' is not known for {} axes", mode, rank);
  const std::string op = fmt::format("{}.vec", method->op);
  if (method->blends()) return x.Call(op, size, call.flag("align_corners"), factors);
  if (call.has("align_corners")) Fail("the mode '{}' takes no align_corners", mode);
  return x.Call(op, size, factors);
}

}  // namespace

void AddInterpolationOps(OpTable& table) {
  for (const Method& method : kMethods) AddMethod(table, method);
  Define(table,
         "torch.nn.functional.interpolate(Tensor input, Any size=None, Any scale_factor=None, "
         "str mode='nearest', bool? align_corners=None, bool? recompute_scale_factor=None, "
         "bool antialias=False) -> Tensor",
         Interpolate)
      .Strides(StrideUse::kChannelsLast);
}

}  // namespace graphopt
