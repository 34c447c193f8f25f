// An owner for a reference to a Python object, and calls whose failure is thrown.
#pragma once

#include "objects.h"

namespace torchshare::python {

// Thrown when a Python exception is set.
struct Raised {};

class Owned {
 public:
  Owned() = default;
  // Takes over a new reference. Null means that the call which gave it has raised.
  explicit Owned(PyObject* object) : object_(object) {
    if (!object) throw Raised();
  }
  static Owned borrow(PyObject* object) { return Owned(Py_NewRef(object)); }
  Owned(Owned&& other) noexcept : object_(other.release()) {}
  Owned& operator=(Owned other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  // Python ends a daemon thread at exit by unwinding it, without the GIL. The object is then left alone.
  ~Owned() noexcept(false) {
    if (object_ && Py_IsInitialized()) Py_DECREF(object_);
  }

  operator PyObject*() const { return object_; }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_ = nullptr;
};

inline void check(int status) {
  if (status < 0) throw Raised();
}

// The memory of an object with the buffer protocol, for as long as this exists.
class Buffer {
 public:
  Buffer(PyObject* source, int flags) { check(PyObject_GetBuffer(source, &view_, flags)); }
  Buffer(const Buffer&) = delete;
  ~Buffer() noexcept(false) {
    if (Py_IsInitialized()) PyBuffer_Release(&view_);
  }

  char* bytes() const { return static_cast<char*>(view_.buf); }
  uint64_t length() const { return view_.len; }

 private:
  Py_buffer view_;
};

// Like guarded(), for a body that may also throw Raised.
template <class Body>
PyObject* entry(Body body) {
  try {
    return guarded(body);
  } catch (const Raised&) {
    return nullptr;
  }
}

inline void expect_arguments(Py_ssize_t given, Py_ssize_t wanted) {
  if (given != wanted) Owned(PyErr_Format(PyExc_TypeError, "%zd arguments are needed, not %zd", wanted, given));
}

template <class... Arguments>
Owned call(PyObject* function, const Arguments&... arguments) {
  return Owned(PyObject_CallFunctionObjArgs(function, static_cast<PyObject*>(arguments)..., nullptr));
}

template <class... Arguments>
Owned call_method(PyObject* self, PyObject* name, const Arguments&... arguments) {
  return Owned(PyObject_CallMethodObjArgs(self, name, static_cast<PyObject*>(arguments)..., nullptr));
}

template <class... Items>
Owned tuple_of(const Items&... items) {
  return Owned(PyTuple_Pack(sizeof...(items), static_cast<PyObject*>(items)...));
}

inline Owned attribute(PyObject* self, PyObject* name) { return Owned(PyObject_GetAttr(self, name)); }

inline bool is_true(PyObject* value) {
  const int result = value == Py_None || value == Py_False ? 0 : PyObject_IsTrue(value);
  check(result);
  return result;
}

inline int64_t integer(PyObject* value) {
  const int64_t result = PyLong_AsSsize_t(value);
  if (result == -1 && PyErr_Occurred()) throw Raised();
  return result;
}

// A string for looking an attribute up, made once.
#define NAME(text) ([] { static PyObject* const name = PyUnicode_InternFromString(text); return name; }())

}  // namespace torchshare::python
