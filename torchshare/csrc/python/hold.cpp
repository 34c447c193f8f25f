// Hold as a Python object. _native.pyi documents it.
#include "objects.h"
// Python.h comes first.
#include <structmember.h>

namespace torchshare::python {
namespace {

PyTypeObject* hold_type;

void hold_dealloc(HoldObject* self) {
  const heap::Index index = self->hold.record.index;
  (*self->heap->holds)[index] = nullptr;
  self->heap->hold_count -= 1;
  self->heap->heap->release(index);
  after_release(self->heap);
  Py_XDECREF(self->wrapper);
  Py_DECREF(object(self->heap));
  destroy(object(self));
}

int hold_buffer(HoldObject* self, Py_buffer* view, int flags) {
  return PyBuffer_FillInfo(view, object(self), self->hold.address, self->hold.length, 0, flags);
}

PyObject* hold_name(HoldObject* self, PyObject*) { return bytes_of(self->heap->heap->name_of(self->hold.record)); }

PyObject* hold_keep_unread(HoldObject* self, PyObject*) {
  return guarded([&] {
    self->heap->heap->keep_unread(self->hold.record.index);
    Py_RETURN_NONE;
  });
}

PyObject* hold_alone(HoldObject* self, PyObject*) {
  return guarded([&] { return PyBool_FromLong(self->heap->heap->alone(self->hold.record.index)); });
}

PyMethodDef hold_methods[] = {
    method("name", hold_name, METH_NOARGS),
    method("keep_unread", hold_keep_unread, METH_NOARGS),
    method("alone", hold_alone, METH_NOARGS),
    {},
};
PyMemberDef hold_members[] = {
    {"heap", T_OBJECT, offsetof(HoldObject, heap), READONLY, nullptr},
    {"address", T_PYSSIZET, offsetof(HoldObject, hold.address), READONLY, nullptr},
    {"length", T_ULONGLONG, offsetof(HoldObject, hold.length), READONLY, nullptr},
    {},
};
PyType_Slot hold_slots[] = {
    slot(Py_tp_dealloc, hold_dealloc),
    slot(Py_bf_getbuffer, hold_buffer),
    {Py_tp_methods, hold_methods},
    {Py_tp_members, hold_members},
    {},
};

}  // namespace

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
  owner->hold_count += 1;
  self->heap = owner;
  self->hold = hold;
  return object(holds[index] = self);
}

int add_hold(PyObject* module) {
  return (hold_type = add_type(module, "torchshare._native.Hold", sizeof(HoldObject), hold_slots)) ? 0 : -1;
}

}  // namespace torchshare::python
