// Torch's storages and the heap's blocks. _heap/storages.py states how they belong together.
#pragma once

#include "torch.h"

namespace torchshare::python {

inline HoldObject* as_hold(PyObject* self) { return reinterpret_cast<HoldObject*>(self); }

// The block of `storage`, which is moved there if need be. `tensor` is a view of it, or None. The result is
// None for a storage that is empty, has no memory or is shared by torch.
Owned block_for(HeapObject* heap, PyObject* storage, PyObject* tensor);

// An owner for `other`, which is about to get the memory of `storage` (kept.cpp). It runs no Python.
Owned make_kept(PyObject* other, PyObject* storage, uint64_t length, PyObject* tensor);

}  // namespace torchshare::python
