// Inputs for the casts, and their comparison with the reference. The CPU's tests and CUDA's share
// this, so it needs no library.
#pragma once

#include <algorithm>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "kernels/reference.h"

namespace graphopt::fp8 {

inline constexpr Wide kDTypes[] = {Wide::kBFloat16, Wide::kFloat16, Wide::kFloat32};

inline std::vector<Recipe> AllRecipes() {
  std::vector<Recipe> recipes;
  for (const Scaling scaling :
       {Scaling::kTensor, Scaling::kRow, Scaling::kRowBlocks, Scaling::kColumnBlocks}) {
    for (const Recipe& recipe : {Recipe{Format::kE4M3, scaling}, Recipe{Format::kE5M2, scaling},
                                 Recipe{Format::kE4M3, scaling, false, false, true}}) {
      recipes.push_back(recipe);
      if (recipe.has_blocks())
        recipes.push_back({recipe.format, scaling, true, true, recipe.keeps_infinity});
    }
  }
  return recipes;
}

// Bytes that start `offset` past a cache line, between guards that a stray write would change.
class Buffer {
 public:
  explicit Buffer(int64_t size = 0, int offset = 0)
      : lines_(CeilDiv(size + offset, sizeof(Line)) + 2), offset_(offset) {}

  uint8_t* data() { return lines_[1].bytes + offset_; }
  uint8_t* all() { return lines_.front().bytes; }
  size_t all_bytes() const { return lines_.size() * sizeof(Line); }

  // Empty if there is none.
  std::string Difference(Buffer& wanted, const std::string& name) {
    if (memcmp(all(), wanted.all(), all_bytes()) == 0) return "";
    const auto [got, other] = std::mismatch(all(), all() + all_bytes(), wanted.all());
    return "byte " + std::to_string(got - data()) + " of the " + name + " is " +
           std::to_string(*got) + ", not " + std::to_string(*other) + "; ";
  }

 private:
  struct alignas(64) Line {
    Line() { memset(bytes, 0xA5, sizeof bytes); }
    uint8_t bytes[64];
  };
  std::vector<Line> lines_;
  int offset_;
};

// A cast that owns its memory.
struct Sample {
  Sample(const Layout& shape, const Recipe& how, int offset = 0)
      : layout(shape),
        recipe(how),
        wide((shape.rows * shape.row_stride + shape.columns * shape.column_stride) *
                 BytesOf(shape.dtype),
             offset),
        codes(shape.rows * shape.columns, offset),
        scales(ScaleBytes(shape, how), offset) {}

  Cast cast() { return {wide.data(), layout, recipe, codes.data(), scales.data()}; }

  // Takes each element's bits.
  template <class Bits>
  void Fill(const Bits& bits_at) {
    const Cast own = cast();
    const int bytes = BytesOf(layout.dtype);
    Region{0, 0, layout.rows, layout.columns}.ForEach([&](int64_t row, int64_t column) {
      const uint32_t bits = bits_at(row, column);
      memcpy(wide.data() + own.WideIndex(row, column) * bytes, &bits, bytes);
    });
  }

  std::string Difference(Sample& wanted) {
    const std::string found = wide.Difference(wanted.wide, "matrix") +
                              codes.Difference(wanted.codes, "codes") +
                              scales.Difference(wanted.scales, "scales");
    if (found.empty()) return "";
    std::string text = found + "dtype, sizes, strides and recipe:";
    for (const int64_t number : std::initializer_list<int64_t>{
             int(layout.dtype), layout.rows, layout.columns, layout.row_stride,
             layout.column_stride, int(recipe.format), int(recipe.scaling), recipe.floors,
             recipe.swizzled, recipe.keeps_infinity}) {
      text += " " + std::to_string(number);
    }
    return text + "\n";
  }

