// What the heap's file holds, and the rules that keep it right when a process dies at any instruction.
//
// The file is a header followed by regions: chunks of the table, which stay, and segments of data, which
// are retired once they are empty and have no pages. A member is a process that uses the heap. A block is a
// range of a segment. A channel stands for the receiving end of a pipe or socket. Blocks and channels are
// pinned by their holders (members) and by tickets (references inside unread messages). So is a queue, which
// is a channel that carries its messages itself, by the further rules of queue/queue.h.
//
// TRUTH    The fields marked "truth" say all that there is to know. Every other field is derived from
//          them, and Heap::rebuild() derives it anew after a member has died with the lock in hand.
// COMMIT   One store makes a truth: a record's kind, a holder's bit, a member's state, a segment's serial
//          or the count of chunks. What it refers to is written before it, and reused only after it is
//          taken back.
// PINNED   A block or channel stays while it has a holder or a ticket. A pin is handed on by adding the
//          new one before the old one goes.
// LIVENESS A process is known by its life: a number that is never given twice. It locks the byte of the
//          file at that offset, and is dead when, and only when, the kernel has let go of that lock.
//          Nothing but its own calls or its death ends its holds, or its turn with the heap's lock.
// STAGED   A ticket belongs to the member that made it until it is posted, and ends if that member dies.
// UNREAD   A ticket ends when it is redeemed or cancelled, or when its channel is an orphan: unpinned,
//          and open in no process. A ticket without a channel waits to be redeemed.
// SERIAL   No serial is given twice, so a reference to a record that was reused matches nothing.
// BRIEF    With the lock in hand, at most a few KiB are copied, nothing is punched out or unmapped, and /proc is
//          not read. A free range that is being punched out is marked as cooling, so that it is not reused.
// DOUBT    A member that cannot record what a forked child holds becomes immortal: it leaks.
#pragma once

#include <atomic>
#include <cstdint>

namespace torchshare::heap {

// Changes with anything in this file, or with the encoding of a ticket.
constexpr uint8_t kVersion = 5;
constexpr uint64_t kMagic = 0x6572'6168'7368'6374;

constexpr uint32_t kMaxMembers = 2048;
constexpr uint16_t kPosted = kMaxMembers;
constexpr uint32_t kChunkRecords = 1 << 14;
constexpr uint32_t kMaxChunks = 1024;
constexpr uint32_t kMaxSegments = 1 << 14;
constexpr uint64_t kAlignment = 64;
constexpr uint32_t kBins = 384;

#ifdef TORCHSHARE_CRASH_POINTS
void crash_point();  // the test build defines it, to die before a chosen store
#else
inline void crash_point() {}
#endif

// A field of the file. Stores happen whole and in program order, which is all that death can observe;
// the lock makes them visible to others.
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

  // These two are for a field that processes wait on, and so read without the lock.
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

// Warm and Cold are free ranges, with and without pages. Both are derived: free is what no block and no
// cooling range covers.
enum class Kind : uint8_t { Unused, Warm, Cold, Cooling, Block, Channel, Queue, Ticket };

constexpr bool carries_tickets(Kind kind) { return kind == Kind::Channel || kind == Kind::Queue; }

// What a ticket is to a message in a queue. Every ticket that is not part of such a message is loose.
enum class Role : uint8_t { Loose, Body, Named };

// A word that processes sleep on. Any value is safe.
using Bell = std::atomic<uint32_t>;

// Small blocks have segments of their own, so that they never pin a page between large ones.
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
  Cell<bool> keeps_unread;  // truth, of a channel: messages leave it as bytes, so UNREAD spares its tickets
  Cell<uint16_t> segment;   // truth, of a block or a cooling range, as are its offset and size
  Cell<uint32_t> slack;     // truth, of a block: its size less the length that was asked for
  Cell<uint64_t> serial;    // truth
  union {
    Cell<uint64_t> offset;  // within its segment
    List messages;          // of a queue: the tickets of its messages, in their order
    struct {
      Cell<uint32_t> number;  // truth, as is the role
      Cell<Role> role;
    } place;  // of a ticket: its message in a queue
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
  Links peers;  // a bin, a list of tickets, or the channels, queues, cooling or unused records
  union {
    Links age;    // of a warm range
    List unread;  // of a channel or a queue: the loose tickets that travel on it
    struct {
      Cell<Index> target, channel;  // truth
    } ticket;
  };

  // A channel has no range, and uses these fields for its own ends.
  Cell<uint64_t>& inode() { return offset; }    // truth: of the receiving end; 0 for a child's start-up
  Cell<uint64_t>& last_look() { return size; }  // when /proc last showed an orphan's end to be open, or 0
  Cell<uint16_t>& forwards() { return segment; }  // truth: another heap has a stand-in for it (forwarding.cpp)
  // Nor has a queue, which may have a stand-in too.
  Cell<uint32_t>& maxsize() { return slack; }  // truth: 0 is no limit
  // Nor has a ticket.
  Cell<uint16_t>& stager() { return segment; }  // truth: the member that it belongs to, or kPosted
  // A cooling range is never referred to, and so needs no serial.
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

// A seat stands in for a spawned child until it has read its arguments, or for another family that
// forwards this heap's blocks.
enum class State : uint8_t { Free, Process, Seat, Immortal };

// Each member has a cache line of its own, because every message changes its list.
struct alignas(64) Member {
  Cell<State> state;  // truth
  Cell<bool> guest;   // of another family; only a hint for when guests may leave
  Cell<Life> life;    // truth
  List staged;        // its tickets that are not posted yet
};

struct Bins {
  Cell<uint64_t> filled[kBins / 64];
  List lists[kBins];
};

// The first three fields stay where they are in every version.
struct Identity {
  uint64_t magic, version, id;
};

struct Header {
  // Every operation reads these fields, and few write them, so each core keeps its own copy of the lines.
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
  Cell<bool> overdue;         // only a hint: what the dead held has left more idle than the limits allow
  uint64_t proc_device;       // the /proc of the process that made the heap

  // Nearly every operation writes these fields, so they come with the lock, in one cache line.
  alignas(64) std::atomic<uint64_t> lock;  // see lock.h
  Cell<uint64_t> serial;                   // truth
  Cell<uint64_t> used_bytes, idle_bytes;
  Cell<uint32_t> blocks, tickets, unused_count;
  List unused, warm_by_age;

  alignas(64) std::atomic<Life> last_life;  // truth; it is counted up without the lock
  Cell<uint64_t> file_size;                 // truth
  List channels, queues, cooling;

  // These only decide when and how something is done, so any value is safe.
  Cell<uint32_t> joined_since_sweep;
  Cell<uint64_t> grown_since_sweep, grown_since_check, orphaned_since_sweep;
  Cell<uint64_t> last_look, look_duration;  // of the last search of /proc
  Cell<uint64_t> writer, last_write;        // the serial of the block that is being filled by write calls

  alignas(64) Bins bins[2][2];  // by arena, then cold or warm
  Member members[kMaxMembers];
  Cell<uint64_t> chunk_offsets[kMaxChunks];  // truth
  Segment segments[kMaxSegments];
};

}  // namespace torchshare::heap
