#include "ir/dtype.h"

#include <array>

#include "ir/error.h"

namespace graphopt {
namespace {

struct Row {
  std::string_view name, short_name;
  int bytes;
  Category category;
  std::string_view alias = name;
};

constexpr auto kRows = std::to_array<Row>({
    {"bool", "bool", 1, Category::kBool},
    {"uint8", "u8", 1, Category::kInteger},
    {"uint16", "u16", 2, Category::kInteger},
    {"uint32", "u32", 4, Category::kInteger},
    {"uint64", "u64", 8, Category::kInteger},
    {"int8", "i8", 1, Category::kInteger},
    {"int16", "i16", 2, Category::kInteger, "short"},
    {"int32", "i32", 4, Category::kInteger, "int"},
    {"int64", "i64", 8, Category::kInteger, "long"},
    {"float8_e4m3fn", "e4m3fn", 1, Category::kFloat},
    {"float8_e5m2", "e5m2", 1, Category::kFloat},
    {"float8_e4m3fnuz", "e4m3fnuz", 1, Category::kFloat},
    {"float8_e5m2fnuz", "e5m2fnuz", 1, Category::kFloat},
    {"float8_e8m0fnu", "e8m0fnu", 1, Category::kFloat},
    {"float16", "f16", 2, Category::kFloat, "half"},
    {"bfloat16", "bf16", 2, Category::kFloat},
    {"float32", "f32", 4, Category::kFloat, "float"},
    {"float64", "f64", 8, Category::kFloat, "double"},
    {"complex32", "c32", 4, Category::kComplex, "chalf"},
    {"complex64", "c64", 8, Category::kComplex, "cfloat"},
    {"complex128", "c128", 16, Category::kComplex, "cdouble"},
});
static_assert(kRows.size() == static_cast<size_t>(DType::kComplex128) + 1);

const Row& RowOf(DType dtype) { return kRows[static_cast<size_t>(dtype)]; }

}  // namespace

std::string_view Name(DType dtype) { return RowOf(dtype).name; }
std::string_view ShortName(DType dtype) { return RowOf(dtype).short_name; }
int ByteWidth(DType dtype) { return RowOf(dtype).bytes; }
Category CategoryOf(DType dtype) { return RowOf(dtype).category; }

std::optional<DType> FindDType(std::string_view name) {
  constexpr std::string_view kPrefix = "torch.";
  if (name.starts_with(kPrefix)) name.remove_prefix(kPrefix.size());
  for (size_t i = 0; i < kRows.size(); ++i) {
    const Row& row = kRows[i];
    if (name == row.name || name == row.short_name || name == row.alias) {
      return static_cast<DType>(i);
    }
  }
  return std::nullopt;
}

DType ParseDType(std::string_view name) {
  if (const std::optional<DType> dtype = FindDType(name)) return *dtype;
  std::vector<std::string> names;
  names.reserve(kRows.size());
  for (const Row& row : kRows) names.emplace_back(row.name);
  Fail("unknown dtype '{}'{}", name, Suggest(name, names));
}

}  // namespace graphopt
