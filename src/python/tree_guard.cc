// Checks a tree of Python objects in one flat loop, for `_module/model_tree.py`.
#include "python/tree_guard.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <tuple>
#include <vector>

#include "python/dict_versions.h"

namespace graphopt {
namespace {

namespace nb = nanobind;

enum class Access : uint8_t { kRoot, kVars, kKey, kIndex, kNoKey };
enum class Test : uint8_t { kNone, kEquals, kHasKeys };

// A value, and what must hold of it.
struct Check {
  Access access;
  Test test;
  bool is_settled;  // It holds for as long as no dict changes.
  int32_t parent;
  int32_t length;  // Or -1.
  nb::handle key, type, expected;
};

// Of two scalars of one type. Zeros of opposite signs differ.
bool Equals(nb::handle value, nb::handle expected) {
  if (value.is(expected)) return true;
  if (!PyFloat_CheckExact(value.ptr())) return value.equal(expected);
  return std::bit_cast<uint64_t>(nb::cast<double>(value)) ==
         std::bit_cast<uint64_t>(nb::cast<double>(expected));
}

// In that order. The dict's length has been checked.
bool HasKeys(PyObject* dict, nb::handle keys) {
  PyObject* found = nullptr;
  for (Py_ssize_t position = 0, i = 0; PyDict_Next(dict, &position, &found, nullptr) != 0; ++i) {
    const nb::handle key = PyTuple_GetItem(keys.ptr(), i);
    if (!key.type().is(nb::handle(found).type()) || !Equals(found, key)) return false;
  }
  return true;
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
      return PyDict_GetItemWithError(parent, check.key.ptr());
    case Access::kNoKey:
      return PyDict_Contains(parent, check.key.ptr()) == 0 ? Py_None : nullptr;
    case Access::kIndex:
      const Py_ssize_t index = PyLong_AsSsize_t(check.key.ptr());
      return PyList_CheckExact(parent) ? PyList_GetItem(parent, index)
                                       : PyTuple_GetItem(parent, index);
  }
  return nullptr;
}

bool Holds(const Check& check, PyObject* value) {
  if (value == nullptr || !check.type.is(nb::handle(value).type())) return false;
  if (check.length >= 0 && PyObject_Size(value) != check.length) return false;
  if (check.test == Test::kEquals) return Equals(value, check.expected);
  return check.test == Test::kNone || HasKeys(value, check.expected);
}

// It holds no part of a tree. No Python code runs while it reads one, and parents come first, so
// each part that it looks at is alive.
class TreeGuard {
 public:
  using Row = std::tuple<Access, Test, bool, int32_t, int32_t, nb::handle, nb::handle, nb::handle>;

  // Each row is a tuple. `outputs` are positions among them.
  TreeGuard(nb::tuple rows, std::vector<int> outputs)
      : rows_(std::move(rows)), outputs_(std::move(outputs)) {
    for (const nb::handle row : rows_) {
      const auto [access, test, is_settled, parent, length, key, type, expected] =
          nb::cast<Row>(row);
      checks_.push_back({access, test, is_settled, parent, length, key, type, expected});
    }
  }

  // A class may lead back to the model, so the collector must see that the rows are held.
  static int Traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<TreeGuard>(self)->rows_.ptr());
    return 0;
  }

  std::optional<nb::tuple> Read(nb::handle root) {
    // It comes first, since making it may start the collector, and with it Python code.
    auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(outputs_)));
    if (!tuple.is_valid()) throw nb::python_error();
    if (!IsAsLastTime(root.ptr()) && !Walk(root.ptr())) {
      PyErr_Clear();
      return std::nullopt;
    }
    for (Py_ssize_t i = 0; i < std::ssize(found_); ++i)
      PyTuple_SetItem(tuple.ptr(), i, Py_NewRef(found_[i]));
    return tuple;
  }

 private:
  // A part of the last tree that passed.
  struct Seen {
    PyObject *value, *parent;
    uint64_t version;    // Zero unless it is a dict.
    const Check* check;  // Null if it is settled.
  };

  bool IsAsLastTime(PyObject* root) const {
    const auto is_as_it_was = [](const Seen& seen) {
      if (const Check* check = seen.check) {
        if (check->access != Access::kKey && Fetch(*check, seen.parent) != seen.value) return false;
        if (!Holds(*check, seen.value)) return false;
      }
      return seen.version == 0 || seen.version == DictVersions::Of(seen.value);
    };
    const bool is_same =
        !seen_.empty() && seen_[0].value == root && std::ranges::all_of(seen_, is_as_it_was);
    if (!is_same) PyErr_Clear();
    return is_same;
  }

  bool Walk(PyObject* root) {
    std::vector<PyObject*> values(checks_.size(), root);
    std::vector<Seen> seen;
    bool is_watched = true;
    for (size_t i = 0; i < checks_.size(); ++i) {
      const Check& check = checks_[i];
      PyObject* parent = values[check.parent];
      PyObject* value = values[i] = Fetch(check, parent);
      if (!Holds(check, value)) return false;
      const bool is_dict = PyDict_Check(value);
      if (is_dict) is_watched &= DictVersions::Watch(value);
      if (is_dict || !check.is_settled)
        seen.push_back({value, parent, is_dict ? DictVersions::Of(value) : 0,
                        check.is_settled ? nullptr : &check});
    }
    seen_ = is_watched ? std::move(seen) : std::vector<Seen>();
    found_.clear();
    for (const int output : outputs_) found_.push_back(values[output]);
    return true;
  }

  nb::tuple rows_;
  std::vector<Check> checks_;
  std::vector<int> outputs_;
  std::vector<Seen> seen_;
  std::vector<PyObject*> found_;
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
  static const std::array<PyType_Slot, 2> kSlots = {
      {{Py_tp_traverse, reinterpret_cast<void*>(&TreeGuard::Traverse)}, {}}};
  nb::class_<TreeGuard>(module, "TreeGuard", nb::type_slots(kSlots.data()))
      .def(nb::init<nb::tuple, std::vector<int>>())
      .def("read", &TreeGuard::Read);
}

}  // namespace graphopt
