// Tensors as files and hosts hold them: dense, row-major, and in their own dtype.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "formats/streamed_files.h"
#include "ops/tensor.h"

namespace graphopt {

// Copies share the bytes, which need not be aligned.
struct StoredTensor {
  DType dtype = DType::kFloat32;
  Dims shape;
  std::shared_ptr<const char> data;
  bool is_mapped = false;  // From a file, and only for reading.

  // Also returns its bytes, which are for the caller to fill.
  static std::pair<StoredTensor, char*> Allocate(DType dtype, Dims shape);

  int64_t count() const;
  std::string_view bytes() const { return {data.get(), count() * size_t(ByteWidth(dtype))}; }
  // Undecided for what the evaluator cannot hold.
  double operator[](int64_t position) const;
  StoredTensor Aligned() const;
  // Lets a file's pages leave memory. They come back when they are read.
  void Release() const;
};
using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

bool HaveEqualContents(const StoredTensor& a, const StoredTensor& b);

// The elements must have been rounded to `dtype`.
void EncodeElements(DType dtype, absl::Span<const double> elements, char* to);

// A tensor that need never be in memory all at once.
struct TensorStream {
  DType dtype = DType::kFloat32;
  Dims shape;
  ByteSource write;

  static TensorStream Of(const StoredTensor& tensor);
  StoredTensor Collect() const;
};
using TensorStreams = std::map<std::string, TensorStream, std::less<>>;

TensorStreams AsStreams(const StoredTensors& tensors);

}  // namespace graphopt
