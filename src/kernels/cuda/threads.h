// What one thread of each kernel does. It holds whole blocks in registers and shares no memory with
// its neighbours, so the host can run the threads one after the other.
//
// The reference takes what is rare: blocks with an infinity or a NaN, and unaligned matrices.
#pragma once

#include "kernels/cuda/instructions.h"
#include "kernels/reference.h"

namespace graphopt::fp8::cuda {

// A cast, with what the host has found out about it.
struct Job : Cast {
  bool has_vectors;  // Each row is whole blocks, which can be moved 16 bytes at a time.

  GRAPHOPT_INLINE void* WideAt(int64_t row, int64_t column, int bytes) const {
    return static_cast<char*>(wide) + (row * layout.row_stride + column) * bytes;
  }
};

// The threads take regions of one shape, in row-major order.
GRAPHOPT_INLINE Region RegionOf(int64_t thread, const Layout& layout, int height, int width) {
  const uint64_t across = static_cast<uint64_t>(layout.columns + width - 1) / width;
  const int64_t down = (thread | across) >> 32 == 0  // A GPU is slow to divide 64 bits.
                           ? static_cast<uint32_t>(thread) / static_cast<uint32_t>(across)
                           : thread / across;
  return {down * height, static_cast<int64_t>(thread - down * across) * width, height, width};
}

// Neighbours in a row, as they lie in memory.
template <Wide kDType, int kCount>
struct Run {
  static constexpr int kWords = kCount * BytesOf(kDType) / 4;

  GRAPHOPT_INLINE static Run At(const Job& job, int64_t row, int64_t column) {
    return {Load<kWords>(job.WideAt(row, column, BytesOf(kDType)))};
  }

  // `i` is even.
  GRAPHOPT_INLINE Pair operator[](int i) const {
    if constexpr (kDType == Wide::kFloat32) {
      return {Reinterpret<float>(words.at[i]), Reinterpret<float>(words.at[i + 1])};
    } else {
      return Unpack<kDType>(words.at[i / 2]);
    }
  }
  GRAPHOPT_INLINE void Set(int i, Pair x) {
    if constexpr (kDType == Wide::kFloat32) {
      words.at[i] = Reinterpret<uint32_t>(x.first);
      words.at[i + 1] = Reinterpret<uint32_t>(x.second);
    } else {
      words.at[i / 2] = Pack<kDType>(x);
    }
  }

  // It is not finite if any element is not.
  GRAPHOPT_INLINE float Largest() const {
    uint32_t largest = words.at[0];
    GRAPHOPT_UNROLL
    for (int i = 1; i < kWords; ++i) largest = MaxMagnitudes<kDType>(largest, words.at[i]);
    if constexpr (kDType == Wide::kFloat32) {
      return fabsf(Reinterpret<float>(largest));
    } else {
      return fabsf(Unpack<kDType>(MaxMagnitudes<kDType>(largest, largest >> 16)).first);
    }
  }

  // `scale` takes the pair at an index to the range of the format.
  template <Format kFormat, class Scale>
  GRAPHOPT_INLINE void EncodeTo(uint8_t* to, const Scale& scale) const {
    Words<kCount / 4> codes;
    GRAPHOPT_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      codes.at[i / 4] = ToCodes<kFormat>(scale((*this)[i], i)) |
                        ToCodes<kFormat>(scale((*this)[i + 2], i + 2)) << 16;
    }
    Store(codes, to);
  }

  Words<kWords> words;
};

// Stores a block's scale, and returns its reciprocal.
template <Wide kDType>
GRAPHOPT_INLINE float StoreScale(const Recipe& recipe, float largest, uint8_t* to) {
  // This factor errs low, by more than the product's rounding and less than a half's last place.
  const float factor = recipe.format == Format::kE5M2 ? 0x1.FFFEp-1F / 57344
                       : recipe.keeps_infinity        ? 0x1.FFFEp-1F / 416
                                                      : 0x1.FFFEp-1F / 448;
  const uint8_t scale = kDType == Wide::kFloat32 || recipe.floors ? BlockScale(recipe, largest)
                                                                  : CeilToScale(largest * factor);
  *to = scale;
  return Reinterpret<float>((254U - scale) << 23);
}

