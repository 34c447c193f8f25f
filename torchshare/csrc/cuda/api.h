// The part of the CUDA driver's interface that torchshare uses, declared here so that building needs no
// toolkit. tests/cuda/simulator/check_api.cpp compares every line with NVIDIA's cuda.h.
#pragma once

#include <array>
#include <cstddef>

namespace torchshare::cuda {

using Result = int;
using Context = void*;
using Address = unsigned long long;
using Handle = unsigned long long;
using Flags = unsigned long long;
using Uuid = std::array<char, 16>;

constexpr Result kSuccess = 0;
constexpr Result kNotInitialized = 3;
constexpr Result kDeinitialized = 4;
constexpr Result kInvalidDevice = 101;
constexpr Result kPeerAccessUnsupported = 217;
constexpr Result kTooManyPeers = 711;
constexpr Result kNotSupported = 801;

constexpr int kAttributeVirtualMemory = 102;
constexpr int kAttributeDescriptorExport = 103;
constexpr int kAllocationPinned = 1;
constexpr int kHandleDescriptor = 1;
constexpr int kLocationDevice = 1;
constexpr int kAccessReadWrite = 3;
constexpr int kGranularityMinimum = 0;

struct Location {
  int type;
  int id;
};

struct Properties {
  int type;
  int handle_types;
  Location location;
  void* windows_metadata;
  unsigned char flags[8];
};

struct Access {
  Location location;
  int flags;
};

// X(our name, the driver's name, the suffix of its symbol, parameters)
#define TORCHSHARE_CUDA_CALLS(X)                                                            \
  X(init, cuInit, "", (unsigned))                                                           \
  X(error_name, cuGetErrorName, "", (Result, const char**))                                 \
  X(device_count, cuDeviceGetCount, "", (int*))                                             \
  X(device, cuDeviceGet, "", (int*, int))                                                   \
  X(uuid, cuDeviceGetUuid, "_v2", (Uuid*, int))                                             \
  X(attribute, cuDeviceGetAttribute, "", (int*, int, int))                                  \
  X(can_access_peer, cuDeviceCanAccessPeer, "", (int*, int, int))                           \
  X(retain_context, cuDevicePrimaryCtxRetain, "", (Context*, int))                          \
  X(push_context, cuCtxPushCurrent, "_v2", (Context))                                       \
  X(pop_context, cuCtxPopCurrent, "_v2", (Context*))                                        \
  X(synchronize, cuCtxSynchronize, "", ())                                                  \
  X(granularity, cuMemGetAllocationGranularity, "", (std::size_t*, const Properties*, int)) \
  X(create, cuMemCreate, "", (Handle*, std::size_t, const Properties*, Flags))              \
  X(release, cuMemRelease, "", (Handle))                                                    \
  X(reserve, cuMemAddressReserve, "", (Address*, std::size_t, std::size_t, Address, Flags)) \
  X(free_range, cuMemAddressFree, "", (Address, std::size_t))                               \
  X(map, cuMemMap, "", (Address, std::size_t, std::size_t, Handle, Flags))                  \
  X(unmap, cuMemUnmap, "", (Address, std::size_t))                                          \
  X(set_access, cuMemSetAccess, "", (Address, std::size_t, const Access*, std::size_t))     \
  X(export_handle, cuMemExportToShareableHandle, "", (void*, Handle, int, Flags))           \
  X(import_handle, cuMemImportFromShareableHandle, "", (Handle*, void*, int))

}  // namespace torchshare::cuda
