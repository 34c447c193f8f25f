// A CUDA runtime for tests, on which torch's CUDA build runs its own allocator, IPC and pinning code without a GPU.
//
// It is preloaded in front of NVIDIA's libcudart, and takes its devices from the simulated driver. A function that is
// not defined here reaches NVIDIA's library, which finds no real driver and fails.
//
// It enforces what cuda_runtime_api.h demands:
//   - The host cannot read or write memory from cudaMalloc. Only copies and kernels.py reach it.
//   - Memory that was opened by IPC dies when its exporter frees it or ends.
//   - An IPC handle cannot be opened in the process that made it, nor on another GPU.
//   - Every call fails in a child that was forked after CUDA had started.
//   - Launching a kernel is an error. kernels.py replaces some of torch's operators by their CPU versions.
//
// All work is done when its call returns, so nothing here shows whether streams are ordered correctly.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

extern "C" int simulatorAccessible(CUdeviceptr address, int device);

struct CUevent_st {
  unsigned flags;
};

namespace {

constexpr size_t kCapacity = size_t{4} << 30;

// Device memory is a memory file that is mapped twice: without any access at the address that the program gets, and
// at `bytes` for copies and kernels. Its exporter holds a POSIX lock on the file. The kernel drops that lock when the
// exporter closes the file or ends, and a forked child does not inherit it, so the lock tells whether the memory lives.
struct Memory {
  size_t size;
  int device;
  int file;
  char* bytes;
  bool opened;  // by IPC
};

struct MemoryHandle {
  pid_t exporter;
  int file;
  ino_t inode;
  CUuuid gpu;
};

struct Pinned {
  size_t size;
  bool registered;  // by cudaHostRegister, as opposed to allocated
};

struct State {
  std::mutex mutex;
  bool started = false, forked = false;
  std::vector<CUuuid> gpus;
  std::map<const char*, Memory> memory;
  std::map<const char*, Pinned> pinned;
  std::set<cudaEvent_t> events;
};

State& state = *new State;
thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

[[maybe_unused]] const int fork_handlers = pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); },
                                                          [] {
                                                            state.forked = state.started;
                                                            state.mutex.unlock();
                                                          });

cudaError_t start() {
  if (state.forked) return cudaErrorInitializationError;
  if (state.started) return cudaSuccess;
  if (CUresult result = cuInit(0))
    return result == CUDA_ERROR_NO_DEVICE ? cudaErrorNoDevice : cudaErrorInitializationError;
  int count = 0;
  cuDeviceGetCount(&count);
  state.gpus.resize(count);
  for (int device = 0; device < count; ++device) cuDeviceGetUuid(&state.gpus[device], device);
  state.started = true;
  return cudaSuccess;
}

#define REQUIRE(condition, error) \
  if (!(condition)) return last_error = (error)
#define ENTER()                       \
  std::unique_lock lock(state.mutex); \
  if (cudaError_t refusal = start()) return last_error = refusal

bool is_device(int device) { return device >= 0 && device < static_cast<int>(state.gpus.size()); }

// The entry of `ranges` that has all of the given bytes, or null.
template <class Ranges>
typename Ranges::value_type* holding(Ranges& ranges, const void* pointer, size_t size) {
  const char* first = static_cast<const char*>(pointer);
  auto range = ranges.upper_bound(first);
  if (range == ranges.begin()) return nullptr;
  --range;
  return first + size <= range->first + range->second.size ? &*range : nullptr;
}

bool exporter_holds(int file) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  return fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

// The device that has the memory at `pointer`, or -1.
int device_of(const void* pointer) {
  if (auto* range = holding(state.memory, pointer, 1)) return range->second.device;
  for (int device = 0; is_device(device); ++device) {
    if (simulatorAccessible(reinterpret_cast<CUdeviceptr>(pointer), device)) return device;
  }
  return -1;
}

// Where the host finds a range of device memory, or null if a GPU could not reach all of it.
char* device_bytes(const void* pointer, size_t size) {
  const char* first = static_cast<const char*>(pointer);
  if (auto* range = holding(state.memory, first, size)) {
    const Memory& memory = range->second;
    return memory.opened && !exporter_holds(memory.file) ? nullptr : memory.bytes + (first - range->first);
  }
  bool is_drivers = !holding(state.memory, first, 1) && device_of(first) >= 0 && device_of(first + size - 1) >= 0;
  return is_drivers ? const_cast<char*>(first) : nullptr;
}

