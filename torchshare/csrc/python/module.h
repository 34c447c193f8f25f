// What the binding files share. Only this folder knows of Python.
#pragma once

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

namespace torchshare::python {

// Each adds its names to the module, and returns -1 with an exception set if it cannot.
int add_cuda(PyObject* module);
int add_heap(PyObject* module);
int add_pipe(PyObject* module);
int add_scan(PyObject* module);

template <class Function>
PyMethodDef method(const char* name, Function function, int flags) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)), flags, nullptr};
}

// Sets the exception `torchshare.errors.<kind>`, and returns null for the caller to return.
PyObject* raise(const char* kind, const char* text);

}  // namespace torchshare::python
