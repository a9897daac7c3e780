#include "python/host.h"

#include <stdexcept>

namespace graphopt {
namespace {

// The layouts that version 1 of DLPack fixes.
struct Description {
  char* data;
  int32_t device_kind, device_index;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major_version, minor_version;
  const void *previous, *allocate, *to_managed, *from_managed;
  int (*describe)(void*, void*);
};

constexpr int kCpu = 1, kInt = 0, kFloat = 2, kBFloat = 4, kBool = 6;

TensorView::Element ElementOf(const Description& tensor) {
  if (tensor.device_kind != kCpu) throw std::invalid_argument("a region runs on a CPU");
  if (tensor.code == kFloat && tensor.bits == 32) return TensorView::Element::kFloat32;
  if (tensor.code == kBFloat) return TensorView::Element::kBFloat16;
  if (tensor.code == kBool) return TensorView::Element::kBool;
  if (tensor.code == kInt && tensor.bits == 32) return TensorView::Element::kInt32;
  if (tensor.code == kInt && tensor.bits == 64) return TensorView::Element::kInt64;
  throw std::invalid_argument("a region takes float32, bfloat16, bool, int32 and int64");
}

}  // namespace

TorchHost::TorchHost(const nanobind::capsule& exchange, uintptr_t parallel_for)
    : parallel_for_(parallel_for) {
  const auto* functions = static_cast<const Exchange*>(exchange.data("dlpack_exchange_api"));
  if (functions->major_version != 1 || functions->describe == nullptr)
    throw std::runtime_error("regions need version 1 of DLPack's exchange interface");
  describe_ = functions->describe;
}

TensorView TorchHost::ViewOf(nanobind::handle tensor) const {
  Description found;
  if (describe_(tensor.ptr(), &found) != 0) throw nanobind::python_error();
  return {found.data + found.byte_offset, ElementOf(found), found.rank, found.shape, found.strides};
}

std::vector<TensorView> TorchHost::ViewsOf(nanobind::handle tensors) const {
  std::vector<TensorView> views;
  views.reserve(nanobind::len(tensors));
  for (const nanobind::handle tensor : tensors) views.push_back(ViewOf(tensor));
  return views;
}

}  // namespace graphopt
