// Messages on a pipe or a socket, framed as multiprocessing frames them.
#pragma once

#include "pins.h"
// Python.h comes first.
#include <algorithm>
#include <chrono>

namespace torchshare::python {

inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Holds a lock of multiprocessing or threading, if it could be taken. None stands for no lock.
class Locked {
 public:
  Locked(PyObject* lock, PyObject* block, PyObject* timeout = nullptr);
  Locked(const Locked&) = delete;
  ~Locked() noexcept(false);
  explicit operator bool() const { return taken_; }

 private:
  PyObject* lock_;
  bool taken_;
  bool at_exit_ = !Py_IsInitialized();  // True if the lock was taken by the thread that is shutting Python down.
};

// In a steady stream the other side is only microseconds away, and waking a process costs both sides more
// than that. So a wait first tries again for a moment. Where that does not help, as when the other side has no
// core to run on, it is tried less and less often. Use it with the GIL.
class BriefWait {
 public:
  // Returns whether `attempt` has succeeded.
  template <class Attempt>
  bool try_for_a_moment(Attempt attempt) {
    if (to_skip_ > 0) return --to_skip_, false;
    for (const double end = seconds_now() + kSeconds; seconds_now() < end;) {
      if (attempt()) return skipped_ /= 2, true;
    }
    to_skip_ = skipped_ = std::min(2 * skipped_ + 1, kMostSkipped);
    return false;
  }

 private:
  static constexpr double kSeconds = 50e-6;
  static constexpr int kMostSkipped = 255;
  int skipped_ = 0, to_skip_ = 0;
};

// Of a Connection. Throws OSError if it is closed.
int descriptor_of(PyObject* connection);
// Whether a message of `size` bytes can be written without waiting, given that no other comes first.
bool has_room(int descriptor, uint64_t size);
// Writes a message for which there is room, and commits its pins unless that fails. It keeps the GIL.
void write_at_once(int descriptor, PyObject* data, Pins& pins);

}  // namespace torchshare::python
