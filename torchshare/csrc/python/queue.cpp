// A queue as a Python object. The Transport protocol in _channels/heap_queue.py documents it.
//
// Each put and each get is one call. Signal handlers run in it only while it waits, and inside the Python code
// that loads a message. A message whose get they interrupt is kept for the next get. So is the error of a
// message that fails to load, if get_many has items to return first.
#include "pins.h"
// Python.h comes first.
#include <chrono>
#include <cmath>
#include <list>

#include "../queue/queue.h"

namespace torchshare::python {
namespace {

// Below this a copy takes less time than handing the GIL over.
constexpr uint64_t kSmallestPutWithoutGil = 256 << 10;

// A message is dropped once this many of its loads were interrupted, so that it cannot hold up the others for ever.
// Only a load that had run for kSlowLoad seconds counts, since a fast timer may interrupt a sound one any number of times.
constexpr int kMostSlowLoads = 3;
constexpr double kSlowLoad = 0.1;

// A message that has left the queue.
struct Arrival {
  Owned body;                // bytes, or a block, until it is loaded
  std::vector<Owned> holds;  // what the body names, until it is loaded
  Owned item, error;         // the load gives one of these
  int slow_loads = 0;
};

struct QueueState {
  queue::Queue queue;
  Owned hold;  // null once it is closed
  Owned pickler, is_interrupt;
  std::list<Arrival> kept;  // taken by a get that did not deliver them
  heap::Life keeper = 0;    // A forked child has a copy of `kept`, but must not deliver it a second time.
};

struct QueueObject {
  PyObject_HEAD
  QueueState* state;
};

PyTypeObject* queue_type;

[[noreturn]] void raise_standard(const char* name) {
  const Owned module(PyImport_ImportModule("queue"));
  PyErr_SetNone(Owned(PyObject_GetAttrString(module, name)));
  throw Raised();
}

// The result keeps the queue alive, should another thread close this object.
Owned hold_of(const QueueState& state) {
  if (!state.hold) Owned(PyErr_Format(PyExc_ValueError, "this torchshare.Queue is closed"));
  return Owned::borrow(state.hold);
}

class Deadline {
 public:
  explicit Deadline(PyObject* timeout) : end_(timeout == Py_None ? INFINITY : PyFloat_AsDouble(timeout)) {
    if (end_ == -1 && PyErr_Occurred()) throw Raised();
    if (std::isnan(end_)) Owned(PyErr_Format(PyExc_ValueError, "the timeout must be a number of seconds, not NaN"));
    if (std::isfinite(end_)) end_ += now();
  }

  static double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }
  double seconds_left() const { return std::isfinite(end_) ? end_ - now() : end_; }

  // Calls `attempt` until it succeeds, and `wait` in between. Raises `queue.<error>` when the time is up.
  template <class Attempt, class Wait>
  void retry(const QueueState& state, const char* error, Attempt attempt, Wait wait) const {
    while (!attempt()) {
      const double left = std::min(seconds_left(), 1.0);
      if (left <= 0) raise_standard(error);
      without_gil([&] { wait(uint64_t(std::ceil(left * 1e3))); });
      check(PyErr_CheckSignals());
      hold_of(state);
    }
  }

 private:
  double end_;
};

// Putting

queue::Outgoing outgoing(PyObject* data, const Pins& pins) {
  char* bytes;
  Py_ssize_t length;
  check(PyBytes_AsStringAndSize(data, &bytes, &length));
  return {bytes, uint64_t(length), pins.tickets().data(), pins.tickets().size()};
}

// The queue can store only tickets of its own heap. One of another heap is posted in that heap, as for a pipe, with
// the queue as its channel.
void post_foreign(const Pins& pins, HoldObject* queue) {
  for (size_t at = 0; at < pins.tickets().size(); ++at) {
    if (pins.tickets()[at].heap == queue->heap->id) continue;
    as_hold(pins.holds()[at])->heap->heap->post(&pins.tickets()[at], 1, queue->heap->heap->name_of(queue->hold.record));
  }
}

void put(QueueState& state, queue::Outgoing* messages, Pins* const* pins, size_t count, PyObject* timeout) {
  const Owned hold = hold_of(state);
  uint64_t bytes = 0;
  for (size_t at = 0; at < count; ++at) bytes += messages[at].length;
  const auto attempt = [&] {
    if (!state.queue.has_room(count)) return false;
    for (size_t at = 0; at < count; ++at) post_foreign(*pins[at], as_hold(hold));
    bool done = false;
    const auto try_put = [&] { done = state.queue.try_put(messages, count); };
    bytes < kSmallestPutWithoutGil ? try_put() : without_gil(try_put);
    return done;
  };
  Deadline(timeout).retry(state, "Full", attempt, [&](uint64_t time) { state.queue.wait_for_room(count, time); });
  for (size_t at = 0; at < count; ++at) pins[at]->commit();
}

PyObject* queue_put(QueueObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    const Owned data = attribute(arguments[0], NAME("data")), owner = attribute(arguments[0], NAME("pins"));
    Pins* pins = &as_pins(owner);
    queue::Outgoing message = outgoing(data, *pins);
    put(*self->state, &message, &pins, 1, arguments[1]);
    Py_RETURN_NONE;
  });
}

