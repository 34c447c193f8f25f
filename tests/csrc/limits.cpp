// Each test reaches a real limit, and checks that the error names it, that nothing is harmed, and that the heap works
// again afterwards.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

#include "checker.h"
#include "heap/procfs.h"

namespace tests {
namespace {

// Forks while `obstacle` keeps the heap from recording the child as a holder (DOUBT). The parent then drops a block
// and dies, and other blocks are allocated. The child must still find the dropped block unchanged.
void fork_in_doubt(const std::function<std::shared_ptr<void>(Heap&)>& obstacle) {
  const auto heap = Heap::create();
  const Gate reused, checked;
  CHECK(Child([&] {
          const Block block = make_block(*heap, 5000), kept = make_block(*heap, 5000);
          auto in_force = obstacle(*heap);
          if (fork() != 0) return heap->release(block.index());
          in_force.reset();
          reused.wait();
          CHECK(block.intact() && kept.intact());
          heap->release(block.index());
          CHECK(block.intact());
          checked.open();
        }).finishes());
  CHECK(stats_with(*heap, 1).blocks == 2);
  heap->trim();
  for (int count = 0; count < 8; ++count) make_block(*heap, 5000);
  CHECK_SOUND(Checker(*heap).fault());
  reused.open();
  checked.wait();
}

int descriptor_of(Heap& heap, const Block& block) {
  const Ticket ticket = issue(heap, block.hold.record, {});
  heap.cancel(ticket);
  return ticket.descriptor;
}

}  // namespace

TEST(big_every_member_slot_is_a_process) {
  static_assert(kMaxMembers >= 1024);
  const auto heap = Heap::create();
  const Block inherited = make_block(*heap, 100);
  const Gate ready, done;
  std::vector<Child> children;
  while (children.size() + 1 < kMaxMembers) {
    children.emplace_back([&] {
      const Block own = make_block(*heap, 100);
      ready.open();
      done.wait();
      CHECK(own.intact() && inherited.intact());
    });
    ready.wait();
  }
  heap->release(inherited.index());
  CHECK(stats_with(*heap, kMaxMembers).blocks == kMaxMembers);
  CHECK(mentions(error_of([&] { Heap::attach(heap->reopen().get()); }), "Run fewer processes"));
  CHECK(mentions(error_of([&] { heap->reserve_seat(); }), "2048 members"));
  CHECK_SOUND(Checker(*heap).fault());
  done.open(children.size());
  for (Child& child : children) CHECK(child.finishes());
  CHECK(stats_with(*heap, 1).blocks == 0);
}

TEST(big_table_is_filled) {
  if (memory_room().bytes < 4096 * MiB) skip("a full table takes 1 GiB, and this machine has little to spare");
  const auto heap = Heap::create();
  const Block block = make_block(*heap, 100);
  const Hold end = heap->open_channel(0);
  uint64_t tickets = 0;
  Ticket last;
  const std::string error = error_of([&] {
    for (;; ++tickets) last = issue(*heap, block.hold.record, end.record);
  });
  CHECK(mentions(error, "table is full") && tickets > kMaxChunks * kChunkRecords - 16);
  CHECK(mentions(error_of([&] { heap->allocate(100); }), "Stack small tensors"));
  CHECK(receive(*heap, {last, block.pattern}).intact());
  heap->release(end.record.index);
  CHECK(make_block(*heap, 100).intact() && block.intact());
  heap->trim();
  CHECK(!heap->can_punch() || heap->stats().resident_bytes < MiB);
}

TEST(fork_without_descriptors_leaks_rather_than_reuses) {
  fork_in_doubt([](Heap&) { return std::make_shared<Limit>(RLIMIT_NOFILE, 0); });
}

TEST(fork_with_the_heap_closed_leaks_rather_than_reuses) {
  fork_in_doubt([](Heap& heap) {
    const Block block = make_block(heap, 1);
    const int descriptor = descriptor_of(heap, block);
    heap.release(block.index());
    close(descriptor);
    return nullptr;
  });
}

TEST(child_of_a_fork_in_doubt_joins_when_it_can) {
  const auto heap = Heap::create();
  const Block inherited = make_block(*heap, 100);
  const Letter letter = post(*heap, 100, {});
  auto limit = std::make_unique<Limit>(RLIMIT_NOFILE, 0);
  Child child([&] {
    CHECK(mentions(error_of([&] { heap->allocate(1); }), "ulimit -n"));
    limit.reset();
    CHECK(receive(*heap, letter).intact() && make_block(*heap, 100).intact());
    heap->release(inherited.index());
    CHECK(Child([&] { CHECK(inherited.intact()); }).finishes());
  });
  limit.reset();
  CHECK(child.finishes());
  CHECK(stats_with(*heap, 1).blocks == 1 && inherited.intact());
  CHECK_SOUND(Checker(*heap).fault());
}

TEST(big_address_space_runs_out) {
  const auto heap = Heap::create();
  const Block block = make_block(*heap, 100);
  const Letter unmapped = post(*heap, MiB, {});
  heap->trim();
  {
    const Limit limit(RLIMIT_AS, address_space_in_use() + 16 * MiB);
    CHECK(mentions(error_of([&] { heap->allocate(100 * MiB); }), "ulimit -v"));
    CHECK(mentions(error_of([&] { heap->redeem(unmapped.ticket); }), "ulimit -v"));
    CHECK(make_block(*heap, 100).intact());
  }
  CHECK(receive(*heap, unmapped).intact() && block.intact());
  CHECK_SOUND(Checker(*heap).fault());
}

// The existing segment has room, but is too large to map under the limit. A segment of the block's own size fits.
TEST(big_block_fits_in_the_address_space_that_is_left) {
  const auto heap = Heap::create();
  const Index large = heap->allocate(200 * MiB).hold.record.index;
  post(*heap, MiB, {});  // keeps the segment from being retired
  heap->release(large);
  heap->trim();
  const Limit limit(RLIMIT_AS, address_space_in_use() + 16 * MiB);
  CHECK(make_block(*heap, MiB).intact());
}

TEST(file_size_runs_out) {
  const auto heap = Heap::create();
  heap->set_limits(0, 256 * MiB);
  std::vector<Block> blocks;
  {
    const Limit limit(RLIMIT_FSIZE, 16 * MiB);
    const auto fill = [&] {
      while (true) blocks.push_back(make_block(*heap, MiB));
    };
    CHECK(mentions(error_of(fill), "ulimit -f") && blocks.size() >= 8);
    heap->release(blocks.back().index());
    blocks.back() = make_block(*heap, MiB);
  }
  blocks.push_back(make_block(*heap, MiB));
  for (const Block& block : blocks) CHECK(block.intact());
  CHECK_SOUND(Checker(*heap).fault());
}

// allocate() creates no pages, so this test uses up no memory even if the request is wrongly accepted.
TEST(more_than_the_machine_has_is_refused_even_without_descriptors) {
  const auto heap = Heap::create();
  struct sysinfo machine;
  CHECK(sysinfo(&machine) == 0);
  const uint64_t length = 2 * (uint64_t(machine.totalram) + machine.totalswap) * machine.mem_unit;
  CHECK(mentions(error_of([&] { heap->allocate(length); }), "has left"));
  const Limit limit(RLIMIT_NOFILE, 0);
  CHECK(mentions(error_of([&] { heap->allocate(length); }), "has left"));
  CHECK(mentions(error_of([&] { heap->allocate(UINT64_MAX); }), "limit for one storage"));
}

// Only /proc shows that the pipe is still open. A process that cannot read /proc must keep the ticket.
TEST(unread_ticket_survives_a_sweep_without_descriptors) {
  const auto heap = Heap::create();
  int ends[2];
  struct stat status;
  CHECK(pipe(ends) == 0 && fstat(ends[0], &status) == 0);
  const Hold end = heap->open_channel(status.st_ino);
  post(*heap, 100, end.record);
  heap->release(end.record.index);
  const int lowest_free = Descriptor(dup(ends[0])).get();
  for (const int most : {0, lowest_free + 1}) {
    const Limit limit(RLIMIT_NOFILE, most);
    CHECK(heap->stats().tickets == 1);
  }
  close(ends[0]);
  CHECK(heap->stats().tickets == 0);
}

TEST(file_that_takes_the_heaps_number_is_left_alone) {
  const auto heap = Heap::create();
  heap->set_limits(0, 8 * MiB);
  const Block block = make_block(*heap, MiB), freed = make_block(*heap, MiB);
  const Gate released;
  Child holder([&] {
    released.wait();
    CHECK(block.intact());
  });
  Checker checker(*heap);
  const Descriptor own(memfd_create("own", 0));
  const std::string content(32 * MiB, 'x');
  CHECK(write(own.get(), content.data(), content.size()) == ssize_t(content.size()));
  CHECK(dup2(own.get(), descriptor_of(*heap, block)) >= 0);

  heap->release(block.index());  // The holder must count as alive, though it has no lock on the other file.
  heap->release(freed.index());
  heap->release(make_block(*heap, MiB).index());
  heap->trim();
  CHECK(mentions(error_of([&] { heap->allocate(100 * MiB); }), "has closed descriptor"));
  released.open();
  CHECK(holder.finishes());
  std::string after(content.size() + 1, 0);
  after.resize(pread(own.get(), after.data(), after.size(), 0));
  CHECK(after == content);
  CHECK_SOUND(checker.fault());
}

// If the heap took the number of a closed stream, whatever is printed to that stream would overwrite the header.
TEST(no_descriptor_of_the_heap_takes_a_standard_streams_number) {
  CHECK(Child([] {
          close(STDIN_FILENO);
          close(STDOUT_FILENO);
          const auto heap = Heap::create();
          const Seat seat = heap->reserve_seat();
          const Descriptor handed = heap->reopen();
          const auto again = Heap::attach(handed.get());
          CHECK(fcntl(STDIN_FILENO, F_GETFD) < 0 && fcntl(STDOUT_FILENO, F_GETFD) < 0);
        }).finishes());
}

}  // namespace tests
