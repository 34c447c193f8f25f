// Exchanging the memory of two storages, on a torch that has no method for it.
//
// Torch 2.12 added UntypedStorage._swap_data_ptr_. For the releases before it, this file exchanges the same
// fields of the two c10::StorageImpl objects. Those releases no longer change. _compat/storages.py uses this
// for them alone, and only after it has seen the exchange work.
#include "module.h"
// Python.h comes first.
#include <cstdint>
#include <cstring>
#include <utility>

namespace torchshare::python {
namespace {

// The fields of a c10::StorageImpl that follow its reference counts, in torch 2.6 to 2.11.
struct StorageFields {
  void* data;
  void* owner[2];  // The deleter of the memory, and the deleter's argument.
  int8_t device_type;
  int8_t device_index;
  int64_t length;
  uint8_t length_is_symbolic;
  uint8_t resizable;
  uint8_t received_by_ipc;
  // Whether an access to the memory throws, warns or copies on write. All that these depend on is exchanged
  // with them, so a copy-on-write storage hands its share of the memory to the other storage.
  uint8_t access_checks[4];
  void* allocator;
};

PyObject* impl_getter;  // The descriptor of UntypedStorage._cdata. It is set once the layout is known.
size_t fields_offset;

// The address of the storage's c10::StorageImpl. The descriptor refuses an object of any other class, and
// no subclass can make it run Python code.
char* impl_of(PyObject* getter, PyObject* storage) {
  const auto get = reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(getter), Py_tp_descr_get));
  PyObject* address = get(getter, storage, nullptr);
  if (!address) return nullptr;
  char* impl = static_cast<char*>(PyLong_AsVoidPtr(address));
  Py_DECREF(address);
  if (!impl && !PyErr_Occurred()) PyErr_SetString(PyExc_RuntimeError, "This storage is not initialized.");
  return impl;
}

bool describes_new_storage(const StorageFields& fields, void* data, long long length) {
  constexpr uint8_t no_checks[4] = {};
  return fields.data == data && fields.device_type == 0 && fields.length == length &&
         fields.length_is_symbolic == 0 && fields.resizable == 1 && fields.received_by_ipc == 0 &&
         std::memcmp(fields.access_checks, no_checks, sizeof no_checks) == 0 && fields.allocator;
}

// Looks for the fields in a new CPU storage whose address and length are given. It only reads.
PyObject* learn_storage_layout(PyObject*, PyObject* arguments) {
  PyObject* sample;
  unsigned long long address;
  long long length;
  if (!PyArg_ParseTuple(arguments, "OKL", &sample, &address, &length)) return nullptr;
  PyObject* getter = PyObject_GetAttrString(reinterpret_cast<PyObject*>(Py_TYPE(sample)), "_cdata");
  if (!getter) return nullptr;
  const char* impl = Py_TYPE(getter) == &PyGetSetDescr_Type ? impl_of(getter, sample) : nullptr;
  for (size_t offset = 2 * sizeof(void*); impl && offset <= 3 * sizeof(void*); offset += sizeof(void*)) {
    StorageFields fields;
    std::memcpy(&fields, impl + offset, sizeof fields);
    if (describes_new_storage(fields, reinterpret_cast<void*>(address), length)) {
      Py_XDECREF(std::exchange(impl_getter, getter));
      fields_offset = offset;
      Py_RETURN_TRUE;
    }
  }
  Py_DECREF(getter);
  if (PyErr_Occurred()) return nullptr;
  Py_RETURN_FALSE;
}

StorageFields* fields_of(PyObject* storage) {
  char* impl = impl_of(impl_getter, storage);
  return impl ? reinterpret_cast<StorageFields*>(impl + fields_offset) : nullptr;
}

PyObject* swap_storages(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "swap_storages() takes two storages");
  if (!impl_getter) return PyErr_Format(PyExc_RuntimeError, "The layout of a storage is not known.");
  StorageFields* a = fields_of(arguments[0]);
  StorageFields* b = a ? fields_of(arguments[1]) : nullptr;
  if (!b) return nullptr;
  // The index of a CPU storage is -1 or 0, with no difference in meaning.
  if (a->device_type != b->device_type || (a->device_type != 0 && a->device_index != b->device_index)) {
    return PyErr_Format(PyExc_RuntimeError, "Storages must be on the same device to exchange their memory.");
  }
  if (a->length != b->length && a->length != 0 && b->length != 0) {
    return PyErr_Format(PyExc_RuntimeError, "Storages of %lld and %lld bytes cannot exchange their memory.",
                        static_cast<long long>(a->length), static_cast<long long>(b->length));
  }
  std::swap(*a, *b);
  std::swap(a->received_by_ipc, b->received_by_ipc);  // Torch's method leaves this one in place.
  Py_RETURN_NONE;
}

PyMethodDef swap_functions[] = {
    method("learn_storage_layout", learn_storage_layout, METH_VARARGS),
    method("swap_storages", swap_storages, METH_FASTCALL),
    {},
};

}  // namespace

int add_swap(PyObject* module) { return PyModule_AddFunctions(module, swap_functions); }

}  // namespace torchshare::python
