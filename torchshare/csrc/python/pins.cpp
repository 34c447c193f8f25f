// Pins as a Python object, which is also the pickler's reducer for plain tensors.
#include "pins.h"

#include <pthread.h>

#include "plain.h"

namespace torchshare::python {
namespace {

uint64_t fork_count = 0;

struct PinsObject {
  PyObject_HEAD
  Pins pins;
  PyObject* heap;   // where storages move to, or None
  PyObject* rules;  // a Rules tuple of _channels/sending.py
};

enum Rule {
  kMakePlain, kMakeSparse, kDenseOpening, kSparseOpening, kReduceTensor, kActions, kArrayParts, kRegistered,
  kCopyregTable, kUsual
};

PyObject* rule(const PinsObject* self, Rule which) { return PyTuple_GetItem(self->rules, which); }

PyTypeObject* pins_type;

HeapObject* as_heap(PyObject* self) { return reinterpret_cast<HeapObject*>(self); }

// The block of a strided tensor, or None.
Owned share_tensor(PyObject* heap, PyObject* tensor) {
  return block_for(as_heap(heap), call(torch().untyped_storage, tensor), tensor);
}

Owned sizes_of(PyObject* tensor) {
  const Owned shape = attribute(tensor, NAME("shape"));
  const Py_ssize_t count = PyTuple_Size(shape);
  check(count);
  Owned sizes(PyTuple_New(count));
  for (Py_ssize_t at = 0; at < count; ++at) PyTuple_SetItem(sizes, at, Py_NewRef(PyTuple_GetItem(shape, at)));
  return sizes;
}

// The argument of make_plain.
Owned view_of(Pins& pins, PyObject* block, const Form& form) {
  unsigned char bytes[View::kMostBytes];
  const unsigned char* end = View::write(bytes, pins.pin(as_hold(block)), form);
  return Owned(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(bytes), end - bytes));
}

// A plain tensor whose data is in the heap.
struct Shared {
  Plain kind = Plain::No;
  Owned layout;  // of a sparse tensor: its name, and then the methods that give its buffers
  int count = 0;
  Owned buffers[3], blocks[3];
  Form forms[3];
};

// Moves the data of a plain tensor into the heap. The kind is No for all others, and for a plain tensor
// that has an unusual form, or a storage that cannot have a block.
void share_plain(PyObject* heap, PyObject* tensor, Shared& shared) {
  const Plain kind = heap == Py_None ? Plain::No : plainness(tensor);
  if (kind == Plain::Dense) {
    shared.buffers[shared.count++] = Owned::borrow(tensor);
  } else if (kind == Plain::Sparse) {
    shared.layout = Owned(PyObject_GetItem(torch().sparse_layouts, attribute(tensor, NAME("layout"))));
    for (Py_ssize_t at = 1; at < PyTuple_Size(shared.layout); ++at) {
      shared.buffers[shared.count++] = call(PyTuple_GetItem(shared.layout, at), tensor);
    }
  }
  for (int at = 0; at < shared.count; ++at) {
    if (!read_form(shared.buffers[at], shared.forms[at])) return;
    if ((shared.blocks[at] = share_tensor(heap, shared.buffers[at])) == Py_None) return;
  }
  shared.kind = kind;
}

// Returns nothing for a tensor that is not plain.
Owned reduce_plain(void* context, PyObject* tensor) {
  auto* self = static_cast<PinsObject*>(context);
  Shared shared;
  share_plain(self->heap, tensor, shared);
  if (shared.kind == Plain::No) return {};
  if (shared.kind == Plain::Dense) {
    return tuple_of(rule(self, kMakePlain), tuple_of(view_of(self->pins, shared.blocks[0], shared.forms[0])));
  }
  const Owned views(PyTuple_New(shared.count));
  for (int at = 0; at < shared.count; ++at) {
    PyTuple_SetItem(views, at, view_of(self->pins, shared.blocks[at], shared.forms[at]).release());
  }
  const bool coo = shared.count == 2;
  const Owned coalesced = coo ? call_method(tensor, NAME("is_coalesced")) : Owned::borrow(Py_False);
  return tuple_of(rule(self, kMakeSparse),
                  tuple_of(PyTuple_GetItem(shared.layout, 0), views, sizes_of(tensor), coalesced));
}

PyObject* pins_reduce(PinsObject* self, PyObject* tensor) {
  return entry([&] {
    Owned reduced = reduce_plain(self, tensor);
    return reduced ? reduced.release() : call(rule(self, kReduceTensor), tensor).release();
  });
}

PyObject* pins_dumps_plain(PinsObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    PyObject *root = arguments[0], *reduce_array = arguments[1] == Py_None ? nullptr : arguments[1];
    PyObject* registered = rule(self, kRegistered);
    // A reducer that another library has registered for tensors or storages has to be called.
    for (Py_ssize_t at = 0; at < PyTuple_Size(rule(self, kUsual)); ++at) {
      PyObject* pair = PyTuple_GetItem(rule(self, kUsual), at);
      if (PyDict_GetItem(registered, PyTuple_GetItem(pair, 0)) != PyTuple_GetItem(pair, 1)) Py_RETURN_NONE;
    }
    const PlainPickler::Rules rules{rule(self, kActions), rule(self, kArrayParts), registered, rule(self, kCopyregTable),
                                    rule(self, kDenseOpening), rule(self, kSparseOpening), reduce_array, reduce_plain,
                                    self};
    return PlainPickler::dumps(root, rules).release();
  });
}

