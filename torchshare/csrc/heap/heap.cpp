// Locking, blocks and holds.
#include "heap.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstring>

#include "procfs.h"

namespace torchshare::heap {
namespace {

constexpr uint64_t kLargestBlock = uint64_t(1) << 46;
// Looking for dead members and checking the machine's memory take system calls. So each is done only after the heap
// has grown by this many bytes, or after this process has released this many that others still hold.
constexpr uint64_t kGrowthPerSweep = 256 << 10, kGrowthPerSweepPerMember = 16 << 10;
constexpr uint64_t kGrowthPerCheck = 8 << 20;
constexpr uint64_t kReleasePerProbe = 4 << 20;
constexpr uint64_t kSmallestWritten = 64 << 10;
// fill() handles at most this many bytes in one system call, because the kernel locks the file, or this process's
// mappings, for the whole call.
constexpr uint64_t kLargestFill = 1 << 20;
constexpr uint64_t kWritersTurn = 50, kLongestWaitForCooling = 1000;  // in milliseconds
constexpr int kPopulateRead = 22, kPopulateWrite = 23;                // MADV_POPULATE_*, which older headers lack

[[noreturn]] void refuse(uint64_t length, const std::string& reason) {
  throw Error("cannot share " + describe_bytes(length) + ": " + reason);
}

}  // namespace

Heap::Lock::Lock(Heap& heap, std::unique_lock<std::mutex> process) : heap_(heap), process_(std::move(process)) {
  if (heap.life_ == 0) heap.come_alive();
  if (!heap.mutex_.try_lock(heap.life_)) {
    const Waiting waiting(heap, Wait::Lock);
    if (heap.mutex_.lock(heap.life_)) heap.header_.broken = true;
  }
  try {
    heap.table_.catch_up();
    heap.space_.catch_up();
    if (heap.header_.broken) heap.rebuild();
  } catch (...) {
    heap.mutex_.unlock();
    throw;
  }
}

Heap::Lock::~Lock() {
  heap_.mutex_.unlock();
  // During a fork the caller has the process's mutex, and the chores are left to the next operation.
  if (!heap_.space_.has_chores() || !process_) return;
  const Debt debt = heap_.space_.take_debt();
  std::vector<Mapping> unwanted = heap_.space_.take_unwanted();
  process_.unlock();
  unwanted.clear();
  if (debt.above_limit || debt.in_any_case) heap_.pay(debt);
}

void Heap::pay(Debt debt) noexcept try {
  // Without the heap's descriptor nothing can be punched out, and a retired segment could not be replaced.
  if (!file_.intact()) return;
  for (Piece piece;;) {
    {
      Lock lock(*this);
      if (piece.range != kNone) space_.end_cooling(piece.range);
      piece = space_.begin_cooling(debt, life_);
    }
    if (piece.range == kNone) return;
    crash_point();
    if (piece.size != 0) file_.punch(piece.file_offset, piece.size);
  }
} catch (const std::exception&) {
  // The memory stays idle until a later operation returns it.
}

Allocation Heap::allocate(uint64_t length) {
  if (length == 0) throw Error("a shared block cannot be empty.");
  if (length > kLargestBlock) {
    refuse(length, "the limit for one storage is " + describe_bytes(kLargestBlock) + ". Use a smaller tensor.");
  }
  const uint64_t size = Space::size_for(length);
  sweep_if_due();
  {
    Lock lock(*this);
    make_ready();
    if (const Index warm = find_warm(size); warm != kNone) return take(warm, length);
  }
  make_room(length);

  for (bool retired = false, merged = false;;) {
    {
      Lock lock(*this);
      make_ready();
      if (!within_max_bytes(size)) {
        refuse(length, "max_bytes is " + describe_bytes(header_.max_bytes) + ", and " +
                           describe_bytes(header_.used_bytes) +
                           " are in use. Drop tensors that are no longer needed, bound your queues, or raise the "
                           "limit with torchshare.configure(max_bytes=...) or TORCHSHARE_MAX_BYTES.");
      }
      const Index range = find_range(size);
      // If no segment has room for a large block, retire the empty ones first, so that the added segment can reuse
      // their place in the file.
      const bool outgrown = range == kNone && arena_for(size) == kLarge;
      if (outgrown && !std::exchange(retired, true) && space_.owe_empty_segments()) continue;
      try {
        return take(range != kNone ? range : space_.grow(size), length);
      } catch (const Error& error) {
        if (std::exchange(merged, true)) refuse(length, error.what());
      }
    }
    merge_free_ranges();
  }
}

Index Heap::find_warm(uint64_t size) {
  const Index range = space_.find(Kind::Warm, size);
  return range != kNone && within_max_bytes(size) && space_.try_to_map(range) ? range : kNone;
}

Index Heap::find_range(uint64_t size) {
  Index range = space_.find(Kind::Warm, size);
  if (range == kNone) range = space_.find_partly_warm(size);
  if (range == kNone) range = space_.find(Kind::Cold, size);
  // If the range's segment cannot be mapped, the caller adds a segment, which may be small enough to map.
  return range != kNone && space_.try_to_map(range) ? range : kNone;
}

// Only ranges of the same temperature merge. This makes all free ranges cold, so that neighbours which are each too
// small for a block become one range.
void Heap::merge_free_ranges() {
  trim();
  for (const uint64_t start = milliseconds_now(); milliseconds_now() - start < kLongestWaitForCooling; usleep(1000)) {
    Lock lock(*this);
    if (header_.cooling.first == kNone) return;
  }
}

// Runs before the heap takes more memory. When it is due, it takes back what dead members hold, and checks that the
// machine has memory for the block.
void Heap::make_room(uint64_t length) {
  const uint64_t size = Space::size_for(length);
  bool over_limit, sweep_due, check_due;
  {
    Lock lock(*this);
    header_.grown_since_sweep += size;
    header_.grown_since_check += size;
    over_limit = !within_max_bytes(size);
    sweep_due = header_.grown_since_sweep >= kGrowthPerSweep + header_.member_end * kGrowthPerSweepPerMember;
    check_due = checks_memory_ && header_.grown_since_check >= kGrowthPerCheck;
  }
  if (over_limit || sweep_due) take_back(over_limit);
  if (!check_due) return;

  Room room = memory_room();
  if (room.bytes < size) {
    merge_free_ranges();
    room = memory_room();
  }
  if (room.bytes < size) {
    refuse(length, "the limit is the " + describe_bytes(room.bytes) + " of memory that " + room.where +
                       " has left. Drop tensors that are no longer needed, bound your queues, or send less at once. "
                       "If more memory can be had than that, turn this check off with "
                       "torchshare.configure(check_memory=False) or TORCHSHARE_CHECK_MEMORY=0.");
  }
  // If little memory is left, bring the next check forward to the point where that memory may be used up.
  Lock lock(*this);
  header_.grown_since_check = less(kGrowthPerCheck, room.bytes - size);
}

bool Heap::within_max_bytes(uint64_t size) const {
  return header_.max_bytes == 0 || header_.used_bytes + size <= header_.max_bytes;
}

// The caller pins the block before it lets go of the lock.
void Heap::add_block(Index range, uint64_t length) {
  const uint64_t size = Space::size_for(length);
  const uint64_t cold = table_[range].kind == Kind::Warm ? less(size, table_[range].size) : size;
  space_.carve(range, size);
  table_[range].slack = size - length;
  commit(range, Kind::Block);
  header_.used_bytes += size;
  header_.blocks += 1;
  space_.note_taken(size, cold);
}

Allocation Heap::take(Index range, uint64_t length) {
  char* address = space_.enter(range);  // the last step that can fail
  Record& record = table_[range];
  const uint64_t size = Space::size_for(length);
  const uint64_t warm = record.kind == Kind::Warm ? std::min<uint64_t>(record.size, size) : 0;
  add_block(range, length);
  if (space_.is_time_to_age()) space_.age();
  return {hold(range, address), space_.file_offset(range), std::min(warm, length), space_.note_mapped(range, warm)};
}

void Heap::fill(const Allocation& allocation, const void* source) const {
  const auto& [record, address, length] = allocation.hold;
  const char* bytes = static_cast<const char*>(source);
  const uint64_t warm = allocation.warm;
  // Map the warm pages by read faults, which map many pages each, where a write fault maps only one. In shared
  // memory, pages that were mapped for reading are writable too.
  for (uint64_t at = 0; !allocation.mapped && at < warm; at += kLargestFill) {
    madvise(address + at, std::min(warm - at, kLargestFill), kPopulateRead);
  }
  if (bytes) std::memcpy(address, bytes, warm);
  if (warm == length) return;

  // The rest of the block needs pages. A write call creates them without zeroing or mapping them, so it is preferred.
  // Otherwise they are created ahead of the copy. Either way, a lack of memory is an error here instead of a SIGBUS
  // later.
  for (uint64_t at = warm; at < length; at += kLargestFill) {
    const uint64_t size = std::min(length - at, kLargestFill), offset = allocation.file_offset + at;
    if (bytes && size >= kSmallestWritten && may_write(allocation) && file_.write(offset, bytes + at, size)) continue;
    const uint64_t lead = offset % page_size();
    if (madvise(address + at - lead, lead + size, kPopulateWrite) != 0 && !file_.reserve(offset, size)) {
      refuse(length, "the kernel has no memory left to commit. Drop tensors that are no longer needed.");
    }
    if (bytes) std::memcpy(address + at, bytes + at, size);
  }
  if (header_.writer == record.serial) header_.last_write = 0;
}

namespace {

// A block this large does not stay in the cache. Stores that bypass it need not read each line first.
constexpr uint64_t kSmallestStreamed = 32 << 20;

void copy_past_cache(char* target, const void* source, uint64_t length) {
  uint64_t done = 0;
#ifdef __SSE2__
  if (uintptr_t(target) % sizeof(__m128i) == 0) {
    auto* to = reinterpret_cast<__m128i*>(target);
    const auto* from = static_cast<const __m128i*>(source);
#pragma GCC unroll 4
    for (uint64_t at = 0; at < length / sizeof *to; ++at) _mm_stream_si128(to + at, _mm_loadu_si128(from + at));
    _mm_sfence();
    done = round_down(length, sizeof *to);
  }
#endif
  std::memcpy(target + done, static_cast<const char*>(source) + done, length - done);
}

}  // namespace

void Heap::gather(const Allocation& allocation, const std::vector<Part>& parts) const {
  const auto& [block, file_offset, warm, mapped] = allocation;
  fill({{block.record, block.address, warm}, file_offset, warm, mapped}, nullptr);
  for (const auto& [offset, source, length] : parts) {
    const Hold part{block.record, block.address + offset, length};
    if (block.length >= kSmallestStreamed && offset + length <= warm) copy_past_cache(part.address, source, length);
    else fill({part, file_offset + offset, std::min(less(warm, offset), length), true}, source);
  }
}

// The edges of a cold range can lie in pages that were never punched out, so its bytes are not known to be zeros.
// Punching its whole pages again costs next to nothing, and makes sure.
void Heap::clear(const Allocation& allocation) const {
  const auto& [record, address, length] = allocation.hold;
  const uint64_t start = allocation.file_offset;
  const uint64_t from = round_up(start + allocation.warm, page_size()), to = round_down(start + length, page_size());
  const bool punched = from < to && file_.punch(from, to - from);
  fill(allocation, nullptr);
  std::memset(address, 0, punched ? from - start : length);
  if (punched) std::memset(address + (to - start), 0, start + length - to);
}

uint64_t Heap::file_offset(const Hold& block) {
  Lock lock(*this);
  return space_.file_offset(block.record.index);
}

Mapping Heap::map_private(uint64_t offset, uint64_t length) const {
  const uint64_t lead = offset % page_size();
  return file_.map_private(offset - lead, lead + length);
}

// Write calls on one file wait for each other, and page faults do not. So only one block at a time is filled by write
// calls. A race here lets two blocks be written at once, which only costs time.
bool Heap::may_write(const Allocation& allocation) const {
  const uint64_t serial = allocation.hold.record.serial, last_write = header_.last_write, now = milliseconds_now();
  if (header_.writer != serial && now - last_write < kWritersTurn) return false;
  header_.writer = serial;
  header_.last_write = now;
  return true;
}

// Does the steps that can fail before an operation changes anything, so that the operation cannot fail half-way.
void Heap::make_ready() {
  if (!table_.has_spare()) reap_dead();
  if (!table_.has_spare()) table_.add_chunk();
  make_ready_to_hold();
}

// Like make_ready(), for an operation that needs no unused record and so works on a full table too.
void Heap::make_ready_to_hold() {
  if (me_ == kNobody) join();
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

// Returns a hold on a ticket's target. Throws if the target is a block that cannot be mapped.
Hold Heap::hold_target(Index index) {
  return hold(index, table_[index].kind == Kind::Block ? space_.enter(index) : nullptr);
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

// Frees a block, a channel or a queue if nothing needs it any more (PINNED).
void Heap::settle(Index index) {
  Record& record = table_[index];
  if (record.holders != 0 || record.tickets != 0) return;
  if (record.kind == Kind::Block) {
    header_.used_bytes -= record.size;
    header_.blocks -= 1;
    space_.free(index);
  } else if (carries_tickets(record.kind) && !outlasts_its_pins(index)) {
    table_.remove(record.kind == Kind::Queue ? header_.queues : header_.channels, index);
    table_.give_back(index);
  }
}

void Heap::release(Index index) noexcept try {
  age_if_due();
  bool sweep_now = false;
  {
    Lock lock(*this);
    const Record& record = table_[index];
    const bool block = record.kind == Kind::Block;
    if (block) space_.leave(record.segment);
    if (--holds_[index] != 0) return;
    // A forked child exits without releasing its holds, so the other holders may be dead. Check for that once enough
    // memory has been left to them.
    if (record.tickets == 0 && record.holders > 1) {
      left_to_others_ += block ? uint64_t(record.size) : unread_bytes(index);
      if (left_to_others_ >= kReleasePerProbe) {
        left_to_others_ = 0;
        reap_dead_holders(index);
      }
    }
    sweep_now = !block && table_[index].forwards;
    remove_holder(me_, index);
    sweep_now |= record.kind == Kind::Queue && record.holders == 0 && outlasts_its_pins(index);
    if (!block && orphaned(index)) {
      header_.orphaned_since_sweep += unread_bytes(index);
      sweep_now |= header_.orphaned_since_sweep >= kReleasePerProbe;
    }
  }
  sweep_now ? sweep(false) : sweep_if_due();
} catch (const std::exception&) {
  // The hold stays until this process ends.
}

bool Heap::alone(Index index, bool after_sweep) {
  if (after_sweep) sweep(true);
  Lock lock(*this);
  return table_[index].holders == 1 && table_[index].tickets == 0 && holds_[index] == 1;
}

void Heap::set_limits(uint64_t max_bytes, uint64_t max_idle_bytes) {
  Lock lock(*this);
  header_.max_bytes = max_bytes;
  header_.max_idle_bytes = max_idle_bytes;
  space_.owe(header_.idle_bytes);
}

Stats Heap::stats() {
  sweep(true);
  Lock lock(*this);
  uint64_t members = 0, guests = 0;
  for (uint32_t number = 0; number < header_.member_end; ++number) {
    const Member& member = header_.members[number];
    const bool is_alive = member.state == State::Process || (member.state == State::Immortal && lives(member));
    members += is_alive;
    guests += is_alive && member.guest;
  }
  return {header_.used_bytes, header_.idle_bytes, file_.resident_bytes(), header_.blocks, header_.tickets,
          members, guests, header_.max_bytes, header_.max_idle_bytes};
}

void Heap::trim() {
  sweep(true);
  Lock lock(*this);
  // A rebuild gives the free ranges the lowest records, so that the table can end earlier.
  if (can_punch() && table_.is_sparse()) rebuild();
  table_.punch_unused();
  space_.owe_all_idle();
  space_.unmap_unused();
}

}  // namespace torchshare::heap
