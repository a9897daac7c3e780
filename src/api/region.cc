#include "graphopt/region.h"

#include <vector>

#include "api/boundary.h"
#include "runtime/body.h"
#include "runtime/transfer.h"

namespace graphopt {
namespace {

tiles::Flags HaveData(tiles::TensorViews tensors) {
  tiles::Flags flags;
  for (const TensorView& tensor : tensors) flags.push_back(tensor.data != nullptr);
  return flags;
}

}  // namespace

struct Region::Compiled {
  tiles::Body body;
  const tiles::Kernels& kernels;
};

absl::StatusOr<Region> Region::Compile(std::string_view body) {
  if (tiles::SupportedKernels().empty())
    return absl::UnimplementedError("regions need SSE4, AVX2, AVX-512 or NEON");
  return Guarded<absl::StatusOr<Region>>([&] {
    Region region;
    region.compiled_.reset(new Compiled{tiles::Body(body), tiles::SupportedKernels().front()});
    return region;
  });
}

absl::Status Region::Forward(tiles::TensorViews operands, tiles::TensorViews results,
                             const ThreadPool& pool) const {
  return Guarded<absl::Status>([&] {
    compiled_->body.Forward(operands, results, {compiled_->kernels, pool});
    return absl::OkStatus();
  });
}

absl::Status Region::Backward(tiles::TensorViews operands, tiles::TensorViews result_gradients,
                              tiles::TensorViews operand_gradients, const ThreadPool& pool) const {
  return Guarded<absl::Status>([&] {
    const tiles::Body& body = compiled_->body;
    const auto adjoint = body.Differentiate(HaveData(operand_gradients), HaveData(result_gradients),
                                            /*has_stash=*/false);
    body.Backward(*adjoint, {operands, operands, result_gradients, operand_gradients},
                  body.CountRows(operands), {compiled_->kernels, pool});
    for (size_t i = 0; i < operand_gradients.size(); ++i) {
      const TensorView& gradient = operand_gradients[i];
      if (gradient.data != nullptr && !adjoint->is_reached[i])
        tiles::WriteAll(std::vector<float>(tiles::CountElements(gradient)).data(), gradient);
    }
    return absl::OkStatus();
  });
}

}  // namespace graphopt
