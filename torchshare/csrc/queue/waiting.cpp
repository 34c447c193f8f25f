// Waiting for a message or for room, and waking those who wait (BELL in queue.h).
#include <algorithm>
#include <chrono>
#include <climits>

#include "queue.h"

namespace torchshare::queue {
namespace {

// The two lowest bits of a bell are flags. The higher bits count its rings, so a process that is about to sleep when
// the bell rings finds the word changed, and does not sleep.
constexpr uint32_t kSleepers = 1;
// kWakeAll is set by a sleeper that needs room for several messages. It may be unable to use a wake-up that another
// sleeper could use, so the next ring wakes all of them.
constexpr uint32_t kWakeAll = 2;

// A spin has to last longer than a sleeping core takes to wake. Otherwise, once one side has slept, the other's spin
// ends before the answer comes, and the two sides sleep on every message from then on.
constexpr std::chrono::microseconds kLongestSpin(150);
constexpr uint32_t kMostSkippedSpins = 63;

void ring(heap::Bell& bell) {
  uint32_t seen = bell.load();
  if (!(seen & kSleepers)) return;
  heap::crash_point();
  while (!bell.compare_exchange_weak(seen, (seen | kSleepers | kWakeAll) + 1)) continue;
  heap::crash_point();
  heap::futex_wake(&bell, seen & kWakeAll ? INT_MAX : 1);
}

}  // namespace

template <class Ready>
bool Queue::Spinner::spin(Ready ready) {
  constexpr auto relaxed = std::memory_order_relaxed;  // A race between threads only changes who spins.
  if (const uint32_t left = skips.load(relaxed)) return skips.store(left - 1, relaxed), false;
  for (const auto end = std::chrono::steady_clock::now() + kLongestSpin; std::chrono::steady_clock::now() < end;) {
    for (int turn = 0; turn < 8; ++turn) heap::relax();
    if (ready()) return penalty.store(penalty.load(relaxed) / 2, relaxed), true;
  }
  skips.store(penalty.load(relaxed), relaxed);
  penalty.store(std::min(2 * penalty.load(relaxed) + 1, kMostSkippedSpins), relaxed);
  return false;
}

template <class Ready>
void Queue::wait(heap::Bell& bell, uint32_t bits, Spinner& spinner, uint64_t milliseconds, Ready ready) {
  if (spinner.spin(ready)) return;
  const uint32_t expected = bell.fetch_or(bits) | bits;
  if (ready()) return;
  heap::futex_wait(&bell, expected, std::min(milliseconds, kLongestSleep));
  heap::crash_point();
  bell.fetch_or(kSleepers);
}

void Queue::wait_for_room(size_t count, uint64_t milliseconds) {
  const uint32_t bits = count > 1 ? kSleepers | kWakeAll : kSleepers;
  wait(record_.bells.room, bits, for_room_, milliseconds, [&] { return has_room(count); });
}

void Queue::wait_for_message(uint64_t milliseconds) {
  wait(record_.bells.message, kSleepers, for_message_, milliseconds, [&] { return size() != 0; });
}

void Queue::ring_bells() {
  if (size() != 0) ring(record_.bells.message);
  if (has_room(1)) ring(record_.bells.room);
}

}  // namespace torchshare::queue