PyObject* queue_put_many(QueueObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    const Owned all(PySequence_Tuple(arguments[0]));
    std::vector<Owned> parts;
    std::vector<Pins*> pins;
    std::vector<queue::Outgoing> messages;
    for (Py_ssize_t at = 0; at < PyTuple_Size(all); ++at) {
      pins.push_back(&as_pins(parts.emplace_back(attribute(PyTuple_GetItem(all, at), NAME("pins")))));
      messages.push_back(outgoing(parts.emplace_back(attribute(PyTuple_GetItem(all, at), NAME("data"))), *pins.back()));
    }
    put(*self->state, messages.data(), pins.data(), messages.size(), arguments[1]);
    Py_RETURN_NONE;
  });
}

PyObject* queue_wait_for_room(QueueObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    QueueState& state = *self->state;
    const Owned hold = hold_of(state);
    const size_t wanted = integer(arguments[0]);
    const auto wait = [&](uint64_t time) { state.queue.wait_for_room(wanted, time); };
    const Deadline deadline(arguments[1]);
    deadline.retry(state, "Full", [&] { return state.queue.has_room(wanted); }, wait);
    return arguments[1] == Py_None ? Py_NewRef(Py_None) : PyFloat_FromDouble(deadline.seconds_left());
  });
}

// Getting

std::list<Arrival>& kept_by(QueueState& state, HeapObject* heap) {
  if (!state.kept.empty() && state.keeper != heap->heap->life()) std::exchange(state.kept, {});
  return state.kept;
}

// Adds the next message to `taken`. False if there is none.
bool take(QueueState& state, HeapObject* heap, std::list<Arrival>& taken) {
  if (auto& kept = kept_by(state, heap); !kept.empty()) return taken.splice(taken.end(), kept, kept.begin()), true;
  queue::Incoming message;
  if (!state.queue.try_get(message)) return false;
  Arrival arrival;
  arrival.holds.reserve(message.pinned.size());
  for (const auto& [hold, ticket] : message.pinned) {
    as_hold(arrival.holds.emplace_back(wrap(heap, hold)))->redeemed = ticket;
  }
  arrival.body = message.bytes.empty() ? Owned::borrow(arrival.holds[message.body])
                                       : Owned(PyBytes_FromStringAndSize(message.bytes.data(), message.bytes.size()));
  taken.push_back(std::move(arrival));
  return true;
}

// Like take(), for a get that has items to return. If the heap fails, the message stays in the queue, and the next get
// meets the failure.
bool take_another(QueueState& state, HeapObject* heap, std::list<Arrival>& taken) {
  try {
    return take(state, heap, taken);
  } catch (const std::exception&) {
    return false;
  }
}

Owned catch_error() {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback) PyException_SetTraceback(error, traceback);
  Py_DECREF(type);
  Py_XDECREF(traceback);
  return Owned(error);
}

[[noreturn]] void raise_again(PyObject* error) {
  PyErr_Restore(PyObject_Type(error), Py_NewRef(error), PyException_GetTraceback(error));
  throw Raised();
}

// The warning has no registry, so Python shows it each time. If a signal handler cuts it short, the message stays.
void drop_last_with_warning(std::list<Arrival>& taken) {
  const Owned category = attribute(Owned(PyImport_ImportModule("torchshare.errors")), NAME("TorchShareWarning"));
  const std::string text = "An item of a torchshare.Queue is dropped, since a signal handler has interrupted its load " +
                           std::to_string(kMostSlowLoads) + " times. Give get() more time, or make the item quicker to load.";
  const int status = PyErr_WarnExplicit(category, text.c_str(), "torchshare.Queue", 0, "torchshare", nullptr);
  if (status == 0 || PyErr_ExceptionMatches(category)) taken.pop_back();
  check(status);
}

// Gives the last of `taken` its item or its error. Raises only if the load is interrupted.
void load_last(const QueueState& state, std::list<Arrival>& taken) {
  Arrival& arrival = taken.back();
  if (!arrival.body) return;
  const double start = Deadline::now();
  if (PyObject* item = PyObject_CallMethodObjArgs(state.pickler, NAME("loads"), arrival.body.get(), nullptr)) {
    arrival.item = Owned(item);
  } else {
    const bool was_slow = Deadline::now() - start >= kSlowLoad;
    Owned error = catch_error();
    if (is_true(call(state.is_interrupt, error))) {
      if (was_slow && ++arrival.slow_loads >= kMostSlowLoads) drop_last_with_warning(taken);
      raise_again(error);
    }
    arrival.error = std::move(error);
  }
  arrival.body = Owned();
  arrival.holds.clear();
}

// Puts the arrivals from `first` on in front of those that are kept for the next get.
void keep(QueueState& state, HeapObject* heap, std::list<Arrival>& taken, std::list<Arrival>::iterator first) {
  auto& kept = kept_by(state, heap);
  state.keeper = heap->heap->life();
  kept.splice(kept.begin(), taken, first, taken.end());
}

