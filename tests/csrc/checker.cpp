#include "checker.h"

#include <fcntl.h>

#include <algorithm>
#include <set>

namespace tests {
namespace {

constexpr uint32_t kMostPutBack = 1;  // No test puts back more messages at a time.

using Span = std::pair<uint64_t, uint64_t>;  // from, to

void require(bool condition, const char* rule) {
  if (!condition) throw Error(rule);
}

bool disjoint(std::vector<Span> spans) {
  std::sort(spans.begin(), spans.end());
  return std::adjacent_find(spans.begin(), spans.end(), [](Span a, Span b) { return a.second > b.first; }) ==
         spans.end();
}

bool same_members(std::vector<Index> found, const std::vector<Index>& sorted) {
  std::sort(found.begin(), found.end());
  return found == sorted;
}

uint32_t bin_of(uint64_t size) {
  uint32_t halvings = 0;
  uint64_t units = size / kAlignment;
  for (; units >= 16; units /= 2) ++halvings;
  return 8 * halvings + units;
}

}  // namespace

Checker::Checker(const Heap& heap)
    : descriptor_(open(("/proc/self/fd/" + std::to_string(heap.reopen().get())).c_str(), O_RDWR)) {
  map_file();
}

void Checker::map_file() {
  struct stat status;
  CHECK(fstat(descriptor_.get(), &status) == 0);
  if (std::exchange(size_, status.st_size) == uint64_t(status.st_size)) return;
  void* address = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_.get(), 0);
  CHECK(address != MAP_FAILED);
  file_ = Mapping(address, size_);
}

std::string Checker::truth_fault() {
  map_file();
  return error_of([&] {
    check_regions();
    check_blocks();
    count_pins();
    check_windows();
  });
}

std::string Checker::fault() {
  if (const std::string found = truth_fault(); !found.empty()) return found;
  return error_of([&] {
    require(!header().broken, "the heap is marked broken");
    check_pins();
    check_tiling();
    check_bins();
    check_unused();
  });
}

std::vector<Index> Checker::all(std::initializer_list<Kind> kinds) const {
  std::vector<Index> found;
  for (Index index = 1; index < header().record_end; ++index) {
    if (std::count(kinds.begin(), kinds.end(), Kind(record(index).kind))) found.push_back(index);
  }
  return found;
}

std::vector<Index> Checker::walk(const List& list, Links Record::*links) const {
  std::vector<Index> found;
  Index previous = kNone;
  for (Index index = list.first; index != kNone; index = (record(index).*links).next) {
    require(index < header().record_end && (record(index).*links).previous == previous, "a list is torn");
    found.push_back(previous = index);
  }
  require(list.last == previous, "a list ends elsewhere than it says");
  return found;
}

void Checker::check_regions() const {
  const Header& h = header();
  std::vector<Span> regions{{0, sizeof(Header)}, {h.file_size, UINT64_MAX}};
  for (uint32_t n = 0; n < h.chunk_count; ++n) regions.push_back({h.chunk_offsets[n], h.chunk_offsets[n] + sizeof(Chunk)});
  for (uint32_t n = 0; n < h.segment_count; ++n) {
    if (h.segments[n].serial == 0) continue;
    regions.push_back({h.segments[n].offset, h.segments[n].offset + h.segments[n].size});
  }
  require(h.file_size <= size_ && disjoint(regions), "regions overlap, or reach beyond the file");
  require(h.record_end <= h.chunk_count * kChunkRecords, "records reach beyond the table");
}

void Checker::check_blocks() const {
  std::vector<Span> spans;
  for (const Index index : all({Kind::Block, Kind::Cooling})) {
    const Record& block = record(index);
    require(block.segment < header().segment_count && header().segments[block.segment].serial != 0,
            "a block has no segment");
    const Segment& segment = header().segments[block.segment];
    require(block.offset + block.size <= segment.size && (block.kind == Kind::Cooling || block.slack < block.size),
            "a block has a wrong size");
    require(block.offset % kAlignment == 0, "a block is not aligned");
    spans.push_back({segment.offset + block.offset, segment.offset + block.offset + block.size});
  }
  require(disjoint(spans), "blocks overlap");

  std::set<uint64_t> serials;
  for (const Index index : all({Kind::Block, Kind::Channel, Kind::Queue, Kind::Ticket})) {
    const uint64_t serial = record(index).serial;
    require(serial <= header().serial && serials.insert(serial).second, "a serial is given twice");
  }
}

