// Sampling images at the points of a grid, whose coordinates run from -1 to 1.
#include "ops/entries/common/definitions.h"
#include "ops/entries/common/resampling.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

// ATen's numbers for the modes.
constexpr int64_t kBilinear = 0, kNearest = 1, kBicubic = 2;
constexpr int64_t kZeros = 0, kReflection = 2;

Type SampledType(const Invocation& call) {
  RequireNoCpuAutocast(call);
  const Type &input = call.tensor("input"), &grid = call.tensor("grid");
  const auto is_mode = [&](const char* name) {
    return call.integer(name) >= 0 && call.integer(name) <= 2;
  };
  if (input.rank() != 4 || grid.rank() != 4 || !AssumeEqual(grid.shape[3], 2) ||
      !AssumeEqual(grid.shape[0], input.shape[0]) || grid.dtype != input.dtype ||
      !IsFloat(input.dtype) || !is_mode("interpolation_mode") || !is_mode("padding_mode")) {
    GiveUp("it takes images, a grid of points for each, and known modes");
  }
  return call.Fresh(input.dtype, {input.shape[0], input.shape[1], grid.shape[1], grid.shape[2]});
}

// Brings a position, in pixels, into the image as the padding says.
Term Padded(Term position, const Size& length, const Invocation& call) {
  if (call.integer("padding_mode") == kZeros) return position;
  if (call.integer("padding_mode") == kReflection && length != 1) {
    const double edge = call.flag("align_corners") ? 0 : 0.5;
    const Size span = call.flag("align_corners") ? length - 1 : length;
    const Term phase = (position + edge).Call("remainder.Scalar", span * 2);
    position = -(phase - span).Call("abs") + span - edge;
  }
  return position.Call("hardtanh", 0, length - 1);
}

// For each point, the pixels that it reads along one axis. Those outside the image weigh nothing.
Sources Neighbours(const Term& coordinate, const Size& length, const Invocation& call) {
  const Term position = call.flag("align_corners") ? (coordinate + 1) / 2 * (length - 1)
                                                   : ((coordinate + 1) * length - 1) / 2;
  Sources sources;
  const auto add = [&](const Term& place, const Term& weight) {
    const Term inside = place.Call("clamp", 0, length - 1);
    const Term counts = place.Call("eq.Tensor", inside);
    sources.push_back({inside.Where(counts).Cast(DType::kInt64), weight.Where(counts)});
  };
  const int64_t mode = call.integer("interpolation_mode");
  const Term padded = mode == kBicubic ? position : Padded(position, length, call);
  const Term left = padded.Call(mode == kNearest ? "round" : "floor"), fraction = padded - left;
  if (mode == kNearest) {
    add(left, left * 0 + 1);  // Unlike a constant, this gives the grid its gradient of zeros.
  } else if (mode == kBilinear) {
    add(left, 1 - fraction);
    add(left + 1, fraction);
  } else {
    for (int offset = -1; const Term& weight : CubicWeights(fraction))
      add(Padded(left + offset++, length, call), weight);
  }
  return sources;
}

Term Sample(const Term& images, const Invocation& call) {
  const Shape shape = images.type().shape, result = SampledType(call).shape;
  const Size count = result[2] * result[3];
  const Term pixels = AtLeastFloat32(images).Reshape({shape[0], shape[1], shape[2] * shape[3]});
  const Term points =
      AtLeastFloat32({images.builder(), call["grid"]}).Reshape({shape[0], 1, count, 2});
  const Sources columns = Neighbours(points.Call("select.int", 3, 0), shape[3], call);
  std::optional<Term> sum;
  for (const Source& row : Neighbours(points.Call("select.int", 3, 1), shape[2], call)) {
    for (const Source& column : columns) {
      const Term index = Expanded(row.index * shape[3] + column.index, {shape[0], shape[1], count});
      const Term term = pixels.Call("gather", 2, index) * (*row.weight * *column.weight);
      sum = sum ? *sum + term : term;
    }
  }
  return sum->Reshape(result);
}

}  // namespace

void AddGridSampleOps(OpTable& table) {
  constexpr std::string_view kRest =
      "(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners) "
      "-> Tensor";
  Define(table, fmt::format("aten.grid_sampler_2d{}", kRest), SampledType, Sample);
  Define(table, fmt::format("aten.grid_sampler{}", kRest),
         [](const Term& x, const Invocation& call) {
           return x.Call("grid_sampler_2d", call["grid"], call["interpolation_mode"],
                         call["padding_mode"], call["align_corners"]);
         });
}

}  // namespace graphopt
