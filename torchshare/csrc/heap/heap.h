// One process's membership of a heap. layout.h states the rules that the comments here name.
//
// Any thread may call any method. The methods are in heap.cpp (locking, blocks and holds), channels.cpp
// (tickets), members.cpp (joining, forking, dying), sweep.cpp, forwarding.cpp, watcher.cpp, queues.cpp and
// recovery.cpp.
#pragma once

#include <memory>
#include <mutex>

#include "lock.h"
#include "shelf.h"
#include "space.h"
#include "ticket.h"

namespace torchshare::queue {
class Queue;
}

namespace torchshare::heap {

// This process's hold on a block, a channel or a queue. It lasts until Heap::release(record.index).
struct Hold {
  Reference record;
  char* address = nullptr;  // null unless it is a block
  uint64_t length = 0;
};

// A new block. Its pages may be missing until Heap::fill().
struct Allocation {
  Hold hold;
  uint64_t file_offset;
  uint64_t warm;  // how many of its first bytes have their pages
  bool mapped;    // this process has used those pages before
};

// Bytes that go to `offset` in a block.
struct Part {
  uint64_t offset;
  const void* source;
  uint64_t length;
};

// A seat pins what is sent to a child that is about to start. It lasts while `descriptor` is open in any process.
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
  // The caller keeps ownership of `descriptor`. A guest is a member that belongs to another family. The children that
  // a guest forks are guests too.
  static std::unique_ptr<Heap> attach(int descriptor, bool guest = false);
  ~Heap();

  uint64_t id() const { return header_.identity.id; }
  bool can_punch() const { return header_.can_punch; }
  // A new descriptor of the heap, for another process to attach.
  Descriptor reopen() const { return file_.reopen(); }

  Allocation allocate(uint64_t length);
  // Gives the block its pages, and copies `source` into them unless it is null. Takes no lock.
  void fill(const Allocation& allocation, const void* source) const;
  // Like fill(), for bytes that come from several places. The gaps between them may stay without pages.
  void gather(const Allocation& allocation, const std::vector<Part>& parts) const;
  // Like fill(), with zeros.
  void clear(const Allocation& allocation) const;
  uint64_t file_offset(const Hold& block);
  // Maps bytes of the file copy-on-write. The mapping starts at the edge of their first page, and is empty if it
  // cannot be made.
  Mapping map_private(uint64_t offset, uint64_t length) const;
  void release(Index index) noexcept;
  // Whether nothing but this process pins the record.
  bool alone(Index index, bool after_sweep = true);

  Hold open_channel(uint64_t inode);
  ChannelName name_of(Reference channel) const { return {id(), channel.serial, channel.index}; }
  void keep_unread(Index channel);
  Seat reserve_seat();
  // A ticket for `target`, which this process holds. It ends with this process unless it is posted (STAGED).
  Ticket stage(Reference target);
  // Hands staged tickets to the channel, where they count as unread. Any other ticket, such as one of another heap,
  // is skipped. If the channel is unknown or gone, the tickets are posted without a channel. A guest may name a
  // channel of its own family's heap (forwarding.cpp).
  void post(const Ticket* tickets, size_t count, const ChannelName& channel);
  // Ends the ticket, and returns a hold on its target. A ticket can be redeemed again for as long as anything else
  // pins the target.
  Hold redeem(const Ticket& ticket);
  // Like redeem() for a block of `length` bytes, but copies them to `target` and keeps no hold. It works in a process
  // that has little address space left, or has closed the heap's descriptor.
  void redeem_copy(const Ticket& ticket, char* target, uint64_t length);
  void cancel(const Ticket& ticket);
  // Ends each posted ticket of this heap that stands in the bytes of a message.
  void cancel_all_in(const char* bytes, size_t length);

  // The family's shelf (shelf.h). A forked child inherits it, and any other child adopts its two descriptors.
  std::vector<int> open_shelf();
  void adopt_shelf(Descriptor in, Descriptor out);
  // A descriptor of the heap with that id, if the shelf has one.
  Descriptor shelved(uint64_t other_id);

  void set_limits(uint64_t max_bytes, uint64_t max_idle_bytes);
  // Whether this process refuses a block for which the machine or its cgroup has no memory. By default it does.
  void set_memory_check(bool wanted) { checks_memory_ = wanted; }
  // Takes back what dead members held, and the tickets that nobody can read any more. Unless `thorough` is set, it
  // leaves tickets that pin too little memory to be worth a search of /proc. Other operations also sweep now and
  // then, but each of them returns only a few MiB of the freed memory to the kernel.
  void sweep(bool thorough);
  // Whether any process of the heap's own family is alive, apart from this one.
  bool has_family() const;
  // Whether any unread or staged message has a block.
  bool has_tickets() const { return header_.tickets != 0; }
  // Returns the idle memory to the kernel, and also what is freed from now on, until memory is wanted again.
  void drain();
  // A guest calls this on the heap of another family. It sweeps, and returns whether that family has ended. If it
  // has, the heap is drained.
  bool wind_down(bool thorough);
  // Has a thread wind the heap down once its family has ended, even if this process does nothing more.
  void watch();
  // This process's life, which its tickets name as their sender.
  Life life();
  Stats stats();
  // Returns all idle memory to the kernel.
  void trim();

