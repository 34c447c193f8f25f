// The one thread that torchshare's heap has, and only in a process that is a guest in another family's heap.
//
// A guest keeps that heap's file open. When the family dies, nobody else may be left to free what it held, and the
// guest may be asleep for hours. So the thread looks twice a second for heaps whose family has ended.
#pragma once

#include <mutex>
#include <vector>

namespace torchshare::heap {

class Heap;

struct Watcher {
  // It is never destroyed, because its thread may run while the process exits.
  static Watcher& get() {
    static auto* watcher = new Watcher;
    return *watcher;
  }

  std::mutex mutex;  // The thread has it while it uses a heap. It comes before the process's mutex.
  std::vector<Heap*> heaps;
  bool running = false;
};

}  // namespace torchshare::heap