  Layout layout;
  Recipe recipe;
  Buffer wide, codes, scales;
};

// All 65,536 patterns, `step` apart along the blocks. The larger an odd step, the more binades lie
// between a block's elements.
inline Sample AllValues(Wide dtype, const Recipe& recipe, int step) {
  Sample sample({dtype, 256, 256}, recipe);
  const bool by_columns = recipe.scaling == Scaling::kColumnBlocks;
  sample.Fill([&](int64_t row, int64_t column) {
    return ((by_columns ? 256 * column + row : 256 * row + column) * step) & 0xFFFF;
  });
  return sample;
}

// Each square of blocks has its own magnitude, and its elements lie up to 2^40 below that. Many are
// ties or next to one, and some squares hold zeros, infinities or NaNs.
inline Sample Seeded(const Layout& layout, const Recipe& recipe, int offset = 0) {
  Sample sample(layout, recipe, offset);
  std::mt19937 random(layout.rows * 131 + layout.columns);
  const int width = 8 * BytesOf(layout.dtype), is_half = layout.dtype == Wide::kFloat16;
  const int mantissa = is_half ? 10 : width - 9, top = is_half ? 31 : 255;
  sample.Fill([&](int64_t row, int64_t column) -> uint32_t {
    const uint32_t square = row / kBlock * 37 + (recipe.has_blocks() ? column / kBlock * 11 : 0);
    const uint32_t draw = random(), sign = draw >> 31 << (width - 1);
    uint32_t fraction = random() % (1U << mantissa);
    if (draw & 1) fraction = (fraction >> (mantissa - 4) << (mantissa - 4)) + (draw >> 1 & 1);
    if (row / kBlock % 3 == 1 && draw % 61 == 0) return sign | top << mantissa | (draw >> 8 & 1);
    if (square % 13 == 5 || draw % 23 == 0) return sign;
    const int exponent = top - 1 - static_cast<int>(square % top + (draw >> 9) % (1 + square % 41));
    return sign | std::max(exponent, 0) << mantissa | fraction;
  });
  return sample;
}

// Every code under every MXFP8 scale, or under floats of every kind.
inline Sample AllCodes(Wide dtype, const Recipe& recipe, bool only_finite) {
  Sample sample({dtype, 256, 256}, recipe);
  const Cast cast = sample.cast();
  const bool by_columns = recipe.scaling == Scaling::kColumnBlocks;
  Region{0, 0, 256, 256}.ForEach([&](int64_t row, int64_t column) {
    const uint32_t line = by_columns ? column : row, code = by_columns ? row : column;
    const bool is_left_out = only_finite && (code & 0x7F) > LimitsOf(recipe).max_code;
    cast.codes[cast.CodeIndex(row, column)] = is_left_out ? 0 : code;
    const int64_t index = cast.ScaleIndex(row, column);
    if (recipe.has_blocks()) {
      cast.scale_bytes()[index] = line;
    } else {
      const uint32_t odd = line % 5 == 0 ? 0x80000000 : 0,
                     fraction = only_finite ? line * 21929 : 0;
      const uint32_t bits =
          recipe.scaling == Scaling::kRow ? odd | line << 23 | fraction : 0x3C123456;
      StoreWide(Wide::kFloat32, cast.scales, index, Reinterpret<float>(bits));
    }
  });
  return sample;
}

// Ragged, strided, transposed and empty matrices, and some that span several tiles.
inline std::vector<Layout> OddLayouts(Wide dtype) {
  return {{dtype, 1, 1},
          {dtype, 0, 40},
          {dtype, 40, 0},
          {dtype, 3, 31},
          {dtype, 67, 33},
          {dtype, 130, 96},
          {dtype, 35, 2200},
          {dtype, 33, 128, 136},
          {dtype, 40, 64, 200, 3},
          {dtype, 70, 50, 1, 70},
          {dtype, 2, 33 * 1024 + 32}};
}

using Caster = std::function<void(Sample&)>;

// The differences between what each caster makes of the input, and what the reference does.
inline std::string Compare(const Sample& input, void (*reference)(const Cast&),
                           const std::vector<Caster>& casters) {
  Sample wanted = input;
  reference(wanted.cast());
  std::string differences;
  for (const Caster& caster : casters) {
    Sample got = input;
    caster(got);
    differences += got.Difference(wanted);
  }
  return differences;
}

// The same for every recipe, on every kind of input.
inline std::string CompareAll(Wide dtype, const std::vector<Caster>& quantizers,
                              const std::vector<Caster>& dequantizers) {
  std::string differences;
  const auto check = [&](const Sample& input) {
    differences += Compare(input, reference::Quantize, quantizers);
  };
  const auto check_inverse = [&](const Sample& input) {
    differences += Compare(input, reference::Dequantize, dequantizers);
  };
  for (const Recipe& recipe : AllRecipes()) {
    for (const int step : {1, 37, 129, 12345}) {
      if (dtype != Wide::kFloat32) check(AllValues(dtype, recipe, step));
    }
    check(Seeded({dtype, 256, 1024}, recipe));
    for (const bool is_finite : {false, true}) check_inverse(AllCodes(dtype, recipe, is_finite));
    for (const Layout& layout : OddLayouts(dtype)) {
      // A GPU takes only floats that are aligned.
      for (const int offset : {0, recipe.has_blocks() ? 1 : 4}) {
        Sample sample = Seeded(layout, recipe, offset);
        check(sample);
        reference::Quantize(sample.cast());
        check_inverse(sample);
      }
    }
  }
  return differences;
}

// The same for a caster of both directions at once. Its two samples hold equal matrices.
inline std::string CompareBoth(Wide dtype, const std::function<void(Sample&, Sample&)>& caster) {
  std::string differences;
  for (const Layout& layout : OddLayouts(dtype)) {
    for (const int variant : {0, 1, 2, 3}) {
      const Recipe recipe{Format(variant / 2), Scaling::kRowBlocks, false, variant % 2 == 1};
      const int offset = variant == 3 ? 1 : 0;
      Sample rows = Seeded(layout, recipe, offset), wanted_rows = rows;
      Sample columns = Seeded(layout, WithScaling(recipe, Scaling::kColumnBlocks), offset);
      Sample wanted_columns = columns;
      caster(rows, columns);
      reference::Quantize(wanted_rows.cast());
      reference::Quantize(wanted_columns.cast());
      differences += rows.Difference(wanted_rows) + columns.Difference(wanted_columns);
    }
  }
  return differences;
}

}  // namespace graphopt::fp8
