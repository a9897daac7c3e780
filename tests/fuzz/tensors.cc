// Takes a safetensors file. Its tensors lie within it, and read back as they are written.
#include <stdexcept>

#include "formats/safetensors.h"
#include "tests/fuzz/targets.h"

namespace graphopt {
namespace {

// In a block of exactly its size, so that a sanitizer sees any read beyond it.
StoredTensors Parse(std::string_view file) {
  const auto [block, bytes] = StoredTensor::Allocate(DType::kUInt8, {std::ssize(file)});
  std::ranges::copy(file, bytes);
  return ParseSafetensors(block.data, file.size());
}

void ReadElements(const StoredTensor& tensor) {
  try {
    for (int64_t i = 0; i < tensor.count(); ++i) static_cast<void>(tensor[i]);
  } catch (const Undecided&) {
  }
}

}  // namespace

bool FuzzTensors(std::string_view input) {
  StoredTensors tensors;
  try {
    tensors = Parse(input);
  } catch (const Invalid&) {
    return false;
  }
  std::string written;
  WriteSafetensors(AsStreams(tensors))([&](std::string_view piece) { written += piece; });
  const auto are_equal = [](const auto& a, const auto& b) {
    ReadElements(a.second);
    return a.first == b.first && HaveEqualContents(a.second, b.second);
  };
  if (!std::ranges::equal(tensors, Parse(written), are_equal))
    throw std::logic_error("the tensors do not read back as they were written");
  return true;
}

}  // namespace graphopt
