#include "space.h"

#include <algorithm>

namespace torchshare::heap {
namespace {

constexpr uint64_t kSmallestLarge = 64 << 10;
constexpr uint64_t kSmallestSegment[] = {4 << 20, 64 << 20};  // by arena
constexpr uint64_t kLargestStep = 256 << 20;
constexpr uint64_t kSmallestPunch = 1 << 20;
constexpr uint64_t kOverhead = 2 << 20;
constexpr int kTriesInBin = 8;

Arena arena_for(uint64_t size) { return size < kSmallestLarge ? kSmall : kLarge; }

int log2_of(uint64_t value) { return 63 - __builtin_clzll(value); }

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
  // Its own bin may hold smaller ranges, but it is also where a freed block of this very size went.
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
  if (size < kSmallestPunch) return kNone;
  const Bins& bins = header_.bins[kLarge][true];
  uint32_t bin = bin_for(size);
  while (bin > 0 && bins.lists[bin].first == kNone) --bin;
  const Index warm = bins.lists[bin].first;
  const Index next = warm == kNone ? kNone : Index(table_[warm].neighbours.next);
  const bool fits = next != kNone && table_[next].kind == Kind::Cold && table_[warm].size + table_[next].size >= size;
  return fits ? warm : kNone;
}

Index Space::grow(uint64_t size) {
  const Arena arena = arena_for(size);
  const uint64_t exact = round_up(size, kSmallestLarge);
  // Segments grow with the heap, so that they stay few, and leave room for a slightly larger request.
  const uint64_t step = std::clamp<uint64_t>(header_.used_bytes / 4, kSmallestSegment[arena], kLargestStep);
  const uint64_t wanted = std::max(exact, step);
  try {
    return add_segment(arena, round_up(wanted, uint64_t(1) << (log2_of(wanted) - 3)));
  } catch (const Error&) {
    return add_segment(arena, exact);  // a limit on file size or address space may still allow this
  }
}

Index Space::add_segment(Arena arena, uint64_t size) {
  const uint32_t number = header_.segment_count;
  if (number == kMaxSegments) {
    throw Error("the shared heap has its " + std::to_string(kMaxSegments) +
                " segments, and none has room. Hold fewer tensors at once.");
  }
  const uint64_t offset = header_.file_size;
  views_.resize(number + 1);
  Mapping mapping = map(offset, size);
  file_.grow(offset + size);
  views_[number].mapping = std::move(mapping);

  header_.file_size = offset + size;
  Segment& segment = header_.segments[number];
  segment.offset = offset;
  segment.size = size;
  segment.arena = arena;
  header_.segment_count = number + 1;  // COMMIT
  return add_cold(number, 0, size, kNone);
}

Index Space::add_cold(uint16_t segment, uint64_t offset, uint64_t size, Index before) {
  const Index index = table_.take();
  Record& range = table_[index];
  range.segment = segment;
  range.offset = offset;
  range.size = size;
  range.neighbours.previous = before;
  range.neighbours.next = kNone;
  if (before != kNone) table_[before].neighbours.next = index;
  range.kind = Kind::Cold;
  list(index);
  return index;
}

void Space::carve(Index range, uint64_t size) {
  unlist(range);
  if (table_[range].size < size) {
    const Index next = table_[range].neighbours.next;
    unlist(next);
    table_[range].kind = table_[next].kind;  // which is what the part beyond `size` must stay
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

void Space::free(Index block) {
  table_[block].kind = Kind::Warm;  // COMMIT
  list(merge(block));
  shed();
}

uint64_t Space::idle_limit() const {
  if (!header_.can_punch) return UINT64_MAX;
  const uint64_t most = header_.max_bytes, used = header_.used_bytes;
  // The table, and pages that a block only partly covers, are resident too. They come out of the cap.
  const uint64_t cap = header_.max_idle_bytes - std::min(header_.max_idle_bytes / 16, kOverhead);
  return std::min<uint64_t>(cap, most ? most - std::min(most, used) : UINT64_MAX);
}

void Space::shed() {
  for (const uint64_t limit = idle_limit(); header_.idle_bytes > limit;) {
    const uint64_t excess = round_up(header_.idle_bytes - limit, kSmallestPunch);
    Index oldest = header_.warm_by_age.last;
    unlist(oldest);
    if (const uint64_t size = table_[oldest].size; size > excess && table_.has_spare()) {
      const Index tail = split(oldest, size - excess);
      list(std::exchange(oldest, tail));
    }
    cool(oldest);
  }
}

void Space::cool(Index range) {
  const uint64_t from = table_[range].offset, to = from + table_[range].size;
  table_[range].kind = Kind::Cold;
  range = merge(range);
  punch(range, from, to);
  list(range);
}

// Punches out the pages that touch [from, to) and lie wholly within the free range.
void Space::punch(Index index, uint64_t from, uint64_t to) const {
  const Record& range = table_[index];
  const uint64_t page = page_size();
  from = std::max(round_down(from, page), round_up(range.offset, page));
  to = std::min(round_up(to, page), round_down(range.offset + range.size, page));
  if (from < to) file_.punch(header_.segments[range.segment].offset + from, to - from);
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

void Space::rebuild(std::vector<Index> blocks) {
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

  std::sort(blocks.begin(), blocks.end(), [&](Index a, Index b) { return file_offset(a) < file_offset(b); });
  auto block = blocks.begin();
  for (uint32_t segment = 0; segment < header_.segment_count; ++segment) {
    Index before = kNone;
    uint64_t covered = 0;
    const auto gap_until = [&](uint64_t end) {
      if (covered == end) return;
      before = add_cold(segment, covered, end - covered, before);
      punch(before, covered, end);
    };
    for (; block != blocks.end() && table_[*block].segment == segment; ++block) {
      Record& record = table_[*block];
      gap_until(record.offset);
      record.neighbours.previous = before;
      record.neighbours.next = kNone;
      if (before != kNone) table_[before].neighbours.next = *block;
      before = *block;
      covered = record.offset + record.size;
    }
    gap_until(header_.segments[segment].size);
  }
}

uint64_t Space::file_offset(Index range) const {
  return header_.segments[table_[range].segment].offset + table_[range].offset;
}

Space::View& Space::view_of(Index range) {
  const uint16_t number = table_[range].segment;
  if (number >= views_.size()) views_.resize(number + 1);
  View& view = views_[number];
  if (!view.mapping) view.mapping = map(header_.segments[number].offset, header_.segments[number].size);
  return view;
}

char* Space::enter(Index range) {
  View& view = view_of(range);
  if (view.mapped.empty()) view.mapped.resize(header_.segments[table_[range].segment].size / kSmallestLarge + 1);
  view.users += 1;
  return view.mapping.as<char>() + table_[range].offset;
}

bool Space::note_mapped(Index index, uint64_t warm) noexcept {
  const Record& block = table_[index];
  if (arena_for(block.size) == kSmall) return true;
  const auto stretches = views_[block.segment].mapped.begin();
  const auto first = stretches + block.offset / kSmallestLarge;
  const auto middle = stretches + (block.offset + warm) / kSmallestLarge;
  const bool before = std::find(first, middle, false) == middle;
  std::fill(first, middle, true);
  std::fill(middle, stretches + (block.offset + block.size) / kSmallestLarge, false);
  return before;
}

void Space::forget_mapped() noexcept {
  for (View& view : views_) std::fill(view.mapped.begin(), view.mapped.end(), false);
}

bool Space::try_to_map(Index range) try {
  view_of(range);
  return true;
} catch (const Error&) {
  return false;
}

Mapping Space::map(uint64_t offset, uint64_t size) {
  try {
    return file_.map(offset, size);
  } catch (const Error&) {
    unmap_unused();
    return file_.map(offset, size);
  }
}

void Space::unmap_unused() noexcept {
  if (!file_.intact()) return;  // they could not be mapped again
  for (View& view : views_) {
    if (view.users == 0) view = View();
  }
}

}  // namespace torchshare::heap
