// The heap's lock, and the futex calls that it sleeps with.
//
// The lock is one word of the file: 0, or its owner's life (LIVENESS) and a bit that says that somebody may be
// asleep. A waiter that finds the owner dead takes the lock over. No life is given twice, so a word that still
// names a dead owner cannot have been unlocked and locked again in the meantime. The word holds no thread or
// process id, because two PID namespaces give out the same ones.
#pragma once

#include <functional>

#include "file.h"
#include "layout.h"

namespace torchshare::heap {

// Sleeps while the 32 bits at `word` are `expected`, until a wake-up, a signal or the time-out. Every sleep has a
// time-out because a wake-up can be lost: a process may be killed before it sends one, or just after it received the
// one that another sleeper could have used.
void futex_wait(const void* word, uint32_t expected, uint64_t milliseconds) noexcept;
void futex_wake(const void* word, int sleepers) noexcept;

// Tells the processor that this thread is spinning. Call it once in each turn of the loop.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// One process's handle on the lock. Only one of its threads at a time may use it.
class SharedMutex {
 public:
  SharedMutex(std::atomic<uint64_t>& word, const File& file, std::function<bool(Life)> lives)
      : word_(word), file_(file), lives_(std::move(lives)) {}

  bool try_lock(Life life) {
    uint64_t unlocked = 0;
    return word_.compare_exchange_strong(unlocked, life << 1, std::memory_order_acquire);
  }

  // Returns whether the last owner died with the lock in hand.
  bool lock(Life life) { return !try_lock(life) && wait(life << 1); }

  void unlock() noexcept {
    crash_point();
    if (word_.exchange(0, std::memory_order_release) & kSleepers) futex_wake(low_half(), 1);
  }

 private:
  static constexpr uint64_t kSleepers = 1;

  bool wait(uint64_t mine);
  const void* low_half() const {
    return reinterpret_cast<const char*>(&word_) + (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? 4 : 0);
  }

  std::atomic<uint64_t>& word_;
  const File& file_;
  const std::function<bool(Life)> lives_;
  uint64_t longest_wait_ = 0;  // the longest wait for one owner, in milliseconds, with the heap's descriptor closed
};

}  // namespace torchshare::heap
