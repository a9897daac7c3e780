// Defines SupportedKernels. Include it once, in the namespace that has each target's kKernels.
std::span<const Kernels> SupportedKernels() {
  static const auto* const kSupported = [] {
    auto* supported = new std::vector<Kernels>;
    [[maybe_unused]] const auto offer = [&](int64_t target, const char* name, Kernels kernels) {
      kernels.name = name;
      if (hwy::SupportedTargets() & target) supported->push_back(kernels);
    };
#if HWY_TARGETS & HWY_AVX3
    offer(HWY_AVX3, "avx512", N_AVX3::kKernels);
#endif
#if HWY_TARGETS & HWY_AVX2
    offer(HWY_AVX2, "avx2", N_AVX2::kKernels);
#endif
#if HWY_TARGETS & HWY_SSE4
    offer(HWY_SSE4, "sse4", N_SSE4::kKernels);
#endif
#if HWY_TARGETS & HWY_NEON
    offer(HWY_NEON, "neon", N_NEON::kKernels);
#endif
    return supported;
  }();
  return *kSupported;
}
