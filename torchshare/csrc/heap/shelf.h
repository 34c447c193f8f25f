// Descriptors that a whole family keeps open: those of other heaps, whose tensors it has forwarded.
//
// The shelf is a pair of nameless Unix sockets that every member inherits. The kernel keeps a descriptor open while
// it waits in a socket. So one that is sent into the shelf stays open for as long as any member lives, even a member
// that has never received it. Callers hold the lock of the family's heap. At worst, a death duplicates an entry.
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

  // Returns false if the shelf has no room. The caller keeps ownership of `descriptor`.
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