std::vector<Checker::Pins> Checker::count_pins() const {
  const Header& h = header();
  std::vector<Pins> pins(h.record_end);
  const auto is = [&](Index index, Kind kind) { return index < h.record_end && record(index).kind == kind; };
  const auto pinned = [&](Index index) -> Pins& {
    require(is(index, Kind::Block) || is(index, Kind::Channel) || is(index, Kind::Queue),
            "a pin is on a record that is not in use");
    return pins[index];
  };
  for (uint32_t member = 0; member < kMaxMembers; ++member) {
    const bool free = h.members[member].state == State::Free;
    require(free || member < h.member_end, "a member is beyond the last one");
    if (member > h.member_end + 4) continue;  // Reading every row would make the kernel allocate pages for each.
    for (Index base = 0; base < h.chunk_count * kChunkRecords; base += 64) {
      const uint64_t word = holds(member, base);
      require(!word || !free, "a free slot holds a record");
      for (int bit = 0; word && bit < 64; ++bit) {
        if (word >> bit & 1) pinned(base + bit).holders += 1;
      }
    }
  }
  for (const Index index : all({Kind::Ticket})) {
    pinned(record(index).ticket.target).tickets += 1;
    const uint16_t stager = record(index).stager();
    require(stager == kPosted || h.members[stager].state != State::Free, "a free slot has a staged ticket");
    if (const Index channel = record(index).ticket.channel; channel != kNone) {
      const bool loose = record(index).place.role == Role::Loose;
      require(is(channel, Kind::Queue) || (loose && is(channel, Kind::Channel)), "a ticket's channel is gone");
      (loose ? pins[channel].unread : pins[channel].in_messages) += 1;
    }
  }
  return pins;
}

void Checker::check_pins() const {
  const std::vector<Pins> pins = count_pins();
  uint64_t blocks = 0, bytes = 0, tickets = 0;
  for (const Index index : all({Kind::Block, Kind::Channel, Kind::Queue})) {
    const Record& own = record(index);
    require(own.holders == pins[index].holders && own.tickets == pins[index].tickets, "pins are miscounted");
    const bool kept = own.kind == Kind::Channel && record(index).keeps_unread() && record(index).forwards;
    require(kept || own.holders + own.tickets + pins[index].unread + pins[index].in_messages > 0,
            "a record stays without a pin");
    if (own.kind == Kind::Queue) check_messages(index, pins[index].in_messages);
    if (own.kind == Kind::Block) {
      blocks += 1, bytes += own.size, tickets += own.tickets;
      continue;
    }
    const std::vector<Index> unread = walk(own.unread, &Record::peers);
    const auto ours = [&](Index t) { return record(t).kind == Kind::Ticket && record(t).ticket.channel == index; };
    require(unread.size() == pins[index].unread && std::all_of(unread.begin(), unread.end(), ours),
            "a channel lists other tickets than its own");
  }
  const Header& h = header();
  require(h.blocks == blocks && h.used_bytes == bytes && h.tickets == tickets, "a total is wrong");
  require(same_members(walk(h.channels, &Record::peers), all({Kind::Channel})), "the list of channels is wrong");
  require(same_members(walk(h.queues, &Record::peers), all({Kind::Queue})), "the list of queues is wrong");

  std::vector<Index> listed, staged = all({Kind::Ticket});
  for (uint32_t member = 0; member < h.member_end; ++member) {
    for (const Index index : walk(h.members[member].staged, &Record::peers)) {
      require(record(index).stager() == member && record(index).ticket.channel == kNone,
              "a staged ticket is misplaced");
      listed.push_back(index);
    }
  }
  staged.erase(std::remove_if(staged.begin(), staged.end(), [&](Index t) { return record(t).stager() == kPosted; }),
               staged.end());
  require(same_members(listed, staged), "a staged ticket is misplaced");
}

void Checker::check_windows() const {
  std::map<std::pair<Index, uint32_t>, int> bodies;  // by queue and number
  for (const Index index : all({Kind::Ticket})) {
    Record& ticket = record(index);
    if (ticket.stager() == kPosted && ticket.place.role == Role::Body) bodies[{ticket.ticket.channel, ticket.place.number}] += 1;
  }
  for (const Index index : all({Kind::Queue})) {
    const uint32_t head = record(index).window.head, tail = record(index).window.tail, most = record(index).maxsize();
    require(most == 0 || tail - head <= most + uint64_t(kMostPutBack), "a queue holds more than its maxsize");
    for (uint32_t number = head; number != tail; ++number) {
      require(bodies[{index, number}] == 1, "a message has not exactly one body");
    }
  }
}

void Checker::check_messages(Index queue, uint32_t tickets) const {
  const uint32_t head = record(queue).window.head, size = record(queue).window.tail - head;
  const std::vector<Index> listed = walk(record(queue).messages, &Record::peers);
  require(listed.size() == tickets, "a queue lists other tickets than its own");
  require(record(queue).maxsize() != kKeepsNewest || size <= 1, "a Latest keeps an old version");
  uint32_t before = 0;
  for (const Index index : listed) {
    const uint32_t distance = record(index).place.number - head;
    require(record(index).ticket.channel == queue && distance < size, "a queue has a ticket outside its window");
    require(std::exchange(before, distance) <= distance, "a queue's messages are out of order");
  }
}

