// Each test kills a process, the victim, before the first store of an operation, then before the second, and so on,
// with a fresh heap each time. Two more processes are then killed while they recover the heap. The surviving process
// checks that the heap and its own blocks are intact.
#include <random>

#include "checker.h"

namespace tests {
namespace {

constexpr uint64_t kSizes[] = {1, 700, 9000, 68 * KiB};

// A heap in use: live blocks between warm and cold ranges in both arenas, and unread messages.
struct World {
  std::unique_ptr<Heap> heap = Heap::create();
  Hold end = heap->open_channel(0);
  std::vector<Block> blocks;
  std::vector<Letter> letters;
  Letter contested;  // the one message that a victim may take

  World() {
    std::vector<Block> gaps;
    for (const uint64_t size : kSizes) {
      gaps.push_back(make_block(*heap, size));
      blocks.push_back(make_block(*heap, size));
      gaps.push_back(make_block(*heap, size));
      letters.push_back(post(*heap, size, end.record));
    }
    contested = post(*heap, 300, end.record);
    for (size_t at = 0; at < gaps.size(); ++at) {
      // Until this call no idle memory is kept, so the earlier gaps are cold.
      if (at == 3) heap->set_limits(0, 4 * MiB);
      heap->release(gaps[at].index());
    }
  }

  // Allocates a block without filling it, because a victim never reads its pages and creating them takes time.
  Index allocate(uint64_t length) const { return heap->allocate(length).hold.record.index; }

  void check_contents() const {
    for (const Block& block : blocks) CHECK(block.intact());
  }

