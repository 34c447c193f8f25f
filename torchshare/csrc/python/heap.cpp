// Heap and Hold as Python objects. _native.pyi documents them.
#include "module.h"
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

struct HoldObject;

struct HeapObject {
  PyObject_HEAD
  Heap* heap;
  std::vector<HoldObject*>* holds;  // by record; borrowed, and only touched with the GIL
  unsigned long long id;
};

struct HoldObject {
  PyObject_HEAD
  HeapObject* heap;
  heap::Hold hold;
  PyObject* wrapper;   // a weak reference, or null
  PyObject* keepsake;  // lives as long as the hold, or null
};

PyTypeObject *heap_type, *hold_type;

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

// No destructor takes the GIL back, since that unwinding would abort inside one.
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

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_Free(self);
  Py_DECREF(object(type));
}

// Takes over `hold`. A record has one object in a process, however often it is held.
PyObject* wrap(HeapObject* owner, const heap::Hold& hold) {
  const heap::Index index = hold.record.index;
  auto& holds = *owner->holds;
  HoldObject* self = index < holds.size() ? holds[index] : nullptr;
  if (self) {
    owner->heap->release(index);
    return Py_NewRef(object(self));
  }
  try {
    if (index >= holds.size()) holds.resize(index + heap::kChunkRecords);
    if (!(self = make<HoldObject>(hold_type))) throw std::bad_alloc();
  } catch (const std::bad_alloc&) {
    owner->heap->release(index);
    throw;
  }
  Py_INCREF(object(owner));
  self->heap = owner;
  self->hold = hold;
  return object(holds[index] = self);
}

PyObject* wrap(std::unique_ptr<Heap> heap) {
  auto holds = std::make_unique<std::vector<HoldObject*>>();
  auto* self = make<HeapObject>(heap_type);
  if (!self) return nullptr;
  self->id = heap->id();
  self->heap = heap.release();
  self->holds = holds.release();
  return object(self);
}

// A channel's name is its heap and its reference, so that one of another heap is never taken for it.
struct ChannelName {
  uint64_t heap, serial, index;
};

PyObject* name_of(const HeapObject* owner, heap::Reference channel) {
  const ChannelName name{owner->id, channel.serial, channel.index};
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&name), sizeof name);
}

heap::Reference channel_named(const HeapObject* owner, PyObject* bytes) {
  ChannelName name;
  if (!PyBytes_Check(bytes) || PyBytes_Size(bytes) != sizeof name) return {};
  std::memcpy(&name, PyBytes_AsString(bytes), sizeof name);
  return name.heap == owner->id ? heap::Reference{heap::Index(name.index), name.serial} : heap::Reference{};
}

heap::Ticket decode(PyObject* bytes) {
  const bool valid = PyBytes_Check(bytes);
  return heap::Ticket::decode(valid ? PyBytes_AsString(bytes) : nullptr, valid ? PyBytes_Size(bytes) : 0);
}

// Hold

void hold_dealloc(HoldObject* self) {
  const heap::Index index = self->hold.record.index;
  (*self->heap->holds)[index] = nullptr;
  self->heap->heap->release(index);
  Py_XDECREF(self->wrapper);
  Py_XDECREF(self->keepsake);
  Py_DECREF(object(self->heap));
  destroy(object(self));
}

int hold_buffer(HoldObject* self, Py_buffer* view, int flags) {
  return PyBuffer_FillInfo(view, object(self), self->hold.address, self->hold.length, 0, flags);
}

PyObject* hold_issue(HoldObject* self, PyObject* channel) {
  return guarded([&] {
    const auto bytes = self->heap->heap->issue(self->hold.record, channel_named(self->heap, channel)).encode();
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  });
}

PyObject* hold_wrapper(HoldObject* self, PyObject*) {
  return self->wrapper ? PyObject_CallNoArgs(self->wrapper) : Py_NewRef(Py_None);
}

PyObject* hold_adopt(HoldObject* self, PyObject* candidate) {
  // Made first: it may collect garbage and let other threads run, which nothing after it does.
  PyObject* reference = PyWeakref_NewRef(candidate, nullptr);
  if (!reference) return nullptr;
  PyObject* winner = hold_wrapper(self, nullptr);
  if (winner == Py_None) {
    std::swap(self->wrapper, reference);
    Py_DECREF(std::exchange(winner, Py_NewRef(candidate)));
  }
  Py_XDECREF(reference);
  return winner;
}

