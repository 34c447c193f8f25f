#include "allocation.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "releaser.h"

namespace torchshare::cuda {
namespace {

// The mutex is never held across a driver call, nor while an allocation is destroyed.
struct Table {
  struct Range {
    Address start;
    std::weak_ptr<Allocation> allocation;
  };

  std::mutex mutex;
  std::map<Id, std::weak_ptr<Allocation>> by_id;
  std::map<Address, Range> by_end;
  std::set<int> descriptors;
};

// The table is never destroyed, because a tensor may be released after the static destructors have run.
Table& table = *new Table;

void close_descriptors_in_child() {
  for (int descriptor : table.descriptors) close(descriptor);
  table.descriptors.clear();
  table.mutex.unlock();
}

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { table.mutex.lock(); }, [] { table.mutex.unlock(); }, close_descriptors_in_child);

Properties properties_for(int device) {
  Properties properties{};
  properties.type = kAllocationPinned;
  properties.handle_types = kHandleDescriptor;
  properties.location = {kLocationDevice, device};
  return properties;
}

std::size_t granularity_of(int device) {
  Properties properties = properties_for(device);
  std::size_t granularity = 0;
  driver().granularity(&granularity, &properties, kGranularityMinimum);
  return granularity;
}

void grant(const Mapping& mapping, int device) {
  Access access{{kLocationDevice, device}, kAccessReadWrite};
  driver().set_access(mapping.address, mapping.size, &access, std::size_t{1});
}

// Torch copies between GPUs with kernels that address the memory of both. The peer access that torch enables for that
// does not cover this kind of memory, so each peer is granted access here. If the driver refuses a peer, torch could
// not use peer access with it either, so the refusal is ignored.
void grant_to_peers(const Mapping& mapping) {
  for (int peer : devices().at(mapping.device).peers) {
    try {
      grant(mapping, peer);
    } catch (const Error& error) {
      Result why = error.result;
      if (why != kInvalidDevice && why != kPeerAccessUnsupported && why != kTooManyPeers &&
          why != kNotSupported) {
        throw;
      }
    }
  }
}

}  // namespace

Allocation::Allocation(const Id& id, int device) : id_(id) { mapping_.device = device; }

Allocation::Pointer Allocation::create(const Id& id, int device, std::size_t size) {
  InContext context(device);
  Releaser::get().prepare();
  std::size_t granularity = granularity_of(device);
  Properties properties = properties_for(device);
  Pointer allocation(new Allocation(id, device));
  Mapping& mapping = allocation->mapping_;
  mapping.size = (size + granularity - 1) / granularity * granularity;
  driver().create(&mapping.handle, mapping.size, &properties, Flags{0});
  mapping.has_handle = true;
  allocation->map(granularity);
  context.leave();
  publish(allocation);
  return allocation;
}

Allocation::Pointer Allocation::import(const Id& id, int device, std::size_t size, int descriptor) {
  InContext context(device);
  static auto& one_at_a_time = *new std::mutex;
  std::lock_guard lock(one_at_a_time);
  if (Pointer known = find(id)) return known;
  Releaser::get().prepare();
  Pointer allocation(new Allocation(id, device));
  int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) throw Error(std::string("cannot keep a descriptor of GPU memory: ") + std::strerror(errno));
  allocation->keep(copy);
  Mapping& mapping = allocation->mapping_;
  mapping.size = size;
  // The driver takes the descriptor's number cast to a pointer, not a pointer to the number.
  driver().import_handle(&mapping.handle, reinterpret_cast<void*>(std::intptr_t{copy}), kHandleDescriptor);
  mapping.has_handle = true;
  allocation->map(granularity_of(device));
  context.leave();
  publish(allocation);
  return allocation;
}

void Allocation::map(std::size_t alignment) {
  Address address = 0;
  driver().reserve(&address, mapping_.size, alignment, Address{0}, Flags{0});
  mapping_.address = address;
  driver().map(address, mapping_.size, std::size_t{0}, mapping_.handle, Flags{0});
  mapping_.mapped = true;
  grant(mapping_, mapping_.device);
  grant_to_peers(mapping_);
}

void Allocation::publish(const Pointer& allocation) {
  allocation->mapping_.in_use = true;
  std::lock_guard lock(table.mutex);
  table.by_id[allocation->id()] = allocation;
  table.by_end[allocation->address() + allocation->size()] = {allocation->address(), allocation};
}

Allocation::Pointer Allocation::find(const Id& id) {
  std::lock_guard lock(table.mutex);
  auto entry = table.by_id.find(id);
  return entry == table.by_id.end() ? nullptr : entry->second.lock();
}

Allocation::Pointer Allocation::containing(Address address) {
  std::lock_guard lock(table.mutex);
  auto entry = table.by_end.upper_bound(address);
  if (entry == table.by_end.end() || address < entry->second.start) return nullptr;
  return entry->second.allocation.lock();
}

void Allocation::keep(int descriptor) {
  std::lock_guard lock(table.mutex);
  if (descriptor_ >= 0) {  // Another thread has stored a descriptor in the meantime.
    close(descriptor);
    return;
  }
  descriptor_ = descriptor;
  table.descriptors.insert(descriptor);
}

int Allocation::descriptor() {
  const Driver& api = driver();
  if (std::lock_guard lock(table.mutex); descriptor_ >= 0) return descriptor_;
  InContext context(device());
  int exported = -1;
  api.export_handle(&exported, mapping_.handle, kHandleDescriptor, Flags{0});
  fcntl(exported, F_SETFD, FD_CLOEXEC);
  keep(exported);
  context.leave();
  return descriptor_;
}

void wait_for_releases() {
  if (!closed()) Releaser::get().wait();
}

Allocation::~Allocation() {
  if (closed()) return;
  try {
    {
      std::lock_guard lock(table.mutex);
      // The id may already name a newer mapping of the same memory.
      auto entry = table.by_id.find(id_);
      if (entry != table.by_id.end() && entry->second.expired()) table.by_id.erase(entry);
      if (mapping_.in_use) table.by_end.erase(address() + size());
      if (table.descriptors.erase(descriptor_)) close(descriptor_);
    }
    Releaser::get().add(mapping_);
  } catch (const std::exception&) {  // out of host memory: the mapping stays until the process ends
  }
}

}  // namespace torchshare::cuda
