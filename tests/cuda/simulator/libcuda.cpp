// A CUDA driver for tests. Device memory is a memfd, so bytes really cross processes, and the kernel frees
// it with its last mapping, handle and descriptor, as the driver does.
//
// It enforces what cuda.h demands, and refuses what cuda.h does not promise. Work on a stream stays pending
// until the context is synchronized, and other threads can call the driver while one waits for it. A call
// that breaks a rule also counts as a misuse, so a caller cannot hide it by ignoring the result.
//
// cuInit reads the machine from the environment:
//   SIMULATED_GPUS        a letter for each GPU (default "ss"): s for full support, v for no virtual memory
//                         management, d for no descriptor export
//   CUDA_VISIBLE_DEVICES  which of them are seen, in order
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <string>
#include <vector>

struct Work {
  std::function<void()> run;
  CUdeviceptr target = 0;  // where it writes, if it does
};

struct CUctx_st {
  int device;
  int retained;
  std::deque<Work> pending;
  size_t finished = 0;  // how much work has left `pending`
};

struct CUstream_st {
  CUcontext context;
};

namespace {

constexpr size_t kGranularity = 2 << 20;
constexpr size_t kCapacity = size_t{4} << 30;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct Gpu {
  int physical;
  char kind;
  CUctx_st context;
};

struct Memory {
  int file;
  size_t size;
  int device;
  bool exportable;
};

struct Mapping {
  size_t size;
  int device;
  std::set<int> accessible_from;
};

struct State {
  std::mutex mutex;
  std::mutex running[8];  // for each device, held while its work runs; taken before `mutex`
  pid_t started_in = 0;
  bool shut_down = false;
  std::vector<Gpu> gpus;
  std::map<CUmemGenericAllocationHandle, Memory> handles;
  CUmemGenericAllocationHandle next_handle = 0;
  std::map<CUdeviceptr, size_t> reservations;
  std::map<CUdeviceptr, Mapping> mappings;
  std::string trace, misuses;
  int calls_until_failure = -1;
  CUresult failure = CUDA_SUCCESS;
  std::function<void()> after_shutdown;
};

State& state = *new State;
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); }, [] { state.mutex.unlock(); });
thread_local CUcontext stack[16];
thread_local int depth = 0;

CUresult misuse(const char* call, const char* what, CUresult result) {
  state.misuses += std::string(call) + ": " + what + "\n";
  std::fprintf(stderr, "simulated driver: misuse of %s: %s\n", call, what);
  return result;
}

CUresult admit(const char* call, bool needs_init) {
  state.trace += std::string(call) + " ";
  if (state.shut_down) return misuse(call, "the driver has shut down", CUDA_ERROR_DEINITIALIZED);
  if (state.started_in ? state.started_in != getpid() : needs_init) return CUDA_ERROR_NOT_INITIALIZED;
  if (state.calls_until_failure >= 0 && state.calls_until_failure-- == 0) return state.failure;
  return CUDA_SUCCESS;
}

#define ENTER_IF(needs_init)          \
  std::unique_lock lock(state.mutex); \
  if (CUresult refusal = admit(__func__, needs_init)) return refusal
#define ENTER() ENTER_IF(true)
#define REQUIRE(condition) \
  if (!(condition)) return misuse(__func__, #condition, CUDA_ERROR_INVALID_VALUE)
#define ENTER_CONTEXT() \
  ENTER();              \
  if (depth == 0) return misuse(__func__, "no current context", CUDA_ERROR_INVALID_CONTEXT)

CUcontext current() { return stack[depth - 1]; }
void* host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }
bool is_device(int device) { return device >= 0 && device < static_cast<int>(state.gpus.size()); }
bool is_device(CUmemLocation location) {
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE && is_device(location.id);
}
std::string file_name(int device) { return "simulated-gpu-" + std::to_string(state.gpus[device].physical); }

bool is_valid(const CUmemAllocationProp& properties) {
  static const decltype(properties.allocFlags) no_flags{};
  return properties.type == CU_MEM_ALLOCATION_TYPE_PINNED && is_device(properties.location) &&
         !properties.win32HandleMetaData && !std::memcmp(&properties.allocFlags, &no_flags, sizeof no_flags);
}

