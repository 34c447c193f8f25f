// Heap as a Python object. _native.pyi documents it.
#include "objects.h"
// Python.h comes first.
#include <structmember.h>
#include <sys/prctl.h>

#include <cstring>

#include "../heap/heap.h"

namespace torchshare::python {
namespace {

using heap::Heap;

// Below this a copy takes less time than handing the GIL over.
constexpr uint64_t kSmallestWithoutGil = 256 << 10;

PyTypeObject* heap_type;

PyObject* wrap_heap(std::unique_ptr<Heap> heap) {
  auto holds = std::make_unique<std::vector<HoldObject*>>();
  auto* self = make<HeapObject>(heap_type);
  if (!self) return nullptr;
  self->id = heap->id();
  self->heap = heap.release();
  self->holds = holds.release();
  return object(self);
}

// Heap

void heap_dealloc(HeapObject* self) {
  delete self->heap;
  delete self->holds;
  destroy(object(self));
}

PyObject* heap_allocate(HeapObject* self, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "allocate() takes a length and a source address");
  const uint64_t length = PyLong_AsUnsignedLongLong(arguments[0]);
  const void* source = PyErr_Occurred() ? nullptr : PyLong_AsVoidPtr(arguments[1]);
  if (PyErr_Occurred()) return nullptr;
  return guarded([&] {
    const heap::Allocation allocation = self->heap->allocate(length);
    const auto fill = [&] { self->heap->fill(allocation, source); };
    try {
      const bool ready = !source && allocation.warm == length && allocation.mapped;
      length >= kSmallestWithoutGil && !ready ? without_gil(fill) : fill();
    } catch (const std::exception&) {
      self->heap->release(allocation.hold.record.index);
      throw;
    }
    return wrap(self, allocation.hold);
  });
}

PyObject* heap_redeem(HeapObject* self, PyObject* bytes) {
  return guarded([&] {
    const heap::Ticket ticket = decode(bytes);
    return ticket.heap == self->id ? wrap(self, self->heap->redeem(ticket)) : Py_NewRef(Py_None);
  });
}

PyObject* heap_cancel(HeapObject* self, PyObject* bytes) {
  return guarded([&] {
    self->heap->cancel(decode(bytes));
    Py_RETURN_NONE;
  });
}

PyObject* heap_open_channel(HeapObject* self, PyObject* number) {
  const uint64_t inode = PyLong_AsUnsignedLongLong(number);
  if (PyErr_Occurred()) return nullptr;
  return guarded([&] { return wrap(self, self->heap->open_channel(inode)); });
}

PyObject* heap_reserve_seat(HeapObject* self, PyObject*) {
  return guarded([&] {
    heap::Seat seat = self->heap->reserve_seat();
    PyObject* result = Py_BuildValue("iN", seat.descriptor.get(), bytes_of(seat.channel));
    if (result) seat.descriptor.release();
    return result;
  });
}

PyObject* heap_reopen(HeapObject* self, PyObject*) {
  return guarded([&] { return PyLong_FromLong(self->heap->reopen().release()); });
}

PyObject* heap_set_limits(HeapObject* self, PyObject* arguments) {
  unsigned long long max_bytes, max_idle_bytes;
  if (!PyArg_ParseTuple(arguments, "KK", &max_bytes, &max_idle_bytes)) return nullptr;
  return guarded([&] {
    without_gil([&] { self->heap->set_limits(max_bytes, max_idle_bytes); });
    Py_RETURN_NONE;
  });
}

PyObject* heap_stats(HeapObject* self, PyObject*) {
  return guarded([&] {
    heap::Stats s;
    without_gil([&] { s = self->heap->stats(); });
    using K = unsigned long long;
    return Py_BuildValue("{sKsKsKsKsKsKsKsKsK}", "used_bytes", K(s.used_bytes), "idle_bytes", K(s.idle_bytes),
                         "resident_bytes", K(s.resident_bytes), "blocks", K(s.blocks), "tickets", K(s.tickets),
                         "members", K(s.members), "guests", K(s.guests), "max_bytes", K(s.max_bytes),
                         "max_idle_bytes", K(s.max_idle_bytes));
  });
}

PyObject* heap_trim(HeapObject* self, PyObject*) {
  return guarded([&] {
    without_gil([&] { self->heap->trim(); });
    Py_RETURN_NONE;
  });
}

PyObject* heap_can_punch(HeapObject* self, PyObject*) { return PyBool_FromLong(self->heap->can_punch()); }

PyObject* heap_in_use(HeapObject* self, PyObject*) {
  for (const HoldObject* hold : *self->holds) {
    if (hold && hold->hold.address) Py_RETURN_TRUE;
  }
  Py_RETURN_FALSE;
}

// Functions

PyObject* create(PyObject*, PyObject*) {
  return guarded([] { return wrap_heap(Heap::create()); });
}

PyObject* attach(PyObject*, PyObject* arguments) {
  int descriptor, guest = false;
  if (!PyArg_ParseTuple(arguments, "i|p", &descriptor, &guest)) return nullptr;
  return guarded([&] { return wrap_heap(Heap::attach(descriptor, guest)); });
}

PyObject* is_dumpable(PyObject*, PyObject*) { return PyBool_FromLong(prctl(PR_GET_DUMPABLE) == 1); }

PyObject* origin(PyObject*, PyObject* bytes) {
  return guarded([&] {
    const heap::Ticket ticket = decode(bytes);
    return Py_BuildValue("Kii", static_cast<unsigned long long>(ticket.heap), ticket.pid, ticket.descriptor);
  });
}

PyMethodDef heap_methods[] = {
    method("allocate", heap_allocate, METH_FASTCALL),
    method("redeem", heap_redeem, METH_O),
    method("cancel", heap_cancel, METH_O),
    method("open_channel", heap_open_channel, METH_O),
    method("reserve_seat", heap_reserve_seat, METH_NOARGS),
    method("reopen", heap_reopen, METH_NOARGS),
    method("set_limits", heap_set_limits, METH_VARARGS),
    method("stats", heap_stats, METH_NOARGS),
    method("trim", heap_trim, METH_NOARGS),
    method("can_punch", heap_can_punch, METH_NOARGS),
    method("in_use", heap_in_use, METH_NOARGS),
    {},
};
PyMemberDef heap_members[] = {{"id", T_ULONGLONG, offsetof(HeapObject, id), READONLY, nullptr}, {}};
PyType_Slot heap_slots[] = {
    slot(Py_tp_dealloc, heap_dealloc),
    {Py_tp_methods, heap_methods},
    {Py_tp_members, heap_members},
    {},
};

PyMethodDef heap_functions[] = {
    method("create", create, METH_NOARGS),
    method("attach", attach, METH_VARARGS),
    method("is_dumpable", is_dumpable, METH_NOARGS),
    method("origin", origin, METH_O),
    {},
};

}  // namespace

int add_heap(PyObject* module) {
  const bool added = (heap_type = add_type(module, "torchshare._native.Heap", sizeof(HeapObject), heap_slots)) &&
                     PyModule_AddIntConstant(module, "MAX_MEMBERS", heap::kMaxMembers) == 0 &&
                     PyModule_AddIntConstant(module, "MAX_RECORDS", heap::kMaxChunks * heap::kChunkRecords) == 0;
  return added ? PyModule_AddFunctions(module, heap_functions) : -1;
}

}  // namespace torchshare::python
