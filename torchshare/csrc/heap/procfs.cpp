#include "procfs.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <vector>

#include "system.h"

namespace torchshare::heap {
namespace {

constexpr int kMostRounds = 16;
constexpr long kPidfdOpen = 434;  // SYS_pidfd_open, which older headers lack

// Set when this process lacks the descriptors or the memory to read /proc, which makes a search unreliable. It is not
// set when another process has ended, or denies access to its entries.
thread_local bool could_not_look;

void note_failure() { could_not_look |= errno == EMFILE || errno == ENFILE || errno == ENOMEM; }

// Empty if the file cannot be read.
std::string read_text(const std::string& path) {
  std::string text;
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) note_failure();
  char piece[4096];
  for (ssize_t count; file && (count = read(file.get(), piece, sizeof piece)) > 0;) text.append(piece, count);
  return text;
}

std::optional<uint64_t> leading_number(const char* text) {
  char* end;
  const uint64_t value = std::strtoull(text, &end, 10);
  return end == text ? std::nullopt : std::optional(value);
}

// The number on the line that starts with `key`.
std::optional<uint64_t> field(const std::string& text, const std::string& key) {
  const size_t at = ("\n" + text).find("\n" + key);
  return at == std::string::npos ? std::nullopt : leading_number(text.c_str() + at + key.size());
}

std::optional<uint64_t> number_in(const std::string& path) { return leading_number(read_text(path).c_str()); }

struct Hierarchy {
  const char *marker, *root, *limit, *usage, *statistics;
};
constexpr Hierarchy kHierarchies[] = {
    {"0::", "/sys/fs/cgroup", "/memory.max", "/memory.current", ""},
    {":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_"},
};

uint64_t cgroup_room(const Hierarchy& kind, const std::string& folder, uint64_t swap) {
  const uint64_t limit = number_in(folder + kind.limit).value_or(UINT64_MAX);
  if (limit >= uint64_t(1) << 62) return UINT64_MAX;
  const std::string statistics = read_text(folder + "/memory.stat"), prefix = kind.statistics;
  // cgroup v1 does not say how much of the kernel's own memory can be reclaimed, so all of it counts as reclaimable.
  const uint64_t reclaimable = field(statistics, prefix + "inactive_file ").value_or(0) +
                               field(statistics, prefix + "active_file ").value_or(0) +
                               field(statistics, "slab_reclaimable ").value_or(0) +
                               number_in(folder + "/memory.kmem.usage_in_bytes").value_or(0);
  if (const auto most = number_in(folder + "/memory.swap.max")) {
    swap = std::min(swap, less(*most, number_in(folder + "/memory.swap.current").value_or(0)));
  }
  return less(limit + reclaimable, number_in(folder + kind.usage).value_or(0)) + swap;
}

// Returns how much of the ZFS cache can be freed. ZFS keeps it outside the page cache, so /proc/meminfo counts it as
// used, though it can shrink to `c_min`.
uint64_t zfs_cache() {
  const std::string statistics = read_text("/proc/spl/kstat/zfs/arcstats");
  const auto value = [&](const std::string& name) {
    const size_t at = statistics.find("\n" + name + " ");
    uint64_t bytes = 0;
    if (at != std::string::npos) std::sscanf(statistics.c_str() + at, "%*s %*u %" SCNu64, &bytes);  // name, type, value
    return bytes;
  };
  return less(value("size"), value("c_min"));
}

// Calls `visit(folder descriptor, name)` for each entry that is a number.
template <class Visit>
void for_each_numbered(const std::string& path, Visit visit) {
  const auto close_folder = [](DIR* folder) { closedir(folder); };
  const std::unique_ptr<DIR, decltype(close_folder)> folder(opendir(path.c_str()), close_folder);
  if (!folder) note_failure();
  while (const dirent* entry = folder ? readdir(folder.get()) : nullptr) {
    if (leading_number(entry->d_name)) visit(dirfd(folder.get()), entry->d_name);
  }
}

// Whether a descriptor of a pipe is open for reading. Both ends of a pipe have the same inode. On Linux the mode of
// the link in /proc tells them apart. Under gVisor every link has every permission, so the descriptor's flags have to
// be read. Returns true if neither says.
bool can_read(const std::string& process, int folder, const char* name) {
  struct stat link;
  if (fstatat(folder, name, &link, AT_SYMLINK_NOFOLLOW) == 0 && !(link.st_mode & S_IRUSR)) return false;
  const std::string details = read_text(process + "/fdinfo/" + name);
  const size_t at = details.find("flags:");
  unsigned flags = O_RDONLY;
  if (at != std::string::npos) std::sscanf(details.c_str() + at, "flags: %o", &flags);
  return (flags & (O_WRONLY | O_RDWR)) != O_WRONLY;
}

// Takes the pipes and sockets that a process has open for reading out of `inodes`.
void strike_open_ends(const std::string& process, std::set<uint64_t>& inodes) {
  for_each_numbered(process + "/fd", [&](int folder, const char* name) {
    char target[64] = {};
    uint64_t inode;
    if (inodes.empty() || readlinkat(folder, name, target, sizeof target - 1) < 0) return;
    const bool socket = std::sscanf(target, "socket:[%" SCNu64, &inode) == 1;
    if (!socket && std::sscanf(target, "pipe:[%" SCNu64, &inode) != 1) return;
    if (inodes.count(inode) && (socket || can_read(process, folder, name))) inodes.erase(inode);
  });
}

}  // namespace

