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

// `era` is read first, and is at most one behind. So the count lies less than 2^32 above the era's start.
uint64_t Queue::version() const {
  const uint64_t start = uint64_t(record_.era().observe()) << 31;
  return start + uint32_t(record_.window.tail.observe() - start) - 1;
}

bool Queue::try_put(Outgoing* messages, size_t count) { return has_room(count) && add(messages, count, Place::Last); }

void Queue::put_back(Outgoing& message) { add(&message, 1, Place::First); }

uint64_t Queue::publish(Outgoing& message) { return add(&message, 1, Place::Only), message.version; }

bool Queue::add(Outgoing* messages, size_t count, Place place) {
  heap_.sweep_if_due();
  heap_.age_if_due();
  bool done;
  try {
    done = copy_and_commit(messages, count, place);
  } catch (const std::exception&) {
    drop_bodies(messages, count);
    throw;
  }
  if (done && place == Place::Last) end_turn();
  if (done && maxsize() != 0) slots_freed() -= std::min<size_t>(slots_freed(), count);
  done ? ring_bells() : drop_bodies(messages, count);
  return done;
}

// Short bodies are copied with the lock held, up to kLongestShortBody bytes each time it is taken. So a few short
// messages take the lock only once. A long body, or one that no idle memory has room for, is copied without the lock.
bool Queue::copy_and_commit(Outgoing* messages, size_t count, Place place) {
  for (size_t copied = 0;;) {
    uint64_t bytes = 0;
    {
      Heap::Lock lock(heap_);
      if (place == Place::Last && !has_room(count)) return false;
      for (; copied < count && bytes + messages[copied].length <= kLongestShortBody; ++copied) {
        if ((messages[copied].body = copy_at_once(messages[copied])) == kNone) break;
        bytes += messages[copied].length;
      }
      if (copied == count) return commit(messages, count, place), true;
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
void Queue::commit(Outgoing* messages, size_t count, Place place) {
  auto& [head, tail] = record_.window;
  if (place == Place::First) {
    number(messages[0], head - 1, place);
    return head.publish(head - 1);  // BACK
  }
  for (size_t at = 0; at < count; ++at) number(messages[at], tail + at, place);
  tail.publish(tail + count);  // PUT
  if (place == Place::Only) {
    if (size() > 1) drop_first();  // NEWEST
    messages[0].version = version();
    record_.era().publish((version() + 1) >> 31);
  }
}

void Queue::number(const Outgoing& message, uint32_t given, Place place) {
  number(message.body, given, Role::Body, place);
  for (const heap::Ticket* ticket = message.tickets; ticket != message.tickets + message.ticket_count; ++ticket) {
    if (heap_.is_staged(*ticket)) number(ticket->self.index, given, Role::Named, place);
  }
}

void Queue::number(Index index, uint32_t number, Role role, Place place) {
  Record& ticket = heap_.table_[index];
  heap_.table_.remove(*heap_.list_of_ticket(index), index);
  ticket.place.number = number;
  ticket.place.role = role;
  ticket.ticket.channel = index_;
  ticket.stager() = heap::kPosted;
  place == Place::First ? heap_.table_.push(record_.messages, index) : heap_.table_.append(record_.messages, index);
}

// If `read` throws, this releases the holds that it has given to the message.
template <class Read>
void Queue::read_or_release(Incoming& message, Read read) {
  heap_.sweep_if_due();
  heap_.age_if_due();
  try {
    read();
  } catch (const std::exception&) {
    for (const auto& pinned : std::exchange(message, {}).pinned) heap_.release(pinned.hold.record.index);
    throw;
  }
}

bool Queue::try_get(Incoming& message) {
  bool taken;
  read_or_release(message, [&] { taken = size() != 0 && take_first(message); });
  if (taken && maxsize() != 0) slots_freed() = std::min(slots_freed() + 1, maxsize());
  if (taken) ring_bells();
  return taken;
}

uint64_t Queue::peek(Incoming& message) {
  uint64_t found;
  read_or_release(message, [&] {
    Heap::Lock lock(heap_);
    receive_first(message);
    found = version();
  });
  return found;
}

bool Queue::take_first(Incoming& message) {
  Heap::Lock lock(heap_);
  if (size() == 0) return false;
  receive_first(message);
  drop_first();
  return true;
}

void Queue::receive_first(Incoming& message) {
  heap_.make_ready_to_hold();
  const heap::Table& table = heap_.table_;
  const uint32_t head = record_.window.head;
  Index ticket = record_.messages.first;
  for (; ticket != kNone && table[ticket].place.number == head; ticket = table[ticket].peers.next) {
    receive(ticket, message);
  }
}

void Queue::drop_first() {
  const uint32_t head = record_.window.head;
  record_.window.head.publish(head + 1);  // GET
  const heap::List& list = record_.messages;
  while (list.first != kNone && heap_.table_[list.first].place.number == head) heap_.drop_ticket(list.first);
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
