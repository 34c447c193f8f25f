// What the heap's file holds, and the rules that keep it right when a process dies at any instruction.
//
// The file is a header followed by regions of two kinds. Chunks hold the table of records, and are never removed.
// Segments hold data, and are retired once they are empty and have no pages.
//
// A member is a process that uses the heap. A block is a range of a segment. A channel stands for the receiving end
// of a pipe or socket. A queue is a channel that carries its messages itself, and queue/queue.h adds rules for it.
// Blocks, channels and queues are pinned by their holders (members) and by tickets (references inside unread
// messages).
//
// TRUTH    The fields marked "truth" say all that there is to know. Every other field is derived from
//          them, and Heap::rebuild() derives it anew after a member has died with the lock in hand.
// COMMIT   A change of the truth takes effect with one store: to a record's kind, a holder's bit, a member's state, a
//          segment's serial or the count of chunks. The fields that this store makes valid are written before it, and
//          are reused only after it has been undone.
// PINNED   A block or channel stays while it has a holder or a ticket. When one pin replaces another, the second is
//          added before the first is removed.
// LIVENESS A process is identified by its life: a number that is never given twice. It locks the byte of the file at
//          that offset, and counts as dead when the kernel has released that lock. The lock lasts as long as the
//          address space, which a driver may keep. So a member is also dead once its pid has ended, to those in the
//          same PID namespace. A process loses its holds, or the heap's lock, only by its own calls or by its death.
// STAGED   A ticket belongs to the member that made it until it is posted, and ends if that member dies.
// UNREAD   A ticket ends when it is redeemed or cancelled, or when its channel is an orphan: unpinned,
//          and open in no process. A ticket without a channel waits to be redeemed.
// SERIAL   No serial is given twice, so a reference to a record that was reused matches nothing.
// BRIEF    While the lock is held, at most a few KiB are copied, nothing is punched out or unmapped, and /proc is not
//          read. A free range that is being punched out is marked as cooling, so that it is not reused.
// DOUBT    A member that cannot record what its forked child holds becomes immortal: its holds never end. That leaks
//          memory, but never reuses memory that the child can still reach.
#pragma once

#include <atomic>
#include <cstdint>

namespace torchshare::heap {

// Raise this with any change to the layout in this file, or to the encoding of a ticket.
constexpr uint8_t kVersion = 8;
constexpr uint64_t kMagic = 0x6572'6168'7368'6374;

constexpr uint32_t kMaxMembers = 2048;
constexpr uint16_t kPosted = kMaxMembers;
constexpr uint32_t kChunkRecords = 1 << 14;
constexpr uint32_t kMaxChunks = 1024;
constexpr uint32_t kMaxSegments = 1 << 14;
constexpr uint64_t kAlignment = 64;
constexpr uint32_t kBins = 384;
constexpr uint32_t kMaxTurns = 4096;
// A queue with this `maxsize` is a Latest: it keeps only its newest message.
constexpr uint32_t kKeepsNewest = UINT32_MAX;

#ifdef TORCHSHARE_CRASH_POINTS
void crash_point();  // The test build defines this, to kill the process before a chosen store.
#else
inline void crash_point() {}
#endif

// A field of the file. Each store is atomic and happens in program order, so a process that dies leaves its stores
// complete up to some point and none after it. The heap's lock makes them visible to other processes.
template <class T>
class Cell {
 public:
  operator T() const { return value_.load(std::memory_order_relaxed); }
  void operator=(T value) {
    crash_point();
    std::atomic_signal_fence(std::memory_order_seq_cst);
    value_.store(value, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }
  void operator=(const Cell& other) { *this = T(other); }
  void operator+=(T amount) { *this = T(*this) + amount; }
  void operator-=(T amount) { *this = T(*this) - amount; }

  // observe() and publish() are for a field that processes wait on, and therefore read without the lock.
  T observe() const { return value_.load(); }
  void publish(T value) {
    crash_point();
    value_.store(value);
  }

 private:
  static_assert(std::atomic<T>::is_always_lock_free);
  std::atomic<T> value_;
};

using Life = uint64_t;   // of a process; 0 is none
using Index = uint32_t;  // of a record
constexpr Index kNone = 0;

// Warm and Cold are free ranges, with and without pages. Both are derived (TRUTH): a range is free if no block and no
// cooling range covers it.
enum class Kind : uint8_t { Unused, Warm, Cold, Cooling, Block, Channel, Queue, Ticket };

constexpr bool carries_tickets(Kind kind) { return kind == Kind::Channel || kind == Kind::Queue; }

// The part that a ticket plays in a message of a queue. It pins either the message's bytes (Body) or a record that
// those bytes name (Named). A ticket that is not part of such a message is Loose.
enum class Role : uint8_t { Loose, Body, Named };

// A futex word that processes sleep on. Any value is safe, so it needs no repair after a death.
using Bell = std::atomic<uint32_t>;

// Small blocks have segments of their own. Between large blocks, a small one would keep its page from being freed.
enum Arena : uint8_t { kSmall, kLarge };

struct Links {
  Cell<Index> previous, next;
};

struct List {
  Cell<Index> first, last;

