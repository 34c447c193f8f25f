// The Python objects for a heap and for a hold, and what the files that bind the heap share.
#pragma once

#include "module.h"
// Python.h comes first.
#include <cstring>

#include "../heap/heap.h"

namespace torchshare::python {

struct HoldObject;

struct HeapObject {
  PyObject_HEAD
  heap::Heap* heap;
  std::vector<HoldObject*>* holds;  // by record; borrowed, and only touched with the GIL
  unsigned long long id;
  size_t hold_count;
  bool guest;
};

struct HoldObject {
  PyObject_HEAD
  HeapObject* heap;
  heap::Hold hold;
  uint64_t redeemed;  // the serial of a ticket that a queue has already exchanged for this hold, or 0
  PyObject* wrapper;  // a weak reference to the block's one storage, or null
};

// Takes over `hold`. A record has one object in a process, however often it is held.
PyObject* wrap(HeapObject* owner, const heap::Hold& hold);

// A hold on a new block, with bytes copied from `source` unless that is null.
PyObject* allocate(HeapObject* owner, uint64_t length, const void* source);

// Called when a hold on `heap` has been dropped. Now and then it lets go of other families' heaps.
void after_release(HeapObject* heap);

// Runs `body`, and turns what it throws into a Python exception. It lets through the unwinding with
// which Python ends a daemon thread that asks for the GIL at exit.
template <class Body>
PyObject* guarded(Body body) {
  try {
    return body();
  } catch (const heap::Expired& error) {
    return raise("MessageExpired", error.what());
  } catch (const heap::Error& error) {
    return raise("TorchShareError", error.what());
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

// Runs `body` without the GIL. No destructor takes the GIL back: at exit Python may end the thread there by
// unwinding it, and unwinding out of a destructor aborts the process.
template <class Body>
void without_gil(Body body) {
  std::exception_ptr failure;
  PyThreadState* state = PyEval_SaveThread();
  try {
    body();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (failure) std::rethrow_exception(failure);
}

template <class T>
PyObject* object(T* self) {
  return reinterpret_cast<PyObject*>(self);
}

template <class T>
T* make(PyTypeObject* type) {
  return reinterpret_cast<T*>(PyType_GenericAlloc(type, 0));
}

inline void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_Free(self);
  Py_DECREF(object(type));
}

inline PyObject* bytes_of(const heap::ChannelName& name) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&name), sizeof name);
}

// The reverse of bytes_of(). Anything else, such as None, names no channel.
inline heap::ChannelName channel_named(PyObject* bytes) {
  heap::ChannelName name;
  if (PyBytes_Check(bytes) && PyBytes_Size(bytes) == sizeof name) {
    std::memcpy(&name, PyBytes_AsString(bytes), sizeof name);
  }
  return name;
}

inline heap::Ticket decode(PyObject* bytes) {
  const bool valid = PyBytes_Check(bytes);
  return heap::Ticket::decode(valid ? PyBytes_AsString(bytes) : nullptr, valid ? PyBytes_Size(bytes) : 0);
}

template <class Function>
PyType_Slot slot(int id, Function function) {
  return {id, reinterpret_cast<void*>(function)};
}

inline PyTypeObject* add_type(PyObject* module, const char* name, int size, PyType_Slot* slots) {
  PyType_Spec spec{name, size, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  auto* type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  return type && PyModule_AddType(module, type) == 0 ? type : nullptr;
}

}  // namespace torchshare::python
