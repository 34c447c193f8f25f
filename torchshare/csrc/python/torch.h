// What the binding knows of torch. It does not link to it: torchshare/_compat/tensors.py finds and probes
// all of this, and documents each name.
#pragma once

#include "reference.h"
#include "view.h"

namespace torchshare::python {

struct Torch {
  PyObject *tensor_type, *forward_ad, *from_dlpack, *swap, *revive;
  PyObject *untyped_storage, *data_ptr, *nbytes, *is_shared, *resizable;
  PyObject *dlpack_types, *sparse_layouts;
  int64_t count_at;  // -1 if the probe failed
  std::vector<uint64_t> offsets, dense_keys, sparse_keys;  // empty if the probe failed
};

const Torch& torch();

enum class Plain { No, Dense, Sparse };

// Whether `tensor` is an exact Tensor on the CPU that is nothing but its data.
Plain plainness(PyObject* tensor);
// Whether nothing uses the storage but `tensor` and the tensor that it is a view of. False in doubt.
bool is_only_user(PyObject* tensor, PyObject* storage);
// Reads the form of a strided tensor that is plain, or is a buffer of one. False if a Form cannot hold it.
bool read_form(PyObject* tensor, Form& form);
// Where the storage's memory is. Unlike data_ptr(), it may answer without giving a copy-on-write storage its own copy.
char* address_now(PyObject* storage);

// Nearly every storage that moves is ordinary: torch's default allocator has given it its memory. Such a one is pointed
// to its block directly, which takes a third of the time of making a second storage and exchanging the two.
// This learns what an ordinary storage looks like from one that is, and from one that cannot be resized.
bool learn_ordinary(PyObject* ordinary, PyObject* fixed);
// The length of an ordinary storage, and 0 for any other.
uint64_t ordinary_length(PyObject* storage);
// Gives an ordinary storage the block's memory. The caller must pass its old address to free_ordinary().
void point_to(PyObject* storage, HoldObject* block) noexcept;
void free_ordinary(void* address) noexcept;

// A tensor at the start of the block, with a new storage that holds the block until torch frees it.
Owned tensor_over(HoldObject* block, const Form& form);

}  // namespace torchshare::python
