#include "python/unchanged.h"

namespace graphopt {

bool AreUnchanged(const nanobind::tuple& items, const nanobind::tuple& attributes,
                  const nanobind::tuple& lengths, nanobind::handle missing) {
  const auto at = [](const nanobind::tuple& flat, size_t i) {
    return NB_TUPLE_GET_ITEM(flat.ptr(), static_cast<Py_ssize_t>(i));
  };
  for (size_t i = 0, end = lengths.size(); i + 1 < end; i += 2) {
    if (nanobind::len(at(lengths, i)) != PyLong_AsSize_t(at(lengths, i + 1))) return false;
  }
  for (size_t i = 0, end = items.size(); i + 2 < end; i += 3) {
    PyObject* holder = at(items, i);
    PyObject* value = PyDict_Check(holder)
                          ? PyDict_GetItemWithError(holder, at(items, i + 1))
                          : PyList_GetItem(holder, PyLong_AsSsize_t(at(items, i + 1)));
    if (value == nullptr && PyErr_Occurred() != nullptr) throw nanobind::python_error();
    if ((value == nullptr ? missing.ptr() : value) != at(items, i + 2)) return false;
  }
  for (size_t i = 0, end = attributes.size(); i + 2 < end; i += 3) {
    const nanobind::handle name = at(attributes, i + 1);
    if (nanobind::getattr(at(attributes, i), name, missing).ptr() != at(attributes, i + 2))
      return false;
  }
  return true;
}

}  // namespace graphopt
