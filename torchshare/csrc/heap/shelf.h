// Descriptors that a whole family keeps open: those of other heaps, whose tensors it has forwarded.
//
// The shelf is a pair of nameless Unix sockets that every member inherits. A descriptor that was sent into it
// and not received stays open for as long as any member lives, though that member has never seen it.
// Callers hold the lock of the family's heap. A death at any point leaves at worst an entry twice.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "system.h"
#include "ticket.h"

namespace torchshare::heap {

class Shelf {
 public:
  struct Entry {
    uint64_t heap;      // the id of the other heap
    Reference channel;  // the family's channel on which its tensors travel, or none
  };

  ~Shelf() { forget_if_closed(); }

  // Makes the sockets unless this process has them. Returns their numbers, or nothing if it cannot.
  std::vector<int> open();
  // Takes over the sockets that a parent's open() returned.
  void adopt(Descriptor in, Descriptor out);

  // False if there is no room. `descriptor` stays the caller's.
  bool put(const Entry& entry, const Descriptor& descriptor);
  // Takes off the entries that `keep` rejects. Returns one descriptor for each heap that had any entry, by its id.
  std::map<uint64_t, Descriptor> filter(const std::function<bool(const Entry&)>& keep);

 private:
  void forget_if_closed() noexcept;
  int count();
  bool send(const Entry& entry, const Descriptor& descriptor) const;
  Descriptor peek(Entry& entry) const;

  Descriptor in_, out_;
  uint64_t in_inode_ = 0, out_inode_ = 0;
};

}  // namespace torchshare::heap
