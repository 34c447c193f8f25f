// Channels and the tickets that travel on them.
#include <cstring>

#include "heap.h"

namespace torchshare::heap {

Index Heap::add_channel(uint64_t inode, uint64_t stands_for) {
  const Index index = table_.take();
  Record& channel = table_[index];
  channel.inode() = inode;
  channel.last_look() = 0;
  channel.keeps_unread() = false;
  channel.forwards = false;
  channel.stands_for = stands_for;
  channel.unread.clear();
  commit(index, Kind::Channel);
  table_.push(header_.channels, index);
  return index;
}

Hold Heap::open_channel(uint64_t inode) {
  Lock lock(*this);
  make_ready();
  return hold(add_channel(inode, 0), nullptr);
}

void Heap::keep_unread(Index channel) {
  Lock lock(*this);
  table_[channel].keeps_unread() = true;
}

Seat Heap::reserve_seat() {
  Lock lock(*this);
  return add_seat(0, 0);
}

Seat Heap::add_seat(uint64_t inode, uint64_t stands_for) {
  make_ready();
  Birth birth = give_birth();
  const uint32_t seat = claim_slot(State::Seat, birth.life);
  const Index channel = add_channel(inode, stands_for);
  add_holder(seat, channel);
  return {std::move(birth.description), name_of({channel, table_[channel].serial})};
}

Ticket Heap::stage(Reference target) {
  Lock lock(*this);
  make_ready();
  return {id(), add_ticket(target.index), target, pid_, file_.descriptor(), life_};
}

Reference Heap::add_ticket(Index target) {
  const Index index = table_.take();
  Record& record = table_[index];
  record.ticket.target = target;
  record.ticket.channel = kNone;
  record.place.role = Role::Loose;
  record.stager() = me_;
  const Reference self = commit(index, Kind::Ticket);
  table_[target].tickets += 1;
  if (table_[target].kind == Kind::Block) header_.tickets += 1;
  table_.push(header_.members[me_].staged, index);
  return self;
}

void Heap::post(const Ticket* tickets, size_t count, const ChannelName& channel) {
  const ChannelName name = guest_ && channel.heap != id() ? stand_in_for(channel) : channel;
  Lock lock(*this);
  const bool known = is_channel(name);
  for (const Ticket* ticket = tickets; ticket != tickets + count; ++ticket) {
    const Index index = ticket->self.index;
    if (!is_staged(*ticket)) continue;
    table_.remove(*list_of_ticket(index), index);
    table_[index].ticket.channel = known ? Index(name.index) : kNone;
    table_[index].stager() = kPosted;  // COMMIT
    if (known) table_.push(table_[name.index].unread, index);
  }
}

bool Heap::is_channel(const ChannelName& name) const {
  return name.heap == id() && table_.matches(name.index, name.serial) && carries_tickets(table_[name.index].kind);
}

// Whether a channel has to stay even if nothing pins it, because messages that were sent on it may still be loaded.
bool Heap::outlasts_its_pins(Index index) const {
  Record& channel = table_[index];
  if (channel.unread.first != kNone) return true;
  return channel.kind == Kind::Queue ? channel.messages.first != kNone : channel.forwards && channel.keeps_unread();
}

bool Heap::is_ticket(const Ticket& ticket) const {
  return ticket.heap == id() && table_.matches(ticket.self.index, ticket.self.serial) &&
         table_[ticket.self.index].kind == Kind::Ticket;
}

bool Heap::is_staged(const Ticket& ticket) const {
  return is_ticket(ticket) && table_[ticket.self.index].stager() != kPosted;
}

// A staged ticket is on its member's list, and a posted one on a list of its channel. A ticket that was posted
// without a channel is on no list, and the result is null.
List* Heap::list_of_ticket(Index index) const {
  Record& record = table_[index];
  if (record.stager() != kPosted) return &header_.members[record.stager()].staged;
  if (record.place.role != Role::Loose) return &table_[record.ticket.channel].messages;
  return record.ticket.channel != kNone ? &table_[record.ticket.channel].unread : nullptr;
}

Index Heap::target_of(const Ticket& ticket) const {
  const Index target = ticket.target.index;
  if (ticket.heap != id() || !table_.matches(target, ticket.target.serial) || table_[target].kind == Kind::Ticket) {
    throw Expired("this message's shared memory is gone: the message was loaded before and its tensors dropped, or "
                  "its channel was closed first. Load a message once, or send it again. To keep a tensor as bytes, "
                  "use pickle.dumps or torch.save, not ForkingPickler.");
  }
  return target;
}

Hold Heap::redeem(const Ticket& ticket) {
  Lock lock(*this);
  make_ready_to_hold();
  const Hold result = hold_target(target_of(ticket));
  if (is_ticket(ticket)) drop_ticket(ticket.self.index);  // PINNED
  return result;
}

void Heap::redeem_copy(const Ticket& ticket, char* target, uint64_t length) {
  const char* source;
  uint64_t offset;
  {
    Lock lock(*this);
    make_ready_to_hold();
    const Index block = target_of(ticket);
    if (table_[block].kind != Kind::Block || table_[block].size - table_[block].slack != length) {
      throw Error("a ticket does not lead to the " + describe_bytes(length) + " that its message expects.");
    }
    source = space_.enter_if_cheap(block);
    offset = space_.file_offset(block);
    hold(block, nullptr);
    if (is_ticket(ticket)) drop_ticket(ticket.self.index);  // PINNED
  }
  try {
    source ? void(std::memcpy(target, source, length)) : file_.copy_out(offset, target, length);
  } catch (const std::exception&) {
    release(ticket.target.index);
    throw;
  }
  release(ticket.target.index);
}

void Heap::cancel_all_in(const char* bytes, size_t length) {
  for (const Ticket& ticket : Ticket::find_all(id(), bytes, length)) {
    Lock lock(*this);
    if (is_ticket(ticket) && !is_staged(ticket)) drop_ticket(ticket.self.index);
  }
}

void Heap::cancel(const Ticket& ticket) {
  Lock lock(*this);
  if (is_ticket(ticket)) drop_ticket(ticket.self.index);
}

void Heap::drop_ticket(Index index) {
  const Index target = table_[index].ticket.target, channel = table_[index].ticket.channel;
  if (List* list = list_of_ticket(index)) table_.remove(*list, index);
  table_.give_back(index);  // COMMIT
  table_[target].tickets -= 1;
  if (table_[target].kind == Kind::Block) header_.tickets -= 1;
  settle(target);
  if (channel != kNone) settle(channel);
}

}  // namespace torchshare::heap