template <Wide kDType, Format kFormat>
GRAPHOPT_INLINE bool QuantizeRowBlockIfFinite(const Job& job, int64_t row, int64_t column) {
  const auto x = Run<kDType, kBlock>::At(job, row, column);
  const float largest = x.Largest();
  if (!(largest <= FLT_MAX)) return false;
  const float factor =
      StoreScale<kDType>(job.recipe, largest, job.scale_bytes() + job.ScaleIndex(row, column));
  x.template EncodeTo<kFormat>(job.codes + job.CodeIndex(row, column),
                               [=](Pair pair, int) { return Multiply(pair, {factor, factor}); });
  return true;
}

template <Wide kDType, Format kFormat>
GRAPHOPT_INLINE void QuantizeRowBlock(const Job& job, int64_t row, int64_t column) {
  if (job.has_vectors && QuantizeRowBlockIfFinite<kDType, kFormat>(job, row, column)) return;
  reference::QuantizeGroup(job, Region{row, column, 1, kBlock}.Within(job.layout));
}

template <Wide kDType, Format kFormat>
struct QuantizeRowBlocks {
  Job job;

  GRAPHOPT_INLINE void operator()(int64_t thread) const {
    const Region block = RegionOf(thread, job.layout, 1, kBlock);
    QuantizeRowBlock<kDType, kFormat>(job, block.row, block.column);
  }
};

// A thread takes the blocks of as many columns as fill 16 bytes. For both directions, the threads
// of a square of 32 x 32 then share out its rows, which are still in the cache.
template <Wide kDType, Format kFormat>
struct QuantizeColumnBlocks {
  static constexpr int kWidth = 16 / BytesOf(kDType);
  using Strip = Run<kDType, kWidth>;

  Job job, by_rows;
  bool does_both;  // Then the rows are whole blocks long.

  GRAPHOPT_INLINE void operator()(int64_t thread) const {
    const Region region = RegionOf(thread, job.layout, kBlock, kWidth).Within(job.layout);
    if (!job.has_vectors || region.rows < kBlock || !QuantizeIfFinite(region.row, region.column)) {
      for (int64_t column = region.column; column < region.column + region.columns; ++column)
        reference::QuantizeGroup(job, {region.row, column, region.rows, 1});
    }
    if (!does_both) return;
    const int place = static_cast<int>(region.column % kBlock);
    for (int row = place / kWidth; row < region.rows; row += kBlock / kWidth)
      QuantizeRowBlock<kDType, kFormat>(by_rows, region.row + row, region.column - place);
  }

  GRAPHOPT_INLINE bool QuantizeIfFinite(int64_t row, int64_t column) const {
    Strip x[kBlock], largest = {};
    GRAPHOPT_UNROLL
    for (int r = 0; r < kBlock; ++r) {
      x[r] = Strip::At(job, row + r, column);
      GRAPHOPT_UNROLL
      for (int i = 0; i < Strip::kWords; ++i)
        largest.words.at[i] = MaxMagnitudes<kDType>(largest.words.at[i], x[r].words.at[i]);
    }
    if (!(largest.Largest() <= FLT_MAX)) return false;

    uint8_t* scales = job.scale_bytes() + job.ScaleIndex(row, column);
    const int step = job.recipe.swizzled ? 16 : 1;
    Pair factors[kWidth / 2];
    GRAPHOPT_UNROLL
    for (int i = 0; i < kWidth; i += 2, scales += 2 * step) {
      factors[i / 2] = {StoreScale<kDType>(job.recipe, fabsf(largest[i].first), scales),
                        StoreScale<kDType>(job.recipe, fabsf(largest[i].second), scales + step)};
    }
    GRAPHOPT_UNROLL
    for (int r = 0; r < kBlock; ++r) {
      x[r].template EncodeTo<kFormat>(
          job.codes + job.CodeIndex(row + r, column),
          [&](Pair pair, int i) { return Multiply(pair, factors[i / 2]); });
    }
    return true;
  }
};

// Scales that are floats take three kernels. The first leaves the largest magnitudes in their
// place.
template <Wide kDType>
struct FindMaxima {
  Job job;

  GRAPHOPT_INLINE void operator()(int64_t thread) const {
    const Region block = RegionOf(thread, job.layout, 1, kBlock);
    float largest =
        job.has_vectors ? Run<kDType, kBlock>::At(job, block.row, block.column).Largest() : NAN;
    if (!(largest <= FLT_MAX)) largest = reference::Largest(job, block.Within(job.layout));
    RaiseTo(static_cast<uint32_t*>(job.scales) + job.ScaleIndex(block.row, block.column),
            Reinterpret<uint32_t>(largest));
  }
};

struct TurnMaximaIntoScales {
  Job job;