// Takes and loads at least one message, and returns what `result` makes of them.
template <class Result>
PyObject* get(QueueState& state, size_t most, PyObject* timeout, Result result) {
  const Owned hold = hold_of(state);
  HeapObject* heap = as_hold(hold)->heap;
  std::list<Arrival> taken;
  try {
    const auto wait = [&](uint64_t time) { state.queue.wait_for_message(time); };
    Deadline(timeout).retry(state, "Empty", [&] { return take(state, heap, taken); }, wait);
    // It takes one at a time, so that those behind a message that fails stay in the queue.
    if (most > 1) most = std::min<size_t>(most, 1 + state.kept.size() + state.queue.size());
    do {
      load_last(state, taken);
      check(PyErr_CheckSignals());
    } while (taken.back().item && taken.size() < most && take_another(state, heap, taken));
    if (taken.front().error) raise_again(std::exchange(taken, {}).front().error);
    if (taken.back().error) keep(state, heap, taken, std::prev(taken.end()));
    return result(taken).release();
  } catch (const Raised&) {
  } catch (const std::exception&) {
    guarded([]() -> PyObject* { throw; });
  }
  if (!taken.empty()) keep(state, heap, taken, taken.begin());
  return nullptr;
}

PyObject* queue_get(QueueObject* self, PyObject* timeout) {
  return entry([&] { return get(*self->state, 1, timeout, [](auto& taken) { return std::move(taken.front().item); }); });
}

PyObject* queue_get_many(QueueObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    return get(*self->state, integer(arguments[0]), arguments[1], [](const auto& taken) {
      Owned items(PyList_New(0));
      for (const Arrival& arrival : taken) check(PyList_Append(items, arrival.item));
      return items;
    });
  });
}

// The rest

PyObject* queue_size(QueueObject* self, PyObject*) {
  return entry([&] {
    const Owned hold = hold_of(*self->state);
    return PyLong_FromSize_t(self->state->queue.size() + kept_by(*self->state, as_hold(hold)->heap).size());
  });
}

PyObject* queue_is_full(QueueObject* self, PyObject*) {
  return entry([&] {
    const Owned hold = hold_of(*self->state);
    return PyBool_FromLong(!self->state->queue.has_room(1));
  });
}

PyObject* queue_hold(QueueObject* self, PyObject*) {
  return entry([&] { return hold_of(*self->state).release(); });
}

PyObject* queue_close(QueueObject* self, PyObject*) {
  const Owned hold = std::move(self->state->hold);
  std::exchange(self->state->kept, {});
  Py_RETURN_NONE;
}

// The traceback of a kept error leads back to this object, so the garbage collector has to see it.
int queue_traverse(QueueObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(object(self)));
  if (!self->state) return 0;
  for (const Arrival& arrival : self->state->kept) Py_VISIT(arrival.error.get());
  return 0;
}

void queue_dealloc(QueueObject* self) {
  PyObject_GC_UnTrack(self);
  delete self->state;
  PyTypeObject* type = Py_TYPE(object(self));
  PyObject_GC_Del(self);
  Py_DECREF(object(type));
}

PyObject* create_queue(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    auto* heap = reinterpret_cast<HeapObject*>(arguments[0]);
    return wrap(heap, queue::Queue::create(*heap->heap, integer(arguments[1])));
  });
}

PyObject* open_queue(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 3);
    const HoldObject* hold = as_hold(arguments[0]);
    Owned self(object(make<QueueObject>(queue_type)));
    reinterpret_cast<QueueObject*>(self.get())->state =
        new QueueState{{*hold->heap->heap, hold->hold.record}, Owned::borrow(arguments[0]),
                       Owned::borrow(arguments[1]), Owned::borrow(arguments[2]), {}};
    return self.release();
  });
}

PyMethodDef queue_methods[] = {
    method("put", queue_put, METH_FASTCALL),
    method("put_many", queue_put_many, METH_FASTCALL),
    method("wait_for_room", queue_wait_for_room, METH_FASTCALL),
    method("get", queue_get, METH_O),
    method("get_many", queue_get_many, METH_FASTCALL),
    method("size", queue_size, METH_NOARGS),
    method("is_full", queue_is_full, METH_NOARGS),
    method("hold", queue_hold, METH_NOARGS),
    method("close", queue_close, METH_NOARGS),
    {},
};
PyType_Slot queue_slots[] = {
    slot(Py_tp_dealloc, queue_dealloc), slot(Py_tp_traverse, queue_traverse), {Py_tp_methods, queue_methods}, {}};
PyMethodDef queue_functions[] = {
    method("create_queue", create_queue, METH_FASTCALL),
    method("open_queue", open_queue, METH_FASTCALL),
    {},
};

}  // namespace

int add_queue(PyObject* module) {
  constexpr unsigned kFlags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_HAVE_GC;
  PyType_Spec spec{"torchshare._native.Queue", sizeof(QueueObject), 0, kFlags, queue_slots};
  queue_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  return queue_type && PyModule_AddType(module, queue_type) == 0 ? PyModule_AddFunctions(module, queue_functions) : -1;
}

}  // namespace torchshare::python
