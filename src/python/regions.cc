// Regions for PyTorch. Between a forward and its backward, the operands wait in a snapshot: one
// vector of float32, with each of them in turn.
#include "python/regions.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "formats/json.h"
#include "python/host.h"
#include "runtime/body.h"
#include "runtime/transfer.h"

namespace graphopt {
namespace {

namespace nb = nanobind;
using namespace tiles;

// Its dtype, and its shape with -1 for the rows.
using Signature = std::pair<std::string_view, std::vector<int64_t>>;

std::vector<Signature> SignaturesOf(const std::vector<Type>& types) {
  std::vector<Signature> signatures;
  for (const Type& type : types) {
    std::vector<int64_t>& shape = signatures.emplace_back(Name(type.dtype), 0).second;
    for (const Size& size : type.shape) shape.push_back(size.is_constant() ? size.constant() : -1);
  }
  return signatures;
}

// Gives a place to each of `views`, in turn, where a flag is set.
std::vector<TensorView> Scatter(const std::vector<TensorView>& views, const Flags& flags) {
  if (std::ssize(views) != std::ranges::count(flags, true))
    Fail("the region's backward got {} tensors", views.size());
  std::vector<TensorView> all(flags.size());
  auto next = views.begin();
  for (size_t i = 0; i < flags.size(); ++i) {
    if (flags[i]) all[i] = *next++;
  }
  return all;
}

class Snapshot {
 public:
  Snapshot(const Body& body, const TensorView& floats, int64_t rows)
      : views(body.operands().size()) {
    size_t axes = 0;
    for (const Type& type : body.operands()) axes += type.rank();
    sizes_.reserve(2 * axes);
    int64_t used = 0;
    for (size_t i = 0; i < views.size(); ++i) {
      const Type& type = body.operands()[i];

      int64_t* shape = sizes_.data() + sizes_.size();
      for (const Size& size : type.shape)
        sizes_.push_back(size.is_constant() ? size.constant() : rows);
      sizes_.resize(sizes_.size() + type.rank());
      int64_t count = 1;
      for (int axis = type.rank(); axis-- > 0; count *= shape[axis])
        shape[type.rank() + axis] = count;
      views[i] = {static_cast<float*>(floats.data) + used, TensorView::Element::kFloat32,
                  type.rank(), shape, shape + type.rank()};

      used += count;
    }
    if (!IsDenseFloat(floats) || CountElements(floats) != used)
      Fail("the region's snapshot must be {} dense floats", used);
  }

  std::vector<TensorView> views;

 private:
  std::vector<int64_t> sizes_;
};

struct Runner {
  TorchHost host;
  size_t instruction_set = 0;

  const Kernels& kernels() const {
    if (instruction_set >= SupportedKernels().size())
      Fail("regions need SSE4, AVX2, AVX-512 or NEON");
    return SupportedKernels()[instruction_set];
  }

  // In training, the last of `results` is the snapshot.
  void Forward(const Body& body, bool trains, nb::handle operands, nb::handle results,
               int threads) const {
    const std::vector<TensorView> in = host.ViewsOf(operands), out = host.ViewsOf(results);
    const nb::gil_scoped_release unlocked;
    body.Forward(in, TensorViews(out).subspan(0, out.size() - (trains ? 1 : 0)),
                 {kernels(), host.Pool(threads)});
    if (!trains) return;
    const Snapshot snapshot(body, out.back(), body.CountRows(in));
    for (size_t i = 0; i < in.size(); ++i)
      ReadAll(in[i], static_cast<float*>(snapshot.views[i].data));
  }

  // `whole` is the adjoint for all the results. The lists leave out what is not there.
  void Backward(const Body& body, const Adjoint& whole, const Adjoint& adjoint, int64_t rows,
                nb::handle floats, nb::handle saved, nb::handle result_gradients,
                nb::handle operand_gradients, int threads) const {
    const Snapshot snapshot(body, host.ViewOf(floats), rows);
    const std::vector<TensorView> now = Scatter(host.ViewsOf(saved), whole.is_saved);
    const std::vector<TensorView> given = Scatter(host.ViewsOf(result_gradients), adjoint.is_given);
    const std::vector<TensorView> wanted =
        Scatter(host.ViewsOf(operand_gradients), adjoint.is_reached);
    const nb::gil_scoped_release unlocked;
    body.Backward(adjoint, {snapshot.views, now, given, wanted}, {kernels(), host.Pool(threads)});
  }
};

}  // namespace

void DefineRegions(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    }
  });
  nb::class_<Adjoint>(module, "Adjoint")
      .def_ro("is_reached", &Adjoint::is_reached)
      .def_ro("is_saved", &Adjoint::is_saved)
      .def_ro("takes_gradient", &Adjoint::takes_gradient)
      .def_ro("is_result_saved", &Adjoint::is_result_saved);
  nb::class_<Body>(module, "Body")
      .def(nb::init<std::string_view>())
      .def("graph", [](const Body& body) { return WriteJson(body.module(), History::kOmit); })
      .def("operands", [](const Body& body) { return SignaturesOf(body.operands()); })
      .def("results", [](const Body& body) { return SignaturesOf(body.results()); })
      .def("differentiate", &Body::Differentiate, nb::rv_policy::reference_internal);
  nb::class_<Runner>(module, "Runner")
      .def("__init__", [](Runner* self, const nb::capsule& exchange,
                          uintptr_t parallel_for) { new (self) Runner{{exchange, parallel_for}}; })
      .def_rw("instruction_set", &Runner::instruction_set)
      .def("forward", &Runner::Forward)
      .def("backward", &Runner::Backward);
}

}  // namespace graphopt
