// Tests the code that reads /proc and /sys, with made-up files in a private mount namespace.
#include "heap/procfs.h"

#include <sched.h>
#include <sys/mount.h>

#include <filesystem>
#include <fstream>

#include "harness.h"

namespace tests {
namespace {

void hide(const char* folder) {
  const bool hidden = unshare(CLONE_NEWNS) == 0 && mount("none", "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
                      mount("none", folder, "tmpfs", 0, nullptr) == 0;
  if (!hidden) skip("this machine allows no mount namespace");
}

void make_file(const std::filesystem::path& path, const std::string& text) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream(path) << text << "\n";
}

std::string mebibytes(uint64_t count) { return std::to_string(count * MiB); }

}  // namespace

TEST(big_caches_of_the_machine_and_of_a_cgroup_count_as_room) {
  hide("/proc");
  hide("/sys/fs/cgroup");
  make_file("/proc/meminfo", "MemFree: 1024 kB\nMemAvailable: 2048 kB\nActive(file): 1024 kB\n"
                             "Inactive(file): 1024 kB\nSwapFree: 0 kB\nSReclaimable: 1024 kB");
  CHECK(memory_room().bytes == 4 * MiB);
  make_file("/proc/spl/kstat/zfs/arcstats", "name  type data\nc_min   4    " + mebibytes(100) + "\nsize    4    " +
                                                mebibytes(1000) + "\nl2_size  4  7");
  CHECK(memory_room().bytes == 904 * MiB);

  make_file("/proc/self/cgroup", "0::/job");
  make_file("/sys/fs/cgroup/job/memory.max", mebibytes(500));
  make_file("/sys/fs/cgroup/job/memory.current", mebibytes(499));
  make_file("/sys/fs/cgroup/job/memory.stat", "inactive_file " + mebibytes(10) + "\nactive_file " + mebibytes(20) +
                                                  "\nslab_reclaimable " + mebibytes(300) + "\nslab_unreclaimable 9");
  CHECK(memory_room().bytes == 331 * MiB && mentions(memory_room().where, "cgroup"));

  make_file("/proc/self/cgroup", "4:memory:/job");
  make_file("/sys/fs/cgroup/memory/job/memory.limit_in_bytes", mebibytes(500));
  make_file("/sys/fs/cgroup/memory/job/memory.usage_in_bytes", mebibytes(499));
  make_file("/sys/fs/cgroup/memory/job/memory.kmem.usage_in_bytes", mebibytes(200));
  CHECK(memory_room().bytes == 201 * MiB);
}

TEST(big_only_what_cannot_fit_is_refused_and_the_check_can_be_turned_off) {
  const auto heap = Heap::create();
  hide("/proc");
  make_file("/proc/meminfo", "MemAvailable: 20480 kB");
  CHECK(error_of([&] { heap->allocate(20 * MiB); }).empty());
  CHECK(mentions(error_of([&] { heap->allocate(21 * MiB); }), "check_memory=False"));
  heap->set_memory_check(false);
  CHECK(error_of([&] { heap->allocate(21 * MiB); }).empty());
}

// A link in a tmpfs has mode 0777, as every link in /proc/PID/fd has under gVisor.
TEST(big_readers_are_told_from_writers_where_links_have_every_permission) {
  hide("/proc");
  const auto add_end = [](const std::string& number, const char* flags) {
    if (flags) make_file("/proc/7/fdinfo/" + number, std::string("pos:\t0\nflags:\t") + flags);
    std::filesystem::create_directories("/proc/7/fd");
    std::filesystem::create_symlink("pipe:[" + number + "]", "/proc/7/fd/" + number);
  };
  add_end("3", "02000000");
  add_end("4", "02000001");
  add_end("5", "02");
  add_end("6", nullptr);
  CHECK((open_for_reading({3, 4, 5, 6, 7}) == std::set<uint64_t>{3, 5, 6}));
}

TEST(big_member_with_a_proc_of_its_own_does_not_take_a_channel_for_closed) {
  const auto heap = Heap::create();
  const Hold end = heap->open_channel(UINT64_MAX);
  post(*heap, 100, end.record);
  heap->release(end.record.index);
  hide("/proc");
  CHECK(heap->stats().tickets == 1);
  CHECK(umount("/proc") == 0 && heap->stats().tickets == 0);
}

}  // namespace tests
