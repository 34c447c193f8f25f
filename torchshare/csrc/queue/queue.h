// A queue of messages in the heap, for any number of producers and consumers, and the rules that keep it right
// when a process dies at any instruction. heap/layout.h states the heap's own rules, which all hold here too.
//
// A queue is one record of the heap's table, and is pinned like a channel. A message consists of a body, which is a
// block with its bytes, and of tickets: one for the body, and one for each block, channel or queue that the bytes
// name. The queue changes only under the heap's lock, so it needs no lock and no recovery of its own.
//
// WINDOW   Messages are numbered in the order of their arrival, and each ticket bears its message's number. The
//          window is the numbers from `head` up to `tail`, and the queue holds those messages. Its size is `tail -
//          head` and is not counted separately, so a death cannot lose a slot.
// PUT      A put numbers tickets that it has staged, and then moves `tail`. That one store commits all of its
//          messages. Until then the tickets end with their process (STAGED).
// GET      A get makes the receiver a holder of all that the first message pins, and then moves `head`. From that
//          store on, the message belongs to the receiver alone, and its pins end if the receiver dies.
// BACK     A receiver may put a message back. It numbers new tickets just before the window, and then moves `head`
//          back. The queue may then hold more than its `maxsize` for a while.
// NEWEST   A Latest is a queue that keeps one message, which readers hold without taking it. A publish is a put, and
//          `tail` counts the versions. It then moves `head` past the old message, as a rebuild does after its death.
// OUTSIDE  A numbered ticket outside the window was left by a process that died in a put or a get. The heap's
//          rebuild ends it, and puts the others back in order.
// END      A queue ends, with its messages, when no process holds it and no ticket leads to it. A ticket that lies in
//          an ending queue does not count, so a queue that was sent through itself still ends.
// BELL     A waiting process owns nothing, so its death blocks nobody. It sets a bit in a bell and sleeps on the
//          bell. After each put or get, the bell for messages is rung if the queue has one, and the bell for room if
//          it has room. Ringing clears the bit and wakes one sleeper, which sets the bit again for the others. A
//          death can lose a wake-up, so every sleep ends after a short time.
// TURN     Of the producers that have waited for long, the first has the queue's turn. Each slot that a get frees is
//          then kept for it, until it has enough. So it fares as if it put its messages one by one, ahead of the others.
//          Only the thread that has freed a slot may fill it again, since no more may be freed while that one waits.
//          The producer renews the turn after each sleep, and the turn of one that was killed or stopped lapses.
#pragma once

#include <string>

#include "../heap/heap.h"

namespace torchshare::queue {

// A message to be put. Tickets that are of another heap, or not staged, are skipped.
struct Outgoing {
  const char* bytes;
  uint64_t length;
  const heap::Ticket* tickets;
  size_t ticket_count;
  heap::Index body = heap::kNone;  // the staged ticket for a copy of the bytes, while a put is under way
  uint64_t version = 0;            // set by a publish
};

// A message that was taken. The receiver releases each of its holds.
struct Incoming {
  struct Pinned {
    heap::Hold hold;
    uint64_t ticket;  // the serial of the ticket that the hold has replaced
  };

  std::string bytes;  // A short body is copied. Otherwise this is empty, and `pinned[body]` is the body.
  size_t body = 0;
  std::vector<Pinned> pinned;
};

// One process's handle on a queue. The process must keep its hold on the queue while it uses the handle. Any thread
// may call any method.
class Queue {
 public:
  // A `maxsize` of 0 is no limit, and heap::kKeepsNewest makes a Latest.
  static heap::Hold create(heap::Heap& heap, uint32_t maxsize);
  // Throws unless the record is a queue.
  Queue(heap::Heap& heap, heap::Reference record);

  uint32_t maxsize() const { return record_.maxsize(); }
  uint32_t size() const;
  // Whether there is room for the calling thread, beside what is kept for another's turn.
  bool has_room(size_t count) const { return maxsize() == 0 || size() + count + slots_kept(count) <= maxsize(); }

  // Puts all of the messages or none. If the queue has no room for them it returns false. In that case, and if it
  // throws, their tickets stay staged.
  bool try_put(Outgoing* messages, size_t count);
  // False if the queue is empty. If it throws, the queue is unchanged.
  bool try_get(Incoming& message);
  // Makes the message the first, even if the queue is full.
  void put_back(Outgoing& message);

  // These three are for a Latest. The first message is version 0, and they return the newest version's number.
  uint64_t publish(Outgoing& message);
  uint64_t peek(Incoming& message);
  uint64_t version() const;

  // These return when it is worth trying again: when there may be room or a message, after a signal, or after
  // `milliseconds`. They never sleep for longer than kLongestSleep.
  // `since` is when the producer began to wait, by milliseconds_now().
  void wait_for_room(size_t count, uint64_t milliseconds, uint64_t since);
  void wait_for_message(uint64_t milliseconds);
  void wait_for_version(uint64_t above, uint64_t milliseconds);
  // A producer that stops waiting without a put calls this.
  void end_turn() noexcept;

  static constexpr uint64_t kLongestSleep = 50;

 private:
  // Spinning helps only while the other side is running, which it often is not when there are more processes than
  // cores. So each spin that fails doubles the number of later waits that skip the spin and sleep at once.
  struct Spinner {
    template <class Ready>
    bool spin(Ready ready);

    std::atomic<uint32_t> penalty = 0, skips = 0;
  };

  enum class Place { Last, First, Only };

  static heap::Record& record_of(heap::Heap& heap, heap::Reference record);

  // These take the heap's lock themselves.
  bool add(Outgoing* messages, size_t count, Place place);
  bool copy_and_commit(Outgoing* messages, size_t count, Place place);
  heap::Index copy_slowly(const Outgoing& message);
  void drop_bodies(Outgoing* messages, size_t count);
  template <class Read>
  void read_or_release(Incoming& message, Read read);
  bool take_first(Incoming& message);
  bool claim_turn(size_t count, uint32_t since);

  // These are called with the heap's lock.
  heap::Index copy_at_once(const Outgoing& message);
  void commit(Outgoing* messages, size_t count, Place place);
  void number(const Outgoing& message, uint32_t number, Place place);
  void number(heap::Index ticket, uint32_t number, heap::Role role, Place place);
  void receive_first(Incoming& message);
  void receive(heap::Index ticket, Incoming& message);
  void drop_first();

  heap::Turn* current_turn() const;
  uint64_t this_thread() const;
  uint32_t slots_kept(size_t count) const;
  uint32_t& slots_freed() const;
  template <class Ready>
  void wait(heap::Wait what, heap::Bell& bell, uint32_t bits, Spinner& spinner, uint64_t milliseconds, Ready ready);
  void ring_bells();

  heap::Heap& heap_;
  const heap::Index index_;
  heap::Record& record_;
  Spinner for_room_, for_message_;
};

}  // namespace torchshare::queue
