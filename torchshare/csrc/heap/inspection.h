// Reading a heap from outside, for `top`.
//
// The reader is no member. It takes no lock, writes nothing and maps nothing, since reading a hole through a mapping
// would give it a page. The heap may change meanwhile, so no link is followed and every number is checked.
#pragma once

#include <vector>

#include "layout.h"

namespace torchshare::heap {

struct Inspection {
  struct Process {
    int32_t pid;
    uint64_t pid_namespace, held_bytes;
    Wait waits_for;
    uint64_t waits_on;
    bool has_lock;
  };

  struct Channel {
    uint64_t serial;  // 0 stands for all messages whose channel is not known
    const char* kind;
    uint64_t unread_bytes;
  };

  uint64_t used_bytes, idle_bytes, resident_bytes;
  std::vector<Process> processes;  // those whose file lock still exists
  std::vector<Channel> channels;
};

// The descriptor may be read-only. Throws unless it is a heap of this version.
Inspection inspect(int descriptor);

}  // namespace torchshare::heap