  // Checks that the survivor's blocks and messages are unchanged, even after the free memory has been handed out
  // again. Then releases them, and checks that the heap is empty.
  void use_and_empty() {
    for (const uint64_t size : kSizes) {
      for (int count = 0; count < 3; ++count) blocks.push_back(make_block(*heap, size));
    }
    for (const Letter& letter : letters) blocks.push_back(receive(*heap, letter));
    try {
      blocks.push_back(receive(*heap, contested));
    } catch (const Expired&) {
    }
    check_contents();
    for (const Block& block : blocks) heap->release(block.index());
    heap->release(end.record.index);
    const Stats stats = stats_with(*heap, 1);
    CHECK(stats.blocks == 0 && stats.tickets == 0 && stats.used_bytes == 0);
  }
};

// An operation runs in the victim. It prepares, calls `arm` to start the count of stores, and then does the work that
// the kill interrupts.
using Operation = std::function<void(World&, const Action& arm)>;

struct Outcome {
  bool finished, needed_recovery;
};

Outcome crash_once(const Operation& operation, long store, std::minstd_rand& random) {
  World world;
  Checker checker(*world.heap);
  // The recoverers are forked before the victim, because a fork takes the lock and would itself recover the heap.
  const Gate gates[2];
  std::vector<Child> recoverers;
  for (const Gate& gate : gates) {
    recoverers.emplace_back([&, last = random() % 400 + 1] {
      gate.wait();
      die_before_store(last);
      world.heap->stats();
    });
  }

  const bool finished = Child([&] { operation(world, [&] { die_before_store(store); }); }).finishes();
  CHECK_SOUND(checker.truth_fault());
  const bool needed_recovery = !checker.fault().empty();
  for (int at = 0; at < 2; ++at) {
    gates[at].open();
    recoverers[at].finishes();
    CHECK_SOUND(checker.truth_fault());
  }
  world.check_contents();
  stats_with(*world.heap, 1);
  CHECK_SOUND(checker.fault());
  world.use_and_empty();
  CHECK_SOUND(checker.fault());
  return {finished, needed_recovery};
}

void crash_at_every_store(const Operation& operation) {
  const long stride = crash_stride();
  std::minstd_rand random;
  long deaths = 0, recoveries = 0;
  for (long store = 1;; store += stride, ++deaths) {
    context = "killed before store " + std::to_string(store);
    const Outcome outcome = crash_once(operation, store, random);
    CHECK(!(outcome.finished && outcome.needed_recovery));
    if (outcome.finished) break;
    recoveries += outcome.needed_recovery;
  }
  CHECK(deaths > 0 && (recoveries > 0 || stride > 1));
  std::printf("%ld deaths, of which %ld left the heap in need of recovery\n", deaths, recoveries);
}

// Leaves a member that has died with blocks, a staged ticket, and unread messages on a channel of its own.
void leave_a_dead_member(const World& world) {
  Child([&] {
    world.allocate(100), world.allocate(80 * KiB);
    world.heap->stage(world.blocks[0].hold.record);
    const Hold outer = world.heap->open_channel(0), inner = world.heap->open_channel(0);
    post(*world.heap, 100, inner.record);
    issue(*world.heap, inner.record, outer.record);  // so `inner` is an orphan only once `outer` is gone
  }).finishes();
}

}  // namespace

#define CRASH_TEST(name)                                    \
  void name##_operation(World& world, const Action& arm); \
  TEST(name) { crash_at_every_store(name##_operation); }  \
  void name##_operation(World& world, const Action& arm)

CRASH_TEST(crash_in_allocate) {
  arm();
  for (const uint64_t length : {9000, 100, 20'000, 66'000, 200'000}) world.allocate(length);  // warm, cold, split, whole
}

CRASH_TEST(crash_in_allocate_partly_warm) {
  const Allocation first = world.heap->allocate(2 * MiB);
  world.heap->release(first.hold.record.index);
  arm();
  const Allocation second = world.heap->allocate(3 * MiB);
  CHECK(second.warm >= 2 * MiB && second.warm < 3 * MiB);
}

CRASH_TEST(crash_in_grow) {
  arm();
  world.allocate(100 * MiB);
}

CRASH_TEST(crash_in_retiring_an_outgrown_segment) {
  world.heap->set_limits(0, 256 * MiB);
  world.allocate(63 * MiB);
  world.heap->release(world.allocate(5 * MiB));  // in a segment of its own
  const Checker checker(*world.heap);
  arm();
  world.allocate(100 * MiB);
  CHECK(checker.header().retirements == 1);
}

CRASH_TEST(crash_in_add_chunk) {
  Checker checker(*world.heap);
  const Reference block = world.blocks[0].hold.record;
  while (checker.header().record_end < kChunkRecords - 8) issue(*world.heap, block, world.end.record);
  arm();
  for (int count = 0; count < 2; ++count) issue(*world.heap, block, world.end.record);
  CHECK(checker.header().chunk_count == 2);
}

CRASH_TEST(crash_in_release) {
  const Index left = world.allocate(20'000), middle = world.allocate(20'000), right = world.allocate(20'000);
  const Index above_the_cap = world.allocate(5 * MiB);
  arm();
  for (const Index index : {left, right, middle, above_the_cap, world.blocks[1].index()}) world.heap->release(index);
}

CRASH_TEST(crash_in_shed) {
  const Index first = world.allocate(3 * MiB), between = world.allocate(MiB), second = world.allocate(3 * MiB);
  world.heap->release(first);
  arm();
  world.heap->release(second);
  world.heap->set_limits(0, MiB);
  world.heap->release(between);
}

CRASH_TEST(crash_in_issue_and_cancel) {
  const Block block = make_block(*world.heap, 100);
  arm();
  const Ticket ticket = issue(*world.heap, block.hold.record, world.end.record);
  issue(*world.heap, world.blocks[0].hold.record, world.end.record);
  world.heap->release(block.index());
  world.heap->cancel(ticket);
}

CRASH_TEST(crash_in_stage_and_post) {
  const Block block = make_block(*world.heap, 100);
  arm();
  const Ticket tickets[] = {world.heap->stage(block.hold.record), world.heap->stage(world.blocks[0].hold.record),
                            world.heap->stage(block.hold.record), world.heap->stage(block.hold.record)};
  world.heap->release(block.index());
  CHECK(receive(*world.heap, {tickets[0], block.pattern}).intact());
  // The fourth ticket stays staged, and ends when the victim does.
  world.heap->post(tickets, 3, world.heap->name_of(world.end.record));
}

// The victim is a guest in the world's heap. Its own family, with the shelf, ends with it.
CRASH_TEST(crash_in_forwarding) {
  const auto guest = Heap::attach(world.heap->reopen().get(), true), home = Heap::create();
  const Hold end = home->open_channel(0), block = guest->redeem(world.contested.ticket);
  const Ticket ticket = guest->stage(block.record);
  arm();
  guest->post(&ticket, 1, home->name_of(end.record));
  CHECK(home->shelved(guest->id()));
  home->release(end.record.index);
  CHECK(!home->shelved(guest->id()));
}

CRASH_TEST(crash_in_redeem) {
  arm();
  const Block block = receive(*world.heap, world.contested);
  CHECK(block.intact() && receive(*world.heap, world.contested).intact());
  world.heap->release(block.index());
  world.heap->release(block.index());
}

CRASH_TEST(crash_in_redeem_copy) {
  std::string copy(world.contested.pattern.length, 0);
  const Ticket::Bytes unread = issue(*world.heap, world.blocks[0].hold.record, world.end.record).encode();
  arm();
  world.heap->redeem_copy(world.contested.ticket, copy.data(), copy.size());
  CHECK(world.contested.pattern.is_in({{}, copy.data(), copy.size()}));
  world.heap->cancel_all_in(reinterpret_cast<const char*>(unread.data()), unread.size());
}

CRASH_TEST(crash_in_ageing_and_draining) {
  const Index first = world.allocate(3 * MiB), second = world.allocate(3 * MiB);
  world.heap->release(first);
  Checker checker(*world.heap);
  checker.header().last_ageing = 0;
  arm();
  world.heap->release(second);
  CHECK(checker.header().idle_bytes >= 3 * MiB && checker.header().idle_bytes < 4 * MiB);
  world.heap->drain();
  CHECK(checker.header().idle_bytes <= MiB);
}

CRASH_TEST(crash_in_returning_idle_memory_for_cold) {
  const Index idle = world.allocate(3 * MiB);
  world.allocate(MiB);
  world.heap->release(idle);
  const Checker checker(*world.heap);
  arm();
  world.allocate(5 * MiB);
  CHECK(checker.header().idle_bytes < MiB);
}

CRASH_TEST(crash_in_channels) {
  const Block block = make_block(*world.heap, 100);
  arm();
  const Hold kept = world.heap->open_channel(0), end = world.heap->open_channel(0);
  world.heap->keep_unread(kept.record.index);
  world.heap->release(kept.record.index);
  issue(*world.heap, block.hold.record, end.record);
  world.heap->release(block.index());
  world.heap->release(end.record.index);
}

CRASH_TEST(crash_in_seats) {
  const Block block = make_block(*world.heap, 100);
  arm();
  const Ticket ticket = world.heap->stage(block.hold.record);
  world.heap->post(&ticket, 1, world.heap->reserve_seat().channel);  // The Seat is a temporary, so it ends here.
  world.heap->stats();
}

CRASH_TEST(crash_in_fork) {
  world.allocate(100);
  arm();
  Child([] {}).finishes();
}

CRASH_TEST(crash_in_join) {
  leave_a_dead_member(world);
  const Descriptor descriptor = world.heap->reopen();
  arm();
  const auto heap = Heap::attach(descriptor.get());
  CHECK(receive(*heap, world.contested).intact());
}

CRASH_TEST(crash_in_reap_on_release) {
  const Index large = world.allocate(4 * MiB);
  Child([] {}).finishes();
  arm();
  world.heap->release(large);
}

CRASH_TEST(crash_in_sweep) {
  leave_a_dead_member(world);
  arm();
  world.heap->stats();
}

CRASH_TEST(crash_in_trim) {
  arm();
  world.heap->trim();
}

CRASH_TEST(crash_in_recovery) {
  Child([&] {
    die_before_store(12);
    world.allocate(100);
  }).finishes();
  arm();
  world.allocate(100);
}

}  // namespace tests
