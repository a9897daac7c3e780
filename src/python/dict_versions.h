// Tells that a dict has not changed, without reading its entries.
#pragma once

#include <Python.h>

#include <cstdint>

#if PY_VERSION_HEX >= 0x030C0000 && defined(Py_LIMITED_API)
// Every such release exports them, though not as part of its stable ABI.
extern "C" {
enum PyDict_WatchEvent : int;
PyAPI_FUNC(int) PyDict_AddWatcher(int (*)(PyDict_WatchEvent, PyObject*, PyObject*, PyObject*));
PyAPI_FUNC(int) PyDict_Watch(int watcher, PyObject* dict);
}
#endif

namespace graphopt {

// A version is never zero. It changes when a watched dict does, and perhaps more often.
class DictVersions {
 public:
#if PY_VERSION_HEX < 0x030C0000
  static bool Watch(PyObject* /*dict*/) { return true; }
  static uint64_t Of(PyObject* dict) {
    return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
  }
#else
  // False if Python has no watcher left.
  static bool Watch(PyObject* dict) {
    static const int kWatcher =
        PyDict_AddWatcher([](PyDict_WatchEvent, PyObject*, PyObject*, PyObject*) {
          ++changes_;
          return 0;
        });
    if (kWatcher >= 0 && PyDict_Watch(kWatcher, dict) == 0) return true;
    PyErr_Clear();
    return false;
  }
  static uint64_t Of(PyObject* /*dict*/) { return changes_; }

 private:
  static inline uint64_t changes_ = 1;
#endif
};

}  // namespace graphopt
