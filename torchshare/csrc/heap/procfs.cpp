#include "procfs.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>

#include "system.h"

namespace torchshare::heap {
namespace {

// A process that is gone or closed to us is no reason for doubt. Our own lack of means to look is.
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

uint64_t less(uint64_t a, uint64_t b) { return a - std::min(a, b); }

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
  const uint64_t reclaimable = field(statistics, prefix + "inactive_file ").value_or(0) +
                               field(statistics, prefix + "active_file ").value_or(0);
  if (const auto most = number_in(folder + "/memory.swap.max")) {
    swap = std::min(swap, less(*most, number_in(folder + "/memory.swap.current").value_or(0)));
  }
  return less(limit + reclaimable, number_in(folder + kind.usage).value_or(0)) + swap;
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

std::set<int> with_descendants(std::vector<int> pending) {
  std::multimap<int, int> children;
  for_each_numbered("/proc", [&](int, const char* name) {
    const std::string status = read_text(std::string("/proc/") + name + "/stat");
    const size_t name_end = status.rfind(')');
    int parent;
    if (name_end != std::string::npos && std::sscanf(status.c_str() + name_end, ") %*c %d", &parent) == 1) {
      children.emplace(parent, std::atoi(name));
    }
  });
  std::set<int> found;
  while (!pending.empty()) {
    const int pid = pending.back();
    pending.pop_back();
    if (!found.insert(pid).second) continue;
    for (auto [child, end] = children.equal_range(pid); child != end; ++child) pending.push_back(child->second);
  }
  return found;
}

}  // namespace

Room memory_room() {
  const std::string memory = read_text("/proc/meminfo");
  const uint64_t swap = field(memory, "SwapFree:").value_or(0) * 1024;
  const auto available = field(memory, "MemAvailable:");
  Room room{available ? *available * 1024 + swap : UINT64_MAX, "this machine"};
  if (struct sysinfo machine; !available && sysinfo(&machine) == 0) {  // a coarser bound, which takes no descriptor
    room.bytes = less(machine.totalram + machine.freeswap, machine.sharedram) * machine.mem_unit;
  }

  const std::string groups = read_text("/proc/self/cgroup");
  for (const Hierarchy& kind : kHierarchies) {
    size_t at = groups.find(kind.marker);
    if (at == std::string::npos) continue;
    at += std::strlen(kind.marker);
    // Any ancestor may set the limit; in a container only the last of them is visible, as the root.
    for (std::string path = groups.substr(at, groups.find('\n', at) - at);; path.resize(path.rfind('/'))) {
      const uint64_t bytes = cgroup_room(kind, kind.root + path, swap);
      if (bytes < room.bytes) room = {bytes, "this process's cgroup"};
      if (path.find('/') == std::string::npos) break;
    }
  }
  return room;
}

std::optional<std::set<uint64_t>> open_receiving_ends(const std::vector<int>& pids) {
  could_not_look = false;
  std::set<uint64_t> inodes;
  for (const int pid : with_descendants(pids)) {
    for_each_numbered("/proc/" + std::to_string(pid) + "/fd", [&](int folder, const char* name) {
      char target[64] = {};
      uint64_t inode;
      struct stat link;
      if (readlinkat(folder, name, target, sizeof target - 1) < 0) return;
      // Both ends of a pipe have one inode. The link's own mode tells them apart.
      if (std::sscanf(target, "socket:[%" SCNu64, &inode) == 1 ||
          (std::sscanf(target, "pipe:[%" SCNu64, &inode) == 1 &&
           fstatat(folder, name, &link, AT_SYMLINK_NOFOLLOW) == 0 && (link.st_mode & S_IRUSR))) {
        inodes.insert(inode);
      }
    });
  }
  return could_not_look ? std::nullopt : std::optional(std::move(inodes));
}

}  // namespace torchshare::heap
