// Regions for PyTorch. Between a forward and its backward, all waits in a snapshot: one vector of
// float32, with the stash and then a copy of each weight.
#include "python/regions.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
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
using Outline = std::pair<std::string_view, std::vector<int64_t>>;

std::vector<Outline> OutlinesOf(const std::vector<Type>& types) {
  std::vector<Outline> outlines;
  for (const Type& type : types) {
    std::vector<int64_t>& shape = outlines.emplace_back(Name(type.dtype), 0).second;
    for (const Size& size : type.shape) shape.push_back(size.is_constant() ? size.constant() : -1);
  }
  return outlines;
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

// A view of each weight's copy. The other operands have none.
std::vector<TensorView> WeightsIn(const TensorView& snapshot, const Body& body,
                                  const Schedule& schedule, int64_t rows) {
  std::vector<TensorView> views;
  views.reserve(body.operands().size());
  int64_t used = schedule.stash_floats * CountTiles(rows);
  for (const Signature& operand : body.operand_signatures()) {
    const View& row = operand.row;
    TensorView& view = views.emplace_back();
    if (operand.row_axis >= 0) continue;
    view = {static_cast<float*>(snapshot.data) + used, TensorView::Element::kFloat32, row.rank(),
            row.extents.data(), row.strides.data()};
    used += row.count();
  }
  if (!IsDenseFloat(snapshot) || CountElements(snapshot) != used)
    Fail("the region's snapshot must be {} dense floats", used);
  return views;
}

struct Runner {
  TorchHost host;
  size_t instruction_set = 0;

  const Kernels& kernels() const {
    if (instruction_set >= SupportedKernels().size())
      Fail("regions need SSE4, AVX2, AVX-512 or NEON");
    return SupportedKernels()[instruction_set];
  }

  // In training, the last of `results` is the snapshot.
  void Forward(const Body& body, const Training* training, nb::handle operands, nb::handle results,
               int threads) const {
    const std::vector<TensorView> in = host.ViewsOf(operands), out = host.ViewsOf(results);
    const nb::gil_scoped_release unlocked;
    if (training == nullptr) return body.Forward(in, out, {kernels(), host.Pool(threads)});
    const TensorViews snapshot = TensorViews(out).last(1);
    body.Forward(training->forward, {in, {}, TensorViews(out).first(out.size() - 1), {}, snapshot},
                 {kernels(), host.Pool(threads)});
    const std::vector<TensorView> copies =
        WeightsIn(snapshot[0], body, training->forward, body.CountRows(in));
    for (size_t i = 0; i < in.size(); ++i) {
      if (copies[i].data != nullptr) ReadAll(in[i], static_cast<float*>(copies[i].data));
    }
  }

  // The lists leave out what is not there.
  void Backward(const Body& body, const Training& training, const Adjoint& adjoint, int64_t rows,
                nb::handle floats, nb::handle saved, nb::handle result_gradients,
                nb::handle operand_gradients, int threads) const {
    const TensorView snapshot = host.ViewOf(floats);
    const std::vector<TensorView> copies = WeightsIn(snapshot, body, adjoint.schedule, rows);
    const std::vector<TensorView> now = Scatter(host.ViewsOf(saved), training.whole->is_saved);
    const std::vector<TensorView> given = Scatter(host.ViewsOf(result_gradients), adjoint.is_given);
    const std::vector<TensorView> wanted =
        Scatter(host.ViewsOf(operand_gradients), adjoint.is_reached);
    const nb::gil_scoped_release unlocked;
    body.Backward(adjoint, {copies, now, given, wanted, {&snapshot, 1}}, rows,
                  {kernels(), host.Pool(threads)});
  }
};

}  // namespace

void DefineRegions(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const BadIndex& error) {
      PyErr_SetString(PyExc_IndexError, error.what());
    } catch (const Error& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    }
  });
  module.attr("TILE_ROWS") = kRows;
  nb::class_<Training>(module, "Training")
      .def_prop_ro("stash_floats", [](const Training& self) { return self.forward.stash_floats; })
      .def_ro("whole", &Training::whole)
      .def("place_of",
           [](const Training& self, int operand) { return self.stash.PlaceOf(operand); });
  nb::class_<Adjoint>(module, "Adjoint")
      .def_ro("is_reached", &Adjoint::is_reached)
      .def_ro("is_saved", &Adjoint::is_saved)
      .def_ro("takes_gradient", &Adjoint::takes_gradient)
      .def_ro("is_result_saved", &Adjoint::is_result_saved);
  nb::class_<Body>(module, "Body")
      .def(nb::init<std::string_view>())
      .def("graph", [](const Body& body) { return WriteJson(body.module(), History::kOmit); })
      .def("operands", [](const Body& body) { return OutlinesOf(body.operands()); })
      .def("results", [](const Body& body) { return OutlinesOf(body.results()); })
      .def("train", &Body::Train, nb::rv_policy::reference_internal)
      .def("differentiate", [](const Body& body, const Flags& is_wanted, const Flags& is_given) {
        return body.Differentiate(is_wanted, is_given, /*has_stash=*/true);
      });
  nb::class_<Runner>(module, "Runner")
      .def("__init__", [](Runner* self, const nb::capsule& exchange,
                          uintptr_t parallel_for) { new (self) Runner{{exchange, parallel_for}}; })
      .def_rw("instruction_set", &Runner::instruction_set)
      .def("forward", &Runner::Forward, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg())
      .def("backward", &Runner::Backward);
}

}  // namespace graphopt
