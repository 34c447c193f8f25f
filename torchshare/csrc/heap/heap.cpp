// The lock, blocks and holds.
#include "heap.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <ctime>

#include "procfs.h"

namespace torchshare::heap {
namespace {

constexpr uint64_t kLargestBlock = uint64_t(1) << 46;
// Looking for the dead and asking for the machine's memory take system calls, so they wait for this much.
constexpr uint64_t kGrowthPerSweep = 256 << 10, kGrowthPerSweepPerMember = 16 << 10;
constexpr uint64_t kGrowthPerCheck = 8 << 20;
constexpr uint64_t kSmallestProbed = 256 << 10;
constexpr uint64_t kSmallestWritten = 64 << 10;
constexpr int kPopulateRead = 22, kPopulateWrite = 23;  // MADV_POPULATE_*, which older headers lack
constexpr int kSpins = 200;

// Returns 0 or EOWNERDEAD with the mutex held, or else an error.
int acquire(pthread_mutex_t& mutex) {
  int result = pthread_mutex_trylock(&mutex);
  for (int spin = 0; result == EBUSY && spin < kSpins; ++spin) {  // it is held for less than a sleep costs
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    result = pthread_mutex_trylock(&mutex);
  }
  // A waiter that is killed as it wakes can take the wake-up with it, so no wait is for ever.
  while (result == EBUSY || result == ETIMEDOUT) {
    timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    const long nanoseconds = deadline.tv_nsec + 50'000'000;
    deadline = {deadline.tv_sec + nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    result = pthread_mutex_timedlock(&mutex, &deadline);
  }
  return result;
}

[[noreturn]] void refuse(uint64_t length, const std::string& reason) {
  throw Error("cannot share " + describe_bytes(length) + ": " + reason);
}

}  // namespace

Heap::Lock::Lock(Heap& heap, std::unique_lock<std::mutex> process) : heap_(heap), process_(std::move(process)) {
  Header& header = heap.header_;
  if (const int result = acquire(header.mutex); result == EOWNERDEAD) {
    header.broken = true;
    pthread_mutex_consistent(&header.mutex);
  } else if (result != 0) {
    throw Error(std::string("cannot lock the shared heap: ") + std::strerror(result) + ".");
  }
  try {
    heap.table_.catch_up();
    if (header.broken) heap.rebuild();
  } catch (...) {
    pthread_mutex_unlock(&header.mutex);
    throw;
  }
}

Allocation Heap::allocate(uint64_t length) {
  if (length == 0) throw Error("a shared block cannot be empty.");
  if (length > kLargestBlock) {
    refuse(length, "the limit for one storage is " + describe_bytes(kLargestBlock) + ". Use a smaller tensor.");
  }
  const uint64_t size = Space::size_for(length);
  {
    Lock lock(*this);
    make_ready();
    const Index warm = space_.find(Kind::Warm, size);
    if (warm != kNone && within_max_bytes(size) && space_.try_to_map(warm)) return take(warm, length);
  }
  make_room(length);

  Lock lock(*this);
  make_ready();
  if (!within_max_bytes(size)) {
    refuse(length, "max_bytes is " + describe_bytes(header_.max_bytes) + ", and " + describe_bytes(header_.used_bytes) +
                       " are in use. Drop tensors that are no longer needed, bound your queues, or raise the limit "
                       "with torchshare.configure(max_bytes=...) or TORCHSHARE_MAX_BYTES.");
  }
  Index range = space_.find(Kind::Warm, size);
  if (range == kNone) range = space_.find_partly_warm(size);
  if (range == kNone) range = space_.find(Kind::Cold, size);
  if (range != kNone && !space_.try_to_map(range)) range = kNone;  // a smaller segment may still fit
  try {
    if (range == kNone && header_.idle_bytes >= size) {
      try {
        range = space_.grow(size);
      } catch (const Error&) {
        rebuild();  // warm and cold ranges that are too small apart may fit once they are merged
        range = space_.find(Kind::Cold, size);
      }
    }
    return take(range != kNone ? range : space_.grow(size), length);
  } catch (const Error& error) {
    refuse(length, error.what());
  }
}

// Before the heap takes more memory: takes back what the dead hold, and checks that the machine has it.
void Heap::make_room(uint64_t length) {
  const uint64_t size = Space::size_for(length);
  bool over_limit, sweep_due, check_due;
  {
    Lock lock(*this);
    header_.grown_since_sweep += size;
    header_.grown_since_check += size;
    over_limit = !within_max_bytes(size);
    sweep_due = header_.grown_since_sweep >= kGrowthPerSweep + header_.member_end * kGrowthPerSweepPerMember;
    check_due = header_.grown_since_check >= kGrowthPerCheck;
  }
  if (over_limit || sweep_due) sweep(over_limit);
  if (!check_due) return;

  if (memory_room().bytes < size + kGrowthPerCheck) {
    trim();
    if (const Room room = memory_room(); room.bytes < size + kGrowthPerCheck) {
      refuse(length, "the limit is the " + describe_bytes(room.bytes) + " of memory that " + room.where +
                         " has left. Drop tensors that are no longer needed, bound your queues, or send less at once.");
    }
  }
  Lock lock(*this);
  header_.grown_since_check = 0;
}

bool Heap::within_max_bytes(uint64_t size) const {
  return header_.max_bytes == 0 || header_.used_bytes + size <= header_.max_bytes;
}

Allocation Heap::take(Index range, uint64_t length) {
  char* address = space_.enter(range);  // the last step that can fail
  Record& record = table_[range];
  const uint64_t size = Space::size_for(length);
  const uint64_t warm = record.kind == Kind::Warm ? std::min<uint64_t>(record.size, size) : 0;
  space_.carve(range, size);
  record.slack = size - length;
  commit(range, Kind::Block);
  header_.used_bytes += size;
  header_.blocks += 1;
  const Allocation allocation{hold(range, address), space_.file_offset(range), std::min(warm, length),
                              space_.note_mapped(range, warm)};
  if (warm < size) space_.shed();
  return allocation;
}

void Heap::fill(const Allocation& allocation, const void* source) const {
  const auto& [record, address, length] = allocation.hold;
  const uint64_t warm = allocation.warm, cold = length - warm, offset = allocation.file_offset + warm;
  // Write faults map one page each. Read faults map many, and in shared memory those are writable too.
  if (!allocation.mapped) madvise(address, warm, kPopulateRead);
  // A write makes pages without zeroing or mapping them. Either way, a lack of memory is an error here
  // instead of SIGBUS later.
  const bool written =
      source && cold >= kSmallestWritten && file_.write(offset, static_cast<const char*>(source) + warm, cold);
  if (cold && !written) {
    const uint64_t lead = offset % page_size();
    if (madvise(address + warm - lead, lead + cold, kPopulateWrite) != 0 && !file_.reserve(offset, cold)) {
      refuse(length, "the kernel has no memory left to commit. Drop tensors that are no longer needed.");
    }
  }
  if (source) std::memcpy(address, source, written ? warm : length);
}

// Does ahead of an operation whatever could make it fail half-way.
void Heap::make_ready() {
  if (me_ == kNobody) join();
  if (!table_.has_spare()) reap_dead();
  if (!table_.has_spare()) table_.add_chunk();
  if (const size_t records = header_.chunk_count * kChunkRecords; holds_.size() < records) holds_.resize(records);
}

Reference Heap::commit(Index index, Kind kind) {
  Record& record = table_[index];
  header_.serial += 1;
  record.serial = header_.serial;
  record.holders = 0;
  record.tickets = 0;
  record.kind = kind;  // COMMIT
  return {index, record.serial};
}

Hold Heap::hold(Index index, char* address) {
  const Record& record = table_[index];
  holds_[index] += 1;
  if (!table_.holds(me_, index)) add_holder(me_, index);
  return {{index, record.serial}, address, address ? record.size - record.slack : 0};
}

void Heap::add_holder(uint32_t member, Index index) {
  table_.set_hold(member, index, true);
  table_[index].holders += 1;
}

void Heap::remove_holder(uint32_t member, Index index) {
  table_.set_hold(member, index, false);
  table_[index].holders -= 1;
  settle(index);
}

// Frees a block or a channel if nothing needs it any more (PINNED).
void Heap::settle(Index index) {
  Record& record = table_[index];
  if (record.holders != 0 || record.tickets != 0) return;
  if (record.kind == Kind::Block) {
    header_.used_bytes -= record.size;
    header_.blocks -= 1;
    space_.free(index);
  } else if (record.kind == Kind::Channel && record.unread.first == kNone) {
    table_.remove(header_.channels, index);
    table_.give_back(index);
  }
}

void Heap::release(Index index) noexcept try {
  {
    Lock lock(*this);
    const Record& record = table_[index];
    const bool block = record.kind == Kind::Block;
    if (block) space_.leave(record.segment);
    if (--holds_[index] != 0) return;
    // A forked child leaves without releasing anything. Where that costs much, look now.
    if (record.tickets == 0 && (block ? record.size >= kSmallestProbed : record.unread.first != kNone)) {
      reap_dead_holders(index);
    }
    remove_holder(me_, index);
    if (!orphaned(index)) return;
  }
  sweep(false);
} catch (const std::exception&) {
  // The hold stays until this process ends.
}

bool Heap::alone(Index index) {
  sweep(true);
  Lock lock(*this);
  return table_[index].holders == 1 && table_[index].tickets == 0 && holds_[index] == 1;
}

void Heap::set_limits(uint64_t max_bytes, uint64_t max_idle_bytes) {
  Lock lock(*this);
  header_.max_bytes = max_bytes;
  header_.max_idle_bytes = max_idle_bytes;
  space_.shed();
}

Stats Heap::stats() {
  sweep(true);
  Lock lock(*this);
  uint64_t members = 0, guests = 0;
  for (uint32_t member = 0; member < header_.member_end; ++member) {
    const State state = header_.members[member].state;
    const bool lives = state == State::Process || (state == State::Immortal && file_.locked(member));
    members += lives;
    guests += lives && header_.members[member].guest;
  }
  return {header_.used_bytes, header_.idle_bytes, file_.resident_bytes(), header_.blocks, header_.tickets,
          members, guests, header_.max_bytes, header_.max_idle_bytes};
}

void Heap::trim() {
  sweep(true);
  Lock lock(*this);
  if (can_punch()) rebuild();
  space_.unmap_unused();
}

}  // namespace torchshare::heap
