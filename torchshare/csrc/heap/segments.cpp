// Adding and retiring segments, and this process's mappings of them.
#include <algorithm>

#include "space.h"

namespace torchshare::heap {
namespace {

constexpr uint64_t kSmallestSegment[] = {4 << 20, 64 << 20};  // by arena
constexpr uint64_t kLargestStep = 256 << 20;

}  // namespace

Index Space::grow(uint64_t size) {
  const Arena arena = arena_for(size);
  const uint64_t exact = round_up(size, kSmallestLarge);
  // The more the heap holds, the larger the segment, so that segments stay few. The size is also rounded up, to leave
  // room for a slightly larger request later.
  const uint64_t step = std::clamp<uint64_t>(header_.used_bytes / 4, kSmallestSegment[arena], kLargestStep);
  const uint64_t wanted = std::max(exact, step);
  try {
    return add_segment(arena, round_up(wanted, uint64_t(1) << (log2_of(wanted) - 3)));
  } catch (const Error&) {
    return add_segment(arena, exact);  // The exact size may still fit under a limit on file size or address space.
  }
}

Index Space::add_segment(Arena arena, uint64_t size) {
  uint32_t number = 0;
  while (number < header_.segment_count && header_.segments[number].serial != 0) ++number;
  if (number == kMaxSegments) {
    throw Error("the shared heap has its " + std::to_string(kMaxSegments) +
                " segments, and none has room. Hold fewer tensors at once.");
  }
  const uint64_t offset = first_gap_in_file(size);
  if (number >= views_.size()) views_.resize(number + 1);
  Mapping mapping = map(offset, size);
  file_.grow(offset + size);

  header_.file_size = std::max<uint64_t>(header_.file_size, offset + size);
  header_.segment_count = std::max<uint32_t>(header_.segment_count, number + 1);
  header_.serial += 1;
  Segment& segment = header_.segments[number];
  segment.offset = offset;
  segment.size = size;
  segment.arena = arena;
  segment.serial = header_.serial;  // COMMIT
  views_[number].mapping = std::move(mapping);
  views_[number].serial = segment.serial;
  return add_free(Kind::Cold, number, 0, size, kNone);
}

// A retired segment's place in the file is reused, so the file's size depends only on how much is in use at one time.
uint64_t Space::first_gap_in_file(uint64_t size) const {
  std::vector<std::pair<uint64_t, uint64_t>> regions;  // offset, size
  for (uint32_t number = 0; number < header_.chunk_count; ++number) {
    regions.emplace_back(header_.chunk_offsets[number], sizeof(Chunk));
  }
  for (uint32_t number = 0; number < header_.segment_count; ++number) {
    const Segment& segment = header_.segments[number];
    if (segment.serial != 0) regions.emplace_back(segment.offset, segment.size);
  }
  std::sort(regions.begin(), regions.end());
  uint64_t covered = header_.chunk_offsets[0];  // the first chunk follows the header
  for (const auto& [offset, length] : regions) {
    if (offset - covered >= size) break;
    covered = offset + length;
  }
  return covered;
}

// `range` is unlisted, cold, and the whole of its segment.
void Space::retire(Index range) {
  header_.retirements += 1;
  header_.segments[table_[range].segment].serial = 0;  // COMMIT
  table_.give_back(range);
  unmap_retired();
}

Space::View& Space::view_of(Index range) {
  const uint16_t number = table_[range].segment;
  if (number >= views_.size()) views_.resize(number + 1);
  View& view = views_[number];
  if (!view.mapping) {
    view.mapping = map(header_.segments[number].offset, header_.segments[number].size);
    view.serial = header_.segments[number].serial;
  }
  return view;
}

char* Space::enter(Index range) {
  View& view = view_of(range);
  if (view.mapped.empty()) view.mapped.resize(header_.segments[table_[range].segment].size / kSmallestLarge + 1);
  view.users += 1;
  return view.mapping.as<char>() + table_[range].offset;
}

char* Space::enter_if_cheap(Index range) {
  const uint16_t number = table_[range].segment;
  if (number >= views_.size()) views_.resize(number + 1);
  if (views_[number].mapping || (!address_space_is_limited() && try_to_map(range))) return enter(range);
  views_[number].serial = header_.segments[number].serial;
  views_[number].users += 1;
  return nullptr;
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
    unwanted_.clear();
    return file_.map(offset, size);
  }
}

void Space::unmap_unused() {
  if (!file_.intact()) return;  // Without the heap's descriptor, a segment could not be mapped again.
  for (View& view : views_) {
    if (view.users == 0) discard(view);
  }
}

void Space::unmap_retired() {
  for (size_t number = 0; number < views_.size(); ++number) {
    if (views_[number].serial != header_.segments[number].serial) discard(views_[number]);
  }
  retirements_ = header_.retirements;
}

void Space::discard(View& view) {
  if (view.mapping) unwanted_.push_back(std::move(view.mapping));
  view = View();
}

}  // namespace torchshare::heap
