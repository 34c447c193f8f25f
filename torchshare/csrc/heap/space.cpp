#include "space.h"

#include <algorithm>

namespace torchshare::heap {
namespace {

constexpr uint64_t kSmallestPartlyWarm = 1 << 20;
constexpr int kTriesInBin = 8;

// Eight bins for each power of two.
uint32_t bin_for(uint64_t size) {
  const uint64_t units = size / kAlignment;
  if (units < 16) return units;
  const int shift = log2_of(units) - 3;
  return shift * 8 + (units >> shift);
}

}  // namespace

uint64_t Space::size_for(uint64_t length) {
  const uint64_t size = round_up(length, kAlignment);
  return arena_for(size) == kSmall ? size : round_up(size, page_size());
}

Index Space::find(Kind temperature, uint64_t size) const {
  const Bins& bins = header_.bins[arena_for(size)][temperature == Kind::Warm];
  uint32_t bin = bin_for(size);
  // The bin for `size` may also hold ranges that are too small. Try a few of its ranges anyway, because a freed block
  // of exactly this size would be there.
  Index range = bins.lists[bin].first;
  for (int tries = 0; range != kNone && tries < kTriesInBin; ++tries, range = table_[range].peers.next) {
    if (table_[range].size >= size) return range;
  }
  for (++bin; bin < kBins; bin = round_up(bin + 1, 64)) {
    if (const uint64_t filled = bins.filled[bin / 64] >> bin % 64) {
      return bins.lists[bin + __builtin_ctzll(filled)].first;
    }
  }
  return kNone;
}

Index Space::find_partly_warm(uint64_t size) const {
  if (size < kSmallestPartlyWarm) return kNone;
  const Bins& bins = header_.bins[kLarge][true];
  int tries = 0;
  for (uint32_t bin = bin_for(size); bin > 0; --bin) {
    for (Index warm = bins.lists[bin].first; warm != kNone; warm = table_[warm].peers.next) {
      const Index next = table_[warm].neighbours.next;
      if (next != kNone && table_[next].kind == Kind::Cold && table_[warm].size + table_[next].size >= size) return warm;
      if (++tries == kTriesInBin) return kNone;
    }
  }
  return kNone;
}

Index Space::add_free(Kind temperature, uint16_t segment, uint64_t offset, uint64_t size, Index before) {
  const Index index = table_.take();
  Record& range = table_[index];
  range.segment = segment;
  range.offset = offset;
  range.size = size;
  range.kind = temperature;
  link_after(before, index);
  list(index);
  return index;
}

// Makes a range the last of its segment so far.
void Space::link_after(Index before, Index index) {
  Record& range = table_[index];
  range.neighbours.previous = before;
  range.neighbours.next = kNone;
  (before != kNone ? table_[before].neighbours.next : header_.segments[range.segment].first) = index;
}

void Space::carve(Index range, uint64_t size) {
  unlist(range);
  if (table_[range].size < size) {
    const Index next = table_[range].neighbours.next;
    unlist(next);
    table_[range].kind = table_[next].kind;  // The part beyond `size` must keep the temperature of `next`.
    absorb_next(range);
  }
  if (table_[range].size > size) list(split(range, size));
}

// Cuts an unlisted range after `size` bytes, and returns the rest, also unlisted.
Index Space::split(Index index, uint64_t size) {
  const Index rest_index = table_.take();
  Record &range = table_[index], &rest = table_[rest_index];
  rest.segment = range.segment;
  rest.offset = range.offset + size;
  rest.size = range.size - size;
  rest.neighbours.previous = index;
  rest.neighbours.next = range.neighbours.next;
  if (rest.neighbours.next != kNone) table_[rest.neighbours.next].neighbours.previous = rest_index;
  rest.kind = range.kind;
  range.neighbours.next = rest_index;
  range.size = size;
  return rest_index;
}

// Both ranges are unlisted.
void Space::absorb_next(Index index) {
  Record& range = table_[index];
  const Index gone = range.neighbours.next;
  range.size += table_[gone].size;
  range.neighbours.next = table_[gone].neighbours.next;
  if (range.neighbours.next != kNone) table_[range.neighbours.next].neighbours.previous = index;
  table_.give_back(gone);
}

// Joins an unlisted range with its neighbours of the same temperature. The result is unlisted.
Index Space::merge(Index index) {
  const Kind temperature = table_[index].kind;
  if (const Index next = table_[index].neighbours.next; next != kNone && table_[next].kind == temperature) {
    unlist(next);
    absorb_next(index);
  }
  if (const Index before = table_[index].neighbours.previous; before != kNone && table_[before].kind == temperature) {
    unlist(before);
    absorb_next(before);
    return before;
  }
  return index;
}

void Space::free(Index range) {
  const uint64_t size = table_[range].size;
  table_[range].kind = Kind::Warm;  // COMMIT
  list(merge(range));
  owe(size);
}

Bins& Space::bins_of(const Record& range) const {
  return header_.bins[header_.segments[range.segment].arena][range.kind == Kind::Warm];
}

void Space::list(Index index) {
  const Record& range = table_[index];
  Bins& bins = bins_of(range);
  const uint32_t bin = bin_for(range.size);
  table_.push(bins.lists[bin], index);
  bins.filled[bin / 64] = bins.filled[bin / 64] | uint64_t(1) << bin % 64;
  if (range.kind == Kind::Warm) {
    table_.push(header_.warm_by_age, index, &Record::age);
    header_.idle_bytes += range.size;
  }
}

void Space::unlist(Index index) {
  const Record& range = table_[index];
  Bins& bins = bins_of(range);
  const uint32_t bin = bin_for(range.size);
  table_.remove(bins.lists[bin], index);
  if (bins.lists[bin].first == kNone) bins.filled[bin / 64] = bins.filled[bin / 64] & ~(uint64_t(1) << bin % 64);
  if (range.kind == Kind::Warm) {
    table_.remove(header_.warm_by_age, index, &Record::age);
    header_.idle_bytes -= range.size;
  }
}

void Space::rebuild(std::vector<Index> taken) {
  const auto clear = [](auto& cell) {
    if (cell != 0) cell = 0;
  };
  for (auto& of_arena : header_.bins) {
    for (Bins& bins : of_arena) {
      for (auto& filled : bins.filled) clear(filled);
      for (List& bin : bins.lists) clear(bin.first), clear(bin.last);
    }
  }
  header_.warm_by_age.first = kNone;
  header_.warm_by_age.last = kNone;
  header_.idle_bytes = 0;

  const auto place = [&](Index range) {
    return std::pair<uint16_t, uint64_t>(table_[range].segment, table_[range].offset);
  };
  std::sort(taken.begin(), taken.end(), [&](Index a, Index b) { return place(a) < place(b); });
  auto range = taken.begin();
  for (uint32_t segment = 0; segment < header_.segment_count; ++segment) {
    if (header_.segments[segment].serial == 0) continue;
    Index before = kNone;
    uint64_t covered = 0;
    const auto gap_until = [&](uint64_t end) {
      if (covered != end) before = add_free(Kind::Warm, segment, covered, end - covered, before);
    };
    for (; range != taken.end() && table_[*range].segment == segment; ++range) {
      gap_until(table_[*range].offset);
      link_after(std::exchange(before, *range), *range);
      covered = table_[*range].offset + table_[*range].size;
    }
    gap_until(header_.segments[segment].size);
  }
  owe_all_idle();  // Which gaps have pages is unknown after a rebuild, so all count as warm and are punched out.
}

uint64_t Space::file_offset(Index range) const {
  return header_.segments[table_[range].segment].offset + table_[range].offset;
}

}  // namespace torchshare::heap
