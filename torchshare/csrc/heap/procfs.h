// What /proc and /sys tell about the machine and its processes.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

namespace torchshare::heap {

struct Room {
  uint64_t bytes;
  const char* where;  // "this machine" or "this process's cgroup"
};

// How much more memory this process can be given. Unbounded where nothing says.
Room memory_room();

// The pipes and sockets, by inode, that these processes or their descendants have open for reading.
// Nothing if this process lacks the descriptors to find out.
std::optional<std::set<uint64_t>> open_receiving_ends(const std::vector<int>& pids);

}  // namespace torchshare::heap