  void clear() {
    first = kNone;
    last = kNone;
  }
};

struct alignas(64) Record {
  Cell<Kind> kind;          // truth
  Cell<bool> forwards;      // truth, of a channel or a queue: another heap has a stand-in for it (forwarding.cpp)
  Cell<uint16_t> segment;   // truth, of a block or a cooling range, as are its offset and size
  Cell<uint32_t> slack;     // truth, of a block: its size less the length that was asked for
  Cell<uint64_t> serial;    // truth
  union {
    Cell<uint64_t> offset;  // within its segment
    List messages;          // of a queue: the tickets of its messages, in their order
    struct {
      Cell<uint32_t> number;  // truth, as is the role
      Cell<Role> role;
    } place;  // of a ticket: which message of a queue it belongs to
  };
  union {
    Cell<uint64_t> size;
    struct {
      Bell message, room;
    } bells;  // of a queue
  };
  Cell<uint32_t> holders, tickets;  // how many pins of each kind
  union {
    Links neighbours;           // of a range: those on either side, in the segment
    Cell<uint64_t> stands_for;  // truth, of a channel: which channel of another heap it stands in for, or 0
    struct {
      Cell<uint32_t> head, tail;  // truth
    } window;                     // of a queue
  };
  Links peers;  // its links in a bin, a list of tickets, or the list of channels, queues, cooling or unused records
  union {
    Links age;    // of a warm range
    List unread;  // of a channel or a queue: the loose tickets that travel on it
    struct {
      Cell<Index> target, channel;  // truth
    } ticket;
  };

