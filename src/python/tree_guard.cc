// Checks a tree of Python objects in one flat loop, for `_module/model_tree.py`.
#include "python/tree_guard.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <optional>
#include <tuple>
#include <vector>

namespace graphopt {
namespace {

namespace nb = nanobind;

enum class Access : uint8_t { kRoot, kVars, kKey, kIndex, kNoKey };
enum class Test : uint8_t { kNone, kEquals, kHasKeys };

// A value, and what must hold of it.
struct Check {
  Access access;
  Test test;
  int32_t parent;
  int32_t index;   // Among the parent's items. For a key it is a guess.
  int32_t length;  // Or -1.
  nb::object key, type, expected;
};

// They have one type. The two zeros differ.
bool Equals(nb::handle value, nb::handle expected) {
  if (value.is(expected)) return true;
  if (!PyFloat_CheckExact(value.ptr())) return value.equal(expected);
  return std::bit_cast<uint64_t>(nb::cast<double>(value)) ==
         std::bit_cast<uint64_t>(nb::cast<double>(expected));
}

// It has as many.
bool HasKeys(PyObject* dict, const nb::object& keys) {
  PyObject* found = nullptr;
  for (Py_ssize_t position = 0, i = 0; PyDict_Next(dict, &position, &found, nullptr) != 0; ++i) {
    const nb::handle key = PyTuple_GetItem(keys.ptr(), i);
    if (!key.type().is(nb::handle(found).type()) || !Equals(found, key)) return false;
  }
  return true;
}

// A right guess takes a third of the time that hashing does.
PyObject* FindKey(const Check& check, PyObject* dict) {
  Py_ssize_t position = check.index;
  PyObject *key = nullptr, *value = nullptr;
  if (PyDict_Next(dict, &position, &key, &value) != 0 && check.key.is(key)) return value;
  return PyDict_GetItemWithError(dict, check.key.ptr());
}

// The parent's type has been checked. Null if it has no such part, and None for a missing key that
// must be so.
PyObject* Fetch(const Check& check, PyObject* parent) {
  switch (check.access) {
    case Access::kRoot:
      return parent;
    case Access::kVars:
      return nb::steal(PyObject_GenericGetDict(parent, nullptr)).ptr();
    case Access::kKey:
      return FindKey(check, parent);
    case Access::kNoKey:
      return PyDict_Contains(parent, check.key.ptr()) == 0 ? Py_None : nullptr;
    case Access::kIndex:
      return PyList_CheckExact(parent) ? PyList_GetItem(parent, check.index)
                                       : PyTuple_GetItem(parent, check.index);
  }
  return nullptr;
}

bool Holds(const Check& check, PyObject* value) {
  if (value == nullptr || !check.type.is(nb::handle(value).type())) return false;
  if (check.length >= 0 && PyObject_Size(value) != check.length) return false;
  if (check.test == Test::kEquals) return Equals(value, check.expected);
  return check.test == Test::kNone || HasKeys(value, check.expected);
}

class TreeGuard {
 public:
  using Row =
      std::tuple<Access, Test, int32_t, int32_t, int32_t, nb::object, nb::object, nb::object>;

  // Parents come first. `outputs` are positions among the checks.
  TreeGuard(const std::vector<Row>& rows, std::vector<int> outputs) : outputs_(std::move(outputs)) {
    for (const auto& [access, test, parent, index, length, key, type, expected] : rows)
      checks_.push_back({access, test, parent, index, length, key, type, expected});
  }

  // No Python code runs meanwhile, so the tree keeps its parts alive.
  std::optional<nb::tuple> Read(nb::handle root) const {
    std::vector<PyObject*> values(checks_.size(), root.ptr());
    for (size_t i = 0; i < checks_.size(); ++i) {
      values[i] = Fetch(checks_[i], values[checks_[i].parent]);
      if (Holds(checks_[i], values[i])) continue;
      PyErr_Clear();
      return std::nullopt;
    }
    std::vector<nb::object> found;
    found.reserve(outputs_.size());
    for (const int output : outputs_) found.push_back(nb::borrow(values[output]));
    auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(found)));
    if (!tuple.is_valid()) throw nb::python_error();
    for (Py_ssize_t i = 0; i < std::ssize(found); ++i)
      PyTuple_SetItem(tuple.ptr(), i, found[i].release().ptr());
    return tuple;
  }

 private:
  std::vector<Check> checks_;
  std::vector<int> outputs_;
};

}  // namespace

void DefineTreeGuard(nb::module_& module) {
  nb::enum_<Access>(module, "Access")
      .value("ROOT", Access::kRoot)
      .value("VARS", Access::kVars)
      .value("KEY", Access::kKey)
      .value("INDEX", Access::kIndex)
      .value("NO_KEY", Access::kNoKey);
  nb::enum_<Test>(module, "Test")
      .value("NONE", Test::kNone)
      .value("EQUALS", Test::kEquals)
      .value("HAS_KEYS", Test::kHasKeys);
  nb::class_<TreeGuard>(module, "TreeGuard")
      .def(nb::init<const std::vector<TreeGuard::Row>&, std::vector<int>>())
      .def("read", &TreeGuard::Read);
}

}  // namespace graphopt