PyObject* pins_pin(PinsObject* self, PyObject* hold) {
  return entry([&] {
    const auto bytes = self->pins.pin(as_hold(hold)).encode();
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  });
}

PyObject* pins_commit(PinsObject* self, PyObject*) {
  return entry([&] {
    self->pins.post();
    self->pins.commit();
    Py_RETURN_NONE;
  });
}

PyObject* pins_cancel(PinsObject* self, PyObject*) {
  self->pins.cancel();
  return PyBool_FromLong(!self->pins.committed());
}

PyObject* pins_holds(PinsObject* self, PyObject*) {
  return entry([&] {
    Owned holds(PyList_New(0));
    for (const Owned& hold : self->pins.holds()) check(PyList_Append(holds, hold));
    return holds.release();
  });
}

int pins_bool(PinsObject* self) { return !self->pins.empty(); }

void pins_dealloc(PinsObject* self) {
  self->pins.~Pins();
  Py_DECREF(self->heap);
  Py_DECREF(self->rules);
  destroy(object(self));
}

PyObject* new_pins(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 3);
    auto* self = make<PinsObject>(pins_type);
    if (!self) throw Raised();
    new (&self->pins) Pins(channel_named(arguments[0]));
    self->heap = Py_NewRef(arguments[1]);
    self->rules = Py_NewRef(arguments[2]);
    return object(self);
  });
}

PyObject* share_if_plain(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    Shared shared;
    share_plain(arguments[0], arguments[1], shared);
    return PyBool_FromLong(shared.kind != Plain::No);
  });
}

// The __missing__ of a dispatch table. The pickler would take a KeyError from the table's find() to mean that there
// is no reducer. So in that case this returns a reducer that raises the error.
PyObject* find_or_defer(PyObject* table, PyObject* type) {
  PyObject* reducer = PyObject_CallMethodObjArgs(table, NAME("find"), type, nullptr);
  if (reducer || !PyErr_ExceptionMatches(PyExc_KeyError)) return reducer;
  static PyMethodDef raiser = method("raise", +[](PyObject* error, PyObject*) -> PyObject* {
    PyErr_SetObject(object(Py_TYPE(error)), error);
    return nullptr;
  }, METH_O);
  PyObject *kind, *error, *traceback;
  PyErr_Fetch(&kind, &error, &traceback);
  PyErr_NormalizeException(&kind, &error, &traceback);
  if (traceback) PyException_SetTraceback(error, traceback);
  reducer = PyCFunction_NewEx(&raiser, error, nullptr);
  for (PyObject* each : {kind, error, traceback}) Py_XDECREF(each);
  return reducer;
}

PyMethodDef pins_methods[] = {
    method("reduce", pins_reduce, METH_O),
    method("dumps_plain", pins_dumps_plain, METH_FASTCALL),
    method("pin", pins_pin, METH_O),
    method("commit", pins_commit, METH_NOARGS),
    method("cancel", pins_cancel, METH_NOARGS),
    method("holds", pins_holds, METH_NOARGS),
    {},
};
PyType_Slot pins_slots[] = {
    slot(Py_tp_dealloc, pins_dealloc),
    slot(Py_nb_bool, pins_bool),
    {Py_tp_methods, pins_methods},
    {},
};
PyMethodDef pins_functions[] = {
    method("new_pins", new_pins, METH_FASTCALL),
    method("share_if_plain", share_if_plain, METH_FASTCALL),
    {},
};

}  // namespace

Pins::Pins(const heap::ChannelName& channel) : channel_(channel), forks_(fork_count) {}

const heap::Ticket& Pins::pin(HoldObject* hold) {
  if (tickets_.size() == tickets_.capacity()) {  // This can fail, so it comes before there is a ticket to lose.
    holds_.reserve(8 + 2 * tickets_.size());
    tickets_.reserve(8 + 2 * tickets_.size());
  }
  tickets_.push_back(hold->heap->heap->stage(hold->hold.record));
  holds_.push_back(Owned::borrow(object(hold)));
  return tickets_.back();
}

void Pins::post() {
  // Nearly always all tickets are of one heap, and take its lock once.
  for (size_t first = 0, end = 0; first < tickets_.size(); first = end) {
    while (end < tickets_.size() && tickets_[end].heap == tickets_[first].heap) ++end;
    heap_of(first).post(&tickets_[first], end - first, channel_);
  }
}

void Pins::cancel() {
  if (committed_ || forks_ != fork_count) return;
  for (; !tickets_.empty(); tickets_.pop_back()) {
    try {
      heap_of(tickets_.size() - 1).cancel(tickets_.back());
    } catch (const std::exception&) {
      // The ticket stays until this process or the channel ends.
    }
  }
  holds_.clear();
}

Pins& as_pins(PyObject* self) {
  if (Py_TYPE(self) != pins_type) Owned(PyErr_Format(PyExc_TypeError, "a message's pins are needed"));
  return reinterpret_cast<PinsObject*>(self)->pins;
}

int add_pins(PyObject* module) {
  pthread_atfork(nullptr, nullptr, [] { fork_count += 1; });
  pins_type = add_type(module, "torchshare._native.Pins", sizeof(PinsObject), pins_slots);
  if (!pins_type || !PlainPickler::set_up(module) || PyModule_AddFunctions(module, pins_functions) < 0) return -1;
  static PyMethodDef missing = method("find_or_defer", find_or_defer, METH_O);
  PyObject* descriptor = PyDescr_NewMethod(&PyDict_Type, &missing);
  const int status = PyModule_AddObjectRef(module, missing.ml_name, descriptor);
  Py_XDECREF(descriptor);
  return status;
}

}  // namespace torchshare::python
