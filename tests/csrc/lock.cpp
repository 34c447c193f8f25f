// Checks that the lock admits one process at a time, even if processes have the same id or die, and that it is not
// held during slow work.
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <deque>

#include "checker.h"

namespace tests {
namespace {

// Only the lock's owner changes `first` and `second`. They are equal unless the owner is half-way through a change.
struct Guarded {
  std::atomic<uint64_t> word, lives, first, second;
};

[[noreturn]] void count_for_ever(const File& file, Guarded& shared) {
  const Life life = shared.lives += 1;
  const Descriptor description = file.reopen();
  File::lock(description, life);
  for (SharedMutex mutex(shared.word, file, [&](Life other) { return file.lives(other); });; mutex.unlock()) {
    if (mutex.lock(life)) shared.second = shared.first.load();
    const uint64_t before = shared.second;
    CHECK(shared.first++ == before);
    if (before % 16 == 0) sched_yield();
    CHECK(shared.second++ == before);
  }
}

// A process that has stopped with the heap's lock in hand.
Child stopped_owner(Heap& heap) {
  Child owner([&] {
    heap.sweep(false);
    die_before_store(3, SIGSTOP);
    heap.open_channel(0);
  });
  CHECK(owner.stops() && Checker(heap).header().lock != 0);
  return owner;
}

}  // namespace

// Each process is the first of its own namespace, so all of them have pid 1 and thread id 1.
TEST(big_namesakes_are_killed_around_the_lock) {
  const Descriptor ours(open("/proc/self/ns/pid", O_RDONLY));
  if (setns(ours.get(), CLONE_NEWPID) != 0) skip("this machine allows no PID namespace");
  const File file = File::create(0);
  file.grow(page_size());
  const Mapping mapping = file.map(0, page_size());
  Guarded& shared = *mapping.as<Guarded>();
  std::deque<Child> counters;
  for (int round = 0; round < 300; ++round) {
    CHECK(unshare(CLONE_NEWPID) == 0);
    counters.emplace_back([&] {
      CHECK(getpid() == 1);
      count_for_ever(file, shared);
    });
    CHECK(setns(ours.get(), CLONE_NEWPID) == 0);
    for (const uint64_t before = shared.second; shared.second < before + 20;) usleep(200);
    if (counters.size() > 3) counters.pop_front();
  }
}

TEST(lock_is_taken_from_a_dead_owner_and_never_from_a_slow_one) {
  const auto heap = Heap::create();
  Checker checker(*heap);
  const Gate start;
  Child waiter([&] {
    start.wait();
    CHECK(make_block(*heap, 100).intact());
  });
  {
    const Child owner = stopped_owner(*heap);
    const uint64_t life = checker.header().lock >> 1;
    start.open();
    while (!(checker.header().lock & 1)) usleep(1000);  // until the waiter sleeps
    usleep(100'000);
    CHECK(checker.header().lock >> 1 == life);
  }
  CHECK(waiter.finishes());
  stats_with(*heap, 1);
  CHECK_SOUND(checker.fault());
}

TEST(process_that_cannot_see_a_death_gives_up_on_the_lock) {
  const auto heap = Heap::create();
  const int descriptor = post(*heap, 100, {}).ticket.descriptor;
  stopped_owner(*heap);
  Checker(*heap).header().members[1].pid_namespace = 1;  // Its pid then tells nothing.
  close(descriptor);
  CHECK(mentions(error_of([&] { heap->allocate(100); }), "has closed descriptor"));
}

// A driver can keep a dead process's address space, and with it the file lock. Here a clone that shares it does so.
TEST(big_owner_is_dead_although_its_address_space_stays) {
  const auto heap = Heap::create();
  const Gate end;
  for (const bool waited_for : {false, true}) {
    Child owner([&] {
      static char stack[1 << 16];
      const auto keep = [](void* gate) { return static_cast<const Gate*>(gate)->wait(), 0; };
      CHECK(clone(keep, stack + sizeof stack, CLONE_VM, const_cast<Gate*>(&end)) > 0);
      make_block(*heap, 100);
      die_before_store(3);
      heap->open_channel(0);
    });
    CHECK(!owner.stops() && Checker(*heap).header().lock != 0);
    if (waited_for) owner.finishes();
    const Descriptor file = heap->reopen();
    CHECK(File::open(file.get()).lives(Checker(*heap).header().lock >> 1));
    if (!waited_for && !Descriptor(syscall(434, getpid(), 0))) owner.finishes();  // a kernel without pidfd_open
    CHECK(heap->stats().members == 1 && heap->stats().blocks == 0);
  }
  end.open(2);
}

// Each round stops the other process one store later, until it is caught punching out memory without the lock.
TEST(small_release_neither_waits_for_a_large_one_nor_finishes_it) {
  for (long store = 1;; ++store) {
    const auto heap = Heap::create();
    if (!heap->can_punch()) skip("this kernel cannot punch holes");
    heap->set_limits(0, 8 * MiB);
    const Block small = make_block(*heap, 4);
    const Checker checker(*heap);
    Child other([&] {
      heap->release(small.index());
      const Index large = heap->allocate(200 * MiB).hold.record.index;
      die_before_store(store, SIGSTOP);
      heap->release(large);
    });
    CHECK(other.stops());
    if (checker.header().lock != 0 || checker.header().cooling.first == kNone) continue;
    heap->release(small.index());
    CHECK(checker.header().idle_bytes >= 190 * MiB);
    other = Child([] {});  // kills it
    CHECK(other.finishes() && stats_with(*heap, 1).idle_bytes <= 8 * MiB);
    CHECK(checker.header().cooling.first == kNone);
    return;
  }
}

// In seccomp's strict mode the kernel kills a process at any system call but read, write and exit. An attempt is also
// killed if it runs so slowly that a sweep becomes due, so the test makes several attempts.
TEST(big_small_messages_make_no_system_call) {
  const auto heap = Heap::create();
  heap->set_limits(0, 64 * MiB);
  const Hold end = heap->open_channel(0);
  const char source[4096] = {};
  const auto exchange = [&] {
    const Allocation allocation = heap->allocate(sizeof source);
    heap->fill(allocation, source);
    const Ticket ticket = heap->stage(allocation.hold.record);
    heap->post(&ticket, 1, heap->name_of(end.record));
    heap->release(allocation.hold.record.index);
    heap->release(heap->redeem(ticket).record.index);
  };
  const auto attempt = [&] {
    exchange();
    heap->sweep(false);
    if (prctl(PR_SET_SECCOMP, 1) != 0) _exit(0);
    for (int count = 0; count < 5000; ++count) exchange();
    syscall(SYS_exit, 0);
  };
  bool passed = false;
  for (int tries = 0; tries < 20 && !passed; ++tries) passed = Child(attempt).finishes();
  CHECK(passed);
}

}  // namespace tests
