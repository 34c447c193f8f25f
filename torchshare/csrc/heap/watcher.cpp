#include "watcher.h"

#include <signal.h>

#include <algorithm>

#include "heap.h"

namespace torchshare::heap {
namespace {

constexpr useconds_t kTimeBetweenVisits = 500'000;

void* watch_heaps(void*) {
  Watcher& watcher = Watcher::get();
  while (true) {
    usleep(kTimeBetweenVisits);
    std::lock_guard lock(watcher.mutex);
    if (watcher.heaps.empty()) return watcher.running = false, nullptr;
    for (Heap* heap : watcher.heaps) {
      try {
        if (!heap->has_family()) heap->wind_down(false);
      } catch (const std::exception&) {
        // A later visit tries again.
      }
    }
  }
}

// The thread blocks all signals, so that they go to the program's own threads.
bool start_watching() {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  const bool started = pthread_create(&thread, nullptr, watch_heaps, nullptr) == 0;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (started) pthread_detach(thread);
  return started;
}

}  // namespace

void Heap::watch() {
  Watcher& watcher = Watcher::get();
  std::lock_guard lock(watcher.mutex);
  watcher.heaps.push_back(this);
  watched_ = true;
  if (!watcher.running) watcher.running = start_watching();
}

void Heap::unwatch() {
  Watcher& watcher = Watcher::get();
  std::lock_guard lock(watcher.mutex);
  watcher.heaps.erase(std::find(watcher.heaps.begin(), watcher.heaps.end(), this));
}

}  // namespace torchshare::heap
