#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>

namespace torchshare::cuda {
namespace {

constexpr const char* kLibrary = "libcuda.so.1";

// The loaded Driver is never destroyed, because a tensor may be released after the static destructors have run.
std::atomic<const Driver*> loaded{nullptr};
std::atomic<bool> started{false}, in_child{false}, exiting{false};

template <class Signature>
void bind(void* library, const char* symbol, Call<Signature>& call) {
  call.unchecked = reinterpret_cast<Signature*>(dlsym(library, symbol));
  if (!call.unchecked) throw Error(std::string("the NVIDIA driver is too old: it lacks ") + symbol);
}

// Takes no lock, because a forked child could inherit it locked. A race is harmless: each thread loads the same
// functions.
const Driver& load() {
  if (const Driver* known = loaded) return *known;
  void* library = dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL);
  if (!library) throw Error(std::string("the NVIDIA driver cannot be loaded (") + dlerror() + ")");
  auto fresh = std::make_unique<Driver>();
#define TORCHSHARE_BIND(member, call, suffix, parameters) bind(library, #call suffix, fresh->member);
  TORCHSHARE_CUDA_CALLS(TORCHSHARE_BIND)
#undef TORCHSHARE_BIND
  const Driver* none = nullptr;
  if (loaded.compare_exchange_strong(none, fresh.get())) fresh.release();
  return *loaded;
}

void start(const Driver& api) {
  api.init(0u);
  pthread_atfork(nullptr, nullptr, [] { in_child = true; });
  // Exit handlers run last in, first out, so this one runs before any that cuInit has added.
  std::atexit([] { exiting = true; });
  started = true;
}

bool has(const Driver& api, int attribute, int device) {
  int value = 0;
  api.attribute(&value, attribute, device);
  return value != 0;
}

Device describe(const Driver& api, int ordinal) {
  Device device{};
  api.device(&device.handle, ordinal);
  api.uuid(&device.uuid, device.handle);
  device.supported =
      has(api, kAttributeVirtualMemory, device.handle) && has(api, kAttributeDescriptorExport, device.handle);
  return device;
}

std::vector<Device> enumerate(const Driver& api) {
  int count = 0;
  api.device_count(&count);
  std::vector<Device> all;
  for (int ordinal = 0; ordinal < count; ++ordinal) all.push_back(describe(api, ordinal));
  for (int owner = 0; owner < count; ++owner) {
    for (int peer = 0; peer < count; ++peer) {
      if (peer == owner || !all[peer].supported) continue;
      int reaches = 0;
      api.can_access_peer(&reaches, all[peer].handle, all[owner].handle);
      if (reaches) all[owner].peers.push_back(peer);
    }
  }
  return all;
}

// Each context is retained once and never released, as in the CUDA runtime, because the last release would destroy
// it.
Context primary_context(const Driver& api, int ordinal) {
  static auto& mutex = *new std::mutex;
  static auto& contexts = *new std::map<int, Context>;
  int device = devices().at(ordinal).handle;
  std::lock_guard lock(mutex);
  if (!contexts.count(ordinal)) {
    Context context = nullptr;
    api.retain_context(&context, device);
    contexts[ordinal] = context;
  }
  return contexts[ordinal];
}

}  // namespace

void fail(const char* call, Result result) {
  const char* name = nullptr;
  if (loaded.load()->error_name.unchecked(result, &name) != kSuccess || !name) name = "an unknown error";
  std::string text = std::string(call) + " failed with " + name + " (" + std::to_string(result) + ")";
  if (result == kNotInitialized) {
    text +=
        ", as it does in a process forked after CUDA was initialised; start this one with "
        "torchshare.get_context(), 'forkserver' or 'spawn'";
  }
  throw Error(text, result);
}

const Driver& driver() {
  if (in_child) throw Error("this process was forked after CUDA was initialised");
  if (exiting) throw Error("the CUDA driver has shut down", kDeinitialized);
  const Driver& api = load();
  if (!started) start(api);
  return api;
}

bool forked() noexcept { return in_child; }

bool closed() noexcept { return in_child || exiting; }

const std::vector<Device>& devices() {
  const Driver& api = driver();
  // If enumerate() throws, the next call tries again.
  static const auto& all = *new std::vector<Device>(enumerate(api));
  return all;
}

InContext::InContext(int ordinal) : driver_(driver()) {
  driver_.push_context(primary_context(driver_, ordinal));
}

InContext::~InContext() {
  Context popped = nullptr;
  if (entered_) driver_.pop_context.unchecked(&popped);
}

void InContext::leave() {
  Context popped = nullptr;
  driver_.pop_context(&popped);
  entered_ = false;
}

void synchronize(int ordinal) {
  InContext context(ordinal);
  driver().synchronize();
  context.leave();
}

}  // namespace torchshare::cuda
