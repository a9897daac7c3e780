#include "passes/quantize/storage_options.h"

#include <algorithm>

#include "passes/quantize/selection.h"

namespace graphopt {
namespace {

constexpr std::string_view kMx = "mxfp8_";
constexpr auto kScalingNames = std::to_array<std::string_view>({"none", "tensor", "row", "block"});

Fp8Codec ChooseCodec(const PassContext& context) {
  const bool uses_kernels = context.option<bool>("use_kernels");
  const auto& format = context.option<std::string>("format");
  if (format.starts_with(kMx)) {
    return {format.ends_with("e4m3") ? DType::kFloat8E4M3Fn : DType::kFloat8E5M2, Scaling::kBlock,
            uses_kernels};
  }
  const auto scaling =
      Scaling(ParseChoice("scaling", context.option<std::string>("scaling"), kScalingNames));
  return {ParseDType(format), context.option<bool>("use_scaling") ? scaling : Scaling::kNone,
          uses_kernels};
}

DType ParseWideFloat(const std::string& name) {
  const DType dtype = ParseDType(name);
  if (!IsQuantizable(dtype))
    Fail("only bfloat16, float16 and float32 are quantized, not {}", Name(dtype));
  return dtype;
}

}  // namespace

std::vector<Option> StorageOptions::Declared() {
  std::vector<Option> options = {
      {"format",
       "e4m3fn",
       "The FP8 format. MXFP8 implies scaling by block",
       {"e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "mxfp8_e4m3", "mxfp8_e5m2", "float8_e4m3fn",
        "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"}},
      {"scaling",
       "row",
       "What shares one scale; a block is 32 elements",
       {kScalingNames.begin(), kScalingNames.end()}},
      {"use_scaling", true, "False is the same as scaling=none"},
      {"use_kernels", true, "On a CPU, cast with graphopt's own ops, and not with ATen's"},
      {"repeat_attention", false,
       "Quantize fused attention's operands too, and repeat it in the backward"},
      {"exclude_inputs", false, "Inputs and weights stay as they are, even under profit=always"},
      {"dtypes", "bfloat16,float16,float32", "Tensors of other dtypes stay as they are"},
  };
  std::ranges::move(SelectionOptions("tensors", /*size_in_mb=*/1), std::back_inserter(options));
  return options;
}

StorageOptions::StorageOptions(const PassContext& context)
    : codec(ChooseCodec(context)),
      repeats_attention(context.option<bool>("repeat_attention")),
      excludes_inputs(context.option<bool>("exclude_inputs")) {
  At([] { return "option 'activation_quantization.dtypes'"; },
     [&] {
       std::ranges::transform(context.list_option("dtypes"), std::back_inserter(dtypes),
                              ParseWideFloat);
     });
}

bool StorageOptions::Takes(const Type& type) const {
  return type.is_tensor() && std::ranges::count(dtypes, type.dtype) > 0;
}

}  // namespace graphopt
