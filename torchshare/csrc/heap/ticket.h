// A ticket as it travels inside a message.
#pragma once

#include <array>
#include <vector>

#include "layout.h"

namespace torchshare::heap {

// Names a record. Records are reused, so the serial says which use of the index is meant (SERIAL).
struct Reference {
  Index index = kNone;
  uint64_t serial = 0;
};

// Names a channel in a way that is valid in every process. The default value names no channel.
struct ChannelName {
  uint64_t heap = 0, serial = 0, index = kNone;
};

struct Ticket {
  using Bytes = std::array<unsigned char, 53>;

  uint64_t heap;
  Reference self, target;
  int32_t pid, descriptor;  // where the sender has the heap open; only a hint, since pids are not unique
  Life sender;

  Bytes encode() const;
  // Throws for bytes of another version, or that were changed on their way.
  static Ticket decode(const void* bytes, size_t size);
  // The tickets of one heap that stand anywhere in a message's bytes.
  static std::vector<Ticket> find_all(uint64_t heap, const char* bytes, size_t size);
};

}  // namespace torchshare::heap
