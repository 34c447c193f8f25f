// Writing and reading a message, each as one call, so that no signal handler can come between its steps.
//
// Handlers run only while a call waits. Once a message is begun they are put off, since an exception would
// leave half a message in the pipe. If the other side stalls for a second, they run nevertheless.
#include "pipe.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <optional>

#include "storages.h"

namespace torchshare::python {
namespace {

constexpr double kPatienceSeconds = 1;
constexpr uint64_t kLongestShortLength = 0x7fff'ffff;
constexpr uint64_t kRoomInWritableSocket = 16 << 10;

// Runs a system call that may wait. Returns -1 if a signal has interrupted it, and throws for other errors.
template <class Call>
ssize_t waiting_call(Call call) {
  ssize_t result = 0;
  int code = 0;
  without_gil([&] { result = call(), code = errno; });
  if (result < 0 && code != EINTR) errno = code, Owned(PyErr_SetFromErrno(PyExc_OSError));
  return result;
}

short events_now(int descriptor, short events) {
  pollfd wanted{descriptor, events, 0};
  return poll(&wanted, 1, 0) == 1 ? wanted.revents : 0;
}

// Waits until the descriptor is ready or has failed. False if the deadline comes first.
bool wait_for(int descriptor, short events, double deadline, bool runs_handlers) {
  while (true) {
    if (runs_handlers) check(PyErr_CheckSignals());
    const double left = std::clamp(deadline - seconds_now(), 0.0, 1e6);
    pollfd wanted{descriptor, events, 0};
    const ssize_t ready = waiting_call([&] { return poll(&wanted, 1, int(std::ceil(left * 1e3))); });
    if (ready > 0 || (ready == 0 && seconds_now() >= deadline)) return ready;
  }
}

// One message on its way into or out of a descriptor.
class Transfer {
 public:
  Transfer(int descriptor, short events) : descriptor_(descriptor), events_(events) {}

  uint64_t done() const { return done_; }
  // After a signal, no call may block for long, since the handler is still to run.
  bool is_careful() const { return careful_; }

  void wait() const {
    // Linux refuses every poll to a process that may have no descriptors. Its read or write then does the waiting.
    if (pollfd any{descriptor_, events_, 0}; poll(&any, 1, 0) < 0 && errno == EINVAL) return;
    if (done_ == 0 || !wait_for(descriptor_, events_, seconds_now() + kPatienceSeconds, false)) {
      wait_for(descriptor_, events_, INFINITY, true);
    }
  }

  // Makes one call of read or write for `wanted` bytes. False at the end of the file.
  template <class Call>
  bool step(uint64_t wanted, Call call) {
    if (careful_) wait();
    const ssize_t count = waiting_call(call);
    careful_ |= uint64_t(count) != wanted;
    done_ += std::max<ssize_t>(count, 0);
    return count != 0;
  }

 private:
  int descriptor_;
  short events_;
  uint64_t done_ = 0;
  bool careful_ = false;
};

// A message with its length in front.
class Frame {
 public:
  explicit Frame(PyObject* data) {
    check(PyBytes_AsStringAndSize(data, &data_, &length_));
    const auto append = [&](uint64_t value, int bytes) {
      while (bytes-- > 0) header_[header_size_++] = char(value >> 8 * bytes);
    };
    if (uint64_t(length_) > kLongestShortLength) append(UINT32_MAX, 4), append(length_, 8);
    else append(length_, 4);
  }

  uint64_t size() const { return header_size_ + length_; }

  // One system call, for the bytes from `from` to `to`.
  ssize_t write(int descriptor, uint64_t from, uint64_t to) {
    const uint64_t header_from = std::min(from, header_size_), header_to = std::min(to, header_size_);
    const iovec parts[] = {{header_ + header_from, header_to - header_from},
                           {data_ + from - header_from, (to - header_to) - (from - header_from)}};
    return writev(descriptor, parts, 2);
  }

