// The segments, and which of their ranges are free. Callers hold the heap's lock.
//
// A free range is warm (it has its pages) or cold (they were punched out). Neighbours of the same temperature merge.
// Each free range is listed in the bin for its size, so that a fit is found in constant time. A range that has been
// taken out of its bin is called unlisted.
// The methods are in space.cpp (ranges), segments.cpp and cooling.cpp.
#pragma once

#include "table.h"

namespace torchshare::heap {

constexpr uint64_t kSmallestLarge = 64 << 10;
constexpr uint64_t kTimePerAgeing = 100;  // in milliseconds

inline Arena arena_for(uint64_t size) { return size < kSmallestLarge ? kSmall : kLarge; }
inline int log2_of(uint64_t value) { return 63 - __builtin_clzll(value); }

// The idle bytes that an operation has to punch out once it has let go of the lock (BRIEF). Each operation
// owes only what it has freed itself, so a small one is not held up by the debt of a large one.
struct Debt {
  uint64_t above_limit = 0;  // owed only for as long as more is idle than the limits allow
  uint64_t in_any_case = 0;
};

// A range that this process is cooling, and the whole pages in it.
struct Piece {
  Index range = kNone;
  uint64_t file_offset = 0, size = 0;
};

class Space {
 public:
  Space(const File& file, Table& table) : file_(file), table_(table), header_(table.header()) {}

  // The size of a block for `length` bytes.
  static uint64_t size_for(uint64_t length);

  // A free range of that temperature with room for `size`, or kNone.
  Index find(Kind temperature, uint64_t size) const;
  // One of the largest warm ranges that has room for `size` only together with the cold range after it.
  Index find_partly_warm(uint64_t size) const;
  // Adds a segment with room for `size`, and returns its cold range.
  Index grow(uint64_t size);
  // Unlists the first `size` bytes of a free range, which keep the range's record. If the range is shorter than
  // `size`, the missing bytes come from the free range after it.
  void carve(Index range, uint64_t size);
  void free(Index range);
  // Makes every gap between the blocks and cooling ranges in `taken` a free range.
  void rebuild(std::vector<Index> taken);

  // These add to the debt of the operation in progress.
  void owe(uint64_t bytes);
  void owe_all_idle();
  // Owes the idle memory that nobody has reused for about a second. An operation calls it when it is time: after
  // it has taken idle memory, or before it frees any. Asking for the time needs no lock.
  void age();
  bool is_time_to_age() const { return milliseconds_now() - header_.last_ageing >= kTimePerAgeing; }
  // Called once a block of `size` bytes is carved, of which `cold` have no pages. As many idle bytes are then owed, so
  // that the heap takes no more from the kernel while it has memory to give back.
  void note_taken(uint64_t size, uint64_t cold);
  // Runs `take_back`, which frees memory that other processes left behind. This operation does not owe that memory,
  // so any debt that results is dropped, and the heap is marked as overdue for later operations to pay.
  template <class TakeBack>
  void on_behalf_of_others(TakeBack take_back) {
    const uint64_t own = debt_.above_limit;
    take_back();
    if (std::exchange(debt_.above_limit, own) != own) header_.overdue = true;
  }
  void note_overdue() { header_.overdue = header_.idle_bytes > idle_limit(); }
  // Adds to the debt the warm ranges of each large segment that has no block, so that the segment is retired once
  // they are punched out. Returns false if there are no such ranges.
  bool owe_empty_segments();
  // Moves the debt of the operation in progress into `debt`, and marks the next few MiB to punch out as cooling.
  // Returns a piece without a range once the debt is paid.
  Piece begin_cooling(Debt& debt, Life life);
  void end_cooling(Index range);
  // Makes a cooling range warm again if the process that was punching it out has died.
  template <class HasDied>
  void reap_cooling(HasDied has_died) {
    for (Index range = header_.cooling.first, next; range != kNone; range = next) {
      next = table_[range].peers.next;
      if (!has_died(Life(table_[range].cooler()))) continue;
      table_.remove(header_.cooling, range);
      free(range);
    }
  }

  // Chores are the punching and unmapping that wait until the heap's lock is free. These three methods need only the
  // process's mutex.
  bool has_chores() const { return debt_.above_limit || debt_.in_any_case || !unwanted_.empty(); }
  Debt take_debt() { return std::exchange(debt_, {}); }
  std::vector<Mapping> take_unwanted() { return std::exchange(unwanted_, {}); }

  // Drops this process's mappings of the segments that other members have retired.
  void catch_up() {
    if (retirements_ != header_.retirements) unmap_retired();
  }
  // A segment stays mapped in this process from enter() until the matching leave().
  char* enter(Index range);
  void leave(uint16_t segment) noexcept { views_[segment].users -= 1; }
  // Like enter(), but returns null where mapping the segment would use up address space that is limited.
  char* enter_if_cheap(Index range);
  bool try_to_map(Index range);
  // Returns the address of a range without enter(). The address is valid only until the next call that maps a
  // segment, or until the heap's lock is released.
  char* address_of(Index range) { return view_of(range).mapping.as<char>() + table_[range].offset; }
  // Returns whether this process's page tables cover the first `warm` bytes of an entered block. It then records
  // those bytes as covered, and the rest of the block as not covered. The answer is a hint: a wrong one only costs
  // time.
  bool note_mapped(Index block, uint64_t warm) noexcept;
  void forget_mapped() noexcept;
  void unmap_unused();
  uint64_t file_offset(Index range) const;

 private:
  struct View {
    Mapping mapping;
    uint64_t serial = 0;  // of the segment
    uint64_t users = 0;
    std::vector<bool> mapped;  // for each kSmallestLarge bytes: whether this process's page tables cover them
  };

  View& view_of(Index range);
  Mapping map(uint64_t offset, uint64_t size);
  Index add_segment(Arena arena, uint64_t size);
  uint64_t first_gap_in_file(uint64_t size) const;
  void retire(Index range);
  void unmap_retired();
  void discard(View& view);
  Index add_free(Kind temperature, uint16_t segment, uint64_t offset, uint64_t size, Index before);
  void link_after(Index before, Index index);
  Index split(Index range, uint64_t size);
  void absorb_next(Index range);
  Index merge(Index range);
  void make_oldest(Index range);
  Index widen_to_pages(Index range);
  Bins& bins_of(const Record& range) const;
  void list(Index range);
  void unlist(Index range);
  uint64_t idle_limit() const;

  const File& file_;
  Table& table_;
  Header& header_;
  std::vector<View> views_;
  uint64_t retirements_ = 0;       // the header's count of retirements when `views_` was last brought up to date
  std::vector<Mapping> unwanted_;  // to be unmapped without the lock
  Debt debt_;
  uint64_t cold_taken_ = 0;  // and not yet owed, since it is less than is worth punching out
};

}  // namespace torchshare::heap
