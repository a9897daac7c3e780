#include "runtime/transfer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace graphopt::tiles {
namespace {

using Element = TensorView::Element;

struct BFloat16 {
  uint16_t bits;

  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct Bool {
  uint8_t byte;

  explicit Bool(float value) : byte(value != 0) {}
  explicit operator float() const { return byte != 0 ? 1 : 0; }
};

template <class Work>
void WithElements(const TensorView& tensor, const Work& work) {
  if (tensor.element == Element::kFloat32) return work(static_cast<float*>(tensor.data));
  if (tensor.element == Element::kBool) return work(static_cast<Bool*>(tensor.data));
  if (tensor.element == Element::kInt32) return work(static_cast<int32_t*>(tensor.data));
  if (tensor.element == Element::kInt64) return work(static_cast<int64_t*>(tensor.data));
  work(static_cast<BFloat16*>(tensor.data));
}

// `spacing` is that of a row's elements among the floats, where the rows are neighbours.
void Read(const Transfer& transfer, const TensorView& tensor, int64_t first, int64_t rows,
          float* to, int64_t spacing) {
  WithElements(tensor, [&](const auto* data) {
    transfer.ForEach(first, rows, [&](int64_t offset, int64_t row, int64_t place) {
      to[place * spacing + row] = static_cast<float>(data[offset]);
    });
  });
}

void Write(const Transfer& transfer, const TensorView& tensor, int64_t first, int64_t rows,
           const float* from, int64_t spacing) {
  WithElements(tensor, [&]<class Stored>(Stored* data) {
    transfer.ForEach(first, rows, [&](int64_t offset, int64_t row, int64_t place) {
      data[offset] = Stored(from[place * spacing + row]);
    });
  });
}

}  // namespace

int64_t CountElements(const TensorView& tensor) {
  return std::accumulate(tensor.shape, tensor.shape + tensor.rank, int64_t{1}, std::multiplies());
}

bool IsDenseFloat(const TensorView& tensor) {
  int64_t expected = 1;
  for (int axis = tensor.rank; axis-- > 0; expected *= tensor.shape[axis]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != expected) return false;
  }
  return tensor.element == Element::kFloat32;
}

void ReadAll(const TensorView& tensor, float* to) {
  if (IsDenseFloat(tensor)) {
    std::copy_n(static_cast<const float*>(tensor.data), CountElements(tensor), to);
  } else {
    Read({tensor, -1}, tensor, 0, 1, to, 1);
  }
}

void WriteAll(const float* from, const TensorView& tensor) {
  Write({tensor, -1}, tensor, 0, 1, from, 1);
}

Transfer::Transfer(const TensorView& tensor, int row_axis) : tensor_(tensor) {
  if (row_axis >= 0) row_stride_ = tensor.strides[row_axis];
  for (int axis = tensor.rank; axis-- > 0;) {
    const int64_t extent = tensor.shape[axis], stride = tensor.strides[axis];
    if (axis == row_axis || extent == 1) continue;
    if (length_ == 1) step_ = stride;
    if (starts_.size() == 1 && stride == length_ * step_) {
      length_ *= extent;
      continue;
    }
    const int64_t inner = std::ssize(starts_);
    starts_.resize(inner * extent);
    for (int64_t run = inner; run < inner * extent; ++run)
      starts_[run] = starts_[run - inner] + stride;
  }
}

std::span<const float> Transfer::Span(int64_t first, int64_t rows) const {
  if (!CanTranspose() || starts_.size() > 1 || row_stride_ != length_) return {};
  return {static_cast<const float*>(tensor_.data) + first * length_,
          static_cast<size_t>(rows * length_)};
}

void Transfer::Load(const Kernels& kernels, int64_t first, int64_t rows, float* tile) const {
  // Stale lanes could decay to subnormal numbers, which are slow.
  if (rows % kChunk != 0) std::fill_n(tile, std::ssize(starts_) * length_ * kRows, 0);
  if (!CanTranspose()) return Read(*this, tensor_, first, rows, tile, kRows);
  const float* from = static_cast<const float*>(tensor_.data) + first * row_stride_;
  for (const int64_t start : starts_) {
    kernels.transpose(from + start, row_stride_, tile, kRows, rows, length_);
    tile += length_ * kRows;
  }
}

void Transfer::Store(const Kernels& kernels, int64_t first, int64_t rows, const float* tile) const {
  if (!CanTranspose()) return Write(*this, tensor_, first, rows, tile, kRows);
  float* to = static_cast<float*>(tensor_.data) + first * row_stride_;
  for (const int64_t start : starts_) {
    kernels.transpose(tile, kRows, to + start, row_stride_, length_, rows);
    tile += length_ * kRows;
  }
}

}  // namespace graphopt::tiles
