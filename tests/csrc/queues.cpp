// Tests of the queue: a kill before each store of each operation, use from many threads, and wake-ups.
#include <algorithm>
#include <cstring>
#include <set>
#include <thread>

#include "checker.h"
#include "queue/queue.h"

namespace tests {
namespace {

using torchshare::queue::Incoming, torchshare::queue::Outgoing, torchshare::queue::Queue;
using Numbers = std::vector<uint64_t>;

// A message whose content follows from its number alone. Consecutive numbers give short and long bodies, with and
// without blocks.
struct Note {
  explicit Note(uint64_t number) : body(number % 4 == 3 ? 5000 : 8 + number % 300, 0) {
    Pattern{number, body.size()}.write(body.data());
    std::memcpy(body.data(), &number, 8);
    for (uint64_t at = 0; at < number % 3; ++at) blocks.push_back({number + at, 100 + at});
  }

  std::string body;
  std::vector<Pattern> blocks;
};

struct Mailbox {
  Mailbox(Heap& heap, uint32_t maxsize) : heap(heap), hold(Queue::create(heap, maxsize)), queue(heap, hold.record) {}

  // `before_put` is called once the tickets are staged. If `send` is given, it sends the one message.
  bool put(const Numbers& numbers, const Action& before_put = [] {}, bool waits = false,
           const std::function<void(Outgoing&)>& send = nullptr) {
    const std::vector<Note> notes(numbers.begin(), numbers.end());
    std::vector<std::vector<Ticket>> tickets(notes.size());
    std::vector<Outgoing> messages;
    for (size_t at = 0; at < notes.size(); ++at) {
      for (const Pattern& pattern : notes[at].blocks) {
        const Hold block = heap.allocate(pattern.length).hold;
        pattern.write(block.address);
        tickets[at].push_back(heap.stage(block.record));
        heap.release(block.record.index);
      }
      messages.push_back({notes[at].body.data(), notes[at].body.size(), tickets[at].data(), tickets[at].size()});
    }
    before_put();
    if (send) return send(messages[0]), true;
    for (const uint64_t since = milliseconds_now(); !queue.try_put(messages.data(), messages.size());) {
      if (waits) {
        queue.wait_for_room(messages.size(), 1000, since);
        continue;
      }
      for (const auto& of_note : tickets) {
        for (const Ticket& ticket : of_note) heap.cancel(ticket);
      }
      return false;
    }
    return true;
  }

  void put_waiting(const Numbers& numbers) { put(numbers, [] {}, true); }

  void publish(uint64_t number, const Action& before = [] {}) {
    put({number}, before, false, [&](Outgoing& message) { queue.publish(message); });
  }

  // Returns the version of a Latest, and the number of its message.
  std::pair<uint64_t, uint64_t> peek() {
    Incoming message;
    const uint64_t version = queue.peek(message);
    return {version, open(message)};
  }

  void put_queue(const Mailbox& inner) {
    const Ticket ticket = heap.stage(inner.hold.record);
    Outgoing message{"queue", 5, &ticket, 1};
    CHECK(queue.try_put(&message, 1));
  }

  uint64_t get() {
    Incoming message;
    while (!queue.try_get(message)) queue.wait_for_message(1000);
    return open(message);
  }

  // Checks that a message is whole, releases it, and returns its number.
  uint64_t open(Incoming& message) {
    const bool is_long = message.bytes.empty();
    if (is_long) message.bytes.assign(message.pinned[message.body].hold.address, message.pinned[message.body].hold.length);
    uint64_t number;
    std::memcpy(&number, message.bytes.data(), 8);
    const Note note(number);
    CHECK(message.bytes == note.body && message.pinned.size() == note.blocks.size() + is_long);
    for (const Pattern& pattern : note.blocks) {
      const auto has_it = [&](const Incoming::Pinned& pinned) { return pattern.is_in(pinned.hold); };
      CHECK(std::any_of(message.pinned.begin(), message.pinned.end(), has_it));
    }
    for (const auto& pinned : message.pinned) heap.release(pinned.hold.record.index);
    return number;
  }

  Numbers drain() {
    Numbers numbers;
    while (queue.size() != 0) numbers.push_back(get());
    return numbers;
  }

