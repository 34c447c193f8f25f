// Taking back what nobody gave back: the holds of the dead, and tickets that cannot be read any more (UNREAD).
//
// Ordinary operations take turns at this, when some time has passed or enough memory is at stake.
#include <algorithm>

#include "heap.h"
#include "procfs.h"

namespace torchshare::heap {
namespace {

constexpr uint64_t kTimePerSweep = 200, kTimePerSweepPerMember = 2;  // in milliseconds
// A search of /proc takes milliseconds. So it waits until orphans pin kWorthALook bytes, and until kRestPerLook times
// the duration of the last search has passed. It starts at once if orphans that no search has seen yet pin
// kWorthALookAtOnce bytes.
constexpr uint64_t kWorthALook = 4 << 20, kWorthALookAtOnce = 64 << 20;
constexpr uint64_t kRestPerLook = 50;
constexpr uint64_t kTimeBetweenLooksAtOneEnd = 1000;
constexpr uint64_t kLeastTicketBytes = 4 << 10;
constexpr uint64_t kOverduePerOperation = 4 << 20;

}  // namespace

void Heap::sweep_if_due() {
  const uint64_t last = header_.last_sweep, now = milliseconds_now();
  if (now - last >= kTimePerSweep + header_.member_end * kTimePerSweepPerMember) {
    header_.last_sweep = now;
    take_back(false);
    clear_shelf(false);
  }
  pay_overdue(kOverduePerOperation);
}

void Heap::age_if_due() {
  if (!space_.is_time_to_age()) return;
  Lock lock(*this);
  space_.age();
}

void Heap::drain() {
  Lock lock(*this);
  header_.draining = true;
  space_.owe(header_.idle_bytes);
}

void Heap::sweep(bool thorough) {
  age_if_due();
  header_.last_sweep = milliseconds_now();
  take_back(thorough);
  clear_shelf(thorough);
  pay_overdue(UINT64_MAX);
}

// Takes on up to `most` bytes of the overdue memory, which ~Lock() punches out. The `overdue` mark is cleared by the
// first call that finds the idle memory within its limit.
void Heap::pay_overdue(uint64_t most) {
  if (!header_.overdue) return;
  Lock lock(*this);
  space_.note_overdue();
  space_.owe(std::min<uint64_t>(most, header_.idle_bytes));
}

void Heap::take_back(bool thorough) {
  std::vector<uint32_t> dead;  // The dead are found without the lock, because each check is a system call.
  for (uint32_t member = 0; member < header_.member_end; ++member) {
    if (is_dead(member)) dead.push_back(member);
  }
  {
    Lock lock(*this);
    for (const uint32_t member : dead) reap_if_dead(member);
    lower_member_end();
    space_.reap_cooling([&](Life cooler) { return !file_.lives(cooler); });
    header_.grown_since_sweep = 0;
    header_.orphaned_since_sweep = 0;
  }
  // Repeat until nothing is dropped: a dropped ticket may have been the last pin of another channel.
  while (drop_orphans(thorough)) continue;
}

bool Heap::orphaned(Index index) const {
  Record& record = table_[index];
  return record.kind == Kind::Channel && record.holders == 0 && record.tickets == 0 && !record.keeps_unread();
}

// Estimates the bytes that a channel's unread tickets pin. It stops at kWorthALookAtOnce, because a larger count
// would change no decision.
uint64_t Heap::unread_bytes(Index channel) const {
  uint64_t bytes = 0;
  const Record& record = table_[channel];
  Index ticket = (record.kind == Kind::Queue ? record.messages : record.unread).first;
  for (; ticket != kNone && bytes < kWorthALookAtOnce; ticket = table_[ticket].peers.next) {
    const Record& target = table_[table_[ticket].ticket.target];
    bytes += target.kind == Kind::Block ? std::max<uint64_t>(target.size, kLeastTicketBytes) : kWorthALook;
  }
  return bytes;
}

std::vector<Reference> Heap::orphans_worth_a_look(bool thorough) {
  const uint64_t now = milliseconds_now(), rest = header_.look_duration * kRestPerLook;
  std::vector<Reference> orphans;
  uint64_t bytes = 0, new_bytes = 0;
  for (Index index = header_.channels.first; index != kNone; index = table_[index].peers.next) {
    if (!orphaned(index)) continue;
    orphans.push_back({index, table_[index].serial});
    const uint64_t last_look = table_[index].last_look();
    if (now - last_look < kTimeBetweenLooksAtOneEnd) continue;
    const uint64_t unread = unread_bytes(index);
    bytes += unread;
    if (last_look == 0) new_bytes += unread;
  }
  const bool rested = now - header_.last_look >= rest;
  if (!thorough && new_bytes < kWorthALookAtOnce && (bytes < kWorthALook || !rested)) return {};
  if (!orphans.empty()) header_.last_look = now;
  return orphans;
}

// Returns whether it has dropped any ticket.
bool Heap::drop_orphans(bool thorough) {
  std::vector<Reference> orphans;
  std::set<uint64_t> inodes;
  {
    Lock lock(*this);
    space_.on_behalf_of_others([&] { drop_unreachable_queues(); });
    orphans = orphans_worth_a_look(thorough);
    for (const Reference& orphan : orphans) inodes.insert(table_[orphan.index].inode());
  }
  if (orphans.empty()) return false;
  // The table knows only the receiving ends that multiprocessing made. A program may have duplicated one, or passed
  // it to another program, and only /proc shows that. A process with another mount of /proc than the heap's creator
  // may not see every process, so it takes all ends to be open.
  inodes.erase(0);
  const uint64_t start = milliseconds_now();
  const auto still_open = proc_device() == header_.proc_device ? open_for_reading(inodes) : inodes;

  Lock lock(*this);
  const uint64_t now = milliseconds_now();
  header_.look_duration = std::min(less(now, start), kTimeBetweenLooksAtOneEnd) + 1;
  bool dropped = false;
  for (const Reference& orphan : orphans) {
    if (!table_.matches(orphan.index, orphan.serial) || !orphaned(orphan.index)) continue;
    if (still_open.count(table_[orphan.index].inode())) {
      table_[orphan.index].last_look() = now;
    } else {
      space_.on_behalf_of_others([&] { drop_unread(orphan); });
      dropped = true;
    }
  }
  return dropped;
}

// Nothing pins the channel, so dropping its last ticket frees its record, which ends the loop.
void Heap::drop_unread(Reference channel) {
  while (table_.matches(channel.index, channel.serial)) drop_ticket(table_[channel.index].unread.first);
}

}  // namespace torchshare::heap
