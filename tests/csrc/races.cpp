// Random work on one heap, from many threads and from processes that are killed at random moments.
#include <deque>
#include <random>
#include <thread>

#include "checker.h"

namespace tests {
namespace {

// Holds some blocks and some unread messages, and checks each as it lets go of it.
class Worker {
 public:
  Worker(Heap& heap, unsigned seed) : heap_(heap), random_(seed), end_(heap.open_channel(0)) {}

  ~Worker() {
    while (!blocks_.empty()) drop();
    heap_.release(end_.record.index);
  }

  void step() {
    const unsigned choice = random_() % 200;
    if (choice == 0) return heap_.trim();
    if (choice == 1) return heap_.set_limits(0, random_() % (2 * MiB));
    if (choice == 2) return change_channel();
    if (choice < 50) return blocks_.push_back(make_block(heap_, length()));
    if (choice < 90) return letters_.push_back(post(heap_, length(), end_.record));
    if (choice < 130) return read();
    for (int count = blocks_.size() > 30 ? 2 : 1; count > 0 && !blocks_.empty(); --count) drop();
  }

  void check() const {
    for (const Block& block : blocks_) CHECK(block.intact());
  }

 private:
  uint64_t length() { return 1 + random_() % (uint64_t(2) << random_() % 18); }

  void read() {
    if (letters_.empty()) return;
    blocks_.push_back(receive(heap_, letters_.front()));
    letters_.pop_front();
  }

  void drop() {
    std::swap(blocks_[random_() % blocks_.size()], blocks_.back());
    CHECK(blocks_.back().intact());
    heap_.release(blocks_.back().index());
    blocks_.pop_back();
  }

  void change_channel() {
    letters_.clear();
    heap_.release(std::exchange(end_, heap_.open_channel(0)).record.index);
  }

  Heap& heap_;
  std::minstd_rand random_;
  Hold end_;
  std::vector<Block> blocks_;
  std::deque<Letter> letters_;
};

void check_empty(Heap& heap) {
  const Stats stats = stats_with(heap, 1);
  CHECK(stats.blocks == 0 && stats.tickets == 0);
  CHECK_SOUND(Checker(heap).fault());
  heap.trim();
  CHECK(!heap.can_punch() || heap.stats().resident_bytes < MiB);
}

// Runs `meanwhile` again and again, while threads work.
void with_threads(Heap& heap, const Action& meanwhile) {
  std::atomic<int> running = 4;
  std::vector<std::thread> threads;
  for (unsigned seed = 1; seed <= 4; ++seed) {
    threads.emplace_back([&, seed] {
      Worker worker(heap, seed);
      for (int step = 0; step < 1500; ++step) worker.step();
      --running;
    });
  }
  do meanwhile();
  while (running > 0);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

TEST(invariants_hold_after_every_step) {
  const auto heap = Heap::create();
  {
    Checker checker(*heap);
    Worker worker(*heap, 1);
    for (int step = 0; step < 3000; ++step) {
      worker.step();
      CHECK_SOUND(checker.fault());
    }
  }
  check_empty(*heap);
}

TEST(threads_share_a_heap) {
  const auto heap = Heap::create();
  const Block shared = make_block(*heap, 100);
  with_threads(*heap, [&] {
    CHECK(receive(*heap, {issue(*heap, shared.hold.record, {}), shared.pattern}).intact());
    heap->release(shared.index());
    CHECK(heap->alone(shared.index()));
  });
  heap->release(shared.index());
  check_empty(*heap);
}

// The child must not use malloc, because a sanitizer does not reset malloc's locks after a fork.
TEST(threads_work_while_another_forks) {
  const auto heap = Heap::create();
  with_threads(*heap, [&] {
    const Block block = make_block(*heap, 5000);
    const std::string before(block.hold.address, block.hold.length);
    const Gate released;
    Child child([&] {
      released.wait();
      heap->release(heap->allocate(64).hold.record.index);
      CHECK(before.compare(0, before.size(), block.hold.address, block.hold.length) == 0);
    });
    heap->release(block.index());
    heap->release(make_block(*heap, 5000).index());
    released.open();
    CHECK(child.finishes());
  });
  check_empty(*heap);
}

// Unlike a crash point, a kill can also land within the lock's own code, or on a process that waits for it.
TEST(processes_are_killed_at_random) {
  const auto heap = Heap::create();
  {
    Worker survivor(*heap, 1);
    std::deque<Child> victims;
    for (unsigned round = 2; round < 300; ++round) {
      victims.emplace_back([&] {
        for (Worker victim(*heap, round);;) {
          victim.step();
          for (int count = 0; count < 200; ++count) heap->release(heap->allocate(64 * count + 1).hold.record.index);
        }
      });
      for (int step = 0; step < 20; ++step) survivor.step();
      if (victims.size() > 2) victims.pop_front();
    }
    survivor.check();
  }
  check_empty(*heap);
}

}  // namespace tests
