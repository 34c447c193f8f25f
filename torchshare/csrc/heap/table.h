// This process's view of the header and the table: records, the lists through them, and holders' bits.
// Callers hold the heap's lock.
#pragma once

#include <vector>

#include "file.h"
#include "layout.h"

namespace torchshare::heap {

class Table {
 public:
  static void format(const File& file, uint64_t id);
  // These two throw unless `file` is a heap of this version.
  static void check_identity(const File& file);
  explicit Table(const File& file);

  Header& header() const { return *header_.as<Header>(); }
  Record& operator[](Index index) const { return chunk(index).records[index % kChunkRecords]; }
  // Whether a reference from outside still names the record that it was made for (SERIAL).
  bool matches(Index index, uint64_t serial) const;

  // Maps the chunks that other members have added.
  void catch_up();
  // Whether enough records are unused for one operation, and for a rebuild after it.
  bool has_spare() const;
  void add_chunk();
  Index take();
  void give_back(Index index);
  // Rebuilds the list of unused records, and lowers `record_end` to just after the last record in use.
  void compact();
  // Whether so many records are unused that a rebuild is worth its time.
  bool is_sparse() const;
  // Returns to the kernel the table's pages that lie beyond the last record, and beyond the last member's row of
  // bits.
  void punch_unused() const;

  // push() adds to the front of the list, and append() to the back.
  void push(List& list, Index index, Links Record::*links = &Record::peers) const;
  void append(List& list, Index index, Links Record::*links = &Record::peers) const;
  void remove(List& list, Index index, Links Record::*links = &Record::peers) const;

  bool holds(uint32_t member, Index index) const { return word(member, index) >> index % 64 & 1; }
  void set_hold(uint32_t member, Index index, bool value) const;
  void copy_holds(uint32_t from, uint32_t to) const;

  // `visit` may clear the bit that it is called for.
  template <class Visit>
  void for_each_hold(uint32_t member, Visit visit) const {
    for (Index base = 0; base < header().record_end; base += 64) {
      for (uint64_t bits = word(member, base); bits; bits &= bits - 1) visit(base + __builtin_ctzll(bits));
    }
  }

 private:
  Chunk& chunk(Index index) const { return *chunks_[index / kChunkRecords].as<Chunk>(); }
  Cell<uint64_t>& word(uint32_t member, Index index) const {
    return chunk(index).holds[member][index % kChunkRecords / 64];
  }

  const File& file_;
  Mapping header_;
  std::vector<Mapping> chunks_;
};

}  // namespace torchshare::heap
