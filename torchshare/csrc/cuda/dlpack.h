// A range of an allocation as a DLPack tensor of bytes, which is how torch takes over foreign memory.
#pragma once

#include <cstdint>
#include <utility>

#include "allocation.h"

namespace torchshare::cuda {

// The layout of DLPack's DLManagedTensor. tests/cuda/simulator/check_api.cpp compares the two.
struct ManagedTensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t dimensions;
  std::uint8_t type_code;
  std::uint8_t bits;
  std::uint16_t lanes;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
  void* owner;
  void (*deleter)(ManagedTensor*);
};

constexpr std::int32_t kDlpackCuda = 2;
constexpr std::uint8_t kDlpackUnsigned = 1;

// The result holds the allocation until its deleter is called, which any thread may do.
inline ManagedTensor* to_dlpack(Allocation::Pointer allocation, std::size_t offset, std::size_t size) {
  if (offset > allocation->size() || size > allocation->size() - offset) {
    throw Error("the range lies outside its GPU allocation");
  }
  struct Owner {
    Allocation::Pointer allocation;
    std::int64_t size;
    std::int64_t stride;
    ManagedTensor tensor;
  };
  auto* owner = new Owner{std::move(allocation), static_cast<std::int64_t>(size), 1, {}};
  ManagedTensor& tensor = owner->tensor;
  tensor.data = reinterpret_cast<void*>(owner->allocation->address() + offset);
  tensor.device_type = kDlpackCuda;
  tensor.device_id = owner->allocation->device();
  tensor.dimensions = 1;
  tensor.type_code = kDlpackUnsigned;
  tensor.bits = 8;
  tensor.lanes = 1;
  tensor.shape = &owner->size;
  tensor.strides = &owner->stride;
  tensor.owner = owner;
  tensor.deleter = [](ManagedTensor* self) { delete static_cast<Owner*>(self->owner); };
  return &tensor;
}

}  // namespace torchshare::cuda