 private:
  char header_[12];
  uint64_t header_size_ = 0;
  char* data_;
  Py_ssize_t length_;
};

void write_waiting(int descriptor, PyObject* data, Pins& pins) {
  Frame frame(data);
  Transfer transfer(descriptor, POLLOUT);
  const auto write_until = [&](uint64_t end) {
    while (transfer.done() < end) {
      const uint64_t from = transfer.done(), to = transfer.is_careful() ? std::min(end, from + PIPE_BUF) : end;
      transfer.step(to - from, [&] { return frame.write(descriptor, from, to); });
    }
  };
  // The tickets stay this process's own while it waits, so that they end if it is killed. They are posted
  // once the last piece has room, since the reader may load the message as soon as it is whole.
  if (!pins.empty() && !has_room(descriptor, Py_SIZE(data))) {
    write_until(frame.size() - std::min<uint64_t>(frame.size(), PIPE_BUF));
    transfer.wait();
  }
  pins.post();
  write_until(frame.size());
  pins.commit();
}

void read_exactly(int descriptor, Transfer& transfer, void* target, uint64_t size) {
  for (const uint64_t start = transfer.done(); transfer.done() - start < size;) {
    const uint64_t got = transfer.done() - start;
    if (!transfer.step(size - got, [&] { return read(descriptor, static_cast<char*>(target) + got, size - got); })) {
      got ? PyErr_SetString(PyExc_OSError, "got end of file during message") : PyErr_SetNone(PyExc_EOFError);
      throw Raised();
    }
  }
}

Owned read_waiting(int descriptor) {
  Transfer transfer(descriptor, POLLIN);
  const auto number = [&](int bytes) {
    unsigned char digits[8];
    read_exactly(descriptor, transfer, digits, bytes);
    uint64_t value = 0;
    for (int at = 0; at < bytes; ++at) value = value << 8 | digits[at];
    return value;
  };
  int64_t length = int32_t(number(4));
  if (length == -1) length = number(8);
  Owned data(PyBytes_FromStringAndSize(nullptr, std::max<int64_t>(length, 0)));
  read_exactly(descriptor, transfer, PyBytes_AsString(data), Py_SIZE(data.get()));
  return data;
}

PyObject* write_message(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 4);
    PyObject *connection = arguments[0], *data = arguments[1], *pins = arguments[2], *lock = arguments[3];
    const Locked locked(lock, Py_True);
    write_waiting(descriptor_of(connection), data, as_pins(pins));
    Py_RETURN_NONE;
  });
}

PyObject* read_message(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 5);
    PyObject *connection = arguments[0], *lock = arguments[1], *slots = arguments[2], *timeout = arguments[3];
    std::optional<heap::Heap::Waiting> waiting;
    if (arguments[4] != Py_None) {
      const HoldObject* channel = as_hold(arguments[4]);
      waiting.emplace(*channel->heap->heap, heap::Wait::Pipe, channel->hold.record.serial);
    }
    const double seconds = timeout == Py_None ? INFINITY : PyFloat_AsDouble(timeout);
    if (seconds == -1 && PyErr_Occurred()) throw Raised();
    if (std::isnan(seconds)) Owned(PyErr_Format(PyExc_ValueError, "The time-out is not a number."));
    const double deadline = seconds_now() + seconds;
    const Locked locked(lock, seconds > 0 ? Py_True : Py_False, timeout);
    if (!locked) Py_RETURN_NONE;
    const int descriptor = descriptor_of(connection);
    static BriefWait brief;
    const auto has_bytes = [&] { return events_now(descriptor, POLLIN) != 0; };
    if (!has_bytes() && !(seconds > 0 && slots != Py_None && brief.try_for_a_moment(has_bytes))) {
      if (timeout != Py_None && !wait_for(descriptor, POLLIN, deadline, true)) Py_RETURN_NONE;
    }
    Owned data = read_waiting(descriptor);
    if (slots != Py_None) call_method(slots, NAME("release"));
    return data.release();
  });
}

PyMethodDef pipe_functions[] = {
    method("write_message", write_message, METH_FASTCALL),
    method("read_message", read_message, METH_FASTCALL),
    {},
};

}  // namespace

Locked::Locked(PyObject* lock, PyObject* block, PyObject* timeout)
    : lock_(lock), taken_(lock == Py_None || is_true(call_method(lock, NAME("acquire"), block, timeout))) {}

Locked::~Locked() noexcept(false) {
  if (!taken_ || lock_ == Py_None || !(at_exit_ || Py_IsInitialized())) return;  // see ~Owned()
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_XDECREF(PyObject_CallMethodObjArgs(lock_, NAME("release"), nullptr));
  PyErr_Restore(type, value, traceback);
}

int descriptor_of(PyObject* connection) {
  const Owned handle = attribute(connection, NAME("_handle"));
  if (handle == Py_None) Owned(PyErr_Format(PyExc_OSError, "handle is closed"));
  return integer(handle);
}

bool has_room(int descriptor, uint64_t size) {
  size += 4;
  if (events_now(descriptor, POLLOUT) != POLLOUT) return false;
  if (size <= PIPE_BUF) return true;
  const int capacity = fcntl(descriptor, F_GETPIPE_SZ);
  if (capacity < 0) return size <= kRoomInWritableSocket;
  // The kernel counts a pipe's room in pages, and may leave them part full. But any two in a row hold more than one
  // page of bytes, so the unread bytes take up at most about twice their size.
  int unread;
  if (ioctl(descriptor, FIONREAD, &unread) != 0) return false;
  return (unread ? 2 * unread + 3 * heap::page_size() : 0) + size <= uint64_t(capacity);
}

void write_at_once(int descriptor, PyObject* data, Pins& pins) {
  Frame frame(data);
  pins.post();
  for (uint64_t done = 0; done < frame.size();) {
    const ssize_t count = frame.write(descriptor, done, frame.size());
    if (count < 0 && errno != EINTR) return;  // the feeder meets the same error, and reports it as usual
    done += std::max<ssize_t>(count, 0);
  }
  pins.commit();
}

int add_pipe(PyObject* module) { return PyModule_AddFunctions(module, pipe_functions); }

}  // namespace torchshare::python
