// One put() on a multiprocessing.Queue: a slot of the queue, until a message fills it or it is given back.
//
// Each method is one step that no signal handler can split, so the slot always has an owner: this object,
// the feeder thread or the message in the pipe.
#include "pipe.h"

namespace torchshare::python {
namespace {

struct ReservationObject {
  PyObject_HEAD
  PyObject* queue;
  PyObject* tasks;  // the semaphore that counts a JoinableQueue's unfinished items, or None
  bool taken;
};

PyTypeObject* reservation_type;

void count_task(ReservationObject* self) {
  const Owned tasks(std::exchange(self->tasks, Py_NewRef(Py_None)));
  if (tasks != Py_None) call_method(tasks, NAME("release"));
}

// The feeder waits on the queue's condition only while it has nothing to write.
Owned waiters_of(PyObject* queue) { return attribute(attribute(queue, NAME("_notempty")), NAME("_waiters")); }

PyObject* reservation_take(ReservationObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    const Owned slots = attribute(self->queue, NAME("_sem"));
    const Owned acquire = attribute(slots, NAME("acquire"));
    const auto at_once = [&] { return is_true(call(acquire, Py_False)); };
    static BriefWait brief;
    // Spinning keeps the GIL, which a busy feeder needs to make room. So spin only while the feeder is idle.
    self->taken = at_once() || (is_true(arguments[0]) && is_true(waiters_of(self->queue)) && brief.try_for_a_moment(at_once)) ||
                  is_true(call(acquire, arguments[0], arguments[1]));
    return PyBool_FromLong(self->taken);
  });
}

PyObject* reservation_write(ReservationObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    PyObject* data = arguments[0];
    Pins& pins = as_pins(arguments[1]);
    const Owned writer = attribute(self->queue, NAME("_writer")), lock = attribute(self->queue, NAME("_wlock"));
    if (!is_true(waiters_of(self->queue)) || attribute(writer, NAME("_handle")) == Py_None) Py_RETURN_FALSE;
    const int descriptor = descriptor_of(writer);
    if (const Locked locked(lock, Py_False); locked && has_room(descriptor, Py_SIZE(data))) {
      count_task(self);
      write_at_once(descriptor, data, pins);
      self->taken = !pins.committed();
    }
    return PyBool_FromLong(pins.committed());
  });
}

PyObject* reservation_hand_over(ReservationObject* self, PyObject* item) {
  return entry([&] {
    const Owned condition = attribute(self->queue, NAME("_notempty"));
    const Locked locked(condition, Py_True);
    count_task(self);
    call_method(attribute(self->queue, NAME("_buffer")), NAME("append"), item);
    self->taken = false;
    // This is Condition.notify(), which is written in Python.
    if (const Owned waiters = waiters_of(self->queue); is_true(waiters)) {
      call_method(call_method(waiters, NAME("popleft")), NAME("release"));
    }
    Py_RETURN_NONE;
  });
}

PyObject* reservation_cancel(ReservationObject* self, PyObject*) {
  return entry([&] {
    if (std::exchange(self->taken, false)) call_method(attribute(self->queue, NAME("_sem")), NAME("release"));
    Py_RETURN_NONE;
  });
}

void reservation_dealloc(ReservationObject* self) {
  Py_DECREF(self->queue);
  Py_DECREF(self->tasks);
  destroy(object(self));
}

PyObject* new_reservation(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    auto* self = make<ReservationObject>(reservation_type);
    if (!self) throw Raised();
    self->queue = Py_NewRef(arguments[0]);
    self->tasks = Py_NewRef(arguments[1]);
    return object(self);
  });
}

PyMethodDef reservation_methods[] = {
    method("take", reservation_take, METH_FASTCALL),
    method("write", reservation_write, METH_FASTCALL),
    method("hand_over", reservation_hand_over, METH_O),
    method("cancel", reservation_cancel, METH_NOARGS),
    {},
};
PyType_Slot reservation_slots[] = {slot(Py_tp_dealloc, reservation_dealloc), {Py_tp_methods, reservation_methods}, {}};
PyMethodDef reservation_functions[] = {method("new_reservation", new_reservation, METH_FASTCALL), {}};

}  // namespace

int add_reservation(PyObject* module) {
  reservation_type = add_type(module, "torchshare._native.Reservation", sizeof(ReservationObject), reservation_slots);
  return reservation_type ? PyModule_AddFunctions(module, reservation_functions) : -1;
}

}  // namespace torchshare::python
