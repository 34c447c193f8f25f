// Compares torchshare's own declarations with NVIDIA's cuda.h and with DLPack's header. It passes by
// compiling.
#include <ATen/dlpack.h>
#include <cuda.h>

#include <string_view>
#include <type_traits>

#include "cuda/dlpack.h"

using namespace torchshare::cuda;

// The type of ours that stands for one of the driver's.
template <class T>
struct Ours {
  using type = std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T>;
};
template <class T>
using ours = typename Ours<T>::type;
template <class T>
struct Ours<T*> {
  using type = ours<T>*;
};
template <class T>
struct Ours<const T> {
  using type = const ours<T>;
};
template <class R, class... P>
struct Ours<R(P...)> {
  using type = ours<R>(ours<P>...);
};
template <>
struct Ours<void> {
  using type = void;
};
template <>
struct Ours<CUcontext> {
  using type = Context;
};
template <>
struct Ours<CUuuid> {
  using type = Uuid;
};
template <>
struct Ours<CUmemAllocationProp> {
  using type = Properties;
};
template <>
struct Ours<CUmemAccessDesc> {
  using type = Access;
};

// cuda.h turns a name into its versioned symbol with a macro.
#define SPELLING(symbol) #symbol
#define CHECK_CALL(member, call, suffix, parameters)                      \
  static_assert(std::string_view(#call suffix) == SPELLING(call), #call); \
  static_assert(std::is_same_v<ours<decltype(call)>, Result parameters>, #call);
TORCHSHARE_CUDA_CALLS(CHECK_CALL)

#define CHECK_FIELD(Our, our, Their, their)                    \
  static_assert(sizeof(Our) == sizeof(Their));                 \
  static_assert(offsetof(Our, our) == offsetof(Their, their)); \
  static_assert(sizeof(Our{}.our) == sizeof(Their{}.their))

static_assert(sizeof(Uuid) == sizeof(CUuuid));
CHECK_FIELD(Location, type, CUmemLocation, type);
CHECK_FIELD(Location, id, CUmemLocation, id);
CHECK_FIELD(Properties, type, CUmemAllocationProp, type);
CHECK_FIELD(Properties, handle_types, CUmemAllocationProp, requestedHandleTypes);
CHECK_FIELD(Properties, location, CUmemAllocationProp, location);
CHECK_FIELD(Properties, windows_metadata, CUmemAllocationProp, win32HandleMetaData);
CHECK_FIELD(Properties, flags, CUmemAllocationProp, allocFlags);
CHECK_FIELD(Access, location, CUmemAccessDesc, location);
CHECK_FIELD(Access, flags, CUmemAccessDesc, flags);

static_assert(kSuccess == CUDA_SUCCESS);
static_assert(kNotInitialized == CUDA_ERROR_NOT_INITIALIZED);
static_assert(kDeinitialized == CUDA_ERROR_DEINITIALIZED);
static_assert(kInvalidDevice == CUDA_ERROR_INVALID_DEVICE);
static_assert(kPeerAccessUnsupported == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
static_assert(kTooManyPeers == CUDA_ERROR_TOO_MANY_PEERS);
static_assert(kNotSupported == CUDA_ERROR_NOT_SUPPORTED);
static_assert(kAttributeVirtualMemory == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
static_assert(kAttributeDescriptorExport == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
static_assert(kAllocationPinned == CU_MEM_ALLOCATION_TYPE_PINNED);
static_assert(kHandleDescriptor == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
static_assert(kLocationDevice == CU_MEM_LOCATION_TYPE_DEVICE);
static_assert(kAccessReadWrite == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
static_assert(kGranularityMinimum == CU_MEM_ALLOC_GRANULARITY_MINIMUM);

CHECK_FIELD(ManagedTensor, data, DLManagedTensor, dl_tensor.data);
CHECK_FIELD(ManagedTensor, device_type, DLManagedTensor, dl_tensor.device.device_type);
CHECK_FIELD(ManagedTensor, device_id, DLManagedTensor, dl_tensor.device.device_id);
CHECK_FIELD(ManagedTensor, dimensions, DLManagedTensor, dl_tensor.ndim);
CHECK_FIELD(ManagedTensor, type_code, DLManagedTensor, dl_tensor.dtype.code);
CHECK_FIELD(ManagedTensor, bits, DLManagedTensor, dl_tensor.dtype.bits);
CHECK_FIELD(ManagedTensor, lanes, DLManagedTensor, dl_tensor.dtype.lanes);
CHECK_FIELD(ManagedTensor, shape, DLManagedTensor, dl_tensor.shape);
CHECK_FIELD(ManagedTensor, strides, DLManagedTensor, dl_tensor.strides);
CHECK_FIELD(ManagedTensor, byte_offset, DLManagedTensor, dl_tensor.byte_offset);
CHECK_FIELD(ManagedTensor, owner, DLManagedTensor, manager_ctx);
CHECK_FIELD(ManagedTensor, deleter, DLManagedTensor, deleter);
static_assert(kDlpackCuda == kDLCUDA);
static_assert(kDlpackUnsigned == kDLUInt);
