// What the binding files share. Only this folder knows of Python.
#pragma once

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

// The headers of Python 3.12.0 and 3.12.1 define these without a new reference, even for the stable ABI of
// 3.11, where None, True and False can still be freed.
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)

namespace torchshare::python {

// Each adds its names to the module, and returns -1 with an exception set if it cannot.
int add_cuda(PyObject* module);
int add_heap(PyObject* module);
int add_hold(PyObject* module);
int add_kept(PyObject* module);
int add_pins(PyObject* module);
int add_pipe(PyObject* module);
int add_queue(PyObject* module);
int add_reservation(PyObject* module);
int add_rows(PyObject* module);
int add_scan(PyObject* module);
int add_storages(PyObject* module);
int add_swap(PyObject* module);

template <class Function>
PyMethodDef method(const char* name, Function function, int flags) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)), flags, nullptr};
}

// Sets the exception `torchshare.errors.<kind>`, and returns null for the caller to return.
PyObject* raise(const char* kind, const char* text);

}  // namespace torchshare::python
