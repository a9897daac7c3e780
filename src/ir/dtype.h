#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace graphopt {

enum class DType : uint8_t {
  kBool,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat8E4M3Fn,
  kFloat8E5M2,
  kFloat8E4M3Fnuz,
  kFloat8E5M2Fnuz,
  kFloat8E8M0Fnu,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
};

// In the order of type promotion.
enum class Category : uint8_t { kBool, kInteger, kFloat, kComplex };

std::string_view Name(DType dtype);       // "float32"
std::string_view ShortName(DType dtype);  // "f32"
int ByteWidth(DType dtype);
Category CategoryOf(DType dtype);
inline bool IsFloat(DType dtype) { return CategoryOf(dtype) == Category::kFloat; }

// Takes either name, or one of PyTorch's aliases, with or without "torch.".
std::optional<DType> FindDType(std::string_view name);
DType ParseDType(std::string_view name);

}  // namespace graphopt
