// Moves elements between the host's tensors, with any strides and dtype, and dense floats.
#pragma once

#include <span>
#include <vector>

#include "graphopt/region_types.h"
#include "kernels/tiles/kernels.h"

namespace graphopt::tiles {

int64_t CountElements(const TensorView& tensor);
bool IsDenseFloat(const TensorView& tensor);
// All its elements, in row-major order.
void ReadAll(const TensorView& tensor, float* to);
void WriteAll(const float* from, const TensorView& tensor);

// Between some of a tensor's rows and a tile. Without a row axis, the tensor is one row.
class Transfer {
 public:
  Transfer(const TensorView& tensor, int row_axis);

  void Load(const Kernels& kernels, int64_t first, int64_t rows, float* tile) const;
  void Store(const Kernels& kernels, int64_t first, int64_t rows, const float* tile) const;

  // The memory of those rows, if they are dense floats. Otherwise it is empty.
  std::span<const float> Span(int64_t first, int64_t rows) const;

  // Calls `visit` with each element's offset in the tensor, its row and its place in that.
  template <class Visit>
  void ForEach(int64_t first, int64_t rows, const Visit& visit) const {
    for (int64_t row = 0; row < rows; ++row) {
      int64_t place = 0;
      for (const int64_t start : starts_) {
        const int64_t offset = (first + row) * row_stride_ + start;
        for (int64_t i = 0; i < length_; ++i) visit(offset + i * step_, row, place++);
      }
    }
  }

 private:
  bool CanTranspose() const {
    return tensor_.element == TensorView::Element::kFloat32 && step_ == 1;
  }

  TensorView tensor_;
  int64_t row_stride_ = 0;
  // A row is a list of runs, each of evenly spaced elements.
  std::vector<int64_t> starts_ = {0};
  int64_t length_ = 1, step_ = 1;
};

}  // namespace graphopt::tiles