Room memory_room() {
  const std::string memory = read_text("/proc/meminfo");
  const uint64_t swap = field(memory, "SwapFree:").value_or(0) * 1024;
  const auto available = field(memory, "MemAvailable:");
  // MemAvailable is a cautious estimate, which leaves out part of the caches.
  uint64_t freeable = 0;
  for (const char* key : {"MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:"}) {
    freeable += field(memory, key).value_or(0);
  }
  Room room{available ? std::max(*available, freeable) * 1024 + swap + zfs_cache() : UINT64_MAX, "this machine"};
  // sysinfo gives a coarser bound than /proc/meminfo, but needs no descriptor.
  if (struct sysinfo machine; !available && sysinfo(&machine) == 0) {
    room.bytes = less(machine.totalram + machine.freeswap, machine.sharedram) * machine.mem_unit;
  }

  const std::string groups = read_text("/proc/self/cgroup");
  for (const Hierarchy& kind : kHierarchies) {
    size_t at = groups.find(kind.marker);
    if (at == std::string::npos) continue;
    at += std::strlen(kind.marker);
    // The limit may be set on any ancestor of this cgroup. A container sees only its own cgroup, mounted as the root.
    for (std::string path = groups.substr(at, groups.find('\n', at) - at);; path.resize(path.rfind('/'))) {
      const uint64_t bytes = cgroup_room(kind, kind.root + path, swap);
      if (bytes < room.bytes) room = {bytes, "this process's cgroup"};
      if (path.find('/') == std::string::npos) break;
    }
  }
  return room;
}

uint64_t proc_device() {
  struct stat status;
  return stat("/proc", &status) == 0 ? status.st_dev : 0;
}

uint64_t pid_namespace() {
  struct stat status;
  return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

bool has_ended(int32_t pid) {
  if (kill(pid, 0) != 0 && errno == ESRCH) return true;
  // A process keeps its pid until its parent waits for it. Its pidfd is readable before that.
  const Descriptor process(syscall(kPidfdOpen, pid, 0));
  pollfd end{process.get(), POLLIN, 0};
  return process && poll(&end, 1, 0) == 1 && end.revents & POLLIN;
}

std::set<uint64_t> open_for_reading(std::set<uint64_t> inodes) {
  could_not_look = false;
  std::set<uint64_t> closed = inodes;
  std::set<std::string> seen;
  // A process may hand its end to a new child and close it while we look, so new processes get another round.
  for (int round = 0; round < kMostRounds && !closed.empty(); ++round) {
    std::vector<std::string> fresh;
    for_each_numbered("/proc", [&](int, const char* name) {
      if (seen.insert(name).second) fresh.push_back(name);
    });
    if (fresh.empty()) break;
    for (auto name = fresh.begin(); name != fresh.end() && !closed.empty(); ++name) {
      strike_open_ends("/proc/" + *name, closed);
    }
  }
  if (could_not_look) return inodes;
  for (const uint64_t inode : closed) inodes.erase(inode);
  return inodes;
}

bool is_unwritten(const char* address, uint64_t length) {
  constexpr uint64_t kPresent = 1ull << 63, kSwapped = 1ull << 62, kOfFile = 1ull << 61;
  const Descriptor map(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  const uint64_t end = (uintptr_t(address) + length + page_size() - 1) / page_size();
  uint64_t entries[2048];
  bool is_told = false;  // A kernel that only imitates the file shows no page at all.
  for (uint64_t page = uintptr_t(address) / page_size(); page < end; page += std::size(entries)) {
    const uint64_t count = std::min<uint64_t>(end - page, std::size(entries)), bytes = count * sizeof *entries;
    if (uint64_t(pread(map.get(), entries, bytes, page * sizeof *entries)) != bytes) return false;
    for (const uint64_t* entry = entries; entry != entries + count; ++entry) {
      if ((*entry & kSwapped) || (*entry & (kPresent | kOfFile)) == kPresent) return false;
      is_told |= *entry & kPresent;
    }
  }
  return is_told;
}

}  // namespace torchshare::heap