void* add_memory(int file, size_t size, bool opened) {
  void* address = mmap(nullptr, size, PROT_NONE, MAP_SHARED, file, 0);
  void* bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  state.memory[static_cast<char*>(address)] = {size, current_device, file, static_cast<char*>(bytes), opened};
  return address;
}

cudaError_t remove_memory(void* pointer, bool opened) {
  ENTER();
  auto range = state.memory.find(static_cast<char*>(pointer));
  REQUIRE(range != state.memory.end() && range->second.opened == opened, cudaErrorInvalidValue);
  munmap(pointer, range->second.size);
  munmap(range->second.bytes, range->second.size);
  close(range->second.file);
  state.memory.erase(range);
  return cudaSuccess;
}

size_t free_bytes() {
  size_t free = kCapacity;
  for (const auto& [address, memory] : state.memory)
    free -= memory.device == current_device && !memory.opened ? memory.size : 0;
  return free;
}

cudaError_t unpin(void* pointer, bool registered) {
  ENTER();
  auto range = state.pinned.find(static_cast<char*>(pointer));
  REQUIRE(range != state.pinned.end() && range->second.registered == registered,
          registered ? cudaErrorHostMemoryNotRegistered : cudaErrorInvalidValue);
  if (!registered) munmap(pointer, range->second.size);
  state.pinned.erase(range);
  return cudaSuccess;
}

cudaError_t check_event(cudaEvent_t event) {
  ENTER();
  REQUIRE(state.events.count(event), cudaErrorInvalidResourceHandle);
  return cudaSuccess;
}

cudaError_t check_started() {
  ENTER();
  return cudaSuccess;
}

}  // namespace

// For kernels.py.
extern "C" void* standInBytes(const void* pointer, size_t size) {
  std::lock_guard lock(state.mutex);
  return start() == cudaSuccess ? device_bytes(pointer, size) : nullptr;
}

// Errors and kernels.

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// The code that nvcc makes of a launch calls this first, and skips the launch if it fails.
extern "C" unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void*) {
  return last_error = cudaErrorNoKernelImageForDevice;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return last_error = cudaErrorNoKernelImageForDevice;
}

// Devices.

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  ENTER();
  *count = state.gpus.size();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  ENTER();
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  ENTER();
  REQUIRE(is_device(device), cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  ENTER();
  REQUIRE(is_device(device), cudaErrorInvalidDevice);
  *properties = {};
  std::strcpy(properties->name, "Stand-in (no GPU)");
  properties->uuid = state.gpus[device];
  properties->totalGlobalMem = kCapacity;
  properties->major = 9;
  properties->warpSize = 32;
  properties->multiProcessorCount = 1;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  for (int& size : properties->maxGridSize) size = 65535;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  ENTER();
  REQUIRE(is_device(device) && is_device(peer), cudaErrorInvalidDevice);
  *can = 0;
  return cudaSuccess;
}

// This also runs the work that a test has queued through the driver.
cudaError_t cudaDeviceSynchronize() {
  if (cudaError_t refusal = check_started()) return refusal;
  CUcontext context;
  REQUIRE(!cuDevicePrimaryCtxRetain(&context, current_device) && !cuCtxPushCurrent(context), cudaErrorUnknown);
  CUresult result = cuCtxSynchronize();
  REQUIRE(!cuCtxPopCurrent(&context) && !result, cudaErrorUnknown);
  return cudaSuccess;
}

// Device memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  ENTER();
  *free = free_bytes();
  *total = kCapacity;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  ENTER();
  REQUIRE(size > 0, cudaErrorInvalidValue);
  REQUIRE(size <= free_bytes(), cudaErrorMemoryAllocation);
  int file = memfd_create("stand-in-gpu", MFD_CLOEXEC);
  REQUIRE(file >= 0 && ftruncate(file, size) == 0, cudaErrorOperatingSystem);
  *pointer = add_memory(file, size, false);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) { return pointer ? remove_memory(pointer, false) : check_started(); }

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  ENTER();
  if (size == 0) return cudaSuccess;
  bool to_device = device_of(target) >= 0, from_device = device_of(source) >= 0;
  cudaMemcpyKind actual = from_device ? (to_device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost)
                                      : (to_device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost);
  REQUIRE(kind == actual || kind == cudaMemcpyDefault, cudaErrorInvalidValue);
  if (to_device) target = device_bytes(target, size);
  if (from_device) source = device_bytes(source, size);
  REQUIRE(target && source, cudaErrorIllegalAddress);
  std::memmove(target, source, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpy(target, source, size, kind);
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t size, cudaStream_t) {
  return cudaMemcpy(target, source, size, cudaMemcpyDeviceToDevice);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t) {
  ENTER();
  if (size == 0) return cudaSuccess;
  char* bytes = device_bytes(target, size);
  REQUIRE(bytes, cudaErrorIllegalAddress);
  std::memset(bytes, value, size);
  return cudaSuccess;
}

