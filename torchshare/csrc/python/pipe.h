// Messages on a pipe or a socket, framed as multiprocessing frames them.
#pragma once

#include "pins.h"

namespace torchshare::python {

// Holds a lock of multiprocessing or threading, if it could be taken. None stands for no lock.
class Locked {
 public:
  Locked(PyObject* lock, PyObject* block, PyObject* timeout = nullptr);
  Locked(const Locked&) = delete;
  ~Locked() noexcept(false);
  explicit operator bool() const { return taken_; }

 private:
  PyObject* lock_;
  bool taken_;
};

// Of a Connection. Throws OSError if it is closed.
int descriptor_of(PyObject* connection);
// Whether a message of `size` bytes can be written without waiting, given that no other comes first.
bool has_room(int descriptor, uint64_t size);
// Writes a message for which there is room, and commits its pins unless that fails. It keeps the GIL.
void write_at_once(int descriptor, PyObject* data, Pins& pins);

}  // namespace torchshare::python
