// Heap as a Python object. _native.pyi documents it.
#include "reference.h"
// Python.h comes first.
#include <structmember.h>
#include <sys/prctl.h>

#include <algorithm>

#include "../heap/heap.h"
#include "../heap/inspection.h"

namespace torchshare::python {
namespace {

using heap::Heap;
using K = unsigned long long;  // what the format "K" takes

// Below this a copy takes less time than handing the GIL over.
constexpr uint64_t kSmallestWithoutGil = 256 << 10;

constexpr uint64_t kMillisecondsPerVisit = 200;

PyTypeObject* heap_type;
PyObject* other_heaps;  // by id; the package adds to it
uint64_t last_visit;

PyObject* wrap_heap(std::unique_ptr<Heap> heap, bool guest) {
  auto holds = std::make_unique<std::vector<HoldObject*>>();
  auto* self = make<HeapObject>(heap_type);
  if (!self) return nullptr;
  self->id = heap->id();
  self->guest = guest;
  self->heap = heap.release();
  self->holds = holds.release();
  return object(self);
}

bool holds_a_block(const HeapObject* self) {
  const auto is_block = [](const HoldObject* hold) { return hold && hold->hold.address; };
  return self->hold_count != 0 && std::any_of(self->holds->begin(), self->holds->end(), is_block);
}

// Takes the heaps that nobody needs any more out of `other_heaps`. It runs no Python code and keeps the GIL, so
// it is safe inside a garbage collection.
void visit_other_heaps(bool thorough) {
  last_visit = heap::milliseconds_now();
  std::vector<PyObject*> unneeded;
  Py_ssize_t position = 0;
  for (PyObject *id, *value; PyDict_Next(other_heaps, &position, &id, &value);) {
    auto* other = reinterpret_cast<HeapObject*>(value);
    try {
      const bool ended = other->heap->wind_down(thorough);
      if (ended && other->hold_count == 0 && !other->heap->has_tickets()) unneeded.push_back(id);
    } catch (const heap::Error&) {
      // A later visit tries again.
    }
  }
  for (PyObject* id : unneeded) PyDict_DelItem(other_heaps, id);
}

// Heap

void heap_dealloc(HeapObject* self) {
  delete self->heap;
  delete self->holds;
  destroy(object(self));
}

// A new block, once `fill` has given it its pages and contents.
template <class Fill>
PyObject* new_block(HeapObject* self, uint64_t length, Fill fill) {
  const heap::Allocation allocation = self->heap->allocate(length);
  try {
    fill(allocation);
  } catch (const std::exception&) {
    self->heap->release(allocation.hold.record.index);
    throw;
  }
  return wrap(self, allocation.hold);
}

PyObject* heap_allocate(HeapObject* self, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "allocate() takes a length and a source address");
  const uint64_t length = PyLong_AsUnsignedLongLong(arguments[0]);
  const void* source = PyErr_Occurred() ? nullptr : PyLong_AsVoidPtr(arguments[1]);
  if (PyErr_Occurred()) return nullptr;
  return guarded([&] { return allocate(self, length, source); });
}

PyObject* heap_zeros(HeapObject* self, PyObject* number) {
  const uint64_t length = PyLong_AsUnsignedLongLong(number);
  if (PyErr_Occurred()) return nullptr;
  return guarded([&] {
    return new_block(self, length, [&](const heap::Allocation& allocation) {
      const auto clear = [&] { self->heap->clear(allocation); };
      length >= kSmallestWithoutGil ? without_gil(clear) : clear();
    });
  });
}

PyObject* heap_gather(HeapObject* self, PyObject* list) {
  return entry([&] {
    std::vector<heap::Part> parts;
    uint64_t end = 0;
    for (Py_ssize_t at = 0; at < PyList_Size(list); ++at) {
      K offset, address, length;
      if (!PyArg_ParseTuple(PyList_GetItem(list, at), "KKK", &offset, &address, &length)) throw Raised();
      parts.push_back({offset, reinterpret_cast<const void*>(address), length});
      end = std::max<uint64_t>(end, offset + length);
    }
    return new_block(self, end, [&](const heap::Allocation& allocation) {
      const auto gather = [&] { self->heap->gather(allocation, parts); };
      end >= kSmallestWithoutGil ? without_gil(gather) : gather();
    });
  });
}

PyObject* heap_snapshot(HeapObject* self, PyObject* source) {
  return entry([&] {
    const Buffer buffer(source, PyBUF_ANY_CONTIGUOUS);
    return new_block(self, buffer.length(), [&](const auto& allocation) { self->heap->fill(allocation, buffer.bytes()); });
  });
}

// The hold for which a queue has already exchanged the ticket, or null.
HoldObject* redeemed_by_queue(HeapObject* self, const heap::Ticket& ticket) {
  HoldObject* held = ticket.target.index < self->holds->size() ? (*self->holds)[ticket.target.index] : nullptr;
  return held && held->redeemed == ticket.self.serial ? held : nullptr;
}

PyObject* heap_redeem_into(HeapObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    const heap::Ticket ticket = decode(arguments[0]);
    if (ticket.heap != self->id) Py_RETURN_FALSE;
    const Buffer target(arguments[1], PyBUF_ANY_CONTIGUOUS | PyBUF_WRITABLE);
    const auto copy = [&] { self->heap->redeem_copy(ticket, target.bytes(), target.length()); };
    target.length() >= kSmallestWithoutGil ? without_gil(copy) : copy();
    Py_RETURN_TRUE;
  });
}

