#include "passes/quantize/selection.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "passes/saved/pair_editor.h"

namespace graphopt {
namespace {

constexpr std::string_view kMx = "mxfp8_";
constexpr auto kScalingNames = std::to_array<std::string_view>({"none", "tensor", "row", "block"});

std::vector<std::string> ListOption(const PassContext& context, std::string_view name) {
  std::vector<std::string> items =
      absl::StrSplit(context.option<std::string>(name), ',', absl::SkipWhitespace());
  for (std::string& item : items) absl::StripAsciiWhitespace(&item);
  return items;
}

Fp8Codec ChooseCodec(const PassContext& context) {
  const auto& format = context.option<std::string>("format");
  if (format.starts_with(kMx)) {
    return {format.ends_with("e4m3") ? DType::kFloat8E4M3Fn : DType::kFloat8E5M2, Scaling::kBlock};
  }
  const auto scaling =
      Scaling(ParseChoice("scaling", context.option<std::string>("scaling"), kScalingNames));
  return {ParseDType(format), context.option<bool>("use_scaling") ? scaling : Scaling::kNone};
}

DType ParseWideFloat(const std::string& name) {
  const DType dtype = ParseDType(name);
  if (!IsFloat(dtype) || ByteWidth(dtype) < 2 || ByteWidth(dtype) > 4) {
    Fail("only bfloat16, float16 and float32 are quantized, not {}", Name(dtype));
  }
  return dtype;
}

// A pattern covers the modules that it names, and all that are inside those.
bool Covers(const std::string& pattern, const std::string& module) {
  return fnmatch(pattern.c_str(), module.c_str(), 0) == 0 ||
         fnmatch((pattern + ".*").c_str(), module.c_str(), 0) == 0;
}

}  // namespace

std::vector<Option> QuantizationOptions() {
  return {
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
      {"dtypes", "bfloat16,float16,float32", "Tensors of other dtypes stay as they are"},
      {"size_in_mb", 1.0, "Smaller tensors stay as they are"},
      UndecidedOption(),
      {"include", "", "If given, only these modules' tensors: paths with * as a wildcard"},
      {"exclude", "", "Modules whose tensors stay as they are"},
  };
}

Selection::Selection(PassContext& context)
    : context_(context),
      codec_(ChooseCodec(context)),
      included_(ListOption(context, "include")),
      excluded_(ListOption(context, "exclude")) {
  At([] { return "option 'activation_quantization.dtypes'"; },
     [&] {
       std::ranges::transform(ListOption(context, "dtypes"), std::back_inserter(dtypes_),
                              ParseWideFloat);
     });
}

bool Selection::Takes(const Type& type) const {
  return type.is_tensor() && std::ranges::count(dtypes_, type.dtype) > 0;
}

Outcome Selection::CheckSize(const Type& type) const {
  const double megabytes = context_.option<double>("size_in_mb");
  const double elements =
      std::min(std::ceil(megabytes * kMegabyte / ByteWidth(type.dtype)), 0x1p62);
  const Size threshold = static_cast<int64_t>(elements);
  if (type.bytes() > 0 && context_.IsAtMost(threshold, type.numel())) return {};
  if (ProveLessEqual(threshold, type.numel()) == Truth::kUnknown) {
    return Missed("size-undecided", "{} may have less than {} MB", ToString(type), megabytes);
  }
  return Missed("too-small", "it has {:.3g} MB, and size_in_mb is {}", type.bytes() / kMegabyte,
                megabytes);
}

Outcome Selection::CheckModules(const std::vector<LocationId>& places) const {
  const std::vector<Location>& locations = context_.module().locations;
  const auto applies = [&](const std::string& pattern) {
    return std::ranges::any_of(places, [&](LocationId place) {
      return place.index < locations.size() && Covers(pattern, locations[place.index].module);
    });
  };
  if (const auto found = std::ranges::find_if(excluded_, applies); found != excluded_.end()) {
    return Missed("excluded", "it belongs to '{}'", *found);
  }
  if (included_.empty() || std::ranges::any_of(included_, applies)) return {};
  return Missed("excluded", "it belongs to no module that is included");
}

std::vector<std::string> Selection::UnmatchedPatterns() const {
  std::vector<std::string> patterns = included_;
  patterns.insert(patterns.end(), excluded_.begin(), excluded_.end());
  std::erase_if(patterns, [&](const std::string& pattern) {
    return std::ranges::any_of(context_.module().locations, [&](const Location& location) {
      return Covers(pattern, location.module);
    });
  });
  return patterns;
}

}  // namespace graphopt
