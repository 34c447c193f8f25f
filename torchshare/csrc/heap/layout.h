// What the heap's file holds, and the rules that keep it right when a process dies at any instruction.
//
// The file is a header followed by regions that are only ever appended: chunks of the table, and
// segments of data. A member is a process that uses the heap. A block is a range of a segment. A
// channel stands for the receiving end of a pipe or socket. Blocks and channels are pinned by their
// holders (members) and by tickets (references inside unread messages).
//
// TRUTH    The fields marked "truth" say all that there is to know. Every other field is derived from
//          them, and Heap::rebuild() derives it anew after a member has died with the lock in hand.
// COMMIT   One store makes a truth: a record's kind, a holder's bit, a member's state or a count of
//          regions. What it refers to is written before it, and reused only after it is taken back.
// PINNED   A block or channel stays while it has a holder or a ticket. A pin is handed on by adding the
//          new one before the old one goes.
// LIVENESS A member is dead when, and only when, the kernel has let go of its lock on its own byte of
//          the file. Nothing but its own calls or its death ends its holds.
// STAGED   A ticket belongs to the member that made it until it is posted, and ends if that member dies.
// UNREAD   A ticket ends when it is redeemed or cancelled, or when its channel is an orphan: unpinned,
//          and open in no process of the family. A ticket without a channel waits to be redeemed.
// SERIAL   No serial is given twice, so a reference to a record that was reused matches nothing.
// DOUBT    A member that cannot record what a forked child holds becomes immortal: it leaks.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>

namespace torchshare::heap {

// Changes with anything in this file, or with the encoding of a ticket.
constexpr uint8_t kVersion = 2;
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

 private:
  static_assert(std::atomic<T>::is_always_lock_free);
  std::atomic<T> value_;
};

using Index = uint32_t;  // of a record
constexpr Index kNone = 0;

// Warm and Cold are free ranges, with and without pages. Both are derived: free is what no block covers.
enum class Kind : uint8_t { Unused, Warm, Cold, Block, Channel, Ticket };

// Small blocks have segments of their own, so that they never pin a page between large ones.
enum Arena : uint8_t { kSmall, kLarge };

struct Links {
  Cell<Index> previous, next;
};

struct List {
  Cell<Index> first, last;
};

struct alignas(64) Record {
  Cell<Kind> kind;          // truth
  Cell<bool> keeps_unread;  // truth, of a channel: messages leave it as bytes, so UNREAD spares its tickets
  Cell<uint16_t> segment;   // truth, of a block
  Cell<uint32_t> slack;     // truth, of a block: its size less the length that was asked for
  Cell<uint64_t> serial;    // truth
  Cell<uint64_t> offset;    // truth, of a block: within its segment
  Cell<uint64_t> size;      // truth, of a block
  Cell<uint32_t> holders, tickets;  // how many pins of each kind
  Links neighbours;                 // the ranges on either side, in the segment
  Links peers;                      // the bin, the channels, a list of tickets or the unused records
  union {
    Links age;    // of a warm range
    List unread;  // of a channel: the tickets that travel on it
    struct {
      Cell<Index> target, channel;  // truth
    } ticket;
  };

  // A channel has no range, and uses these two fields for its own ends.
  Cell<uint64_t>& inode() { return offset; }    // truth: of the receiving end; 0 for a child's start-up
  Cell<uint64_t>& next_look() { return size; }  // when to look again for an orphan's end in /proc
  // Nor has a ticket.
  Cell<uint16_t>& stager() { return segment; }  // truth: the member that it belongs to, or kPosted
};
static_assert(sizeof(Record) == 64);

// A member's holds are a row of bits, so that a fork copies them and a death clears them in one pass.
struct Chunk {
  Record records[kChunkRecords];
  Cell<uint64_t> holds[kMaxMembers][kChunkRecords / 64];  // truth
};

struct Segment {  // truth
  Cell<uint64_t> offset, size;
  Cell<Arena> arena;
};

// A seat stands in for a spawned child until it has read its arguments.
enum class State : uint8_t { Free, Process, Seat, Immortal };

// Each member has a cache line of its own, because every message changes its list.
struct alignas(64) Member {
  Cell<State> state;  // truth
  Cell<bool> guest;   // of another family; only a hint for when guests may leave
  Cell<int32_t> pid;  // only a hint for looking into /proc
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
  Identity identity;
  bool can_punch;
  Cell<uint64_t> max_bytes, max_idle_bytes;

  alignas(64) pthread_mutex_t mutex;
  Cell<bool> broken;           // the derived fields cannot be trusted
  Cell<uint32_t> chunk_count;  // truth
  Cell<uint64_t> serial;       // truth
  Cell<Index> record_end;      // truth: no record from here on is in use

  List unused, channels, warm_by_age;
  Cell<uint32_t> unused_count;
  Cell<uint64_t> used_bytes, idle_bytes, blocks, tickets;

  Cell<uint64_t> file_size;      // truth
  Cell<uint32_t> segment_count;  // truth
  Cell<uint32_t> member_end;     // truth: every slot from here on is free
  Cell<uint32_t> joined_since_sweep;
  Cell<uint64_t> grown_since_sweep, grown_since_check;

  Bins bins[2][2];  // by arena, then cold or warm
  Member members[kMaxMembers];
  Cell<uint64_t> chunk_offsets[kMaxChunks];  // truth
  Segment segments[kMaxSegments];
};

}  // namespace torchshare::heap