PyObject* heap_cancel_all_in(HeapObject* self, PyObject* data) {
  return entry([&] {
    const Buffer message(data, PyBUF_SIMPLE);
    self->heap->cancel_all_in(message.bytes(), message.length());
    Py_RETURN_NONE;
  });
}

PyObject* heap_redeem(HeapObject* self, PyObject* bytes) {
  return guarded([&] {
    const heap::Ticket ticket = decode(bytes);
    if (ticket.heap != self->id) Py_RETURN_NONE;
    if (HoldObject* held = redeemed_by_queue(self, ticket)) return Py_NewRef(object(held));
    return wrap(self, self->heap->redeem(ticket));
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

PyObject* heap_in_use(HeapObject* self, PyObject*) { return PyBool_FromLong(holds_a_block(self)); }

PyObject* heap_sweep_and_drain(HeapObject* self, PyObject*) {
  return guarded([&] {
    without_gil([&] { self->heap->sweep(false), self->heap->drain(); });
    Py_RETURN_NONE;
  });
}

PyObject* heap_watch(HeapObject* self, PyObject*) {
  return guarded([&] {
    self->heap->watch();
    Py_RETURN_NONE;
  });
}

PyObject* heap_set_memory_check(HeapObject* self, PyObject* wanted) {
  self->heap->set_memory_check(wanted == Py_True);
  Py_RETURN_NONE;
}

PyObject* heap_has_family(HeapObject* self, PyObject*) { return PyBool_FromLong(self->heap->has_family()); }

PyObject* heap_life(HeapObject* self, PyObject*) {
  return guarded([&] { return PyLong_FromUnsignedLongLong(self->heap->life()); });
}

PyObject* heap_open_shelf(HeapObject* self, PyObject*) {
  return guarded([&] {
    const std::vector<int> ends = self->heap->open_shelf();
    return ends.empty() ? PyTuple_New(0) : Py_BuildValue("ii", ends[0], ends[1]);
  });
}

PyObject* heap_adopt_shelf(HeapObject* self, PyObject* arguments) {
  int in, out;
  if (!PyArg_ParseTuple(arguments, "ii", &in, &out)) return nullptr;
  self->heap->adopt_shelf(heap::Descriptor(in), heap::Descriptor(out));
  Py_RETURN_NONE;
}

PyObject* heap_shelved(HeapObject* self, PyObject* number) {
  const uint64_t id = PyLong_AsUnsignedLongLong(number);
  if (PyErr_Occurred()) return nullptr;
  return guarded([&] {
    heap::Descriptor descriptor = self->heap->shelved(id);
    return descriptor ? PyLong_FromLong(descriptor.release()) : Py_NewRef(Py_None);
  });
}

// Functions

PyObject* create(PyObject*, PyObject*) {
  return guarded([] { return wrap_heap(Heap::create(), false); });
}

PyObject* attach(PyObject*, PyObject* arguments) {
  int descriptor, guest = false;
  if (!PyArg_ParseTuple(arguments, "i|p", &descriptor, &guest)) return nullptr;
  return guarded([&] { return wrap_heap(Heap::attach(descriptor, guest), guest); });
}

PyObject* forget_abandoned(PyObject*, PyObject* thorough) {
  return guarded([&] {
    visit_other_heaps(thorough == Py_True);
    Py_RETURN_NONE;
  });
}

PyObject* inspect(PyObject*, PyObject* descriptor) {
  return entry([&] {
    const heap::Inspection found = heap::inspect(integer(descriptor));
    const Owned processes(PyList_New(0)), channels(PyList_New(0));
    for (const auto& [pid, pid_namespace, bytes, waits_for, waits_on, has_lock] : found.processes) {
      const Owned row(Py_BuildValue("iKKiKi", pid, K(pid_namespace), K(bytes), int(waits_for), K(waits_on), has_lock));
      check(PyList_Append(processes, row));
    }
    for (const auto& [serial, kind, bytes] : found.channels) {
      check(PyList_Append(channels, Owned(Py_BuildValue("KsK", K(serial), kind, K(bytes)))));
    }
    return Py_BuildValue("KKKOO", K(found.used_bytes), K(found.idle_bytes), K(found.resident_bytes), processes.get(),
                         channels.get());
  });
}

PyObject* is_dumpable(PyObject*, PyObject*) { return PyBool_FromLong(prctl(PR_GET_DUMPABLE) == 1); }

PyObject* origin(PyObject*, PyObject* bytes) {
  return guarded([&] {
    const heap::Ticket ticket = decode(bytes);
    return Py_BuildValue("KiiK", K(ticket.heap), ticket.pid, ticket.descriptor, K(ticket.sender));
  });
}

PyMethodDef heap_methods[] = {
    method("allocate", heap_allocate, METH_FASTCALL),
    method("zeros", heap_zeros, METH_O),
    method("gather", heap_gather, METH_O),
    method("snapshot", heap_snapshot, METH_O),
    method("redeem", heap_redeem, METH_O),
    method("redeem_into", heap_redeem_into, METH_FASTCALL),
    method("cancel_all_in", heap_cancel_all_in, METH_O),
    method("cancel", heap_cancel, METH_O),
    method("open_channel", heap_open_channel, METH_O),
    method("reserve_seat", heap_reserve_seat, METH_NOARGS),
    method("reopen", heap_reopen, METH_NOARGS),
    method("set_limits", heap_set_limits, METH_VARARGS),
    method("stats", heap_stats, METH_NOARGS),
    method("trim", heap_trim, METH_NOARGS),
    method("can_punch", heap_can_punch, METH_NOARGS),
    method("in_use", heap_in_use, METH_NOARGS),
    method("sweep_and_drain", heap_sweep_and_drain, METH_NOARGS),
    method("watch", heap_watch, METH_NOARGS),
    method("set_memory_check", heap_set_memory_check, METH_O),
    method("has_family", heap_has_family, METH_NOARGS),
    method("life", heap_life, METH_NOARGS),
    method("open_shelf", heap_open_shelf, METH_NOARGS),
    method("adopt_shelf", heap_adopt_shelf, METH_VARARGS),
    method("shelved", heap_shelved, METH_O),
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
    method("forget_abandoned", forget_abandoned, METH_O),
    method("inspect", inspect, METH_O),
    method("is_dumpable", is_dumpable, METH_NOARGS),
    method("origin", origin, METH_O),
    {},
};

}  // namespace

PyObject* allocate(HeapObject* owner, uint64_t length, const void* source) {
  return new_block(owner, length, [&](const heap::Allocation& allocation) {
    const auto fill = [&] { owner->heap->fill(allocation, source); };
    const bool ready = !source && allocation.warm == length && allocation.mapped;
    length >= kSmallestWithoutGil && !ready ? without_gil(fill) : fill();
  });
}

void after_release(HeapObject* heap) try {
  if (PyDict_Size(other_heaps) == 0) return;
  const bool last_of_ended = heap->guest && heap->hold_count == 0 && !heap->heap->has_family();
  if (last_of_ended || heap::milliseconds_now() - last_visit >= kMillisecondsPerVisit) visit_other_heaps(false);
} catch (const std::bad_alloc&) {
  // A later visit tries again.
}

int add_heap(PyObject* module) {
  const bool added = (heap_type = add_type(module, "torchshare._native.Heap", sizeof(HeapObject), heap_slots)) &&
                     (other_heaps = PyDict_New()) && PyModule_AddObjectRef(module, "other_heaps", other_heaps) == 0 &&
                     PyModule_AddIntConstant(module, "MAX_MEMBERS", heap::kMaxMembers) == 0 &&
                     PyModule_AddIntConstant(module, "MAX_RECORDS", heap::kMaxChunks * heap::kChunkRecords) == 0;
  return added ? PyModule_AddFunctions(module, heap_functions) : -1;
}

}  // namespace torchshare::python
