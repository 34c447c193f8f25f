// One process's membership of a heap. layout.h states the rules that the comments here name.
//
// Any thread may call any method. The methods are in heap.cpp (the lock, blocks and holds),
// channels.cpp (tickets), members.cpp (joining, forking, dying) and recovery.cpp.
#pragma once

#include <memory>
#include <mutex>

#include "space.h"
#include "ticket.h"

namespace torchshare::heap {

// This process's hold on a block or a channel. It lasts until Heap::release(record.index).
struct Hold {
  Reference record;
  char* address = nullptr;  // null for a channel
  uint64_t length = 0;
};

// A new block. Its pages may be missing until Heap::fill().
struct Allocation {
  Hold hold;
  uint64_t file_offset;
  uint64_t warm;  // how many of its first bytes have their pages
  bool mapped;    // this process has used those pages before
};

// Pins what is sent to a child that is about to start, for as long as `descriptor` is open anywhere.
struct Seat {
  Descriptor descriptor;
  ChannelName channel;
};

struct Stats {
  uint64_t used_bytes, idle_bytes, resident_bytes, blocks, tickets, members, guests, max_bytes, max_idle_bytes;
};

class Heap {
 public:
  static std::unique_ptr<Heap> create();
  // `descriptor` stays the caller's. A guest belongs to another family, and so do its forks.
  static std::unique_ptr<Heap> attach(int descriptor, bool guest = false);
  ~Heap();

  uint64_t id() const { return header_.identity.id; }
  bool can_punch() const { return header_.can_punch; }
  // A new descriptor of the heap, for another process to attach.
  Descriptor reopen() const { return file_.reopen(); }

  Allocation allocate(uint64_t length);
  // Gives the block its pages, and copies `source` into them unless it is null. Takes no lock.
  void fill(const Allocation& allocation, const void* source) const;
  void release(Index index) noexcept;
  // Whether nothing but this process pins the record.
  bool alone(Index index);

  Hold open_channel(uint64_t inode);
  ChannelName name_of(Reference channel) const { return {id(), channel.serial, channel.index}; }
  void keep_unread(Index channel);
  Seat reserve_seat();
  // A ticket for `target`, which this process holds. It ends with this process unless it is posted (STAGED).
  Ticket stage(Reference target);
  // Makes staged tickets unread tickets of the channel, and skips all others, such as those of another heap.
  // A channel that is unknown or gone means none.
  void post(const Ticket* tickets, size_t count, const ChannelName& channel);
  // A ticket that was redeemed before still gives its target, while anything else pins that.
  Hold redeem(const Ticket& ticket);
  void cancel(const Ticket& ticket);

  void set_limits(uint64_t max_bytes, uint64_t max_idle_bytes);
  Stats stats();
  // Returns all idle memory to the kernel.
  void trim();

 private:
  static constexpr uint32_t kNobody = UINT32_MAX;

  // This process's mutex, which a fork waits for, and then the heap's own. Its holder never waits for
  // anything else, so a release is safe on any thread and inside a garbage collection.
  class Lock {
   public:
    explicit Lock(Heap& heap) : Lock(heap, std::unique_lock(process_mutex())) {}
    Lock(Heap& heap, std::unique_lock<std::mutex> process);
    Lock(const Lock&) = delete;
    ~Lock() { pthread_mutex_unlock(&heap_.header_.mutex); }

   private:
    Heap& heap_;
    std::unique_lock<std::mutex> process_;
  };

  struct Slot {
    uint32_t number = kNobody;
    Descriptor description;
  };

  Heap(File file, bool guest);
  static std::mutex& process_mutex();
  static void before_fork() noexcept;
  static void after_fork_in_parent() noexcept;
  static void after_fork_in_child() noexcept;

  // These take the lock themselves.
  void make_room(uint64_t length);
  void sweep(bool thorough);
  void enter_child() noexcept;

  // These are called with the lock.
  bool within_max_bytes(uint64_t size) const;
  Allocation take(Index range, uint64_t length);
  Reference commit(Index index, Kind kind);
  Hold hold(Index index, char* address);
  void make_ready();
  void add_holder(uint32_t member, Index index);
  void remove_holder(uint32_t member, Index index);
  void settle(Index index);
  Index add_channel(uint64_t inode);
  bool orphaned(Index channel) const;
  bool is_ticket(const Ticket& ticket) const;
  List* list_of_ticket(Index index) const;
  void drop_ticket(Index index);
  void join();
  Slot claim_slot(State state);
  bool reap_if_dead(uint32_t member);
  void reap_dead();
  void reap_dead_holders(Index index);
  void rebuild();
  void count_pins();

  File file_;
  Table table_;
  Header& header_;
  Space space_;

  const bool guest_;
  uint32_t me_ = kNobody;
  int32_t pid_;
  Mapping anchor_;
  Slot child_;                   // from before a fork until after it
  std::vector<uint32_t> holds_;  // by record: how many Holds this process has given out
};

}  // namespace torchshare::heap
