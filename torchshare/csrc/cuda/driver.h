// The CUDA driver, loaded on first use, and its devices.
//
// Every driver call goes through `driver()`, which throws in a child that was forked after the driver started, and
// once the process is exiting. Code that holds a lock across a driver call must call `driver()` before it takes the
// lock. A forked child then throws, and never waits for a lock that it inherited.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "api.h"

namespace torchshare::cuda {

struct Error : std::runtime_error {
  explicit Error(const std::string& text, Result result = kSuccess) : runtime_error(text), result(result) {}
  Result result;
};

[[noreturn]] void fail(const char* call, Result result);

// One function of the driver. If a call fails, it throws an Error that names the function.
template <class Signature>
struct Call {
  const char* name;
  Signature* unchecked = nullptr;

  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    if (Result result = unchecked(arguments...)) fail(name, result);
  }
};

struct Driver {
#define TORCHSHARE_DECLARE(member, call, suffix, parameters) Call<Result parameters> member{#call};
  TORCHSHARE_CUDA_CALLS(TORCHSHARE_DECLARE)
#undef TORCHSHARE_DECLARE
};

// Loads and starts the driver if need be.
const Driver& driver();

// Whether this process was forked after torchshare started the driver.
bool forked() noexcept;

// Whether `driver()` throws because this process was forked or is exiting. Once true, it stays true.
bool closed() noexcept;

struct Device {
  int handle;
  Uuid uuid;
  bool supported;          // it has virtual memory management, and exports descriptors
  std::vector<int> peers;  // ordinals of the supported devices that can reach its memory
};

// The visible devices, by ordinal.
const std::vector<Device>& devices();

// Makes a device's primary context, which torch also uses, current on this thread until leave() or the destructor.
class InContext {
 public:
  explicit InContext(int ordinal);
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext();

  // Restores the caller's context. Unlike the destructor, it reports a failure.
  void leave();

 private:
  const Driver& driver_;
  bool entered_ = true;
};

// Waits for the work of every stream of this process on a device.
void synchronize(int ordinal);

}  // namespace torchshare::cuda
