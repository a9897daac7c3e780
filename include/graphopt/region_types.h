// The memory and the threads that a host lends to a region.
#pragma once

#include <cstdint>
#include <functional>

namespace graphopt {

struct TensorView {
  enum class Element : uint8_t { kFloat32, kBFloat16, kBool, kInt32, kInt64 };

  void* data = nullptr;
  Element element = Element::kFloat32;
  int rank = 0;
  const int64_t* shape = nullptr;
  const int64_t* strides = nullptr;  // In elements.
};

// One number of threads always gives the same bits.
struct ThreadPool {
  int threads = 1;
  // Calls `part` with each of 0 to `parts` - 1, and returns when all have. `part` never throws.
  std::function<void(int parts, const std::function<void(int)>& part)> run;
};

}  // namespace graphopt