  // Some kinds of record have no use for a field above, and store something else in it under the following names.
  // A channel has no range, so it reuses the fields of one.
  Cell<uint64_t>& inode() { return offset; }    // truth: of the receiving end; 0 for a child's start-up
  Cell<uint64_t>& last_look() { return size; }  // when /proc last showed an orphan's end to be open, or 0
  Cell<uint16_t>& keeps_unread() { return segment; }  // truth: UNREAD spares its tickets, even after it closes
  // A queue has no range either.
  Cell<uint32_t>& maxsize() { return slack; }  // truth: 0 is no limit
  Cell<uint16_t>& turn() { return segment; }   // a hint: where in `Header::turns` its turn is, or 0
  Cell<uint16_t>& era() { return segment; }    // of a Latest: its version over 2^31, or one less than that
  // A ticket has no range either.
  Cell<uint16_t>& stager() { return segment; }  // truth: the member that it belongs to, or kPosted
  // Nothing refers to a cooling range, so its serial is free for another use.
  Cell<Life>& cooler() { return serial; }  // truth: the process that is punching it out
};
static_assert(sizeof(Record) == 64);

// A member's holds are a row of bits, so that a fork copies them and a death clears them in one pass.
struct Chunk {
  Record records[kChunkRecords];
  Cell<uint64_t> holds[kMaxMembers][kChunkRecords / 64];  // truth
};

struct Segment {
  Cell<uint64_t> serial;        // truth: 0 once it is retired, and its place in the file is free
  Cell<uint64_t> offset, size;  // truth
  Cell<Arena> arena;            // truth
  Cell<Index> first;            // its first range
};

// A Seat takes a member's slot, but is not a process. It stands in for a spawned child until the child has read its
// arguments, or for another family that forwards this heap's blocks. For Immortal, see DOUBT.
enum class State : uint8_t { Free, Process, Seat, Immortal };

// What a member is asleep for. Only `top` reads it.
enum class Wait : uint8_t { Nothing, Lock, Message, Room, Version, Pipe };

// Each member has a cache line of its own, because every message that it sends changes its `staged` list.
struct alignas(64) Member {
  Cell<State> state;  // truth
  Cell<bool> guest;   // It is of another family. This is only a hint, for deciding when guests may leave.
  Cell<Life> life;    // truth
  List staged;        // its tickets that are not posted yet
  Cell<int32_t> pid;  // truth, as is its namespace: 0 until the process has written both, and for a seat
  Cell<uint64_t> pid_namespace;
  Cell<Wait> waits_for;
  Cell<uint64_t> waits_on;  // the serial of a queue
};

// The claim of one waiting producer on the room of a queue (TURN in queue/queue.h). Any value is safe.
struct Turn {
  Cell<uint64_t> queue, owner;    // the queue's serial, and the waiting thread
  Cell<uint32_t> since, renewed;  // when it began to wait, and when it last showed that it still does
  Cell<uint32_t> wanted, from;    // how many slots it needs, and the queue's head when the turn began
};

struct Bins {
  Cell<uint64_t> filled[kBins / 64];
  List lists[kBins];
};

// These three fields start the file in every version, so that any version can recognise a heap of another.
struct Identity {
  uint64_t magic, version, id;
};

struct Header {
  // Every operation reads these fields and few write them, so their cache lines stay valid on every core.
  Identity identity;
  bool can_punch;
  Cell<bool> broken;             // the derived fields cannot be trusted
  Cell<uint32_t> chunk_count;    // truth
  Cell<Index> record_end;        // truth: no record from here on is in use
  Cell<uint32_t> member_end;     // truth: every slot from here on is free
  Cell<uint32_t> segment_count;  // truth: every segment from here on is retired
  Cell<uint64_t> retirements;    // changes when a segment is retired, so that members unmap it
  Cell<uint64_t> max_bytes, max_idle_bytes;
  Cell<uint64_t> last_sweep;  // by milliseconds_now(), as are all times here
  Cell<bool> overdue;         // only a hint: freeing what the dead held left more memory idle than the limits allow
  Cell<bool> draining;        // only a hint: a job has ended, so little is kept idle until memory is wanted again
  Cell<uint64_t> last_ageing;
  uint64_t proc_device;       // identifies the mount of /proc that the heap's creator saw

  // Nearly every operation writes these fields, so they share one cache line with the lock.
  alignas(64) std::atomic<uint64_t> lock;  // see lock.h
  Cell<uint64_t> serial;                   // truth
  Cell<uint64_t> used_bytes, idle_bytes;
  Cell<uint32_t> blocks, tickets, unused_count;
  List unused, warm_by_age;

  alignas(64) std::atomic<Life> last_life;  // truth; it is counted up without the lock
  Cell<uint64_t> file_size;                 // truth
  List channels, queues, cooling;

  // These fields only decide when and how some work is done, so any value is safe after a death.
  Cell<uint32_t> joined_since_sweep;
  Cell<uint64_t> grown_since_sweep, grown_since_check, orphaned_since_sweep;
  Cell<uint64_t> last_look, look_duration;  // of the last search of /proc
  Cell<uint64_t> writer, last_write;        // the serial of the block that is being filled by write calls
  Cell<uint64_t> period_start, least_idle;  // the fewest idle bytes since that time: so many were not reused

  alignas(64) Bins bins[2][2];  // by arena, then cold or warm
  Member members[kMaxMembers];
  Cell<uint64_t> chunk_offsets[kMaxChunks];  // truth
  Segment segments[kMaxSegments];
  Turn turns[kMaxTurns];
};

}  // namespace torchshare::heap
