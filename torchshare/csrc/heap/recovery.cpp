// Rebuilding every derived field from the truth (TRUTH). A rebuild runs after a member has died with the lock held,
// and when trim() shortens the table. If a death cuts it short at any store, the next owner of the lock starts it
// again.
#include "heap.h"

namespace torchshare::heap {

void Heap::rebuild() {
  header_.broken = true;
  count_pins();

  std::vector<Index> taken;
  uint64_t used_bytes = 0, blocks = 0;
  for (List* list : {&header_.cooling, &header_.channels, &header_.queues}) list->clear();
  for (Index index = kNone + 1; index < header_.record_end; ++index) {
    Record& record = table_[index];
    const bool pinned = record.holders != 0 || record.tickets != 0;
    if (record.kind == Kind::Block && pinned) {
      taken.push_back(index);
      used_bytes += record.size;
      blocks += 1;
    } else if (record.kind == Kind::Cooling) {
      taken.push_back(index);
      table_.push(header_.cooling, index);
    } else if (record.kind == Kind::Channel && (pinned || outlasts_its_pins(index))) {
      table_.push(header_.channels, index);
    } else if (record.kind == Kind::Queue && (pinned || outlasts_its_pins(index))) {
      table_.push(header_.queues, index);
      sort_messages(index);
    } else if (record.kind != Kind::Ticket && record.kind != Kind::Unused) {
      record.kind = Kind::Unused;  // COMMIT
    }
  }
  header_.used_bytes = used_bytes;
  header_.blocks = blocks;

  table_.compact();
  space_.rebuild(std::move(taken));
  header_.broken = false;
}

void Heap::count_pins() {
  const auto pinnable = [&](Index index) {
    return table_[index].kind == Kind::Block || carries_tickets(table_[index].kind);
  };
  for (Index index = kNone + 1; index < header_.record_end; ++index) {
    if (!pinnable(index)) continue;
    Record& record = table_[index];
    record.holders = 0;
    record.tickets = 0;
    record.unread.clear();
    if (record.kind == Kind::Queue) record.messages.clear();
  }

  // By COMMIT and PINNED, a bit or a ticket refers only to a record that is in use.
  for (uint32_t member = 0; member < header_.member_end; ++member) {
    if (header_.members[member].state == State::Free) continue;
    header_.members[member].staged.clear();
    table_.for_each_hold(member, [&](Index index) { table_[index].holders += 1; });
  }
  uint64_t tickets = 0;
  for (Index index = kNone + 1; index < header_.record_end; ++index) {
    if (table_[index].kind != Kind::Ticket) continue;
    auto& [target, channel] = table_[index].ticket;
    if (table_[index].stager() != kPosted) {
      channel = kNone;  // A death during posting may have left the channel set on a ticket that is still staged.
    } else if (is_outside_window(index)) {
      table_[index].kind = Kind::Unused;  // COMMIT
      continue;
    }
    table_[target].tickets += 1;
    tickets += table_[target].kind == Kind::Block;
    if (List* list = list_of_ticket(index)) table_.push(*list, index);
  }
  header_.tickets = tickets;
}

}  // namespace torchshare::heap
