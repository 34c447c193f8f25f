// The extension's entry point.
#include "module.h"
// Python.h comes first.
#include <initializer_list>

namespace torchshare::python {

PyObject* raise(const char* kind, const char* text) {
  PyObject* errors = PyImport_ImportModule("torchshare.errors");
  if (!errors) return nullptr;
  if (PyObject* type = PyObject_GetAttrString(errors, kind)) {
    PyErr_SetString(type, text);
    Py_DECREF(type);
  }
  Py_DECREF(errors);
  return nullptr;
}

}  // namespace torchshare::python

PyMODINIT_FUNC PyInit__native() {
  using namespace torchshare::python;
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT, "torchshare._native", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};
  PyObject* module = PyModule_Create(&definition);
  for (const auto add : {add_cuda, add_heap, add_hold, add_kept, add_pins, add_pipe, add_queue, add_reservation,
                         add_rows, add_scan, add_storages, add_swap}) {
    if (module && add(module) < 0) Py_CLEAR(module);
  }
  return module;
}