  // Call this with the queue empty. It checks that no block is left while the queue still exists, and that the queue
  // has room for exactly `maxsize` messages.
  void check_nothing_is_lost() {
    const Stats stats = stats_with(heap, 1);
    CHECK(stats.blocks == 0 && stats.tickets == 0);
    const Numbers all(queue.maxsize(), 5);
    CHECK(put(all) && !put({6}) && drain() == all);
  }

  Heap& heap;
  const Hold hold;
  Queue queue;
};

// A queue with the messages 1, 2 and 3, whose window is about to wrap around. Both bells are set as if a consumer and
// a producer were asleep.
struct QueueWorld {
  QueueWorld() {
    heap->set_limits(0, MiB);
    Record& record = checker.record(box.hold.record.index);
    record.window.head = UINT32_MAX - 1;
    record.window.tail = UINT32_MAX - 1;
    CHECK(box.put({3, 7, 1, 2, 3}) && box.get() == 3 && box.get() == 7);
    record.bells.message = record.bells.room = 1;
  }

  std::unique_ptr<Heap> heap = Heap::create();
  Checker checker{*heap};
  Mailbox box{*heap, 8};
};

using QueueOperation = std::function<void(QueueWorld&, const Action& arm)>;

// `states` lists the contents that the queue may have after a kill, in the order in which the operation passes
// through them. The last is the content after the whole operation.
void crash_queue_at_every_store(const std::vector<Numbers>& states, const QueueOperation& operation) {
  std::set<size_t> seen;
  bool finished = false;
  long deaths = -1;
  for (long store = 1; !finished; store += crash_stride(), ++deaths) {
    context = "killed before store " + std::to_string(store);
    QueueWorld world;
    const Gate gate;
    // The recoverer is forked before the victim, because a fork takes the lock and would itself recover the heap.
    Child recoverer([&] {
      gate.wait();
      die_before_store(store * 37 % 300 + 1);
      world.heap->stats();
    });
    finished = Child([&] { operation(world, [&] { die_before_store(store); }); }).finishes();
    CHECK_SOUND(world.checker.truth_fault());
    const uint32_t size = world.box.queue.size();
    gate.open();
    recoverer.finishes();
    CHECK_SOUND(world.checker.truth_fault());
    stats_with(*world.heap, 1);
    CHECK_SOUND(world.checker.fault());

    world.heap->set_limits(0, MiB);
    const Numbers numbers = world.box.drain();
    const size_t state = std::find(states.begin(), states.end(), numbers) - states.begin();
    CHECK(numbers.size() == size && state < states.size() && (seen.empty() || state >= *seen.rbegin()));
    CHECK(!finished || state == states.size() - 1);
    seen.insert(state);
    world.box.check_nothing_is_lost();
    CHECK(world.checker.header().queues.first == world.checker.header().queues.last);
    CHECK_SOUND(world.checker.fault());
  }
  CHECK(seen.size() == states.size() || crash_stride() > 1);
  std::printf("%ld deaths\n", deaths);
}

}  // namespace

TEST(crash_in_queue_put) {
  crash_queue_at_every_store({{1, 2, 3}, {1, 2, 3, 8}}, [](QueueWorld& world, const Action& arm) { world.box.put({8}, arm); });
}

TEST(crash_in_queue_put_many) {
  crash_queue_at_every_store({{1, 2, 3}, {1, 2, 3, 4, 11, 6}},
                             [](QueueWorld& world, const Action& arm) { world.box.put({4, 11, 6}, arm); });
}

TEST(crash_in_queue_put_that_is_refused) {
  crash_queue_at_every_store({{1, 2, 3}}, [](QueueWorld& world, const Action& arm) {
    const auto leave_room_for_one = [&] {
      world.heap->set_limits(world.heap->stats().used_bytes + 1000, MiB);
      arm();
    };
    CHECK(mentions(error_of([&] { world.box.put({6, 3}, leave_room_for_one); }), "max_bytes"));
  });
}

TEST(crash_in_queue_get) {
  crash_queue_at_every_store({{1, 2, 3}, {2, 3}, {3}, {}}, [](QueueWorld& world, const Action& arm) {
    arm();
    CHECK(world.box.drain() == Numbers({1, 2, 3}));
    world.box.queue.wait_for_message(1);
  });
}

TEST(crash_in_queue_put_back) {
  crash_queue_at_every_store({{1, 2, 3}, {11, 1, 2, 3}}, [](QueueWorld& world, const Action& arm) {
    world.box.put({11}, arm, false, [&](Outgoing& message) { world.box.queue.put_back(message); });
  });
}

// The turn of a victim that was killed lapses, or else the check for lost slots would fail.
TEST(crash_in_queue_turn) {
  bool finished = false;
  for (long store = 1; !finished; store += crash_stride()) {
    context = "killed before store " + std::to_string(store);
    QueueWorld world;
    finished = Child([&] {
      die_before_store(store);
      world.box.queue.wait_for_room(8, 1, milliseconds_now() - 1000);
      world.box.queue.end_turn();
    }).finishes();
    CHECK(world.box.drain() == Numbers({1, 2, 3}));
    world.box.put_waiting(Numbers(8, 5));
    world.box.drain();
    world.box.check_nothing_is_lost();
    CHECK_SOUND(world.checker.fault());
  }
}

TEST(queue_keeps_freed_slots_for_the_turn_and_no_others) {
  QueueWorld world;
  Queue& queue = world.box.queue;
  const auto wait_in_thread = [&](size_t count, uint64_t age) {
    std::thread([&] { queue.wait_for_room(count, 1, milliseconds_now() - age); }).join();
  };
  wait_in_thread(7, 1000);
  wait_in_thread(6, 500);
  const auto renew = [&] { world.checker.header().turns[1].renewed = milliseconds_now(); };
  CHECK(world.checker.header().turns[1].wanted == 7 && queue.has_room(5));
  world.box.drain(), renew();
  CHECK(queue.has_room(5) && !queue.has_room(6));
  wait_in_thread(9, 2000);
  CHECK(world.checker.header().turns[1].wanted == 9 && queue.has_room(8));
}

// The count of versions is about to pass 2^32. A reader holds the old version throughout.
TEST(crash_in_latest) {
  constexpr uint64_t kOld = UINT32_MAX - 1;
  std::set<uint64_t> seen;
  bool finished = false;
  for (long store = 1; !finished; store += crash_stride()) {
    context = "killed before store " + std::to_string(store);
    const auto heap = Heap::create();
    Checker checker(*heap);
    Mailbox latest(*heap, kKeepsNewest);
    Record& record = checker.record(latest.hold.record.index);
    record.window.head = kOld, record.window.tail = kOld, record.era() = 1;
    latest.publish(5);
    Incoming held;
    CHECK(latest.queue.peek(held) == kOld);
    const Gate gate;
    Child recoverer([&] {
      gate.wait();
      die_before_store(store * 37 % 300 + 1);
      heap->stats();
    });
    finished = Child([&] {
      latest.publish(11, [&] { die_before_store(store); });
      CHECK(latest.peek().second == 11);
    }).finishes();
    CHECK_SOUND(checker.truth_fault());
    const uint64_t version = latest.queue.version();
    gate.open();
    recoverer.finishes();
    stats_with(*heap, 1);
    CHECK_SOUND(checker.fault());
    CHECK(latest.peek() == std::pair(version, uint64_t(version == kOld ? 5 : 11)) && latest.open(held) == 5);
    CHECK(heap->stats().blocks == 3 && (version == kOld + 1 || (version == kOld && seen.size() <= 1 && !finished)));
    seen.insert(version);
    latest.publish(3);
    CHECK(latest.peek().first == version + 1 && heap->stats().blocks == 1);
    heap->release(latest.hold.record.index);
    CHECK(heap->stats().blocks == 0);
  }
  CHECK(seen.size() == 2);
}

TEST(threads_publish_and_read_a_latest) {
  const auto heap = Heap::create();
  Mailbox latest(*heap, kKeepsNewest);
  latest.publish(0);
  std::vector<std::thread> threads;
  for (int pair = 0; pair < 2; ++pair) {
    threads.emplace_back([&] {
      for (uint64_t number = 0; number < 500; ++number) latest.publish(number);
    });
    threads.emplace_back([&] {
      for (uint64_t seen = 0; seen < 1000;) {
        latest.queue.wait_for_version(seen, 1000);
        const uint64_t version = latest.peek().first;
        CHECK(std::exchange(seen, version) <= version);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK_SOUND(Checker(*heap).fault());
}

TEST(crash_in_making_a_queue) {
  crash_queue_at_every_store({{1, 2, 3}}, [](QueueWorld& world, const Action& arm) {
    arm();
    world.heap->release(Queue::create(*world.heap, 1).record.index);
    Queue::create(*world.heap, 0);
  });
}

TEST(crash_in_ending_queues_that_hold_each_other) {
  crash_queue_at_every_store({{1, 2, 3}}, [](QueueWorld& world, const Action& arm) {
    Mailbox first(*world.heap, 0), second(*world.heap, 0);
    first.put({1}), first.put_queue(second), second.put_queue(first), second.put_queue(world.box);
    post(*world.heap, 100, second.hold.record);
    arm();
    world.heap->release(first.hold.record.index);
    world.heap->release(second.hold.record.index);
    CHECK(world.checker.header().queues.first == world.checker.header().queues.last);
  });
}

TEST(threads_share_a_queue) {
  const auto heap = Heap::create();
  Mailbox box(*heap, 3);
  constexpr uint64_t kEach = 600, kPairs = 3;
  std::vector<Numbers> shares(kPairs);
  std::vector<std::thread> threads;
  for (uint64_t pair = 0; pair < kPairs; ++pair) {
    threads.emplace_back([&, pair] {
      for (uint64_t at = pair * kEach; at < (pair + 1) * kEach; at += 3) box.put_waiting({at}), box.put_waiting({at + 1, at + 2});
    });
    threads.emplace_back([&, pair] {
      while (shares[pair].size() < kEach) shares[pair].push_back(box.get());
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::set<uint64_t> all;
  for (const Numbers& share : shares) {
    Numbers next(kPairs);
    for (const uint64_t number : share) {
      CHECK(all.insert(number).second && std::exchange(next[number / kEach], number + 1) <= number);
    }
  }
  box.check_nothing_is_lost();
  CHECK_SOUND(Checker(*heap).fault());
}

// If wake-ups were lost, every sleep would last until its time-out, and this test would exceed its time limit.
TEST(queue_wakes_those_who_sleep) {
  const auto heap = Heap::create();
  Mailbox requests(*heap, 1), answers(*heap, 1);
  const auto serve = [&] {
    while (true) answers.put_waiting({requests.get()});
  };
  std::vector<Child> servers;
  for (int count = 0; count < 4; ++count) servers.emplace_back(serve);
  for (uint64_t number = 0; number < 20'000; number += 4) {
    usleep(200);  // This is longer than a spin, so the servers go to sleep.
    for (uint64_t at = 0; at < 4; ++at) requests.put_waiting({number + at});
    uint64_t sum = 0;
    for (uint64_t at = 0; at < 4; ++at) sum += answers.get();
    CHECK(sum == 4 * number + 6);
  }
}

TEST(queue_sleeper_gets_a_message_whose_wake_up_was_lost) {
  const auto heap = Heap::create();
  Mailbox box(*heap, 1);
  const Checker checker(*heap);
  Child consumer([&] {
    while (box.queue.size() == 0) box.queue.wait_for_message(UINT32_MAX);
  });
  Bell& bell = checker.record(box.hold.record.index).bells.message;
  while (bell == 0) usleep(1000);
  usleep(5000);
  bell = 0;
  CHECK(box.put({1}) && consumer.finishes());
}

TEST(checker_finds_each_kind_of_damage_to_a_queue) {
  QueueWorld world;
  Checker checker(*world.heap);
  Record &queue = checker.record(world.box.hold.record.index), &body = checker.record(queue.messages.first);
  checker.expect(queue.window.tail, queue.window.tail + 1, "has not exactly one body");
  checker.expect(body.place.role, Role::Named, "has not exactly one body");
  checker.expect(queue.maxsize(), 1u, "more than its maxsize");
  checker.expect(queue.window.head, queue.window.head + 1, "outside its window");
  checker.expect(checker.record(body.peers.next).place.number, body.place.number + 2, "out of order");
  checker.expect(checker.header().queues.last, kNone, "ends elsewhere");
}

}  // namespace tests
