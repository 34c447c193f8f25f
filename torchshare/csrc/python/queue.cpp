// A queue or a Latest as a Python object. The protocols in _channels/heap_queue.py and latest.py document it.
//
// Each put and each get is one call. Signal handlers run in it only while it waits, and inside the Python code
// that loads a message. A message whose get they interrupt is kept for the next get.
#include "pins.h"
// Python.h comes first.
#include <chrono>
#include <cmath>
#include <list>
#include <memory>

#include "../queue/queue.h"

namespace torchshare::python {
namespace {

// Below this a copy takes less time than handing the GIL over.
constexpr uint64_t kSmallestPutWithoutGil = 256 << 10;

// A message that has left the queue.
struct Arrival {
  Owned body;                // bytes, or a block, until it is loaded
  std::vector<Owned> holds;  // what the body names, until it is loaded
  Owned item, error;         // the load gives one of these
  Owned reload;              // a `Reload` of _channels/loading.py, once a load has been interrupted
};

struct QueueState {
  Owned hold;  // null once it is closed
  std::shared_ptr<queue::Queue> queue;
  Owned pickler, loading;   // ForkingPickler, and the module _channels/loading.py
  std::list<Arrival> kept;  // taken by a get that did not deliver them
  heap::Life keeper = 0;    // A forked child has a copy of `kept`, but must not deliver it a second time.
  int puts = 0;             // how many are under way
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

// A queue's record, which stays valid should another thread close or move the queue.
struct Place {
  Owned hold;
  std::shared_ptr<queue::Queue> queue;
  HeapObject* heap() const { return as_hold(hold)->heap; }
};

Place place_of(const QueueState& state) {
  if (!state.hold) Owned(PyErr_Format(PyExc_ValueError, "this torchshare.Queue is closed"));
  return {Owned::borrow(state.hold), state.queue};
}

void settle_at(QueueState& state, PyObject* hold) {
  state.queue = std::make_shared<queue::Queue>(*as_hold(hold)->heap->heap, as_hold(hold)->hold.record);
  state.hold = Owned::borrow(hold);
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

  // Calls `attempt` until it succeeds, and `wait` in between. Returns false when the time is up.
  template <class Attempt, class Wait>
  bool retry(const QueueState& state, Attempt attempt, Wait wait) const {
    while (true) {
      const Place place = place_of(state);
      if (attempt(place)) return true;
      const double left = std::min(seconds_left(), 1.0);
      if (left <= 0) return false;
      without_gil([&] { wait(*place.queue, uint64_t(std::ceil(left * 1e3))); });
      check(PyErr_CheckSignals());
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

// Waits for room for `count` messages until `attempt` succeeds. A producer that gives up ends its turn.
template <class Attempt>
void retry_for_room(const QueueState& state, size_t count, const Deadline& deadline, Attempt attempt) {
  const uint64_t since = heap::milliseconds_now();
  const auto wait = [&](queue::Queue& queue, uint64_t time) { queue.wait_for_room(count, time, since); };
  const auto if_room = [&](const Place& place) { return place.queue->has_room(count) && attempt(place); };
  const Place place = place_of(state);
  try {
    if (!deadline.retry(state, if_room, wait)) raise_standard("Full");
  } catch (const Raised&) {
    place.queue->end_turn();
    throw;
  }
}

// Runs `copy`, which copies so many bytes into the queue.
template <class Copy>
void copy_in(QueueState& state, uint64_t bytes, Copy copy) {
  struct UnderWay {
    int& count;
    ~UnderWay() { count -= 1; }
  } const put{state.puts += 1};
  bytes < kSmallestPutWithoutGil ? copy() : without_gil(copy);
}

void put(QueueState& state, queue::Outgoing* messages, Pins* const* pins, size_t count, PyObject* timeout) {
  uint64_t bytes = 0;
  for (size_t at = 0; at < count; ++at) bytes += messages[at].length;
  retry_for_room(state, count, Deadline(timeout), [&](const Place& place) {
    for (size_t at = 0; at < count; ++at) post_foreign(*pins[at], as_hold(place.hold));
    bool done = false;
    copy_in(state, bytes, [&] { done = place.queue->try_put(messages, count); });
    return done;
  });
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
    const Deadline deadline(arguments[1]);
    retry_for_room(*self->state, integer(arguments[0]), deadline, [](const Place&) { return true; });
    return arguments[1] == Py_None ? Py_NewRef(Py_None) : PyFloat_FromDouble(deadline.seconds_left());
  });
}

// Getting

std::list<Arrival>& kept_by(QueueState& state, HeapObject* heap) {
  if (!state.kept.empty() && state.keeper != heap->heap->life()) std::exchange(state.kept, {});
  return state.kept;
}

Arrival arrival_of(HeapObject* heap, const queue::Incoming& message) {
  Arrival arrival;
  arrival.holds.reserve(message.pinned.size());
  for (const auto& [hold, ticket] : message.pinned) {
    as_hold(arrival.holds.emplace_back(wrap(heap, hold)))->redeemed = ticket;
  }
  arrival.body = message.bytes.empty() ? Owned::borrow(arrival.holds[message.body])
                                       : Owned(PyBytes_FromStringAndSize(message.bytes.data(), message.bytes.size()));
  return arrival;
}

// Adds the next message to `taken`. False if there is none.
bool take(QueueState& state, const Place& place, std::list<Arrival>& taken) {
  if (auto& kept = kept_by(state, place.heap()); !kept.empty()) {
    return taken.splice(taken.end(), kept, kept.begin()), true;
  }
  queue::Incoming message;
  if (!place.queue->try_get(message)) return false;
  taken.push_back(arrival_of(place.heap(), message));
  return true;
}

// Like take(), for a get that has items to return. If the heap fails, the message stays in the queue, and the next get
// meets the failure.
bool take_another(QueueState& state, std::list<Arrival>& taken) {
  try {
    return state.hold && take(state, place_of(state), taken);
  } catch (const std::exception&) {
    return false;
  }
}

// Makes a message that has failed to load the queue's first again. Returns false if the heap has no room for that.
bool put_back(QueueState& state, const Arrival& arrival) try {
  if (!state.hold || !state.kept.empty()) return false;
  const Place place = place_of(state);
  const Buffer body(arrival.body, PyBUF_SIMPLE);
  Pins pins({});
  for (const Owned& hold : arrival.holds) {
    if (hold.get() != arrival.body.get()) pins.pin(as_hold(hold));
  }
  queue::Outgoing message{body.bytes(), body.length(), pins.tickets().data(), pins.tickets().size()};
  post_foreign(pins, as_hold(place.hold));
  place.queue->put_back(message);
  pins.commit();
  return true;
} catch (const std::exception&) {
  return false;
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

// Gives the message its item or its error. Raises only if the load is interrupted.
void load(const QueueState& state, Arrival& arrival) {
  if (arrival.item || arrival.error) return;
  if (arrival.reload) {
    const Owned outcome = call(arrival.reload);
    const bool failed = PyTuple_GetItem(outcome, 1) != Py_None;
    (failed ? arrival.error : arrival.item) = Owned::borrow(PyTuple_GetItem(outcome, failed));
  } else if (PyObject* item = PyObject_CallMethodObjArgs(state.pickler, NAME("loads"), arrival.body.get(), nullptr)) {
    arrival.item = Owned(item);
  } else {
    Owned error = catch_error();
    arrival.reload = call_method(state.loading, NAME("Reload"), arrival.body);
    if (is_true(call_method(state.loading, NAME("is_interrupt"), error))) raise_again(error);
    arrival.error = std::move(error);
  }
  if (!arrival.item) return;
  arrival.body = Owned();
  arrival.holds.clear();
}

// Puts the arrivals from `first` on in front of those that are kept for the next get.
void keep(QueueState& state, std::list<Arrival>& taken, std::list<Arrival>::iterator first) {
  if (!state.hold) return;
  HeapObject* heap = as_hold(state.hold)->heap;
  auto& kept = kept_by(state, heap);
  state.keeper = heap->heap->life();
  kept.splice(kept.begin(), taken, first, taken.end());
}

// Takes and loads at least one message, and returns what `result` makes of them.
template <class Result>
PyObject* get(QueueState& state, size_t most, PyObject* timeout, Result result) {
  std::list<Arrival> taken;
  try {
    const auto wait = [](queue::Queue& queue, uint64_t time) { queue.wait_for_message(time); };
    const auto attempt = [&](const Place& place) { return take(state, place, taken); };
    if (!Deadline(timeout).retry(state, attempt, wait)) raise_standard("Empty");
    // It takes one at a time, so that those behind a message that fails stay in the queue.
    if (most > 1 && state.hold) most = std::min<size_t>(most, 1 + state.kept.size() + state.queue->size());
    do {
      load(state, taken.back());
      check(PyErr_CheckSignals());
    } while (taken.back().item && taken.size() < most && take_another(state, taken));
    if (taken.front().error) {
      call_method(state.loading, NAME("give_up"), taken.front().body);
      raise_again(std::exchange(taken, {}).front().error);
    }
    if (taken.back().error) {
      put_back(state, taken.back()) ? taken.pop_back() : keep(state, taken, std::prev(taken.end()));
    }
    return result(taken).release();
  } catch (const Raised&) {
  } catch (const std::exception&) {
    guarded([]() -> PyObject* { throw; });
  }
  if (!taken.empty()) keep(state, taken, taken.begin());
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

// Latest

PyObject* queue_publish(QueueObject* self, PyObject* given) {
  return entry([&] {
    const Owned data = attribute(given, NAME("data")), owner = attribute(given, NAME("pins"));
    const Place place = place_of(*self->state);
    Pins& pins = as_pins(owner);
    queue::Outgoing message = outgoing(data, pins);
    post_foreign(pins, as_hold(place.hold));
    copy_in(*self->state, message.length, [&] { place.queue->publish(message); });
    pins.commit();
    return PyLong_FromUnsignedLongLong(message.version);
  });
}

PyObject* queue_peek(QueueObject* self, PyObject*) {
  return entry([&] {
    const Place place = place_of(*self->state);
    queue::Incoming message;
    const uint64_t version = place.queue->peek(message);
    const Arrival arrival = arrival_of(place.heap(), message);
    const Owned holds(PyList_New(0));
    for (const Owned& hold : arrival.holds) check(PyList_Append(holds, hold));
    return tuple_of(Owned(PyLong_FromUnsignedLongLong(version)), arrival.body, holds).release();
  });
}

// This is all that an unchanged `Latest.get` does. Python calls a METH_FASTCALL function soonest.
PyObject* queue_version(QueueObject* self, PyObject* const*, Py_ssize_t) {
  if (!self->state->hold) return PyErr_Format(PyExc_ValueError, "this torchshare.Latest is closed");
  return PyLong_FromUnsignedLongLong(self->state->queue->version());
}

PyObject* queue_wait_for_version(QueueObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    const uint64_t above = integer(arguments[0]);
    const auto wait = [&](queue::Queue& queue, uint64_t time) { queue.wait_for_version(above, time); };
    const auto is_there = [&](const Place& place) { return place.queue->version() > above; };
    return PyBool_FromLong(Deadline(arguments[1]).retry(*self->state, is_there, wait));
  });
}

// The rest

PyObject* queue_size(QueueObject* self, PyObject*) {
  return entry([&] {
    const Place place = place_of(*self->state);
    return PyLong_FromSize_t(place.queue->size() + kept_by(*self->state, place.heap()).size());
  });
}

PyObject* queue_is_full(QueueObject* self, PyObject*) {
  return entry([&] { return PyBool_FromLong(!place_of(*self->state).queue->has_room(1)); });
}

PyObject* queue_hold(QueueObject* self, PyObject*) {
  return entry([&] { return place_of(*self->state).hold.release(); });
}

PyObject* queue_move(QueueObject* self, PyObject* target) {
  return entry([&] {
    QueueState& state = *self->state;
    const Place old = place_of(state);
    auto* heap = reinterpret_cast<HeapObject*>(target);
    if (!heap->guest || heap == old.heap() || state.puts != 0 || !state.kept.empty()) Py_RETURN_FALSE;
    if (!old.heap()->heap->alone(as_hold(old.hold)->hold.record.index, false) || old.queue->size() != 0) Py_RETURN_FALSE;
    settle_at(state, Owned(wrap(heap, queue::Queue::create(*heap->heap, old.queue->maxsize()))));
    Py_RETURN_TRUE;
  });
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
    Owned self(object(make<QueueObject>(queue_type)));
    QueueState* state = new QueueState{{}, {}, Owned::borrow(arguments[1]), Owned::borrow(arguments[2]), {}};
    reinterpret_cast<QueueObject*>(self.get())->state = state;
    settle_at(*state, arguments[0]);
    return self.release();
  });
}

PyMethodDef queue_methods[] = {
    method("put", queue_put, METH_FASTCALL),
    method("put_many", queue_put_many, METH_FASTCALL),
    method("wait_for_room", queue_wait_for_room, METH_FASTCALL),
    method("get", queue_get, METH_O),
    method("get_many", queue_get_many, METH_FASTCALL),
    method("publish", queue_publish, METH_O),
    method("peek", queue_peek, METH_NOARGS),
    method("version", queue_version, METH_FASTCALL),
    method("wait_for_version", queue_wait_for_version, METH_FASTCALL),
    method("move", queue_move, METH_O),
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
  const bool added = queue_type && PyModule_AddType(module, queue_type) == 0 &&
                     PyModule_AddIntConstant(module, "KEEPS_NEWEST", heap::kKeepsNewest) == 0;
  return added ? PyModule_AddFunctions(module, queue_functions) : -1;
}

}  // namespace torchshare::python