// Blocks and free ranges cover each segment exactly once, and know their neighbours.
void Checker::check_tiling() const {
  std::vector<std::map<uint64_t, Index>> segments(header().segment_count);
  for (const Index index : all({Kind::Block, Kind::Warm, Kind::Cold, Kind::Cooling})) {
    const Record& range = record(index);
    require(range.segment < segments.size() && segments[range.segment].emplace(range.offset, index).second,
            "ranges do not tile their segment");
  }
  for (size_t number = 0; number < segments.size(); ++number) {
    if (header().segments[number].serial == 0) {
      require(segments[number].empty(), "a retired segment has ranges");
      continue;
    }
    uint64_t covered = 0;
    Index before = kNone;
    for (const auto& [offset, index] : segments[number]) {
      const Record& range = record(index);
      require(offset == covered && range.size > 0, "ranges do not tile their segment");
      require(range.neighbours.previous == before &&
                  (before ? record(before).neighbours.next : header().segments[number].first) == index,
              "a range has wrong neighbours");
      require(!before || range.kind >= Kind::Cooling || Kind(range.kind) != record(before).kind,
              "free neighbours are not merged");
      covered += range.size;
      before = index;
    }
    require(covered == header().segments[number].size, "ranges do not tile their segment");
    require(record(before).neighbours.next == kNone, "a range has wrong neighbours");
  }
}

void Checker::check_bins() const {
  const Header& h = header();
  std::vector<Index> listed;
  for (const int arena : {0, 1}) {
    for (const int warm : {0, 1}) {
      for (uint32_t bin = 0; bin < kBins; ++bin) {
        const Bins& bins = h.bins[arena][warm];
        const std::vector<Index> ranges = walk(bins.lists[bin], &Record::peers);
        require(bool(bins.filled[bin / 64] >> bin % 64 & 1) == !ranges.empty(), "a bin's bit is wrong");
        for (const Index index : ranges) {
          const Record& range = record(index);
          require(bin_of(range.size) == bin && (range.kind == Kind::Warm) == warm &&
                      h.segments[range.segment].arena == arena,
                  "a range is in the wrong bin");
          listed.push_back(index);
        }
      }
    }
  }
  require(same_members(listed, all({Kind::Warm, Kind::Cold})), "the bins hold other than the free ranges");
  require(same_members(walk(h.warm_by_age, &Record::age), all({Kind::Warm})), "the list by age is wrong");
  require(same_members(walk(h.cooling, &Record::peers), all({Kind::Cooling})), "the list of cooling ranges is wrong");
  uint64_t idle = 0;
  for (const Index index : all({Kind::Warm})) idle += record(index).size;
  require(h.idle_bytes == idle, "idle bytes are miscounted");
  require(!h.can_punch || idle <= h.max_idle_bytes, "idle bytes are above their cap");
}

void Checker::check_unused() const {
  std::vector<Index> listed;
  for (Index index = header().unused.first; index != kNone; index = record(index).peers.next) {
    require(index < header().record_end && listed.size() < header().record_end, "a list is torn");
    listed.push_back(index);
  }
  require(listed.size() == header().unused_count && same_members(listed, all({Kind::Unused})),
          "the list of unused records is wrong");
}

// The other tests prove nothing if the checker misses faults. So each kind of damage must be reported by its own
// rule.
TEST(checker_finds_each_kind_of_damage) {
  const auto heap = Heap::create();
  heap->set_limits(0, MiB);
  const Hold end = heap->open_channel(0);
  const Block first = make_block(*heap, 640), freed = make_block(*heap, 640), last = make_block(*heap, 640);
  const Letter letter = post(*heap, 640, end.record);
  heap->cancel(issue(*heap, first.hold.record, {}));
  heap->release(freed.index());

  Checker checker(*heap);
  const auto expect = [&](auto& cell, auto value, const char* rule) { checker.expect(cell, value, rule); };
  Header& h = checker.header();
  Record &block = checker.record(last.index()), &warm = checker.record(freed.index());
  expect(h.segments[0].offset, uint64_t(h.chunk_offsets[0]), "regions overlap");
  expect(block.offset, uint64_t(64), "blocks overlap");
  expect(block.size, uint64_t(1) << 40, "wrong size");
  expect(block.serial, first.hold.record.serial, "serial is given twice");
  expect(block.kind, Kind::Warm, "not in use");
  expect(checker.record(letter.ticket.self.index).ticket.channel, first.index(), "channel is gone");
  expect(checker.holds(1, 0), uint64_t(1) << first.index(), "free slot holds");
  expect(checker.record(letter.ticket.self.index).stager(), uint16_t(1), "free slot has a staged");
  expect(checker.record(letter.ticket.self.index).stager(), uint16_t(0), "staged ticket is misplaced");
  expect(h.segments[0].serial, uint64_t(0), "has no segment");
  expect(h.member_end, 0u, "beyond the last");
  expect(h.broken, true, "broken");
  expect(block.holders, 2u, "pins are miscounted");
  expect(checker.record(end.record.index).unread.last, kNone, "ends elsewhere");
  expect(h.used_bytes, uint64_t(0), "total is wrong");
  expect(warm.size, uint64_t(704), "do not tile");
  expect(warm.neighbours.next, kNone, "wrong neighbours");
  expect(warm.kind, Kind::Cold, "wrong bin");
  expect(h.bins[0][1].filled[0], uint64_t(0), "bit is wrong");
  expect(h.idle_bytes, uint64_t(0), "idle bytes are miscounted");
  expect(h.max_idle_bytes, uint64_t(0), "above their cap");
  expect(h.unused_count, 9u, "unused records");
}

}  // namespace tests