PyObject* hold_disown(HoldObject* self, PyObject*) {
  Py_CLEAR(self->wrapper);
  Py_RETURN_NONE;
}

PyObject* hold_name(HoldObject* self, PyObject*) { return name_of(self->heap, self->hold.record); }

PyObject* hold_keep_unread(HoldObject* self, PyObject*) {
  return guarded([&] {
    self->heap->heap->keep_unread(self->hold.record.index);
    Py_RETURN_NONE;
  });
}

PyObject* hold_alone(HoldObject* self, PyObject*) {
  return guarded([&] { return PyBool_FromLong(self->heap->heap->alone(self->hold.record.index)); });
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
    PyObject* result = Py_BuildValue("iN", seat.descriptor.get(), name_of(self, seat.channel));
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
  return guarded([] { return wrap(Heap::create()); });
}

PyObject* attach(PyObject*, PyObject* arguments) {
  int descriptor, guest = false;
  if (!PyArg_ParseTuple(arguments, "i|p", &descriptor, &guest)) return nullptr;
  return guarded([&] { return wrap(Heap::attach(descriptor, guest)); });
}

PyObject* is_dumpable(PyObject*, PyObject*) { return PyBool_FromLong(prctl(PR_GET_DUMPABLE) == 1); }

PyObject* origin(PyObject*, PyObject* bytes) {
  return guarded([&] {
    const heap::Ticket ticket = decode(bytes);
    return Py_BuildValue("Kii", static_cast<unsigned long long>(ticket.heap), ticket.pid, ticket.descriptor);
  });
}

template <class Function>
PyType_Slot slot(int id, Function function) {
  return {id, reinterpret_cast<void*>(function)};
}

PyMethodDef hold_methods[] = {
    method("issue", hold_issue, METH_O),
    method("wrapper", hold_wrapper, METH_NOARGS),
    method("adopt", hold_adopt, METH_O),
    method("disown", hold_disown, METH_NOARGS),
    method("name", hold_name, METH_NOARGS),
    method("keep_unread", hold_keep_unread, METH_NOARGS),
    method("alone", hold_alone, METH_NOARGS),
    {},
};
PyMemberDef hold_members[] = {
    {"heap", T_OBJECT, offsetof(HoldObject, heap), READONLY, nullptr},
    {"address", T_PYSSIZET, offsetof(HoldObject, hold.address), READONLY, nullptr},
    {"length", T_ULONGLONG, offsetof(HoldObject, hold.length), READONLY, nullptr},
    {"keepsake", T_OBJECT, offsetof(HoldObject, keepsake), 0, nullptr},
    {},
};
PyType_Slot hold_slots[] = {
    slot(Py_tp_dealloc, hold_dealloc),
    slot(Py_bf_getbuffer, hold_buffer),
    {Py_tp_methods, hold_methods},
    {Py_tp_members, hold_members},
    {},
};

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

PyMethodDef functions[] = {
    method("create", create, METH_NOARGS),
    method("attach", attach, METH_VARARGS),
    method("is_dumpable", is_dumpable, METH_NOARGS),
    method("origin", origin, METH_O),
    {},
};

PyTypeObject* add_type(PyObject* module, const char* name, int size, PyType_Slot* slots) {
  PyType_Spec spec{name, size, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  auto* type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  return type && PyModule_AddType(module, type) == 0 ? type : nullptr;
}

}  // namespace

int add_heap(PyObject* module) {
  const bool added = (heap_type = add_type(module, "torchshare._native.Heap", sizeof(HeapObject), heap_slots)) &&
                     (hold_type = add_type(module, "torchshare._native.Hold", sizeof(HoldObject), hold_slots)) &&
                     PyModule_AddIntConstant(module, "MAX_MEMBERS", heap::kMaxMembers) == 0 &&
                     PyModule_AddIntConstant(module, "MAX_RECORDS", heap::kMaxChunks * heap::kChunkRecords) == 0;
  return added ? PyModule_AddFunctions(module, functions) : -1;
}

}  // namespace torchshare::python
