// Defines SupportedKernels. Include it once, in the namespace that has each target's kKernels.

// On x86 the compiler's own test spares a process the loading of libhwy, which takes 5 ms.
static bool IsSupported([[maybe_unused]] int64_t target) {
#if HWY_ARCH_X86
  const bool sse4 = __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul") &&
                    __builtin_cpu_supports("aes");
  const bool avx2 = sse4 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
  const bool avx3 = avx2 && __builtin_cpu_supports("avx512vl") &&
                    __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512bw");
  return target == HWY_AVX3 ? avx3 : target == HWY_AVX2 ? avx2 : sse4;
#else
  return (hwy::SupportedTargets() & target) != 0;
#endif
}

std::span<const Kernels> SupportedKernels() {
  static const auto* const kSupported = [] {
    auto* supported = new std::vector<Kernels>;
    [[maybe_unused]] const auto offer = [&](int64_t target, const char* name, Kernels kernels) {
      kernels.name = name;
      if (IsSupported(target)) supported->push_back(kernels);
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
