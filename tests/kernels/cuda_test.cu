// Holds the CUDA kernels to the reference on a GPU. nvcc alone builds it: see tools/test-cuda.
#include <cstdio>

#include "graphopt/casts_cuda.h"
#include "tests/kernels/cases.h"
#include "tests/kernels/device.h"

namespace graphopt::fp8::cuda {
namespace {

// A buffer's copy on the device, guards included, which is copied back when it ends.
class Mirror {
 public:
  explicit Mirror(Buffer& buffer) : buffer_(buffer), memory_(buffer.all_bytes()) {
    Check(cudaMemcpy(memory_.data(), buffer.all(), buffer.all_bytes(), cudaMemcpyHostToDevice));
  }
  ~Mirror() {
    Check(cudaMemcpy(buffer_.all(), memory_.data(), buffer_.all_bytes(), cudaMemcpyDeviceToHost));
  }

  uint8_t* data() const { return memory_.data() + (buffer_.data() - buffer_.all()); }

 private:
  Buffer& buffer_;
  DeviceMemory memory_;
};

// The copies above are ordered with `stream`, since it is a blocking one.
std::string Differences(Wide dtype, cudaStream_t stream) {
  const Caster quantize = [=](Sample& x) {
    const Mirror wide(x.wide), codes(x.codes), scales(x.scales);
    Check(Quantize(wide.data(), x.layout, x.recipe, {codes.data(), scales.data()}, stream));
  };
  const Caster dequantize = [=](Sample& x) {
    const Mirror wide(x.wide), codes(x.codes), scales(x.scales);
    Check(Dequantize(codes.data(), scales.data(), x.recipe, wide.data(), x.layout, stream));
  };
  const auto both = [=](Sample& rows, Sample& columns) {
    const Mirror wide(rows.wide), codes(rows.codes), scales(rows.scales);
    const Mirror column_codes(columns.codes), column_scales(columns.scales);
    Check(QuantizeBoth(wide.data(), rows.layout, rows.recipe, {codes.data(), scales.data()},
                       {column_codes.data(), column_scales.data()}, stream));
  };
  return CompareAll(dtype, {quantize}, {dequantize}) + CompareBoth(dtype, both);
}

}  // namespace
}  // namespace graphopt::fp8::cuda

int main() {
  using namespace graphopt::fp8;
  const cudaStream_t stream = cuda::OpenStream();
  std::string differences;
  for (const Wide dtype : kDTypes) differences += cuda::Differences(dtype, stream);
  puts(differences.empty() ? "The kernels match the reference." : differences.c_str());
  return differences.empty() ? 0 : 1;
}
