// The heap's memfd: every system call that takes its descriptor.
//
// A user may close the descriptor, and its number may then name their own file. So each call first
// checks that it is still the heap.
#pragma once

#include <sys/stat.h>

#include "system.h"

namespace torchshare::heap {

bool address_space_is_limited();

class File {
 public:
  static File create(uint64_t id);
  // Opens the file behind `descriptor` again, with a separate open file description. The caller keeps `descriptor`.
  static File open(int descriptor);
  static File open_to_read(int descriptor);
  File(File&&) = default;
  ~File();

  int descriptor() const { return descriptor_.get(); }
  bool intact() const noexcept;
  struct stat require_intact() const;
  uint64_t resident_bytes() const noexcept;

  void grow(uint64_t size) const;
  // This works without the descriptor too.
  Mapping map(uint64_t offset, uint64_t size) const;
  // Maps pages copy-on-write. The result is empty if that fails.
  Mapping map_private(uint64_t offset, uint64_t size) const noexcept;
  // Copies bytes out of the file, with little address space and no need for the descriptor.
  void copy_out(uint64_t offset, char* target, uint64_t size) const;
  bool read(uint64_t offset, void* target, uint64_t size) const noexcept;
  // The kernel runs only one of these three at a time on a file, so callers keep `size` to a few MiB.
  bool write(uint64_t offset, const void* source, uint64_t size) const noexcept;
  bool reserve(uint64_t offset, uint64_t size) const noexcept;
  bool punch(uint64_t offset, uint64_t size) const noexcept;

  // These methods implement LIVENESS. A file lock belongs to an open file description, and lasts while any descriptor
  // or mapping of that description exists.
  Descriptor reopen() const;
  static void lock(const Descriptor& description, uint64_t life);
  // Returns a mapping that keeps the description open for exactly as long as this process lives. Unlike a descriptor,
  // the mapping is not inherited by a forked child.
  static Mapping anchor(const Descriptor& description) noexcept;
  // Whether the process with this life is alive. Returns true if that cannot be found out.
  bool lives(uint64_t life) const noexcept;

 private:
  explicit File(Descriptor descriptor);
  bool inspect(struct stat& status) const noexcept;
  void* map_without_descriptor(uint64_t offset, uint64_t size) const;

  Descriptor descriptor_;
  Mapping first_page_;  // leads to the file after the descriptor is closed
  dev_t device_;
  ino_t inode_;
};

}  // namespace torchshare::heap
