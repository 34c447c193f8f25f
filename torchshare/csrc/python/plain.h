// Pickling a small message that needs no reducer in Python. Included by pins.cpp alone.
//
// This is the standard pickler with another dispatch table. The table gives plain tensors to the native
// reducer, and stops the pickler before it would run any code of the program. Making a pickler takes longer
// than such a message does, so one is kept for the next.
//
// The pickler imports the module of each function that it names, which takes as long as all the rest of a
// small pickle. So a message with tensors begins with a prepared opening, which puts the function that makes
// them into the loader's memo. The pickler starts with the same memo, and only refers to that function.
#pragma once

#include "scan.h"

namespace torchshare::python {

class PlainPickler {
 public:
  // Returns what to pickle in the place of a tensor, or nothing if it is not plain.
  using Reducer = Owned (*)(void* context, PyObject* tensor);

  struct Rules {
    PyObject *actions, *array_parts, *registered, *copyreg_table;
    PyObject *dense_opening, *sparse_opening;  // Each is a pair of bytes and a pickler's memo.
    PyObject* reduce_array;                    // Puts a large NumPy array into a block. It may be null.
    Reducer reduce;
    void* context;
  };

  // The pickle of `root`, or None if that is not small and plain.
  static Owned dumps(PyObject* root, const Rules& rules) {
    const Survey found = survey(root, rules.actions, rules.reduce_array != nullptr);
    if (!found.small_and_plain) return Owned::borrow(Py_None);
    // Another thread, or a signal handler, may have taken the spare one.
    std::unique_ptr<PlainPickler> self(spare_ ? std::exchange(spare_, nullptr) : new PlainPickler);
    Helper& helper = *reinterpret_cast<Helper*>(self->helper_.get());
    helper.rules = &rules;
    PyObject* opening = nullptr;
    if (found.first_tensor) {
      opening = plainness(found.first_tensor) == Plain::Sparse ? rules.sparse_opening : rules.dense_opening;
      check(PyObject_SetAttr(self->pickler_, NAME("memo"), PyTuple_GetItem(opening, 1)));
    }
    PyObject* result = PyObject_CallFunctionObjArgs(self->dump_, root, nullptr);
    PyObject* written = std::exchange(helper.written, nullptr);
    if (!result) {
      Py_XDECREF(written);
      if (!PyErr_ExceptionMatches(not_plain_)) throw Raised();
      PyErr_Clear();
      return Owned::borrow(Py_None);
    }
    Py_DECREF(result);
    Owned data(written);
    // A memo that has grown stays large, and clearing it would then slow every small message.
    if (Py_SIZE(data.get()) <= kLargestBeforeReuse) {
      call(self->clear_memo_);
      if (!spare_) spare_ = self.release();
    }
    return opening ? Owned(PySequence_Concat(PyTuple_GetItem(opening, 0), data)) : std::move(data);
  }

  static bool set_up(PyObject* module) {
    static PyMethodDef methods[] = {method("write", write, METH_O), {}};
    static PyType_Slot slots[] = {slot(Py_tp_dealloc, destroy), slot(Py_mp_subscript, find_reducer),
                                  {Py_tp_methods, methods}, {}};
    PyObject* pickle = PyImport_ImportModule("pickle");  // A first send may come at exit, when imports fail.
    pickler_class_ = pickle ? PyObject_GetAttrString(pickle, "Pickler") : nullptr;
    Py_XDECREF(pickle);
    return pickler_class_ &&
           (helper_type_ = add_type(module, "torchshare._native.PlainHelper", sizeof(Helper), slots)) &&
           (not_plain_ = PyErr_NewException("torchshare._native.NotPlain", nullptr, nullptr));
  }

 private:
  static constexpr Py_ssize_t kLargestBeforeReuse = 1024;

  // The pickler's file and its dispatch table, in one.
  struct Helper {
    PyObject_HEAD
    const Rules* rules;
    PyObject* written;
    PyObject* reducer;  // Borrowed from the PlainPickler, since it refers to this object.
  };

  PlainPickler() : helper_(PyType_GenericAlloc(helper_type_, 0)) {
    static PyMethodDef reducer = method("reduce", reduce, METH_O);
    reducer_ = Owned(PyCFunction_NewEx(&reducer, helper_, nullptr));
    reinterpret_cast<Helper*>(helper_.get())->reducer = reducer_;
    pickler_ = call(pickler_class_, helper_);
    check(PyObject_SetAttr(pickler_, NAME("dispatch_table"), helper_));
    dump_ = attribute(pickler_, NAME("dump"));
    clear_memo_ = attribute(pickler_, NAME("clear_memo"));
  }

  static PyObject* stop(PyObject* kind) { return PyErr_SetNone(kind), nullptr; }

  // A small pickle comes in one piece.
  static PyObject* write(Helper* self, PyObject* data) {
    if (self->written || !PyBytes_CheckExact(data)) return stop(not_plain_);
    self->written = Py_NewRef(data);
    Py_RETURN_NONE;
  }

  // The scan has checked this too. But it caches its answer, and the class may have been changed since.
  static bool pickles_by_default(PyObject* type) {
    if (!PyType_HasFeature(reinterpret_cast<PyTypeObject*>(type), Py_TPFLAGS_HEAPTYPE)) return true;
    for (PyObject* name : {NAME("__reduce_ex__"), NAME("__reduce__"), NAME("__getstate__")}) {
      if (attribute(type, name) != attribute(object(&PyBaseObject_Type), name)) return false;
    }
    return true;
  }

  static PyObject* find_reducer(Helper* self, PyObject* type) {
    return entry([&] {
      if (type == torch().tensor_type) return Py_NewRef(self->reducer);
      const Rules& rules = *self->rules;
      if (PyDict_GetItem(rules.registered, type)) return stop(not_plain_);
      PyObject *reducer = PyDict_GetItem(rules.copyreg_table, type), *part = PyDict_GetItem(rules.array_parts, type);
      if (reducer) return reducer == part ? Py_NewRef(reducer) : stop(not_plain_);
      PyObject* action = PyDict_GetItem(rules.actions, type);
      const bool is_array = action && integer(action) == (kMeasure | kPlainClass);
      if (is_array && rules.reduce_array) return Py_NewRef(rules.reduce_array);
      const bool plain = part || (action && integer(action) & kPlainClass && pickles_by_default(type));
      return stop(plain ? PyExc_KeyError : not_plain_);  // A KeyError makes the pickler go its usual way.
    });
  }

  static PyObject* reduce(Helper* self, PyObject* tensor) {
    return entry([&] {
      Owned reduced = self->rules->reduce(self->rules->context, tensor);
      return reduced ? reduced.release() : stop(not_plain_);
    });
  }

  static inline PlainPickler* spare_ = nullptr;
  static inline PyTypeObject* helper_type_ = nullptr;
  static inline PyObject* pickler_class_ = nullptr;
  static inline PyObject* not_plain_ = nullptr;

  Owned helper_, reducer_, pickler_, dump_, clear_memo_;
};

}  // namespace torchshare::python
