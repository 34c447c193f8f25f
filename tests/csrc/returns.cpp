// Memory, address space and room in the file come back without a call of stats() or trim().
#include <sys/resource.h>

#include "checker.h"

namespace tests {
namespace {

// Does small operations until `done` is true. `done` must read the header directly, because stats() would sweep.
void work_until(Heap& heap, const std::function<bool()>& done) {
  for (int tries = 0; tries < 10'000 && !done(); ++tries, usleep(1000)) heap.release(make_block(heap, 100).index());
  CHECK(done());
}

}  // namespace

TEST(staged_ticket_ends_with_its_member_and_not_with_a_fork) {
  const auto heap = Heap::create();
  const Hold end = heap->open_channel(0);
  const Block block = make_block(*heap, 100);
  const Ticket tickets[] = {heap->stage(block.hold.record), heap->stage(block.hold.record)};
  heap->release(block.index());
  CHECK(Child([&] {
          heap->stage(make_block(*heap, 100).hold.record);
          post(*heap, 100, end.record);
        }).finishes());
  const Stats stats = stats_with(*heap, 1);
  CHECK(stats.blocks == 2 && stats.tickets == 3);

  heap->cancel(tickets[0]);
  for (int times = 0; times < 2; ++times) heap->post(tickets, 2, heap->name_of(end.record));
  CHECK_SOUND(Checker(*heap).fault());
  CHECK(heap->stats().tickets == 2);
  heap->release(end.record.index);
  CHECK(heap->stats().blocks == 0);
}

TEST(small_blocks_that_a_dead_child_held_return_as_they_are_dropped) {
  const auto heap = Heap::create();
  std::vector<Index> blocks;
  for (int count = 0; count < 4096; ++count) blocks.push_back(heap->allocate(4 * KiB).hold.record.index);
  CHECK(Child([] {}).finishes());
  const Checker checker(*heap);
  for (const Index index : blocks) heap->release(index);
  CHECK(checker.header().blocks == 0);
}

TEST(blocks_that_were_dropped_before_a_child_died_return_in_time) {
  const auto heap = Heap::create();
  heap->set_limits(0, MiB);
  const Block block = make_block(*heap, 100);
  const Checker checker(*heap);
  {
    const Child child([] { pause(); });
    heap->release(block.index());
    CHECK(checker.header().blocks == 1);
  }
  work_until(*heap, [&] { return checker.header().blocks == 0; });
}

TEST(closed_channels_are_searched_for_once_they_pin_enough) {
  const auto heap = Heap::create();
  const Checker checker(*heap);
  const auto close_with = [&](uint64_t length) {
    const Hold end = heap->open_channel(UINT64_MAX);
    const Hold block = heap->allocate(length).hold;
    issue(*heap, block.record, end.record);
    heap->release(block.record.index);
    heap->release(end.record.index);
  };
  for (int count = 0; count < 100; ++count) close_with(16);
  CHECK(checker.header().last_look == 0 && checker.header().tickets == 100);
  close_with(4 * MiB);
  CHECK(checker.header().tickets == 0);
  close_with(64 * MiB);  // This much starts a search at once, however recent the last one is.
  CHECK(checker.header().tickets == 0);
  close_with(4 * MiB);
  work_until(*heap, [&] { return checker.header().tickets == 0; });
}

// The sizes add up to 3 GiB. The reader attaches the heap separately, so it has its own mappings as another process
// would. It keeps each block until the next has arrived.
TEST(big_growing_sizes_need_room_for_only_a_few_of_them) {
  const auto heap = Heap::create();
  heap->set_limits(0, 256 * MiB);
  const auto reader = Heap::attach(heap->reopen().get());
  const uint64_t mapped = address_space_in_use();
  const Limit limit(RLIMIT_FSIZE, 640 * MiB);
  Index previous = kNone;
  for (uint64_t length = MiB; length < 150 * MiB; length += length / 20) {
    const Hold block = heap->allocate(length).hold;
    const Index received = reader->redeem(issue(*heap, block.record, {})).record.index;
    heap->release(block.record.index);
    if (const Index done = std::exchange(previous, received)) reader->release(done);
    CHECK(address_space_in_use() < mapped + 2 * 500 * MiB);
  }
  CHECK_SOUND(Checker(*heap).fault());
}

TEST(segment_in_the_place_of_a_retired_one_is_mapped_anew) {
  const auto heap = Heap::create();
  const auto reader = Heap::attach(heap->reopen().get());
  for (const uint64_t length : {MiB, uint64_t(100), 70 * MiB, MiB}) {
    const Block block = receive(*reader, post(*heap, length, {}));
    CHECK(block.intact());
    reader->release(block.index());
  }
  CHECK(!heap->can_punch() || Checker(*heap).header().segment_count == 1);
}

TEST(a_small_operation_returns_only_a_few_mib_of_what_the_dead_held) {
  const auto heap = Heap::create();
  heap->set_limits(0, 0);
  const Checker checker(*heap);
  const auto leave_64_mib = [&] {
    Child([&] { heap->allocate(64 * MiB); }).finishes();
    while (checker.header().used_bytes != 0) {
      checker.header().last_sweep = 0;
      heap->release(heap->open_channel(0).record.index);
    }
    CHECK(checker.header().idle_bytes >= 56 * MiB);
  };
  leave_64_mib();
  for (int count = 0; count < 16; ++count) heap->release(heap->open_channel(0).record.index);
  CHECK(checker.header().idle_bytes == 0);
  leave_64_mib();
  heap->sweep(false);
  CHECK(checker.header().idle_bytes == 0);
}

}  // namespace tests
