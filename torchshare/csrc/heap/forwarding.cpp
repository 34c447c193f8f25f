// Forwarding: sending a block that lies in another family's heap.
//
// The block's ticket has to be in that heap, but the message travels on a channel of this family's heap. So the other
// heap gets a channel that stands in for ours. A seat holds that stand-in, and the seat's descriptor goes on our
// shelf. There the descriptor keeps the other heap, and the tickets in it, for as long as any process of this family
// lives. Once our channel has ended, the descriptor is taken off the shelf. The seat then dies, and the stand-in is
// an orphan like any other (UNREAD).
#include "heap.h"

namespace torchshare::heap {

// Called on a heap where this process is a guest. Returns the channel to post on in place of `name`.
ChannelName Heap::stand_in_for(const ChannelName& name) try {
  Heap* home = family_heap();
  if (!home) return {};
  Reference channel;
  uint64_t inode = 0;
  if (Lock lock(*home); home->is_channel(name)) {
    channel = {Index(name.index), name.serial};
    if (home->table_[channel.index].kind == Kind::Channel) inode = home->table_[channel.index].inode();
    home->table_[channel.index].forwards = true;
  }

  const uint64_t key = home->id() + channel.serial;  // ids are random, so the sums differ between families
  Seat seat;
  {
    Lock lock(*this);
    Index index = header_.channels.first;
    while (index != kNone && (table_[index].stands_for != key || table_[index].holders == 0)) {
      index = table_[index].peers.next;
    }
    seat = index != kNone ? Seat{Descriptor(), name_of({index, table_[index].serial})} : add_seat(inode, key);
  }
  if (seat.descriptor) {
    Lock lock(*home);
    if (!home->shelf_.put({id(), channel}, seat.descriptor)) return {};
  }
  return channel.index != kNone ? seat.channel : ChannelName();
} catch (const Error&) {
  return {};  // Without a channel the tickets wait to be redeemed, for as long as any process has their heap open.
}

// Removes the shelf's entries for channels that have ended, and for heaps that nobody needs any more.
void Heap::clear_shelf(bool thorough) {
  // `heaps` is destroyed after the lock is released, because closing the last descriptor of a heap takes long.
  std::map<uint64_t, Descriptor> heaps;
  {
    Lock lock(*this);
    heaps = shelf_.filter([&](const Shelf::Entry& entry) {
      const auto& [index, serial] = entry.channel;
      return index == kNone || (table_.matches(index, serial) && !orphaned(index));
    });
  }
  for (auto& [other_id, descriptor] : heaps) {
    try {
      const auto other = attach(descriptor.get(), true);
      descriptor = Descriptor();  // Close it before the sweep, because it may be all that keeps a seat alive.
      if (!other->wind_down(thorough) || other->header_.blocks != 0) continue;
      Lock lock(*this);
      shelf_.filter([&](const Shelf::Entry& entry) { return entry.heap != other->id(); });
    } catch (const Error&) {
      // A later sweep tries again.
    }
  }
}

bool Heap::wind_down(bool thorough) {
  const bool abandoned = !has_family();
  sweep(thorough);
  if (abandoned && !wound_down_.exchange(true)) drain();
  return abandoned;
}

std::vector<int> Heap::open_shelf() {
  std::lock_guard lock(process_mutex());
  return shelf_.open();
}

void Heap::adopt_shelf(Descriptor in, Descriptor out) {
  std::lock_guard lock(process_mutex());
  shelf_.adopt(std::move(in), std::move(out));
}

Descriptor Heap::shelved(uint64_t other_id) {
  std::map<uint64_t, Descriptor> heaps;
  Lock lock(*this);
  heaps = shelf_.filter([](const Shelf::Entry&) { return true; });
  return std::move(heaps[other_id]);
}

}  // namespace torchshare::heap
