// Our own casts to and from FP8 (docs/casts.md), and PyTorch's matmul of FP8 matrices.
#include <cmath>

#include "kernels/reference.h"
#include "ops/entries/common/lanes.h"
#include "ops/entries/common/matmuls.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

using fp8::Format;
using fp8::Recipe;
using fp8::Scaling;

void CheckWide(DType dtype) {
  if (dtype != DType::kBFloat16 && dtype != DType::kFloat16 && dtype != DType::kFloat32)
    Fail("the wide dtype must be bfloat16, float16 or float32, not {}", Name(dtype));
}

Recipe RecipeOf(const Invocation& call, bool is_e4m3, bool has_blocks) {
  const std::string_view scaling = call.text("scaling");
  const bool by_rows = scaling == "row";
  if (!by_rows && scaling != (has_blocks ? "column" : "tensor"))
    Fail("this format has no scaling '{}'", scaling);
  const Recipe recipe{is_e4m3 ? Format::kE4M3 : Format::kE5M2,
                      has_blocks ? (by_rows ? Scaling::kRowBlocks : Scaling::kColumnBlocks)
                                 : (by_rows ? Scaling::kRow : Scaling::kTensor),
                      call.flag("floor"), call.flag("swizzled"), call.flag("keeps_infinity")};
  if (!has_blocks && (recipe.floors || recipe.swizzled))
    Fail("only MXFP8 scales can be floored or swizzled");
  if (call.input().rank() == 0) Fail("it needs at least one axis");
  return recipe;
}

Recipe QuantizingRecipe(const Invocation& call) {
  const std::string_view format = call.text("format");
  const bool is_e4m3 = format == "e4m3fn" || format == "mxfp8_e4m3";
  if (!is_e4m3 && format != "e5m2" && format != "mxfp8_e5m2") Fail("unknown format '{}'", format);
  return RecipeOf(call, is_e4m3, format.starts_with("mx"));
}

Recipe DequantizingRecipe(const Invocation& call) {
  const DType data = call.tensor("data").dtype, scales = call.tensor("scales").dtype;
  if ((data != DType::kFloat8E4M3Fn && data != DType::kFloat8E5M2) ||
      (scales != DType::kFloat32 && scales != DType::kFloat8E8M0Fnu)) {
    Fail("no format has data of {} and scales of {}", Name(data), Name(scales));
  }
  return RecipeOf(call, data == DType::kFloat8E4M3Fn, scales != DType::kFloat32);
}

Size CeilDiv(const Size& a, int64_t b) { return FloorDiv(a + (b - 1), b); }

Shape ScaleShape(Shape shape, const Recipe& recipe) {
  if (recipe.scaling == Scaling::kTensor) return {};
  const Size columns = std::exchange(shape.back(), 1), rows = Product(shape);
  if (!recipe.has_blocks()) return shape;
  const bool by_rows = recipe.scaling == Scaling::kRowBlocks;
  shape.back() = CeilDiv(by_rows ? columns : rows, fp8::kBlock);
  if (recipe.swizzled)
    return {CeilDiv(by_rows ? rows : columns, 128) * CeilDiv(shape.back(), 4) * 512};
  return by_rows ? shape : Shape{shape.back(), columns};
}

Results QuantizeType(const Invocation& call) {
  const Recipe recipe = QuantizingRecipe(call);
  const Type& x = call.input();
  CheckWide(x.dtype);
  return {call.Fresh(recipe.format == Format::kE4M3 ? DType::kFloat8E4M3Fn : DType::kFloat8E5M2,
                     x.shape),
          call.Fresh(recipe.has_blocks() ? DType::kFloat8E8M0Fnu : DType::kFloat32,
                     ScaleShape(x.shape, recipe))};
}

Results DequantizeType(const Invocation& call) {
  const Shape &shape = call.input().shape, wanted = ScaleShape(shape, DequantizingRecipe(call));
  if (!MayBeEqual(call.tensor("scales").shape, wanted))
    Fail("the scales must be {}, not {}", ToString(wanted), ToString(call.tensor("scales").shape));
  const DType dtype = call.dtype("dtype", DType::kFloat32);
  CheckWide(dtype);
  return {call.Fresh(dtype, shape)};
}

// The evaluator holds numbers, and the reference takes their bytes.
class Bytes {
 public:
  Bytes(const Dims& shape, fp8::Wide dtype, const Recipe& recipe)
      : layout_{dtype, CountElements({shape.data(), shape.size() - 1}), shape.back()},
        recipe_(recipe),
        wide_(CountElements(shape)),
        codes_(wide_.size()),
        scales_(fp8::ScaleBytes(layout_, recipe)) {}

  void Quantize(const Elements& wide, const Tensor& data, const Tensor& scales) {
    wide_.assign(wide.begin(), wide.end());
    fp8::reference::Quantize(cast());
    Elements values, factors(CountElements(scales.shape));
    for (const uint8_t code : codes_)
      values.push_back(fp8::Decode({recipe_.format}, code, 1, fp8::Wide::kFloat32));
    for (size_t i = 0; i < factors.size(); ++i) {
      factors[i] = recipe_.has_blocks() ? fp8::ValueOfScale(scales_[i])
                                        : fp8::LoadWide(fp8::Wide::kFloat32, scales_.data(), i);
    }
    data.Write(values);
    scales.Write(factors);
  }

