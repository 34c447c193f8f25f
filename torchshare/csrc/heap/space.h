// The segments, and which of their ranges are free. Callers hold the heap's lock.
//
// A free range is warm (it has its pages) or cold (they were punched out). Neighbours of one
// temperature merge, and each range sits in a bin by its size, so that a fit is found in constant time.
#pragma once

#include "table.h"

namespace torchshare::heap {

class Space {
 public:
  Space(const File& file, Table& table) : file_(file), table_(table), header_(table.header()) {}

  // The size of a block for `length` bytes.
  static uint64_t size_for(uint64_t length);

  // A free range of that temperature with room for `size`, or kNone.
  Index find(Kind temperature, uint64_t size) const;
  // The largest warm range, if it has room for `size` only together with the cold range after it.
  Index find_partly_warm(uint64_t size) const;
  // Adds a segment with room for `size`, and returns its cold range.
  Index grow(uint64_t size);
  // Takes the first `size` bytes of a free range off the lists. They keep its record. If it is too short,
  // the rest comes from the free range after it.
  void carve(Index range, uint64_t size);
  void free(Index block);
  // Punches out the oldest warm ranges until the limits hold.
  void shed();
  // Makes every gap between `blocks` a cold range.
  void rebuild(std::vector<Index> blocks);

  // A segment stays mapped in this process from enter() until the matching leave().
  char* enter(Index range);
  void leave(uint16_t segment) noexcept { views_[segment].users -= 1; }
  bool try_to_map(Index range);
  // Whether this process's page tables cover the first `warm` bytes of an entered block. From now on they
  // are taken to cover those, and not the rest. It is a hint: a wrong answer only costs time.
  bool note_mapped(Index block, uint64_t warm) noexcept;
  void forget_mapped() noexcept;
  void unmap_unused() noexcept;
  uint64_t file_offset(Index range) const;

 private:
  struct View {
    Mapping mapping;
    uint64_t users = 0;
    std::vector<bool> mapped;  // for each stretch of kSmallestLarge
  };

  View& view_of(Index range);
  Mapping map(uint64_t offset, uint64_t size);
  Index add_segment(Arena arena, uint64_t size);
  Index add_cold(uint16_t segment, uint64_t offset, uint64_t size, Index before);
  Index split(Index range, uint64_t size);
  void absorb_next(Index range);
  Index merge(Index range);
  void cool(Index range);
  void punch(Index range, uint64_t from, uint64_t to) const;
  Bins& bins_of(const Record& range) const;
  void list(Index range);
  void unlist(Index range);
  uint64_t idle_limit() const;

  const File& file_;
  Table& table_;
  Header& header_;
  std::vector<View> views_;
};

}  // namespace torchshare::heap