  // While this exists, `top` shows what the process waits for.
  class Waiting {
   public:
    Waiting(Heap& heap, Wait what, uint64_t queue = 0);
    Waiting(const Waiting&) = delete;
    ~Waiting();

   private:
    Member* member_;
  };

 private:
  friend class queue::Queue;  // It changes its records under the heap's lock.

  static constexpr uint32_t kNobody = UINT32_MAX;

  // Takes this process's mutex, which a fork also waits for, and then the heap's lock. A thread that has both never
  // waits for anything else, so release() is safe on any thread and inside a garbage collection. The constructor
  // repairs the heap if the lock's last owner died. The destructor unlocks, and then does the slow work that was put
  // off (BRIEF).
  class Lock {
   public:
    explicit Lock(Heap& heap) : Lock(heap, std::unique_lock(process_mutex())) {}
    Lock(Heap& heap, std::unique_lock<std::mutex> process);
    Lock(const Lock&) = delete;
    ~Lock();

   private:
    Heap& heap_;
    std::unique_lock<std::mutex> process_;
  };

  // A life, and the open file description that has its byte locked. The life ends with the description (LIVENESS).
  struct Birth {
    Life life = 0;
    Descriptor description;
  };

  Heap(File file, bool guest);
  static std::mutex& process_mutex();
  static Heap* family_heap();
  void unwatch();
  static void before_fork() noexcept;
  static void after_fork_in_parent() noexcept;
  static void after_fork_in_child() noexcept;

  // These take the lock themselves.
  void make_room(uint64_t length);
  void merge_free_ranges();
  void pay(Debt debt) noexcept;
  void sweep_if_due();
  void age_if_due();
  void pay_overdue(uint64_t most);
  void take_back(bool thorough);
  bool drop_orphans(bool thorough);
  ChannelName stand_in_for(const ChannelName& name);
  void clear_shelf(bool thorough);
  void enter_child() noexcept;

  // These need no lock on the heap.
  Birth give_birth();
  void come_alive();
  void sign_in() noexcept;
  bool lives(const Member& member) const;
  bool lives(Life life) const;
  bool is_dead(uint32_t member) const;
  bool may_write(const Allocation& allocation) const;

  // These are called with the lock.
  bool within_max_bytes(uint64_t size) const;
  Index find_warm(uint64_t size);
  Index find_range(uint64_t size);
  void add_block(Index range, uint64_t length);
  Allocation take(Index range, uint64_t length);
  Reference commit(Index index, Kind kind);
  Hold hold(Index index, char* address);
  Hold hold_target(Index index);
  void make_ready();
  void make_ready_to_hold();
  void add_holder(uint32_t member, Index index);
  void remove_holder(uint32_t member, Index index);
  void settle(Index index);
  Index add_channel(uint64_t inode, uint64_t stands_for);
  Seat add_seat(uint64_t inode, uint64_t stands_for);
  bool is_channel(const ChannelName& name) const;
  bool outlasts_its_pins(Index channel) const;
  bool orphaned(Index channel) const;
  uint64_t unread_bytes(Index channel) const;
  std::vector<Reference> orphans_worth_a_look(bool thorough);
  void drop_unread(Reference channel);
  Reference add_ticket(Index target);
  Index target_of(const Ticket& ticket) const;
  bool is_ticket(const Ticket& ticket) const;
  bool is_staged(const Ticket& ticket) const;
  List* list_of_ticket(Index index) const;
  void drop_ticket(Index index);
  Index add_queue(uint32_t maxsize);
  bool is_outside_window(Index ticket) const;
  void sort_messages(Index queue);
  std::vector<Reference> unreachable_queues() const;
  void drop_unreachable_queues();
  void join();
  uint32_t claim_slot(State state, Life life);
  bool reap_if_dead(uint32_t member);
  void reap_dead();
  void lower_member_end();
  void reap_dead_holders(Index index);
  void rebuild();
  void count_pins();

  File file_;
  Table table_;
  Header& header_;
  Space space_;
  SharedMutex mutex_;
  Shelf shelf_;

  const bool guest_;
  std::atomic<bool> checks_memory_ = true;
  Life life_ = 0;
  uint32_t me_ = kNobody;
  int32_t pid_;
  uint64_t pid_namespace_;
  bool watched_ = false;
  std::atomic<bool> wound_down_ = false;
  Mapping anchor_;
  Birth child_;  // `child_` and `child_slot_` are set only while a fork is under way.
  uint32_t child_slot_ = kNobody;
  // Counts the bytes that this process released while others still held them, since it last looked for dead holders.
  uint64_t left_to_others_ = 0;
  std::vector<uint32_t> holds_;  // by record: how many Holds this process has given out
};

}  // namespace torchshare::heap
