#include "eval/jitter.h"

namespace graphopt {
namespace {

constexpr double kErrorOfE4M3 = 0x1p-4;

double LastPlace(DType dtype) {
  switch (dtype) {
    case DType::kFloat64:
      return 0x1p-52;
    case DType::kFloat32:
      return 0x1p-23;
    case DType::kFloat16:
      return 0x1p-10;
    case DType::kBFloat16:
      return 0x1p-7;
    default:
      return 0;
  }
}

}  // namespace

void Jitter::ShakeResult(const Tensor& result) { Shake(result, LastPlace(result.dtype)); }

void Jitter::ShakeLinear(const Tensor& result) {
  if (quantized_.linears) Shake(result, kErrorOfE4M3 / 2);
}

void Jitter::ShakeSaved(Tensor& saved) {
  if (!quantized_.saved_values || saved.storage == nullptr) return;
  saved.storage = std::make_shared<Elements>(*saved.storage);
  Shake(saved, kErrorOfE4M3);
}

void Jitter::Shake(const Tensor& tensor, double share) {
  if (tensor.storage == nullptr || LastPlace(tensor.dtype) == 0) return;
  Elements elements = tensor.Read();
  const Elements factors = rng_.Uniform(std::ssize(elements), 1 - share, 1 + share);
  for (size_t i = 0; i < elements.size(); ++i) elements[i] *= factors[i];
  tensor.Write(elements);
}

}  // namespace graphopt
