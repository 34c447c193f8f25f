// What the binding knows of torch. It does not link to it: torchshare/_compat/tensors.py finds and probes
// all of this, and documents each name.
#pragma once

#include <array>

#include "reference.h"

namespace torchshare::python {

struct Torch {
  PyObject *tensor_type, *forward_ad, *from_dlpack, *swap;
  PyObject *untyped_storage, *data_ptr, *nbytes, *is_shared;
  PyObject *dtype_names, *dlpack_types, *sparse_layouts;
  int64_t keys_at, count_at;  // offsets into torch's C++ objects, or -1 where the probe failed
  std::vector<uint64_t> dense_keys, sparse_keys;
};

const Torch& torch();

enum class Plain { No, Dense, Sparse };

// Whether `tensor` is an exact Tensor on the CPU that is nothing but its data.
Plain plainness(PyObject* tensor);
// Whether nothing uses the storage but `tensor` and the tensor that it is a view of. False in doubt.
bool is_only_user(PyObject* tensor, PyObject* storage);

// How DLPack describes a tensor's elements and their places.
struct Form {
  static constexpr int kMostDimensions = 8;
  uint8_t code, bits;
  int32_t dimensions;
  std::array<int64_t, kMostDimensions> sizes, strides;
};

// A tensor at the start of the block, with a new storage that holds the block until torch frees it.
Owned tensor_over(HoldObject* block, const Form& form);

}  // namespace torchshare::python