  GRAPHOPT_INLINE void operator()(int64_t thread) const {
    uint32_t& bits = static_cast<uint32_t*>(job.scales)[thread];
    bits = Reinterpret<uint32_t>(FloatScale(job.recipe, Reinterpret<float>(bits)));
  }
};

GRAPHOPT_INLINE float FloatScaleAt(const Job& job, const Region& block) {
  const int64_t index = job.ScaleIndex(block.row, block.column);
  return Reinterpret<float>(Load<1>(job.scale_bytes() + sizeof(float) * index).at[0]);
}

template <Wide kDType, Format kFormat>
struct DivideByScales {
  Job job;

  GRAPHOPT_INLINE void operator()(int64_t thread) const {
    const Region block = RegionOf(thread, job.layout, 1, kBlock);
    const float scale = FloatScaleAt(job, block);
    if (job.has_vectors && EncodeIfFinite(block, scale)) return;
    reference::EncodeAll(job, block.Within(job.layout), scale);
  }

  GRAPHOPT_INLINE bool EncodeIfFinite(const Region& block, float scale) const {
    const auto x = Run<kDType, kBlock>::At(job, block.row, block.column);
    if (!(x.Largest() <= FLT_MAX)) return false;
    x.template EncodeTo<kFormat>(
        job.codes + job.CodeIndex(block.row, block.column),
        [=](Pair pair, int) { return Pair{pair.first / scale, pair.second / scale}; });
    return true;
  }
};

template <Wide kDType, Format kFormat>
struct MultiplyByScales {
  Job job;

  GRAPHOPT_INLINE void operator()(int64_t thread) const {
    const Region block = RegionOf(thread, job.layout, 1, kBlock);
    if (!job.has_vectors || !(job.recipe.scaling == Scaling::kColumnBlocks ? WithEachScale(block)
                                                                           : WithOneScale(block))) {
      reference::DecodeAll(job, block.Within(job.layout));
    }
  }

  GRAPHOPT_INLINE bool WithOneScale(const Region& block) const {
    const float scale =
        job.recipe.has_blocks()
            ? ValueOfScale(job.scale_bytes()[job.ScaleIndex(block.row, block.column)])
            : FloatScaleAt(job, block);
    return DecodeIfPlain(block, fabsf(scale), [=](int) { return scale; });
  }

  GRAPHOPT_INLINE bool WithEachScale(const Region& block) const {
    const uint8_t* from = job.scale_bytes() + job.ScaleIndex(block.row, block.column);
    Words<kBlock / 4> words = {};
    if (!job.recipe.swizzled && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
      words = Load<kBlock / 4>(from);
    } else {
      const int step = job.recipe.swizzled ? 16 : 1;
      GRAPHOPT_UNROLL
      for (int i = 0; i < kBlock; ++i) words.at[i / 4] |= uint32_t{from[i * step]} << i % 4 * 8;
    }
    const auto byte = [&](int i) { return static_cast<uint8_t>(words.at[i / 4] >> i % 4 * 8); };
    uint8_t largest = 0;
    GRAPHOPT_UNROLL
    for (int i = 0; i < kBlock; ++i) largest = byte(i) > largest ? byte(i) : largest;
    return DecodeIfPlain(block, ValueOfScale(largest),
                         [&](int i) { return ValueOfScale(byte(i)); });
  }

  // In a plain case the codes are finite, and no product overflows or is NaN.
  template <class Scales>
  GRAPHOPT_INLINE bool DecodeIfPlain(const Region& block, float largest_scale,
                                     const Scales& scales) const {
    const Limits limits = LimitsOf(job.recipe);
    const auto codes = Load<kBlock / 4>(job.codes + job.CodeIndex(block.row, block.column));
    uint32_t carries = 0;  // A byte's top bit is set by a code above the largest finite one.
    GRAPHOPT_UNROLL
    for (const uint32_t word : codes.at)
      carries |= (word & 0x7F7F7F7F) + (0x7FU - limits.max_code) * 0x01010101;
    if ((carries & 0x80808080) != 0 || !(largest_scale * limits.max <= LargestOf(kDType)))
      return false;
    Run<kDType, kBlock> x;
    GRAPHOPT_UNROLL
    for (int i = 0; i < kBlock; i += 2) {
      const auto two = static_cast<uint16_t>(codes.at[i / 4] >> i % 4 * 8);
      x.Set(i, Multiply(FromCodes<kFormat>(two), {scales(i), scales(i + 1)}));
    }
    Store(x.words, job.WideAt(block.row, block.column, BytesOf(kDType)));
    return true;
  }
};

}  // namespace graphopt::fp8::cuda
