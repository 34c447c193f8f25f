#include "lock.h"

#include <sys/syscall.h>

#include <algorithm>

namespace torchshare::heap {
namespace {

constexpr int kFutexWait = 0, kFutexWake = 1;  // from <linux/futex.h>, which a musl system may lack
constexpr int kSpins = 200;
constexpr uint64_t kLongestSleep = 32, kBlindPatience = 2000;  // in milliseconds

}  // namespace

void futex_wait(const void* word, uint32_t expected, uint64_t milliseconds) noexcept {
  const timespec timeout{time_t(milliseconds / 1000), long(milliseconds % 1000 * 1'000'000)};
  syscall(SYS_futex, word, kFutexWait, expected, &timeout, nullptr, 0);
}

void futex_wake(const void* word, int sleepers) noexcept {
  syscall(SYS_futex, word, kFutexWake, sleepers, nullptr, nullptr, 0);
}

bool SharedMutex::wait(uint64_t mine) {
  // Spin first: an owner that is running releases the lock in less time than it takes to sleep and wake.
  for (int spin = 0; spin < kSpins; ++spin) {
    relax();
    uint64_t seen = word_.load(std::memory_order_relaxed);
    if (seen == 0 && word_.compare_exchange_strong(seen, mine, std::memory_order_acquire)) return false;
  }
  // From here on this process may receive the one wake-up that an unlock sends, while others stay asleep. So it takes
  // the lock with kSleepers set, which makes its own unlock wake the next sleeper.
  for (uint64_t waited = 0;;) {
    uint64_t seen = word_.load(std::memory_order_relaxed);
    const uint64_t wanted = (seen == 0 ? mine : seen) | kSleepers;
    if (wanted != seen && !word_.compare_exchange_strong(seen, wanted, std::memory_order_acquire)) continue;
    if (seen == 0) return false;

    const uint64_t sleep = std::min(waited + 1, kLongestSleep);
    futex_wait(low_half(), uint32_t(wanted), sleep);
    seen = word_.load(std::memory_order_relaxed);
    waited = seen == wanted ? waited + sleep : 0;
    if (waited == 0) continue;
    if (!lives_(seen >> 1) && word_.compare_exchange_strong(seen, mine | kSleepers)) return true;
    // A process that has closed the heap's descriptor may not see the owner's death. It throws rather than hang.
    if (!file_.intact() && (longest_wait_ = std::max(longest_wait_, waited)) > kBlindPatience) file_.require_intact();
  }
}

}  // namespace torchshare::heap
