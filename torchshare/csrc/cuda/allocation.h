// GPU memory that several processes map, on the driver's virtual memory management API.
//
// An allocation has a random id, which is the same in all processes. Each process maps it at most once, and unmaps it
// when the last shared_ptr is destroyed. The driver frees the memory once no process has a mapping, a handle or a
// descriptor of it. So torchshare keeps no count of its own, which a crash could leave wrong.
//
// The descriptor stays open as long as the mapping. cuda.h does not promise that an imported handle can be exported
// again, so a receiver passes on the descriptor that it got. A forked child closes all of these descriptors as it
// starts, because it cannot use them and they would keep the memory from being freed.
#pragma once

#include <memory>

#include "driver.h"

namespace torchshare::cuda {

using Id = std::array<char, 16>;

// What a process has to give back to the driver. Each field is cleared as its resource is given back.
struct Mapping {
  int device = 0;
  std::size_t size = 0;
  bool has_handle = false;
  Handle handle = 0;
  Address address = 0;
  bool mapped = false;
  bool in_use = false;  // work on the device may refer to it
};

class Allocation {
 public:
  using Pointer = std::shared_ptr<Allocation>;

  // New memory of at least `size` bytes.
  static Pointer create(const Id& id, int device, std::size_t size);
  // Maps the memory behind a descriptor from another process. The caller keeps ownership of `descriptor`.
  static Pointer import(const Id& id, int device, std::size_t size, int descriptor);

  // These return an allocation that this process has mapped, or null. Neither loads the driver.
  static Pointer find(const Id& id);
  static Pointer containing(Address address);

  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  // Leaves the mapping to the releaser, and so neither calls the driver nor waits.
  ~Allocation();

  const Id& id() const { return id_; }
  int device() const { return mapping_.device; }
  Address address() const { return mapping_.address; }
  std::size_t size() const { return mapping_.size; }

  // Returns a descriptor for another process to import. This allocation owns it, so the caller must not close it.
  int descriptor();

 private:
  Allocation(const Id& id, int device);
  void map(std::size_t alignment);
  void keep(int descriptor);
  static void publish(const Pointer& allocation);

  Id id_;
  Mapping mapping_;
  int descriptor_ = -1;  // guarded by the table's mutex
};

// Returns when the allocations that were destroyed before the call have been given back to the driver.
void wait_for_releases();

}  // namespace torchshare::cuda
