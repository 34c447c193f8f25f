// Putting and getting. queue.h states the rules that the comments here name.
#include <cstring>

#include "queue.h"

namespace torchshare::queue {

using heap::Heap, heap::Index, heap::Kind, heap::kNone, heap::Record, heap::Role;

namespace {

// Copying this much with the lock in hand takes less time than taking the lock again.
constexpr uint64_t kLongestShortBody = 4 << 10;

}  // namespace

heap::Hold Queue::create(Heap& heap, uint32_t maxsize) {
  Heap::Lock lock(heap);
  heap.make_ready();
  return heap.hold(heap.add_queue(maxsize), nullptr);
}

Queue::Queue(Heap& heap, heap::Reference record) : heap_(heap), index_(record.index), record_(record_of(heap, record)) {}

// The table's chunks never move, so the result may be read without the lock.
Record& Queue::record_of(Heap& heap, heap::Reference record) {
  Heap::Lock lock(heap);
  if (!heap.table_.matches(record.index, record.serial) || heap.table_[record.index].kind != Kind::Queue) {
    throw heap::Error("this record of the shared heap is not a queue.");
  }
  return heap.table_[record.index];
}

uint32_t Queue::size() const {
  while (true) {
    const uint32_t head = record_.window.head.observe(), tail = record_.window.tail.observe();
    if (head == record_.window.head.observe()) return tail - head;
  }
}

bool Queue::try_put(Outgoing* messages, size_t count) {
  if (!has_room(count)) return false;
  heap_.sweep_if_due();
  bool done;
  try {
    done = copy_and_append(messages, count);
  } catch (const std::exception&) {
    drop_bodies(messages, count);
    throw;
  }
  done ? ring_bells() : drop_bodies(messages, count);
  return done;
}

// Short bodies are copied with the lock held, up to kLongestShortBody bytes each time it is taken. So a few short
// messages take the lock only once. A long body, or one that no idle memory has room for, is copied without the lock.
bool Queue::copy_and_append(Outgoing* messages, size_t count) {
  for (size_t copied = 0;;) {
    uint64_t bytes = 0;
    {
      Heap::Lock lock(heap_);
      if (!has_room(count)) return false;
      for (; copied < count && bytes + messages[copied].length <= kLongestShortBody; ++copied) {
        if ((messages[copied].body = copy_at_once(messages[copied])) == kNone) break;
        bytes += messages[copied].length;
      }
      if (copied == count) return append(messages, count), true;
    }
    if (bytes != 0) continue;
    messages[copied].body = copy_slowly(messages[copied]);
    copied += 1;
  }
}

// Copies the body into idle memory, and returns its staged ticket. Returns kNone if no warm range has room for it.
Index Queue::copy_at_once(const Outgoing& message) {
  heap_.make_ready();
  const Index range = message.length ? heap_.find_warm(heap::Space::size_for(message.length)) : kNone;
  if (range == kNone) return kNone;
  std::memcpy(heap_.space_.address_of(range), message.bytes, message.length);
  heap_.add_block(range, message.length);
  return heap_.add_ticket(range).index;
}

Index Queue::copy_slowly(const Outgoing& message) {
  const heap::Allocation allocation = heap_.allocate(message.length);
  const heap::Reference block = allocation.hold.record;
  try {
    heap_.fill(allocation, message.bytes);
    const Index ticket = heap_.stage(block).self.index;
    heap_.release(block.index);
    return ticket;
  } catch (const std::exception&) {
    heap_.release(block.index);
    throw;
  }
}

void Queue::drop_bodies(Outgoing* messages, size_t count) {
  if (count == 0 || messages[0].body == kNone) return;
  Heap::Lock lock(heap_);
  for (size_t at = 0; at < count && messages[at].body != kNone; ++at) {
    heap_.drop_ticket(std::exchange(messages[at].body, kNone));
  }
}

// Nothing in here can fail, so only a death leaves tickets outside the window.
void Queue::append(const Outgoing* messages, size_t count) {
  uint32_t tail = record_.window.tail;
  for (const Outgoing* message = messages; message != messages + count; ++message, ++tail) {
    number(message->body, tail, Role::Body);
    for (const heap::Ticket* ticket = message->tickets; ticket != message->tickets + message->ticket_count; ++ticket) {
      if (heap_.is_staged(*ticket)) number(ticket->self.index, tail, Role::Named);
    }
  }
  record_.window.tail.publish(tail);  // PUT
}

void Queue::number(Index index, uint32_t number, Role role) {
  Record& ticket = heap_.table_[index];
  heap_.table_.remove(*heap_.list_of_ticket(index), index);
  ticket.place.number = number;
  ticket.place.role = role;
  ticket.ticket.channel = index_;
  ticket.stager() = heap::kPosted;
  heap_.table_.append(record_.messages, index);
}

bool Queue::try_get(Incoming& message) {
  heap_.sweep_if_due();
  try {
    if (size() == 0 || !take_first(message)) return false;
  } catch (const std::exception&) {
    for (const auto& pinned : std::exchange(message, {}).pinned) heap_.release(pinned.hold.record.index);
    throw;
  }
  ring_bells();
  return true;
}

bool Queue::take_first(Incoming& message) {
  Heap::Lock lock(heap_);
  const uint32_t head = record_.window.head;
  if (head == record_.window.tail) return false;
  heap_.make_ready_to_hold();
  const heap::Table& table = heap_.table_;
  const auto is_first = [&](Index ticket) { return ticket != kNone && table[ticket].place.number == head; };
  for (Index ticket = record_.messages.first; is_first(ticket); ticket = table[ticket].peers.next) {
    receive(ticket, message);
  }
  record_.window.head.publish(head + 1);  // GET
  while (is_first(record_.messages.first)) heap_.drop_ticket(record_.messages.first);
  return true;
}

void Queue::receive(Index index, Incoming& message) {
  const Record& ticket = heap_.table_[index];
  const Index target = ticket.ticket.target;
  if (ticket.place.role == Role::Body) {
    const uint64_t length = heap_.table_[target].size - heap_.table_[target].slack;
    if (length <= kLongestShortBody) return void(message.bytes.assign(heap_.space_.address_of(target), length));
    message.body = message.pinned.size();
  }
  // Grow the vector before taking the hold. If growing failed afterwards, the hold would never be released.
  if (message.pinned.size() == message.pinned.capacity()) message.pinned.reserve(8 + 2 * message.pinned.size());
  message.pinned.push_back({heap_.hold_target(target), ticket.serial});
}

}  // namespace torchshare::queue
