// Ends the OpenMP threads of a thread that calls fork() from C, which runs none of Python's fork hooks.
// _system/openmp.py explains why, and calls the one function here through ctypes.
#include <pthread.h>

#include <atomic>

namespace torchshare::openmp {
namespace {

using Pause = int (*)(int);
constexpr int kPauseSoft = 1;

std::atomic<Pause> pause_all;
std::atomic<pthread_t> spared_thread;

void before_fork() {
  const Pause function = pause_all.load();
  if (function && pthread_self() != spared_thread.load()) function(kPauseSoft);
}

}  // namespace

// Makes each later fork call `function` first, unless `function` is null or the forking thread is `spared`.
extern "C" __attribute__((visibility("default"))) void torchshare_pause_at_forks(Pause function,
                                                                                 pthread_t spared) {
  spared_thread = spared;
  pause_all = function;
  [[maybe_unused]] static const int registered = pthread_atfork(before_fork, nullptr, nullptr);
}

}  // namespace torchshare::openmp
