// Gives GPU memory back to the driver, on a thread of its own.
//
// Memory may be unmapped only when the work that was queued on it has finished, and waiting for the device
// can take any time. Whoever drops the last reference must not wait: that thread may hold the GIL, or be the
// one that hands descriptors to receivers. So it only puts the mapping into a list. The releaser takes the
// whole list, waits once for each device in it, and unmaps. A mapping that the driver fails to release is
// reported on stderr, and tried again with the next allocation or release.
//
// Do not call the releaser once `closed()` is true: a forked child has no releaser thread, and may have inherited the
// mutex locked.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <mutex>
#include <set>

#include "allocation.h"

namespace torchshare::cuda {

class Releaser {
 public:
  // The one releaser. It is never destroyed: a tensor may be released after the static destructors.
  static Releaser& get() {
    static Releaser& releaser = *new Releaser;
    return releaser;
  }

  // Call this before each allocation, where a failure to start the thread can still be reported. The driver
  // must have started, so that our exit handler runs before the driver's.
  void prepare() {
    std::lock_guard lock(mutex_);
    if (!started_) start();
    retry_failed();
  }

  void add(const Mapping& mapping) {
    if (!mapping.has_handle) return;
    std::lock_guard lock(mutex_);
    if (stopped_) return;
    waiting_.push_back({mapping});
    retry_failed();
  }

  // Returns when every mapping that was added before the call has been released, or has failed to be.
  void wait() {
    std::unique_lock lock(mutex_);
    std::size_t needed = rounds_begun_ + (waiting_.empty() ? 0 : 1);
    changed_.wait(lock, [&] { return rounds_ended_ >= needed; });
  }

 private:
  struct Entry {
    Mapping mapping;
    bool reported = false;
  };

  void start() {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);  // signals are for the program's own threads
    pthread_t thread;
    int error = pthread_create(&thread, nullptr, [](void*) -> void* { get().run(); }, nullptr);
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    if (error) throw Error(std::string("cannot start a thread: ") + std::strerror(error));
    pthread_detach(thread);
    started_ = true;
    std::atexit([] { get().stop(); });
  }

  // Runs at exit, and waits for the pending releases, so that the driver does not shut down in the middle of one.
  void stop() {
    if (closed()) return;  // a forked child inherits the exit handler
    std::unique_lock lock(mutex_);
    stopped_ = true;
    lock.unlock();
    wait();
  }

  void retry_failed() {
    if (!stopped_) waiting_.splice(waiting_.end(), failed_);
    if (!waiting_.empty()) changed_.notify_all();
  }

  [[noreturn]] void run() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return !waiting_.empty(); });
      std::list<Entry> round;
      round.swap(waiting_);
      ++rounds_begun_;
      lock.unlock();
      std::set<int> idle_devices;
      round.remove_if([&](Entry& entry) { return release(entry, idle_devices); });
      lock.lock();
      failed_.splice(failed_.end(), round);
      ++rounds_ended_;
      changed_.notify_all();
    }
  }

  // Returns whether nothing is left to release.
  static bool release(Entry& entry, std::set<int>& idle_devices) {
    try {
      give_back(entry.mapping, idle_devices);
    } catch (const Error& error) {
      if (error.result == kDeinitialized) return true;
      if (!entry.reported) std::fprintf(stderr, "torchshare: while releasing GPU memory, %s.\n", error.what());
      entry.reported = true;
    } catch (const std::bad_alloc&) {  // The mapping is tried again later, as after any other failure.
    }
    return !entry.mapping.has_handle;
  }

  // Skips the steps that an earlier, failed attempt has completed.
  static void give_back(Mapping& mapping, std::set<int>& idle_devices) {
    const Driver& api = driver();
    InContext context(mapping.device);
    if (mapping.in_use && !idle_devices.count(mapping.device)) {
      api.synchronize();
      idle_devices.insert(mapping.device);
    }
    mapping.in_use = false;
    if (mapping.mapped) api.unmap(mapping.address, mapping.size);
    mapping.mapped = false;
    if (mapping.address) api.free_range(mapping.address, mapping.size);
    mapping.address = 0;
    api.release(mapping.handle);
    mapping.has_handle = false;
    context.leave();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Entry> waiting_, failed_;
  std::size_t rounds_begun_ = 0, rounds_ended_ = 0;
  bool started_ = false, stopped_ = false;
};

}  // namespace torchshare::cuda