bool is_reserved(CUdeviceptr address, size_t size) {
  auto range = state.reservations.upper_bound(address);
  if (range == state.reservations.begin()) return false;
  --range;
  return address + size <= range->first + range->second;
}

// The last mapping that overlaps a range.
auto overlap(CUdeviceptr address, size_t size) {
  auto mapping = state.mappings.lower_bound(address + size);
  if (mapping == state.mappings.begin()) return state.mappings.end();
  --mapping;
  return mapping->first + mapping->second.size > address ? mapping : state.mappings.end();
}

bool is_unmapped(CUdeviceptr address, size_t size) { return overlap(address, size) == state.mappings.end(); }

bool is_whole_mapping(CUdeviceptr address, size_t size) {
  return state.mappings.count(address) && state.mappings[address].size == size;
}

bool is_accessible(CUdeviceptr address, size_t size, int device) {
  auto mapping = overlap(address, size);
  return mapping != state.mappings.end() && mapping->first <= address &&
         address + size <= mapping->first + mapping->second.size &&
         mapping->second.accessible_from.count(device);
}

bool is_idle(CUdeviceptr address, size_t size) {
  auto writes_there = [=](const Work& work) { return work.target - address < size; };
  return std::none_of(state.gpus.begin(), state.gpus.end(), [=](const Gpu& gpu) {
    return std::any_of(gpu.context.pending.begin(), gpu.context.pending.end(), writes_there);
  });
}

size_t free_bytes(int device) {
  size_t free = kCapacity;
  for (const auto& [handle, memory] : state.handles)
    free -= memory.device == device ? std::min(free, memory.size) : 0;
  return free;
}

std::string variable(const char* name, const std::string& otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

void find_gpus() {
  std::string kinds = variable("SIMULATED_GPUS", "ss"), all, item;
  for (size_t physical = 0; physical < kinds.size(); ++physical) all += std::to_string(physical) + ",";
  std::istringstream visible(variable("CUDA_VISIBLE_DEVICES", all));
  while (std::getline(visible, item, ',')) {
    size_t physical = std::atoi(item.c_str());
    if (physical >= kinds.size()) break;
    state.gpus.push_back(
        {static_cast<int>(physical), kinds[physical], {static_cast<int>(state.gpus.size()), 0, {}}});
  }
}

void shut_down() {
  if (state.started_in != getpid()) return;
  state.shut_down = true;
  if (state.after_shutdown) state.after_shutdown();
  if (state.handles.size() + state.mappings.size() + state.reservations.size() == 0) return;
  std::fprintf(stderr, "simulated driver: leaked %zu handles, %zu mappings and %zu reservations\n",
               state.handles.size(), state.mappings.size(), state.reservations.size());
}

CUmemGenericAllocationHandle add_handle(const Memory& memory) {
  state.handles[state.next_handle] = memory;
  return state.next_handle++;  // from zero: cuda.h does not reserve a null handle
}

}  // namespace

// What tests steer and inspect.
extern "C" {

const char* simulatorTrace() { return state.trace.c_str(); }
const char* simulatorMisuses() { return state.misuses.c_str(); }
int simulatorHandles() { return state.handles.size(); }
int simulatorMappings() { return state.mappings.size(); }
int simulatorReservations() { return state.reservations.size(); }
int simulatorContextDepth() { return depth; }

int simulatorAccessible(CUdeviceptr address, int device) {
  std::lock_guard lock(state.mutex);
  return is_accessible(address, 1, device);
}

void simulatorForget() {
  std::lock_guard lock(state.mutex);
  state.trace.clear();
  state.misuses.clear();
}

// Lets `successes` calls pass, and fails the next one.
void simulatorFail(int successes, CUresult result) {
  state.calls_until_failure = successes;
  state.failure = result;
}

void simulatorAfterShutdown(void (*function)(void*), void* argument) {
  state.after_shutdown = [=] { function(argument); };
}

}  // extern "C"