  Elements Dequantize(Elements values, const Elements& factors) {
    for (size_t i = 0; i < values.size(); ++i)
      codes_[i] = fp8::Encode({recipe_.format}, static_cast<float>(values[i]), 1);
    for (size_t i = 0; i < factors.size(); ++i) {
      if (recipe_.has_blocks()) {
        scales_[i] = std::isnan(factors[i]) ? fp8::kNaNScale : std::ilogb(factors[i]) + 127;
      } else {
        fp8::StoreWide(fp8::Wide::kFloat32, scales_.data(), i, static_cast<float>(factors[i]));
      }
    }
    fp8::reference::Dequantize(cast());
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = fp8::LoadWide(layout_.dtype, wide_.data(), i);
    return values;
  }

 private:
  fp8::Cast cast() { return {wide_.data(), layout_, recipe_, codes_.data(), scales_.data()}; }

  fp8::Layout layout_;
  Recipe recipe_;
  std::vector<float> wide_;  // Room for any dtype.
  std::vector<uint8_t> codes_, scales_;
};

void Quantize(const Evaluation& call, absl::Span<Tensor> results) {
  Bytes(results[0].shape, fp8::Wide::kFloat32, QuantizingRecipe(call))
      .Quantize(call.data("x").Read(), results[0], results[1]);
}

void Dequantize(const Evaluation& call, absl::Span<Tensor> results) {
  const Tensor& result = results[0];
  const fp8::Wide dtype = result.dtype == DType::kFloat32   ? fp8::Wide::kFloat32
                          : result.dtype == DType::kFloat16 ? fp8::Wide::kFloat16
                                                            : fp8::Wide::kBFloat16;
  result.Write(Bytes(result.shape, dtype, DequantizingRecipe(call))
                   .Dequantize(call.data("data").Read(), call.data("scales").Read()));
}

Results ScaledMatmulType(const Invocation& call) {
  const Type &left = call.tensor("self"), &right = call.tensor("mat2");
  if (left.rank() != 2 || right.rank() != 2) Fail("its operands must be matrices");
  return {call.Fresh(call.dtype("out_dtype", left.dtype), MatmulShape(left.shape, right.shape))};
}

void ScaledMatmul(const Evaluation& call, absl::Span<Tensor> results) {
  const Dims& shape = results[0].shape;
  const auto scales = [&](const char* name, const Dims& one_each) {
    const Tensor tensor = call.data(name);
    if (tensor.dtype != DType::kFloat32 || tensor.shape.size() > 2 ||
        (CountElements(tensor.shape) != 1 && tensor.shape != one_each)) {
      GiveUp("the evaluator scales a matmul only by tensor or by row");
    }
    return tensor.BroadcastTo(shape).Read();
  };
  if (call.has("scale_result")) GiveUp("the evaluator does not scale a matmul's result");
  const Elements left = scales("scale_a", {shape[0], 1}), right = scales("scale_b", {1, shape[1]});
  Elements elements =
      call.has("bias") ? call.data("bias").BroadcastTo(shape).Read() : Elements(left.size());
  const Lanes columns = ReadLanes(call.data("mat2"), {0});
  size_t at = 0;
  for (const Elements& row : ReadLanes(call.data("self"), {1})) {
    for (const Elements& column : columns) {
      elements[at] += Dot(row, column) * left[at] * right[at];
      ++at;
    }
  }
  results[0].Write(elements);
}

}  // namespace

void AddFp8Ops(OpTable& table) {
  table
      .Add(
          "torch.ops.graphopt.quantize.default(Tensor x, str format, str scaling='row', "
          "bool floor=False, bool swizzled=False, bool keeps_infinity=False) -> (Tensor, Tensor)")
      .Typed(QuantizeType, StrideUse::kIgnored)
      .Evaluated(Quantize)
      .Differentiable(0);
  table
      .Add(
          "torch.ops.graphopt.dequantize.default(Tensor data, Tensor scales, ScalarType dtype, "
          "str scaling='row', bool swizzled=False, bool keeps_infinity=False) -> Tensor")
      .Typed(DequantizeType, StrideUse::kIgnored)
      .Evaluated(Dequantize)
      .Differentiable(0);
  // A GPU takes only a row-major left operand and a column-major right one.
  table
      .Add(
          "aten._scaled_mm(Tensor self, Tensor mat2, Tensor scale_a, Tensor scale_b, "
          "Tensor? bias=None, Tensor? scale_result=None, ScalarType? out_dtype=None, "
          "bool use_fast_accum=False) -> Tensor")
      .Typed(ScaledMatmulType, StrideUse::kObserved)
      .Evaluated(ScaledMatmul)
      .Is(Trait::kAccumulates)
      .Costing(MatmulFlops("self"));
}

}  // namespace graphopt
