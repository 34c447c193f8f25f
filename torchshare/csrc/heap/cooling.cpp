// Choosing the idle memory that goes back to the kernel. Heap::pay() punches it out.
#include <algorithm>

#include "space.h"

namespace torchshare::heap {
namespace {

constexpr uint64_t kSmallestPunch = 1 << 20, kLargestPunch = 4 << 20;
constexpr uint64_t kOverhead = 2 << 20;
constexpr uint64_t kPeriod = 750, kQuietTime = 1000;  // in milliseconds

}  // namespace

uint64_t Space::idle_limit() const {
  if (!header_.can_punch) return UINT64_MAX;
  const uint64_t most = header_.max_bytes, used = header_.used_bytes;
  // The table is resident too, and so are pages that a block only partly covers. Lower the cap to allow for them.
  const uint64_t cap = header_.max_idle_bytes - std::min(header_.max_idle_bytes / 16, kOverhead);
  return std::min({cap, most ? less(most, used) : UINT64_MAX, header_.draining ? kSmallestPunch : UINT64_MAX});
}

void Space::owe(uint64_t bytes) {
  if (header_.idle_bytes > idle_limit()) debt_.above_limit += bytes;
}

void Space::owe_all_idle() {
  if (header_.can_punch) debt_.in_any_case = header_.idle_bytes;
}

// A range's own age would say little: a large one is new again whenever a small block is cut from it and freed. So
// this counts instead. If at least so many bytes were idle throughout a period, the heap did not need them.
void Space::age() {
  const uint64_t now = milliseconds_now(), idle = header_.idle_bytes;
  const bool was_quiet = now - header_.last_ageing >= kQuietTime;
  header_.last_ageing = now;
  if (!header_.can_punch || (!was_quiet && now - header_.period_start < kPeriod)) return;
  const uint64_t unused = round_down(was_quiet ? idle : std::min<uint64_t>(header_.least_idle, idle), kSmallestPunch);
  debt_.in_any_case += unused;
  header_.period_start = now;
  header_.least_idle = idle - unused;
}

void Space::note_taken(uint64_t size, uint64_t cold) {
  if (header_.idle_bytes < header_.least_idle) header_.least_idle = header_.idle_bytes;
  if (header_.draining && (cold != 0 || arena_for(size) == kLarge)) header_.draining = false;
  if (cold == 0 || !header_.can_punch) return;
  cold_taken_ += cold;
  debt_.in_any_case += round_down(std::min<uint64_t>(cold_taken_, header_.idle_bytes), kSmallestPunch);
  cold_taken_ %= kSmallestPunch;
  owe(cold);  // max_bytes now leaves less room for idle memory
}

bool Space::owe_empty_segments() {
  const auto is_free = [](Kind kind) { return kind == Kind::Warm || kind == Kind::Cold; };
  const uint64_t before = debt_.in_any_case;
  for (uint32_t number = 0; number < header_.segment_count; ++number) {
    const Segment& segment = header_.segments[number];
    if (segment.serial == 0 || segment.arena != kLarge) continue;
    Index range = segment.first;
    while (range != kNone && is_free(table_[range].kind)) range = table_[range].neighbours.next;
    if (range != kNone) continue;
    for (range = segment.first; range != kNone; range = table_[range].neighbours.next) {
      if (table_[range].kind != Kind::Warm) continue;
      make_oldest(range);
      debt_.in_any_case += table_[range].size;
    }
  }
  return debt_.in_any_case != before;
}

void Space::make_oldest(Index range) {
  table_.remove(header_.warm_by_age, range, &Record::age);
  table_.append(header_.warm_by_age, range, &Record::age);
}

Piece Space::begin_cooling(Debt& debt, Life life) {
  const Debt added = take_debt();
  debt = {debt.above_limit + added.above_limit, debt.in_any_case + added.in_any_case};
  const uint64_t owed = std::max(debt.in_any_case, std::min(debt.above_limit, less(header_.idle_bytes, idle_limit())));
  Index range = header_.warm_by_age.last;
  if (owed == 0 || range == kNone) return {};

  unlist(range);
  const bool can_split = table_.has_spare();
  const uint64_t wanted = std::min(round_up(owed, kSmallestPunch), kLargestPunch);
  if (const uint64_t size = table_[range].size; size > wanted && can_split) {
    const Index head = std::exchange(range, split(range, size - wanted));
    list(head);
    make_oldest(head);
  }
  debt = {less(debt.above_limit, table_[range].size), less(debt.in_any_case, table_[range].size)};
  if (can_split) range = widen_to_pages(range);

  Record& record = table_[range];
  record.cooler() = life;
  record.kind = Kind::Cooling;  // COMMIT
  table_.push(header_.cooling, range);
  const uint64_t from = round_up(file_offset(range), page_size());
  return {range, from, less(round_down(file_offset(range) + record.size, page_size()), from)};
}

// Only whole pages can be punched out. So this widens an unlisted range to the edges of its first and last page, with
// bytes from its neighbours if they are cold. The result is unlisted.
Index Space::widen_to_pages(Index range) {
  const auto can_give = [&](Index neighbour, uint64_t size) {
    return size != 0 && neighbour != kNone && table_[neighbour].kind == Kind::Cold && table_[neighbour].size >= size;
  };
  const uint64_t from = table_[range].offset, to = from + table_[range].size;
  const uint64_t lead = from % page_size(), rest = round_up(to, page_size()) - to;
  if (const Index next = table_[range].neighbours.next; can_give(next, rest)) {
    carve(next, rest);
    absorb_next(range);
  }
  if (Index before = table_[range].neighbours.previous; can_give(before, lead)) {
    unlist(before);
    if (const uint64_t size = table_[before].size; size > lead) list(std::exchange(before, split(before, size - lead)));
    absorb_next(before);
    return before;
  }
  return range;
}

void Space::end_cooling(Index range) {
  table_.remove(header_.cooling, range);
  table_[range].kind = Kind::Cold;  // COMMIT
  range = merge(range);
  const Links& neighbours = table_[range].neighbours;
  neighbours.previous == kNone && neighbours.next == kNone ? retire(range) : list(range);
}

}  // namespace torchshare::heap
