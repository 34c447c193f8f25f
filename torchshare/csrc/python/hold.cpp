// Hold and PrivateView as Python objects. _native.pyi documents them.
#include "reference.h"
// Python.h comes first.
#include <structmember.h>

#include "../heap/procfs.h"

namespace torchshare::python {
namespace {

// A mapping takes one of the 65,530 that a process may have by default (vm.max_map_count), and at least one page. So a
// view is a copy if its block is small, or if views have a quarter of those mappings already. Very large blocks
// cannot be so many, and are always mapped.
constexpr uint64_t kSmallestMappedView = 4 << 10, kSmallestAlwaysMapped = 16 << 20;
constexpr uint64_t kMostMappedViews = 16 << 10;

struct PrivateViewObject {
  PyObject_HEAD
  PyObject* block;
  char* address;
  unsigned long long length;
  heap::Mapping mapping;  // empty for a copy
  uint64_t offset;        // in the heap's file
  PyObject* spares;       // a list, or null
};

// A mapping that no view uses any more. The versions of a Latest take turns in the same few places of the heap, and
// to map all the pages of one again would take longer than the rest of loading it.
struct Spare {
  uint64_t offset, length;
  heap::Mapping mapping;
};

constexpr uint64_t kSmallestSpare = 1 << 20;
constexpr Py_ssize_t kMostSpares = 3;

Spare* spare_in(PyObject* capsule) { return static_cast<Spare*>(PyCapsule_GetPointer(capsule, nullptr)); }

void keep_as_spare(PrivateViewObject* view) {
  if (view->length < kSmallestSpare || !heap::is_unwritten(view->address, view->length)) return;
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  auto* spare = new (std::nothrow) Spare{view->offset, view->length, std::move(view->mapping)};
  if (PyObject* capsule = PyCapsule_New(spare, nullptr, [](PyObject* own) { delete spare_in(own); })) {
    if (PyList_Size(view->spares) == kMostSpares) PySequence_DelItem(view->spares, 0);
    PyList_Append(view->spares, capsule);
    Py_DECREF(capsule);
  } else {
    delete spare;
  }
  PyErr_Restore(type, value, traceback);
}

heap::Mapping take_spare(PrivateViewObject* view) {
  for (Py_ssize_t at = 0; view->spares && at < PyList_Size(view->spares); ++at) {
    Spare* spare = spare_in(PyList_GetItem(view->spares, at));
    if (spare->offset != view->offset || spare->length != view->length) continue;
    heap::Mapping mapping = std::move(spare->mapping);
    check(PySequence_DelItem(view->spares, at));
    return mapping;
  }
  return {};
}

PyTypeObject *hold_type, *private_view_type;
uint64_t mapped_views = 0;

void private_view_dealloc(PrivateViewObject* self) {
  self->mapping ? void(mapped_views -= 1) : std::free(self->address);
  if (self->mapping && self->spares) keep_as_spare(self);
  Py_XDECREF(self->spares);
  self->mapping.~Mapping();
  Py_DECREF(self->block);
  destroy(object(self));
}

int private_view_buffer(PrivateViewObject* self, Py_buffer* view, int flags) {
  return PyBuffer_FillInfo(view, object(self), self->address, self->length, 0, flags);
}

PyObject* hold_private_view(HoldObject* self, PyObject* spares) {
  return entry([&] {
    const heap::Hold& block = self->hold;
    if (!block.address) Owned(PyErr_Format(PyExc_TypeError, "only a block has a view"));
    Owned result(PyType_GenericAlloc(private_view_type, 0));
    auto* view = reinterpret_cast<PrivateViewObject*>(result.get());
    new (&view->mapping) heap::Mapping;
    view->block = Py_NewRef(object(self));
    view->length = block.length;
    if (block.length >= (mapped_views < kMostMappedViews ? kSmallestMappedView : kSmallestAlwaysMapped)) {
      view->offset = self->heap->heap->file_offset(block);
      view->spares = PyList_CheckExact(spares) ? Py_NewRef(spares) : nullptr;
      view->mapping = take_spare(view);
      if (!view->mapping) view->mapping = self->heap->heap->map_private(view->offset, block.length);
    }
    if (view->mapping) {
      mapped_views += 1;
      view->address = view->mapping.as<char>() + uintptr_t(block.address) % heap::page_size();
    } else {
      view->address = static_cast<char*>(aligned_alloc(heap::kAlignment, heap::round_up(block.length, heap::kAlignment)));
      if (!view->address) throw std::bad_alloc();
      std::memcpy(view->address, block.address, block.length);
    }
    return result.release();
  });
}

PyMemberDef private_view_members[] = {
    {"block", T_OBJECT, offsetof(PrivateViewObject, block), READONLY, nullptr},
    {"address", T_PYSSIZET, offsetof(PrivateViewObject, address), READONLY, nullptr},
    {"length", T_ULONGLONG, offsetof(PrivateViewObject, length), READONLY, nullptr},
    {},
};
PyType_Slot private_view_slots[] = {
    slot(Py_tp_dealloc, private_view_dealloc),
    slot(Py_bf_getbuffer, private_view_buffer),
    {Py_tp_members, private_view_members},
    {},
};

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
    method("private_view", hold_private_view, METH_O),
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
  hold_type = add_type(module, "torchshare._native.Hold", sizeof(HoldObject), hold_slots);
  if (!hold_type) return -1;
  private_view_type = add_type(module, "torchshare._native.PrivateView", sizeof(PrivateViewObject), private_view_slots);
  return private_view_type ? 0 : -1;
}

}  // namespace torchshare::python