// Pinned memory.

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  ENTER();
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(*pointer != MAP_FAILED, cudaErrorMemoryAllocation);
  state.pinned[static_cast<char*>(*pointer)] = {size, false};
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  ENTER();
  REQUIRE(size > 0 && device_of(pointer) < 0, cudaErrorInvalidValue);
  const char* first = static_cast<char*>(pointer);
  bool has_a_start = state.pinned.lower_bound(first) != state.pinned.lower_bound(first + size);
  REQUIRE(!has_a_start && !holding(state.pinned, first, 1), cudaErrorHostMemoryAlreadyRegistered);
  state.pinned[first] = {size, true};
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return unpin(pointer, false); }
cudaError_t cudaHostUnregister(void* pointer) { return unpin(pointer, true); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  ENTER();
  *attributes = {};
  attributes->device = device_of(pointer);
  attributes->type = attributes->device >= 0             ? cudaMemoryTypeDevice
                     : holding(state.pinned, pointer, 1) ? cudaMemoryTypeHost
                                                         : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

// Streams and events.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return check_started();
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  ENTER();
  *stream = reinterpret_cast<cudaStream_t>(new std::uint64_t);  // torch never destroys one
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return check_started();
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return check_started(); }
cudaError_t cudaStreamQuery(cudaStream_t) { return check_started(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return check_started(); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  ENTER();
  REQUIRE(!(flags & cudaEventInterprocess) || (flags & cudaEventDisableTiming), cudaErrorInvalidValue);
  state.events.insert(*event = new CUevent_st{flags});
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  ENTER();
  REQUIRE(state.events.erase(event), cudaErrorInvalidResourceHandle);
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) { return check_event(event); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t, unsigned) { return check_event(event); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return check_event(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return check_event(event); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t event, unsigned) { return check_event(event); }

// IPC.

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  ENTER();
  REQUIRE(state.events.count(event) && (event->flags & cudaEventInterprocess), cudaErrorInvalidResourceHandle);
  static const pid_t exporter = getpid();  // no forked child gets this far
  *handle = {};
  std::memcpy(handle, &exporter, sizeof exporter);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t handle) {
  ENTER();
  pid_t exporter;
  std::memcpy(&exporter, &handle, sizeof exporter);
  REQUIRE(exporter != getpid(), cudaErrorDeviceUninitialized);
  REQUIRE(kill(exporter, 0) == 0, cudaErrorInvalidResourceHandle);
  state.events.insert(*event = new CUevent_st{cudaEventDisableTiming});
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  ENTER();
  auto range = state.memory.find(static_cast<char*>(pointer));
  REQUIRE(range != state.memory.end() && !range->second.opened, cudaErrorInvalidValue);
  const Memory& memory = range->second;
  struct flock alive = {};
  alive.l_type = F_WRLCK;
  struct stat status;
  REQUIRE(fcntl(memory.file, F_SETLK, &alive) == 0 && fstat(memory.file, &status) == 0, cudaErrorOperatingSystem);
  MemoryHandle fields{getpid(), memory.file, status.st_ino, state.gpus[memory.device]};
  *handle = {};
  std::memcpy(handle, &fields, sizeof fields);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned flags) {
  ENTER();
  MemoryHandle fields;
  std::memcpy(&fields, &handle, sizeof fields);
  REQUIRE(flags == cudaIpcMemLazyEnablePeerAccess, cudaErrorInvalidValue);
  REQUIRE(fields.exporter != getpid(), cudaErrorDeviceUninitialized);
  REQUIRE(!std::memcmp(&fields.gpu, &state.gpus[current_device], sizeof fields.gpu), cudaErrorPeerAccessUnsupported);
  std::string path = "/proc/" + std::to_string(fields.exporter) + "/fd/" + std::to_string(fields.file);
  struct stat status;
  REQUIRE(stat(path.c_str(), &status) == 0 && status.st_ino == fields.inode, cudaErrorInvalidResourceHandle);
  int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  REQUIRE(file >= 0, cudaErrorOperatingSystem);
  *pointer = add_memory(file, status.st_size, true);
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* pointer) { return remove_memory(pointer, true); }
