// The bytes that each CUDA cast reads and writes in a second, beside a copy on the device.
#include <algorithm>
#include <functional>
#include <random>
#include <vector>

#include "kernels/reference.h"
#include "tests/kernels/device.h"

namespace graphopt::fp8::cuda {
namespace {

constexpr Layout kLayout{Wide::kBFloat16, 16384, 16384};  // Far larger than any L2 cache.
constexpr int64_t kElements = kLayout.rows * kLayout.columns;

double MedianSeconds(cudaStream_t stream, const std::function<void()>& queue) {
  cudaEvent_t start, end;
  for (cudaEvent_t* event : {&start, &end}) Check(cudaEventCreate(event));
  std::vector<float> times(31);
  for (float& milliseconds : times) {
    queue();  // It keeps the device busy while the timed one is queued.
    Check(cudaEventRecord(start, stream));
    queue();
    Check(cudaEventRecord(end, stream));
    Check(cudaEventSynchronize(end));
    Check(cudaEventElapsedTime(&milliseconds, start, end));
  }
  for (cudaEvent_t event : {start, end}) Check(cudaEventDestroy(event));
  std::sort(times.begin(), times.end());
  return times[times.size() / 2] / 1e3;
}

// Repeats one seeded band of rows.
template <class Distribution>
void Fill(const DeviceMemory& x, Distribution distribution) {
  std::mt19937 random;
  std::vector<uint16_t> band(256 * kLayout.columns);
  for (uint16_t& bits : band) bits = Narrow(kLayout.dtype, distribution(random));
  for (int64_t at = 0; at < kElements; at += band.size())
    Check(cudaMemcpy(x.data() + 2 * at, band.data(), 2 * band.size(), cudaMemcpyHostToDevice));
}

void Report(const char* title, const DeviceMemory& x, cudaStream_t stream) {
  const int64_t scale_bytes = ScaleBytes(kLayout, {});
  const DeviceMemory wide(2 * kElements), codes(2 * kElements), scales(2 * scale_bytes);
  const Output first{codes.data(), scales.data()};
  const Output second{codes.data() + kElements, scales.data() + scale_bytes};
  const double copy_rate = 4 * kElements / MedianSeconds(stream, [&] {
                             Check(cudaMemcpyAsync(wide.data(), x.data(), 2 * kElements,
                                                   cudaMemcpyDeviceToDevice, stream));
                           });
  printf("%s data, where a copy moves %.0f GB/s\n", title, copy_rate / 1e9);
  const auto time = [&](const char* name, const char* way, double stored_bytes, const auto& cast) {
    const double rate =
        (2 * kElements + stored_bytes) / MedianSeconds(stream, [&] { Check(cast()); });
    printf("  %-24s%-12s%6.0f GB/s%7.2fx\n", name, way, rate / 1e9, rate / copy_rate);
  };
  const auto time_both_ways = [&](const char* name, const Recipe& recipe) {
    const double bytes = kElements + ScaleBytes(kLayout, recipe);
    time(name, "quantize", bytes,
         [&] { return Quantize(x.data(), kLayout, recipe, first, stream); });
    time(name, "dequantize", bytes, [&] {
      return Dequantize(codes.data(), scales.data(), recipe, wide.data(), kLayout, stream);
    });
  };
  time_both_ways("MXFP8 by rows", {});
  time_both_ways("MXFP8 by rows, swizzled", {Format::kE4M3, Scaling::kRowBlocks, false, true});
  time_both_ways("MXFP8 by columns", {Format::kE4M3, Scaling::kColumnBlocks});
  time("MXFP8 by both", "quantize", 2 * (kElements + scale_bytes),
       [&] { return QuantizeBoth(x.data(), kLayout, {}, first, second, stream); });
  time_both_ways("e4m3fn by row", {Format::kE4M3, Scaling::kRow});
  time_both_ways("e4m3fn by tensor", {Format::kE4M3, Scaling::kTensor});
}

}  // namespace
}  // namespace graphopt::fp8::cuda

int main() {
  using namespace graphopt::fp8::cuda;
  const cudaStream_t stream = OpenStream();
  const DeviceMemory x(2 * kElements);
  Fill(x, std::normal_distribution<float>());
  Report("Normal", x, stream);
  Fill(x, std::lognormal_distribution<float>(0, 4));
  Report("Heavy-tailed", x, stream);
}
