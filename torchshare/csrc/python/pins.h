// The tickets of one message, from its pickling until it is written. _channels/sending.py has the protocol.
#pragma once

#include "storages.h"

namespace torchshare::python {

class Pins {
 public:
  explicit Pins(const heap::ChannelName& channel);
  ~Pins() noexcept(false) { cancel(); }

  bool empty() const { return tickets_.empty(); }
  bool committed() const { return committed_; }
  // Stages a ticket for the block or channel.
  const heap::Ticket& pin(HoldObject* hold);
  // Hands the tickets to the channel, so that they outlive this process. cancel() can still end them.
  void post();
  // Records that the posted message is whole in its channel. From then on the tickets are its reader's.
  void commit() noexcept { committed_ = true; }
  void cancel();

  const std::vector<heap::Ticket>& tickets() const { return tickets_; }
  const std::vector<Owned>& holds() const { return holds_; }

 private:
  heap::Heap& heap_of(size_t ticket) const { return *as_hold(holds_[ticket])->heap->heap; }

  heap::ChannelName channel_;
  std::vector<heap::Ticket> tickets_;
  std::vector<Owned> holds_;  // what each ticket pins
  uint64_t forks_;            // a forked child has a copy of this object, but does not own the tickets
  bool committed_ = false;
};

// Throws unless `self` is a Pins object.
Pins& as_pins(PyObject* self);

}  // namespace torchshare::python