// Devices and contexts.

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAME(code) \
  {                \
    code, #code    \
  }
  static const std::map<CUresult, const char*> names = {
      NAME(CUDA_ERROR_INVALID_VALUE), NAME(CUDA_ERROR_OUT_OF_MEMORY),  NAME(CUDA_ERROR_NOT_INITIALIZED),
      NAME(CUDA_ERROR_NO_DEVICE),     NAME(CUDA_ERROR_INVALID_DEVICE), NAME(CUDA_ERROR_NOT_SUPPORTED),
      NAME(CUDA_ERROR_UNKNOWN)};
  *name = names.count(error) ? names.at(error) : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned flags) {
  ENTER_IF(false);
  REQUIRE(flags == 0);
  if (state.started_in) return CUDA_SUCCESS;
  find_gpus();
  if (state.gpus.empty()) return CUDA_ERROR_NO_DEVICE;
  state.started_in = getpid();
  std::atexit(shut_down);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  ENTER();
  *count = state.gpus.size();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER();
  REQUIRE(is_device(ordinal));
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  ENTER();
  REQUIRE(is_device(device));
  std::memset(uuid->bytes, 0xa0 + state.gpus[device].physical, sizeof uuid->bytes);
  uuid->bytes[1] = 0;  // a UUID is not a C string
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ENTER();
  REQUIRE(is_device(device));
  bool asks_for_vmm = attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
  REQUIRE(asks_for_vmm || attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
  *value = state.gpus[device].kind != (asks_for_vmm ? 'v' : 'd');
  return CUDA_SUCCESS;
}

// GPUs are linked in pairs: 0 with 1, 2 with 3.
CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  ENTER();
  REQUIRE(is_device(device) && is_device(peer));
  *can = (state.gpus[device].physical ^ state.gpus[peer].physical) == 1;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER();
  REQUIRE(is_device(device));
  *context = &state.gpus[device].context;
  ++(*context)->retained;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER();
  REQUIRE(context && context->retained && depth < static_cast<int>(std::size(stack)));
  stack[depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER_CONTEXT();
  *context = stack[--depth];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  ENTER_CONTEXT();
  *device = current()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  ENTER_CONTEXT();
  CUcontext context = current();
  size_t needed = context->finished + context->pending.size();
  if (context->pending.empty()) return CUDA_SUCCESS;
  lock.unlock();
  std::lock_guard running(state.running[context->device]);
  for (lock.lock(); context->finished < needed; ++context->finished) {
    Work work = context->pending.front();
    lock.unlock();
    work.run();
    lock.lock();
    context->pending.pop_front();
  }
  return CUDA_SUCCESS;
}

// Virtual memory management.

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags option) {
  ENTER_CONTEXT();
  REQUIRE(is_valid(*properties) && option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
  *granularity = kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long flags) {
  ENTER_CONTEXT();
  REQUIRE(is_valid(*properties) && flags == 0);
  REQUIRE(size > 0 && size % kGranularity == 0);
  int device = properties->location.id;
  bool exportable = properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  REQUIRE(exportable || properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE);
  REQUIRE(state.gpus[device].kind == 's' || (state.gpus[device].kind == 'd' && !exportable));
  if (size > free_bytes(device)) return CUDA_ERROR_OUT_OF_MEMORY;
  int file = memfd_create(file_name(device).c_str(), MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, size) < 0) return CUDA_ERROR_OPERATING_SYSTEM;
  *handle = add_handle({file, size, device, exportable});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  ENTER_CONTEXT();
  REQUIRE(state.handles.count(handle));
  close(state.handles[handle].file);
  state.handles.erase(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  ENTER_CONTEXT();
  REQUIRE(size > 0 && size % kGranularity == 0 && hint % kGranularity == 0);
  REQUIRE((alignment & (alignment - 1)) == 0 && flags == 0);
  alignment = std::max(alignment, kGranularity);
  void* padded = mmap(nullptr, size + alignment, PROT_NONE, kAnonymous, -1, 0);
  if (padded == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  size_t before = -reinterpret_cast<CUdeviceptr>(padded) % alignment;
  *address = reinterpret_cast<CUdeviceptr>(padded) + before;
  if (before) munmap(padded, before);
  munmap(host(*address + size), alignment - before);
  state.reservations[*address] = size;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  ENTER_CONTEXT();
  REQUIRE(state.reservations.count(address) && state.reservations[address] == size);
  REQUIRE(is_unmapped(address, size));
  munmap(host(address), size);
  state.reservations.erase(address);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  ENTER_CONTEXT();
  REQUIRE(state.handles.count(handle) && offset == 0 && flags == 0);
  const Memory& memory = state.handles[handle];
  REQUIRE(address % kGranularity == 0 && size % kGranularity == 0 && size > 0 && size <= memory.size);
  REQUIRE(is_reserved(address, size) && is_unmapped(address, size));
  if (mmap(host(address), size, PROT_NONE, MAP_SHARED | MAP_FIXED, memory.file, 0) == MAP_FAILED) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  state.mappings[address] = {size, memory.device, {}};
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  ENTER_CONTEXT();
  REQUIRE(is_whole_mapping(address, size));
  REQUIRE(is_idle(address, size));
  mmap(host(address), size, PROT_NONE, kAnonymous | MAP_FIXED, -1, 0);
  state.mappings.erase(address);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access, size_t count) {
  ENTER_CONTEXT();
  REQUIRE(is_whole_mapping(address, size) && count > 0);
  Mapping& mapping = state.mappings[address];
  for (; count > 0; --count, ++access) {
    REQUIRE(is_device(access->location) && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    const Gpu& gpu = state.gpus[access->location.id];
    REQUIRE(gpu.kind != 'v' && gpu.physical / 2 == state.gpus[mapping.device].physical / 2);
    mapping.accessible_from.insert(access->location.id);
  }
  mprotect(host(address), size, PROT_READ | PROT_WRITE);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  ENTER_CONTEXT();
  REQUIRE(state.handles.count(handle) && flags == 0);
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && state.handles[handle].exportable);
  int descriptor = dup(state.handles[handle].file);  // cuda.h does not promise close-on-exec
  if (descriptor < 0) return CUDA_ERROR_OPERATING_SYSTEM;
  *static_cast<int*>(shareable) = descriptor;
  return CUDA_SUCCESS;
}

// Each import is a new handle, and none can be exported again.
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shareable,
                                        CUmemAllocationHandleType type) {
  ENTER_CONTEXT();
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  int descriptor = static_cast<int>(reinterpret_cast<intptr_t>(shareable));
  struct stat status;
  char target[256] = {};
  REQUIRE(fstat(descriptor, &status) == 0);
  REQUIRE(readlink(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), target, sizeof target - 1) > 0);
  for (int device = 0; is_device(device); ++device) {
    if (!std::strstr(target, file_name(device).c_str())) continue;
    REQUIRE(device == current()->device);
    int file = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (file < 0) return CUDA_ERROR_OPERATING_SYSTEM;
    *handle = add_handle({file, static_cast<size_t>(status.st_size), device, false});
    return CUDA_SUCCESS;
  }
  return misuse(__func__, "not memory of a visible GPU", CUDA_ERROR_INVALID_DEVICE);
}

// Copies and streams, for the selftest. A copy does not wait for a non-blocking stream.

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  ENTER_CONTEXT();
  *free = free_bytes(current()->device);
  *total = kCapacity;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t size) {
  ENTER_CONTEXT();
  REQUIRE(is_accessible(target, size, current()->device));
  std::memcpy(host(target), source, size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t size) {
  ENTER_CONTEXT();
  REQUIRE(is_accessible(source, size, current()->device));
  std::memcpy(target, host(source), size);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  ENTER_CONTEXT();
  REQUIRE(flags == CU_STREAM_NON_BLOCKING);
  *stream = new CUstream_st{current()};
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  ENTER_CONTEXT();
  delete stream;  // its work still runs
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  ENTER_CONTEXT();
  REQUIRE(stream);
  stream->context->pending.push_back({[=] { function(argument); }});
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t size, CUstream stream) {
  ENTER_CONTEXT();
  REQUIRE(stream && is_accessible(target, size, stream->context->device));
  stream->context->pending.push_back({[=] { std::memset(host(target), value, size); }, target});
  return CUDA_SUCCESS;
}
