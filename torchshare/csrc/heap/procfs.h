// What /proc and /sys tell about the machine and its processes.
#pragma once

#include <cstdint>
#include <set>

namespace torchshare::heap {

struct Room {
  uint64_t bytes;
  const char* where;  // "this machine" or "this process's cgroup"
};

// Returns the most memory that this process could still be given if every cache were dropped. The result is
// UINT64_MAX if the system reports no bound.
Room memory_room();

// Returns a number that identifies this mount of /proc. Another mount may show the processes of another PID
// namespace.
uint64_t proc_device();

// Returns a number that identifies this process's PID namespace, or 0 if that cannot be found out.
uint64_t pid_namespace();

// Whether the process with this pid, in the caller's namespace, has ended with all of its threads. False in doubt.
bool has_ended(int32_t pid);

// Whether a copy-on-write mapping of a file has no page of its own, so that it still shows the file. False in doubt.
bool is_unwritten(const char* address, uint64_t length);

// Takes the inodes of pipes and sockets, and returns those that any process in /proc has open for reading. Returns
// all of them if this process lacks the descriptors or the memory to find out.
std::set<uint64_t> open_for_reading(std::set<uint64_t> inodes);

}  // namespace torchshare::heap
