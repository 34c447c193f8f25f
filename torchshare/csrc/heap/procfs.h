// What /proc and /sys tell about the machine and its processes.
#pragma once

#include <cstdint>
#include <set>

namespace torchshare::heap {

struct Room {
  uint64_t bytes;
  const char* where;  // "this machine" or "this process's cgroup"
};

// The most memory that this process could still be given, if every cache were dropped. Unbounded where nothing says.
Room memory_room();

// Tells one mount of /proc from another, which may show the processes of another PID namespace.
uint64_t proc_device();

// Those of the pipes and sockets that any process in /proc has open for reading. All of them, if this process
// lacks the descriptors to find out.
std::set<uint64_t> open_for_reading(std::set<uint64_t> inodes);

}  // namespace torchshare::heap
