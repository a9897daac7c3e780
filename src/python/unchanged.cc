#include "python/unchanged.h"

#include <algorithm>
#include <array>
#include <vector>

namespace graphopt {
namespace {

class Unchanged {
 public:
  Unchanged(const nanobind::iterable& items, const nanobind::iterable& attributes,
            const nanobind::iterable& containers) {
    for (const nanobind::handle item : items) {
      PyObject *holder = Own(item[0].ptr()), *key = Own(item[1].ptr());
      items_.push_back({holder, key, Own(ItemOf(holder, key))});
    }
    for (const nanobind::handle attribute : attributes) {
      PyObject *holder = Own(attribute[0].ptr()), *name = Own(attribute[1].ptr());
      attributes_.push_back({holder, name, Own(AttributeOf(holder, name).ptr())});
    }
    for (const nanobind::handle container : containers) {
      const bool is_dict = PyDict_Check(container.ptr());
      const Whole whole{Own(container.ptr()), SizeOf(container.ptr(), is_dict), is_dict};
      (is_dict && whole.size == 0 ? empty_dicts_ : wholes_).push_back(whole);
      AllOf(whole, [this](PyObject* content) { return contents_.emplace_back(Own(content)); });
    }
  }

  bool Holds() const {
    // Most of a module's dicts are empty, and a loop over those alone overlaps its cache misses.
    Py_ssize_t strays = 0;
    for (const Whole& dict : empty_dicts_) strays |= PyDict_Size(dict.container);
    if (strays != 0) return false;
    auto next = contents_.begin();
    const auto has_its_contents = [&](const Whole& whole) {
      return SizeOf(whole.container, whole.is_dict) == whole.size &&
             AllOf(whole, [&](PyObject* content) { return content == *next++; });
    };
    const auto has_its_item = [](const Place& place) {
      return ItemOf(place.holder, place.key) == place.value;
    };
    const auto has_its_attribute = [](const Place& place) {
      return AttributeOf(place.holder, place.key).ptr() == place.value;
    };
    return std::ranges::all_of(wholes_, has_its_contents) &&
           std::ranges::all_of(items_, has_its_item) &&
           std::ranges::all_of(attributes_, has_its_attribute);
  }

  // The model holds this object, and this object the model, so the collector must see through it.
  static int Traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nanobind::inst_ready(self)) Py_VISIT(nanobind::inst_ptr<Unchanged>(self)->owned_.ptr());
    return 0;
  }

 private:
  struct Place {
    PyObject *holder, *key, *value;  // The value is null where there is none.
  };
  struct Whole {
    PyObject* container;
    Py_ssize_t size;
    bool is_dict;  // Or else a list.
  };

  static PyObject* ItemOf(PyObject* dict, PyObject* key) {
    PyObject* value = PyDict_GetItemWithError(dict, key);
    if (value == nullptr && PyErr_Occurred() != nullptr) throw nanobind::python_error();
    return value;
  }

  static nanobind::object AttributeOf(PyObject* holder, PyObject* name) {
    return nanobind::getattr(holder, nanobind::handle(name), nanobind::handle());
  }

  static Py_ssize_t SizeOf(PyObject* container, bool is_dict) {
    const Py_ssize_t size = is_dict ? PyDict_Size(container) : PyList_Size(container);
    if (size < 0) throw nanobind::python_error();
    return size;
  }

  // Over a dict's keys and values, or a list's items.
  template <class Test>
  static bool AllOf(const Whole& whole, const Test& test) {
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t i = 0, position = 0; i < whole.size; ++i) {
      const bool passes =
          whole.is_dict
              ? PyDict_Next(whole.container, &position, &key, &value) && test(key) && test(value)
              : static_cast<bool>(test(PyList_GetItem(whole.container, i)));
      if (!passes) return false;
    }
    return true;
  }

  // While an object lives, no other can take its address.
  PyObject* Own(PyObject* object) {
    if (object != nullptr) owned_.append(nanobind::handle(object));
    return object;
  }

  nanobind::list owned_;
  std::vector<Place> items_, attributes_;
  std::vector<Whole> empty_dicts_, wholes_;
  std::vector<PyObject*> contents_;
};

}  // namespace

void DefineUnchanged(nanobind::module_& module) {
  static std::array<PyType_Slot, 2> slots = {
      {{Py_tp_traverse, reinterpret_cast<void*>(Unchanged::Traverse)}, {}}};
  nanobind::class_<Unchanged>(module, "Unchanged", nanobind::type_slots(slots.data()))
      .def(nanobind::init<const nanobind::iterable&, const nanobind::iterable&,
                          const nanobind::iterable&>())
      .def("holds", &Unchanged::Holds);
}

}  // namespace graphopt
