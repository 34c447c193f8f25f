// `_native.cuda`. torchshare/cuda/_driver.py has its types.
#define PY_SSIZE_T_CLEAN
#include "module.h"

#include <algorithm>
#include <optional>

#include "../cuda/dlpack.h"

namespace torchshare::python {
namespace {

using cuda::Allocation;
using Pointer = Allocation::Pointer;

constexpr const char* kAllocation = "torchshare.allocation";
constexpr const char* kUnusedDlpack = "dltensor";  // the consumer renames a capsule that it takes over

// Runs `work` without the GIL, since any driver call may wait. Returns false with an exception set.
// No destructor takes the GIL back, for the reason given at without_gil() in objects.h.
template <class Work>
bool attempt(Work work) {
  std::optional<std::string> failure;
  PyThreadState* thread = PyEval_SaveThread();
  try {
    work();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  PyEval_RestoreThread(thread);
  if (failure) raise("TorchShareError", failure->c_str());
  return !failure;
}

int to_id(PyObject* object, void* id) {
  char* bytes = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(object, &bytes, &size) < 0) return 0;
  if (size != sizeof(cuda::Id)) return PyErr_SetString(PyExc_ValueError, "an id has 16 bytes"), 0;
  std::copy_n(bytes, size, static_cast<cuda::Id*>(id)->begin());
  return 1;
}

Pointer* held_by(PyObject* capsule) {
  return static_cast<Pointer*>(PyCapsule_GetPointer(capsule, kAllocation));
}

void drop_allocation(PyObject* capsule) { delete held_by(capsule); }

// (capsule, id, device, address, size), or None.
PyObject* describe(const Pointer& allocation) {
  if (!allocation) return Py_NewRef(Py_None);
  std::unique_ptr<Pointer> held(new (std::nothrow) Pointer(allocation));
  if (!held) return PyErr_NoMemory();
  PyObject* capsule = PyCapsule_New(held.get(), kAllocation, drop_allocation);
  if (!capsule) return nullptr;
  held.release();
  return Py_BuildValue("Ny#iKn", capsule, allocation->id().data(), Py_ssize_t{sizeof(cuda::Id)},
                       allocation->device(), allocation->address(),
                       static_cast<Py_ssize_t>(allocation->size()));
}

PyObject* forked(PyObject*, PyObject*) { return PyBool_FromLong(cuda::forked()); }

PyObject* devices(PyObject*, PyObject*) {
  const std::vector<cuda::Device>* all = nullptr;
  if (!attempt([&] { all = &cuda::devices(); })) return nullptr;
  PyObject* result = PyList_New(all->size());
  for (std::size_t ordinal = 0; result && ordinal < all->size(); ++ordinal) {
    const cuda::Device& device = (*all)[ordinal];
    PyObject* item = Py_BuildValue("y#N", device.uuid.data(), Py_ssize_t{sizeof(cuda::Uuid)},
                                   PyBool_FromLong(device.supported));
    if (!item || PyList_SetItem(result, ordinal, item) < 0) Py_CLEAR(result);
  }
  return result;
}

PyObject* synchronize(PyObject*, PyObject* arguments) {
  int device = 0;
  if (!PyArg_ParseTuple(arguments, "i", &device) || !attempt([&] { cuda::synchronize(device); }))
    return nullptr;
  return Py_NewRef(Py_None);
}

PyObject* wait_for_releases(PyObject*, PyObject*) {
  return attempt(cuda::wait_for_releases) ? Py_NewRef(Py_None) : nullptr;
}

PyObject* create(PyObject*, PyObject* arguments) {
  cuda::Id id;
  int device = 0;
  Py_ssize_t size = 0;
  Pointer allocation;
  if (!PyArg_ParseTuple(arguments, "O&in", to_id, &id, &device, &size)) return nullptr;
  return attempt([&] { allocation = Allocation::create(id, device, size); }) ? describe(allocation) : nullptr;
}

PyObject* attach(PyObject*, PyObject* arguments) {
  cuda::Id id;
  int device = 0, descriptor = -1;
  Py_ssize_t size = 0;
  Pointer allocation;
  if (!PyArg_ParseTuple(arguments, "O&ini", to_id, &id, &device, &size, &descriptor)) return nullptr;
  if (!attempt([&] { allocation = Allocation::import(id, device, size, descriptor); })) return nullptr;
  return describe(allocation);
}

PyObject* find(PyObject*, PyObject* argument) {
  cuda::Id id;
  return to_id(argument, &id) ? describe(Allocation::find(id)) : nullptr;
}

PyObject* containing(PyObject*, PyObject* argument) {
  cuda::Address address = PyLong_AsUnsignedLongLong(argument);
  return PyErr_Occurred() ? nullptr : describe(Allocation::containing(address));
}

PyObject* descriptor(PyObject*, PyObject* capsule) {
  Pointer* held = held_by(capsule);
  int result = -1;
  return held && attempt([&] { result = (*held)->descriptor(); }) ? PyLong_FromLong(result) : nullptr;
}

void drop_unused_dlpack(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, kUnusedDlpack)) return;
  auto* tensor = static_cast<cuda::ManagedTensor*>(PyCapsule_GetPointer(capsule, kUnusedDlpack));
  tensor->deleter(tensor);
}

PyObject* dlpack(PyObject*, PyObject* arguments) {
  PyObject* capsule = nullptr;
  Py_ssize_t offset = 0, size = 0;
  if (!PyArg_ParseTuple(arguments, "Onn", &capsule, &offset, &size)) return nullptr;
  Pointer* held = held_by(capsule);
  cuda::ManagedTensor* tensor = nullptr;
  if (!held || !attempt([&] { tensor = cuda::to_dlpack(*held, offset, size); })) return nullptr;
  PyObject* result = PyCapsule_New(tensor, kUnusedDlpack, drop_unused_dlpack);
  if (!result) tensor->deleter(tensor);
  return result;
}

PyMethodDef methods[] = {
    {"forked", forked, METH_NOARGS, nullptr},
    {"devices", devices, METH_NOARGS, nullptr},
    {"synchronize", synchronize, METH_VARARGS, nullptr},
    {"wait_for_releases", wait_for_releases, METH_NOARGS, nullptr},
    {"create", create, METH_VARARGS, nullptr},
    {"attach", attach, METH_VARARGS, nullptr},
    {"find", find, METH_O, nullptr},
    {"containing", containing, METH_O, nullptr},
    {"descriptor", descriptor, METH_O, nullptr},
    {"dlpack", dlpack, METH_VARARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

int add_cuda(PyObject* module) {
  PyObject* cuda = PyModule_New("torchshare._native.cuda");
  if (!cuda) return -1;
  int result = PyModule_AddFunctions(cuda, methods) < 0 ? -1 : PyModule_AddObjectRef(module, "cuda", cuda);
  Py_DECREF(cuda);
  return result;
}

}  // namespace torchshare::python
