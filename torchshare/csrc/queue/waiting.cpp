// Waiting for a message or for room, and waking those who wait (BELL and TURN in queue.h).
#include <algorithm>
#include <chrono>
#include <climits>

#include "queue.h"

namespace torchshare::queue {
namespace {

// The two lowest bits of a bell are flags. The higher bits count its rings, so a process that is about to sleep when
// the bell rings finds the word changed, and does not sleep.
constexpr uint32_t kSleepers = 1;
// kWakeAll is set by a sleeper that needs room for several messages, has the turn or waits for a version. One wake-up
// may then go to a sleeper that cannot use it, or be too few. So the next ring wakes all of them.
constexpr uint32_t kWakeAll = 2;

// A spin has to last longer than a sleeping core takes to wake. Otherwise, once one side has slept, the other's spin
// ends before the answer comes, and the two sides sleep on every message from then on.
constexpr std::chrono::microseconds kLongestSpin(150);
constexpr uint32_t kMostSkippedSpins = 63;

// A producer asks for the turn once it has waited this long, and a turn lapses if it is not renewed for this long.
constexpr uint32_t kWaitBeforeTurn = 20, kLifeOfTurn = 250;  // in milliseconds

bool has_lapsed(const heap::Turn& turn) { return uint32_t(heap::milliseconds_now()) - turn.renewed > kLifeOfTurn; }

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
void Queue::wait(heap::Wait what, heap::Bell& bell, uint32_t bits, Spinner& spinner, uint64_t milliseconds,
                 Ready ready) {
  const heap::Heap::Waiting waiting(heap_, what, record_.serial);
  if (spinner.spin(ready)) return;
  const uint32_t expected = bell.fetch_or(bits) | bits;
  if (ready()) return;
  heap::futex_wait(&bell, expected, std::min(milliseconds, kLongestSleep));
  heap::crash_point();
  bell.fetch_or(kSleepers);
}

void Queue::wait_for_room(size_t count, uint64_t milliseconds, uint64_t since) {
  const bool has_turn = heap::milliseconds_now() - since >= kWaitBeforeTurn && claim_turn(count, since);
  const uint32_t bits = count > 1 || has_turn ? kSleepers | kWakeAll : kSleepers;
  wait(heap::Wait::Room, record_.bells.room, bits, for_room_, milliseconds, [&] { return has_room(count); });
}

void Queue::wait_for_message(uint64_t milliseconds) {
  wait(heap::Wait::Message, record_.bells.message, kSleepers, for_message_, milliseconds, [&] { return size() != 0; });
}

void Queue::wait_for_version(uint64_t above, uint64_t milliseconds) {
  heap_.sweep_if_due();
  const auto is_there = [&] { return version() > above; };
  wait(heap::Wait::Version, record_.bells.message, kSleepers | kWakeAll, for_message_, milliseconds, is_there);
}

void Queue::ring_bells() {
  if (size() != 0) ring(record_.bells.message);
  if (size() < maxsize()) ring(record_.bells.room);
}

heap::Turn* Queue::current_turn() const {
  const uint32_t place = record_.turn() % heap::kMaxTurns;
  heap::Turn& turn = heap_.header_.turns[place];
  return place != 0 && turn.queue == record_.serial && !has_lapsed(turn) ? &turn : nullptr;
}

uint64_t Queue::this_thread() const {
  static std::atomic<uint32_t> threads = 0;
  thread_local const uint32_t number = ++threads;
  return heap_.life_ << 32 | number;
}

uint32_t Queue::slots_kept(size_t count) const {
  const heap::Turn* turn = current_turn();
  if (!turn || turn->owner == this_thread() || count <= slots_freed()) return 0;
  return std::min<uint32_t>(std::max<int32_t>(record_.window.head - turn->from, 0), turn->wanted);
}

// How many more messages the calling thread has taken from this queue than it has put in.
uint32_t& Queue::slots_freed() const {
  struct Count {
    const void* queue;
    uint64_t serial;
    uint32_t slots;
  };
  thread_local Count counts[8];  // A count that is lost to another queue's only makes the thread wait like any other.
  Count& count = counts[index_ % std::size(counts)];
  if (count.queue != &record_ || count.serial != record_.serial) count = {&record_, record_.serial, 0};
  return count.slots;
}

// Takes or renews the turn, unless a producer that has waited for longer has it.
bool Queue::claim_turn(size_t count, uint32_t since) {
  heap::Heap::Lock lock(heap_);
  heap::Turn* turn = current_turn();
  const bool is_ours = turn && turn->owner == this_thread();
  if (turn && !is_ours && int32_t(since - turn->since) >= 0) return false;
  for (uint32_t place = 1; !turn && place < heap::kMaxTurns; ++place) {
    if (heap_.header_.turns[place].queue != 0 && !has_lapsed(heap_.header_.turns[place])) continue;
    turn = &heap_.header_.turns[place];
    record_.turn() = place;
  }
  if (!turn) return false;
  if (!is_ours) {
    turn->owner = this_thread();
    turn->since = since;
    turn->from = record_.window.head;
  }
  turn->wanted = count;
  turn->renewed = heap::milliseconds_now();
  turn->queue = record_.serial;
  return true;
}

// This takes no lock. A race can only end a turn that has just begun, which its owner then claims again.
void Queue::end_turn() noexcept {
  heap::Turn* turn = current_turn();
  if (!turn || turn->owner != this_thread()) return;
  turn->queue = 0;
  record_.turn() = 0;
  ring_bells();
}

}  // namespace torchshare::queue
