// The memory that a storage had before it moved, kept in case an array points into it. _heap/kept.py
// decides when it may go.
#include "storages.h"
// Python.h comes first.
#include <structmember.h>

#include <algorithm>
#include <unordered_map>

namespace torchshare::python {
namespace {

struct KeptObject {
  PyObject_HEAD
  PyObject* memory;   // an object that owns it
  PyObject* earlier;  // what the same storage had kept before, or null
  unsigned long long length;
  Py_ssize_t moved_for;  // the id of the tensor that was being sent or shared
  char may_have_array;   // true if the storage could not be resized, which is the mark that numpy() leaves
};

PyTypeObject* kept_type;
uint64_t kept_total = 0;
uint64_t least_total = 0;  // since restart_kept_growth()

void kept_dealloc(KeptObject* self) {
  least_total = std::min(least_total, kept_total -= self->length);
  Py_DECREF(self->memory);
  // In a loop, since a recursion could be too deep.
  for (PyObject* next = self->earlier; next;) {
    PyObject* after = Py_REFCNT(next) == 1 ? std::exchange(reinterpret_cast<KeptObject*>(next)->earlier, nullptr) : nullptr;
    Py_DECREF(std::exchange(next, after));
  }
  destroy(object(self));
}

PyObject* kept_bytes(PyObject*, PyObject*) { return PyLong_FromUnsignedLongLong(kept_total); }

PyObject* kept_growth(PyObject*, PyObject*) { return PyLong_FromUnsignedLongLong(kept_total - least_total); }

PyObject* restart_kept_growth(PyObject*, PyObject*) {
  least_total = kept_total;
  Py_RETURN_NONE;
}

using Counts = std::unordered_map<PyObject*, Py_ssize_t>;

struct Census {
  PyTypeObject* type;
  Counts unseen;  // for each instance, how many of its references have not been found
};

int count_reference(PyObject* target, void* argument) {
  auto& census = *static_cast<Census*>(argument);
  if (!PyType_HasFeature(Py_TYPE(target), Py_TPFLAGS_HEAPTYPE)) return 0;
  if (const auto found = census.unseen.find(target); found != census.unseen.end()) found->second -= 1;
  return 0;
}

// The list of all objects includes tuples that other threads are still filling, so no Python may run while
// it exists.
PyObject* instances(PyObject*, PyObject* type) {
  return entry([&] {
    const Owned gc(PyImport_ImportModule("gc")), found(PyList_New(0)), hidden(PyList_New(0));
    {
      const Owned all = call_method(gc, NAME("get_objects"));
      const Py_ssize_t size = PyList_Size(all);
      Census census{reinterpret_cast<PyTypeObject*>(type), {}};
      for (Py_ssize_t at = 0; at < size; ++at) {
        PyObject* item = PyList_GetItem(all, at);
        if (PyObject_TypeCheck(item, census.type)) census.unseen[item] = Py_REFCNT(item) - 1;
      }
      for (Py_ssize_t at = 0; at < size; ++at) {
        PyObject* item = PyList_GetItem(all, at);
        const auto traverse = reinterpret_cast<traverseproc>(PyType_GetSlot(Py_TYPE(item), Py_tp_traverse));
        if (traverse) traverse(item, count_reference, &census);
      }
      for (const auto& [item, unseen] : census.unseen) check(PyList_Append(unseen > 0 ? hidden : found, item));
    }
    return tuple_of(found, hidden).release();
  });
}

PyMemberDef kept_members[] = {
    {"moved_for", T_PYSSIZET, offsetof(KeptObject, moved_for), READONLY, nullptr},
    {"may_have_array", T_BOOL, offsetof(KeptObject, may_have_array), READONLY, nullptr},
    {},
};
PyType_Slot kept_slots[] = {slot(Py_tp_dealloc, kept_dealloc), {Py_tp_members, kept_members}, {}};
PyMethodDef kept_functions[] = {
    method("kept_bytes", kept_bytes, METH_NOARGS),
    method("kept_growth", kept_growth, METH_NOARGS),
    method("restart_kept_growth", restart_kept_growth, METH_NOARGS),
    method("instances", instances, METH_O),
    {},
};

}  // namespace

Owned make_kept(PyObject* other, PyObject* storage, uint64_t length, PyObject* tensor) {
  const Owned attributes(PyObject_GenericGetDict(storage, nullptr));
  const bool resizable = ordinary_length(storage) || is_true(call(torch().resizable, storage));
  Owned result(PyType_GenericAlloc(kept_type, 0));
  auto* self = reinterpret_cast<KeptObject*>(result.get());
  self->memory = Py_NewRef(other);
  self->earlier = Py_XNewRef(PyDict_GetItem(attributes, NAME("_torchshare_kept")));
  self->may_have_array = !resizable || (self->earlier && reinterpret_cast<KeptObject*>(self->earlier)->may_have_array);
  self->moved_for = reinterpret_cast<Py_ssize_t>(tensor);
  kept_total += self->length = length;
  return result;
}

int add_kept(PyObject* module) {
  kept_type = add_type(module, "torchshare._native.Kept", sizeof(KeptObject), kept_slots);
  return kept_type ? PyModule_AddFunctions(module, kept_functions) : -1;
}

}  // namespace torchshare::python
