// Checks the heap's invariants from its file alone. The checker shares no code with the heap except layout.h. No
// process may change the heap during a check.
#pragma once

#include <vector>

#include "harness.h"

namespace tests {

class Checker {
 public:
  explicit Checker(const Heap& heap);

  // These two return the broken rule, or an empty string.
  // truth_fault() checks the truth, which must be right between any two stores, and so after any death.
  std::string truth_fault();
  // fault() also checks the derived fields, which must be right whenever the lock is free.
  std::string fault();
  // Stores `value` in `cell`, and fails the test unless fault() then reports `rule`. It restores the cell afterwards.
  template <class T>
  void expect(Cell<T>& cell, T value, const char* rule) {
    const T before = cell;
    cell = value;
    context = std::string(rule) + " is expected, and this was found: " + fault();
    CHECK(mentions(fault(), rule));
    cell = before;
    CHECK(fault().empty());
  }

  Header& header() const { return *file_.as<Header>(); }
  Record& record(Index index) const { return chunk(index).records[index % kChunkRecords]; }
  Cell<uint64_t>& holds(uint32_t member, Index index) const {
    return chunk(index).holds[member][index % kChunkRecords / 64];
  }

 private:
  struct Pins {
    uint32_t holders = 0, tickets = 0, unread = 0, in_messages = 0;
  };

  Chunk& chunk(Index index) const {
    return *reinterpret_cast<Chunk*>(file_.as<char>() + header().chunk_offsets[index / kChunkRecords]);
  }
  void map_file();
  std::vector<Index> all(std::initializer_list<Kind> kinds) const;
  std::vector<Index> walk(const List& list, Links Record::*links) const;
  void check_regions() const;
  void check_blocks() const;
  std::vector<Pins> count_pins() const;
  void check_pins() const;
  void check_windows() const;
  void check_messages(Index queue, uint32_t tickets) const;
  void check_tiling() const;
  void check_bins() const;
  void check_unused() const;

  Descriptor descriptor_;
  Mapping file_;
  uint64_t size_ = 0;
};

#define CHECK_SOUND(expression)                                   \
  if (const std::string fault = (expression); !fault.empty()) { \
    tests::fail("the checker found: " + fault, __FILE__, __LINE__); \
  }

}  // namespace tests
