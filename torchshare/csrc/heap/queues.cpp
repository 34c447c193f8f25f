// Creating, repairing and ending a queue's record. queue/queue.h states the rules.
#include <algorithm>
#include <map>

#include "heap.h"

namespace torchshare::heap {

Index Heap::add_queue(uint32_t maxsize) {
  const Index index = table_.take();
  Record& queue = table_[index];
  queue.turn() = 0;
  queue.forwards = false;
  queue.maxsize() = maxsize;
  queue.window.head = 0;
  queue.window.tail = 0;
  queue.bells.message = queue.bells.room = 0;
  queue.messages.clear();
  queue.unread.clear();
  commit(index, Kind::Queue);
  table_.push(header_.queues, index);
  return index;
}

// Whether a posted ticket belongs to a message whose put never finished, or that has left its queue (OUTSIDE). It first
// finishes a publish that was cut short after its commit.
bool Heap::is_outside_window(Index index) const {
  const Record& ticket = table_[index];
  if (ticket.place.role == Role::Loose) return false;
  Record& queue = table_[ticket.ticket.channel];
  auto& [head, tail] = queue.window;
  if (queue.maxsize() == kKeepsNewest && tail - head > 1) head = tail - 1;  // NEWEST
  return ticket.place.number - head >= tail - head;
}

void Heap::sort_messages(Index index) {
  Record& queue = table_[index];
  std::vector<std::pair<uint32_t, Index>> tickets;  // by their distance from the head, since numbers wrap around
  for (Index ticket = queue.messages.first; ticket != kNone; ticket = table_[ticket].peers.next) {
    tickets.emplace_back(table_[ticket].place.number - queue.window.head, ticket);
  }
  std::sort(tickets.begin(), tickets.end());
  queue.messages.clear();
  for (const auto& [distance, ticket] : tickets) table_.append(queue.messages, ticket);
}

// Returns the queues that no process holds, and whose only tickets lie in other unreachable queues or in themselves
// (END).
std::vector<Reference> Heap::unreachable_queues() const {
  std::map<Index, uint32_t> unheld;  // for each queue without a holder: the tickets to it from outside such queues
  bool any_tickets = false;
  for (Index index = header_.queues.first; index != kNone; index = table_[index].peers.next) {
    if (table_[index].holders == 0) any_tickets |= (unheld[index] = table_[index].tickets) != 0;
  }
  const auto for_each_unheld_in = [&](Index queue, auto visit) {
    for (const List* list : {&table_[queue].messages, &table_[queue].unread}) {
      for (Index ticket = list->first; any_tickets && ticket != kNone; ticket = table_[ticket].peers.next) {
        if (const auto found = unheld.find(table_[ticket].ticket.target); found != unheld.end()) visit(*found);
      }
    }
  };
  for (const auto& queue : unheld) for_each_unheld_in(queue.first, [](auto& inner) { inner.second -= 1; });

  std::vector<Index> reached;
  for (const auto& [index, tickets] : unheld) {
    if (tickets != 0) reached.push_back(index);
  }
  while (!reached.empty()) {
    const Index index = reached.back();
    reached.pop_back();
    if (unheld.erase(index)) for_each_unheld_in(index, [&](auto& inner) { reached.push_back(inner.first); });
  }
  std::vector<Reference> rest;
  for (const auto& queue : unheld) rest.push_back({queue.first, table_[queue.first].serial});
  return rest;
}

// Dropping the last ticket in a queue, or the last ticket to it, frees the queue's record. So each step first checks
// that the record is still the same queue.
void Heap::drop_unreachable_queues() {
  for (const auto& [index, serial] : unreachable_queues()) {
    if (!table_.matches(index, serial)) continue;
    Record& queue = table_[index];
    queue.window.head = queue.window.tail;  // COMMIT
    for (const List* list : {&queue.messages, &queue.unread}) {
      while (table_.matches(index, serial) && list->first != kNone) drop_ticket(list->first);
    }
  }
}

}  // namespace torchshare::heap
