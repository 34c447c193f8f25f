// Moving a storage into a block, and giving a block that has arrived its storage.
//
// Python may run between any two allocations of objects, through the garbage collector, and with it signal
// handlers and other threads. So each function first makes all the objects that it needs, then checks that
// nobody has done its work meanwhile, and then finishes without running Python.
#include "storages.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace torchshare::python {
namespace {

// Below this a copy takes less time than handing the GIL over.
constexpr uint64_t kSmallestMovedWithoutGil = 256 << 10;
constexpr uint8_t kDlpackUnsigned = 1;

// The storages that other threads are copying without the GIL. A forked child has none of those threads.
std::vector<PyObject*>& moving() {
  static auto* storages = [] {
    pthread_atfork(nullptr, nullptr, [] { moving().clear(); });
    return new std::vector<PyObject*>;
  }();
  return *storages;
}

bool is_moving(PyObject* storage) { return std::count(moving().begin(), moving().end(), storage); }

Owned attributes_of(PyObject* storage) { return Owned(PyObject_GenericGetDict(storage, nullptr)); }

// The storage's block, borrowed, or null. A block that the storage no longer points to does not count.
PyObject* block_in(PyObject* attributes, PyObject* storage) {
  PyObject* block = PyDict_GetItem(attributes, NAME("_torchshare_block"));
  return block && as_hold(block)->hold.address == address_now(storage) ? block : nullptr;
}

// The block's one storage, or None if it has none that lives.
Owned storage_now(HoldObject* block) {
  Owned storage = block->wrapper ? call(block->wrapper) : Owned::borrow(Py_None);
  if (storage == Py_None || torch().revive == Py_None) return storage;
  return call(torch().revive, attribute(storage, NAME("_cdata")));
}

// `reference` is a weak reference to the storage that has these attributes.
void tie(HoldObject* block, PyObject* attributes, Owned reference) {
  check(PyDict_SetItem(attributes, NAME("_torchshare_block"), object(block)));
  Py_XDECREF(std::exchange(block->wrapper, reference.release()));
}

// Makes `storage` the block's one storage, unless it has one by now.
bool adopt(HoldObject* block, PyObject* storage) {
  const Owned attributes = attributes_of(storage);
  Owned reference(PyWeakref_NewRef(storage, nullptr));
  if (storage_now(block) != Py_None) return false;
  tie(block, attributes, std::move(reference));
  return true;
}

Owned new_storage(HoldObject* block) {
  const Form bytes{kDlpackUnsigned, 8, 0, 1, {int64_t(block->hold.length)}, {1}};
  return call(torch().untyped_storage, tensor_over(block, bytes));
}

void copy(heap::Heap& heap, const heap::Allocation& allocation, PyObject* storage, const char* source) {
  if (allocation.hold.length < kSmallestMovedWithoutGil) return heap.fill(allocation, source);
  const auto done = [&] { moving().erase(std::remove(moving().begin(), moving().end(), storage), moving().end()); };
  moving().push_back(storage);
  try {
    without_gil([&] { heap.fill(allocation, source); });
  } catch (const std::exception&) {
    done();
    throw;
  }
  done();
}

// An owner for the memory of an ordinary storage. It frees that only once arm() has been called.
Owned owner_of(char* address) { return Owned(PyCapsule_New(address, nullptr, nullptr)); }

void arm(PyObject* owner) {
  PyCapsule_SetDestructor(owner, [](PyObject* self) { free_ordinary(PyCapsule_GetPointer(self, nullptr)); });
}

// Returns the block, or nothing if the storage has changed meanwhile.
Owned try_to_move(HeapObject* heap, PyObject* storage, PyObject* attributes, PyObject* tensor, PyObject* old_block) {
  const uint64_t ordinary = ordinary_length(storage);
  // Asking torch gives a storage that is copied on write its own memory.
  char* address = ordinary ? address_now(storage) : reinterpret_cast<char*>(integer(call(torch().data_ptr, storage)));
  const uint64_t length = ordinary ? ordinary : integer(call(torch().nbytes, storage));
  if (length == 0 || !address) return Owned::borrow(Py_None);
  if (block_in(attributes, storage) != old_block) return {};
  const heap::Allocation allocation = heap->heap->allocate(length);
  Owned block(wrap(heap, allocation.hold));
  const Owned other = ordinary ? owner_of(address) : new_storage(as_hold(block));  // It gets the old memory.
  Owned reference(PyWeakref_NewRef(storage, nullptr));
  const auto is_alone = [&] { return tensor != Py_None && is_only_user(tensor, storage); };
  const auto has_changed = [&] {
    return is_moving(storage) || address_now(storage) != address || ordinary_length(storage) != ordinary;
  };
  bool alone = is_alone();
  if (has_changed()) return {};

  copy(*heap->heap, allocation, storage, address);
  if (alone && length >= kSmallestMovedWithoutGil) alone = is_alone();  // Another thread may have made an array.
  if (has_changed()) return {};
  const Owned kept = alone ? Owned() : make_kept(other, storage, length, tensor);
  // What this replaces is dropped at the end, since dropping a buffer can run Python.
  PyObject* earlier = PyDict_GetItem(attributes, NAME("_torchshare_kept"));
  const Owned dropped = earlier ? Owned::borrow(earlier) : Owned();
  if (kept) check(PyDict_SetItem(attributes, NAME("_torchshare_kept"), kept));
  if (ordinary) {
    point_to(storage, as_hold(block));
    arm(other);
  } else {
    call(torch().swap, storage, other);
  }
  if (old_block) Py_CLEAR(as_hold(old_block)->wrapper);
  tie(as_hold(block), attributes, std::move(reference));
  if (alone && earlier) check(PyDict_DelItem(attributes, NAME("_torchshare_kept")));
  return block;
}

// What is put into another family's queue must lie in that queue's heap, to live for as long as the queue needs it. So
// a storage leaves the block that it has, unless another process, message or array would notice.
bool should_leave(HoldObject* block, HeapObject* heap, PyObject* storage, PyObject* tensor) {
  return heap->guest && block->heap != heap && tensor != Py_None && is_only_user(tensor, storage) &&
         block->heap->heap->alone(block->hold.record.index, false);
}

Owned move_in(HeapObject* heap, PyObject* storage, PyObject* tensor, bool even_if_shared) {
  const Owned attributes = attributes_of(storage);
  while (true) {
    while (is_moving(storage)) without_gil([] { std::this_thread::sleep_for(std::chrono::microseconds(100)); });
    PyObject* found = block_in(attributes, storage);
    Owned old_block = found ? Owned::borrow(found) : Owned();
    if (found && !should_leave(as_hold(found), heap, storage, tensor)) return old_block;
    const bool may_be_torchs = !found && !even_if_shared && !ordinary_length(storage);
    if (may_be_torchs && is_true(call(torch().is_shared, storage))) return Owned::borrow(Py_None);
    if (Owned block = try_to_move(heap, storage, attributes, tensor, old_block)) return block;
  }
}

PyObject* move_function(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 3);
    return move_in(reinterpret_cast<HeapObject*>(arguments[0]), arguments[1], arguments[2], true).release();
  });
}

PyObject* block_of(PyObject*, PyObject* storage) {
  return entry([&] {
    PyObject* block = block_in(attributes_of(storage), storage);
    return Py_NewRef(block ? block : Py_None);
  });
}

PyObject* storage_of(PyObject*, PyObject* block) {
  return entry([&] {
    while (true) {
      if (Owned storage = storage_now(as_hold(block)); storage != Py_None) return storage.release();
      if (Owned storage = new_storage(as_hold(block)); adopt(as_hold(block), storage)) return storage.release();
    }
  });
}

PyObject* empty_tensor(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 3);
    auto* heap = reinterpret_cast<HeapObject*>(arguments[0]);
    PyObject *type = PyDict_GetItem(torch().dlpack_types, arguments[1]), *shape = arguments[2];
    check(PyTuple_Size(shape));
    if (!type || PyTuple_Size(shape) > Form::kMostDimensions) Py_RETURN_NONE;
    Form form{integer(PyTuple_GetItem(type, 0)), integer(PyTuple_GetItem(type, 1)), 0, PyTuple_Size(shape), {}, {}};
    int64_t length = form.bits / 8;
    for (int at = form.dimensions - 1; at >= 0; --at) {
      form.strides[at] = length / (form.bits / 8);
      form.sizes[at] = integer(PyTuple_GetItem(shape, at));
      if (form.sizes[at] <= 0 || __builtin_mul_overflow(length, form.sizes[at], &length)) Py_RETURN_NONE;
    }
    const Owned block(allocate(heap, length, nullptr));
    Owned tensor = tensor_over(as_hold(block), form);
    adopt(as_hold(block), call(torch().untyped_storage, tensor));
    return tensor.release();
  });
}

const unsigned char* bytes_in(PyObject* view) {
  const char* bytes = PyBytes_AsString(view);
  if (!bytes) throw Raised();
  return reinterpret_cast<const unsigned char*>(bytes);
}

heap::Ticket ticket_in(PyObject* view) {
  const unsigned char* bytes = bytes_in(view);
  return heap::Ticket::decode(bytes, std::min<size_t>(Py_SIZE(view), View::kTicketBytes));
}

// Most tensors cover a block that is new here, and one call into torch then makes both tensor and storage.
PyObject* first_tensor(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    auto* heap = reinterpret_cast<HeapObject*>(arguments[0]);
    const heap::Ticket ticket = ticket_in(arguments[1]);
    if (object(heap) == Py_None || ticket.heap != heap->id) Py_RETURN_NONE;
    const Form form = View::read_form(bytes_in(arguments[1]), Py_SIZE(arguments[1]));
    // A torchshare.Queue redeems all tickets of a message at once, before it loads the message.
    HoldObject* held = ticket.target.index < heap->holds->size() ? (*heap->holds)[ticket.target.index] : nullptr;
    const bool redeemed = held && held->redeemed == ticket.self.serial;
    Owned block(redeemed ? Py_NewRef(object(held)) : wrap(heap, heap->heap->redeem(ticket)));
    if (storage_now(as_hold(block)) == Py_None && form.covers(as_hold(block)->hold.length)) {
      Owned tensor = tensor_over(as_hold(block), form);
      if (adopt(as_hold(block), call(torch().untyped_storage, tensor))) return tensor.release();
    }
    return block.release();
  });
}

PyObject* read_view(PyObject*, PyObject* view) {
  return entry([&] {
    const auto ticket = ticket_in(view).encode();
    const Form form = View::read_form(bytes_in(view), Py_SIZE(view));
    const Owned sizes(PyTuple_New(form.dimensions)), strides(PyTuple_New(form.dimensions));
    for (int at = 0; at < form.dimensions; ++at) {
      PyTuple_SetItem(sizes, at, Owned(PyLong_FromLongLong(form.sizes[at])).release());
      PyTuple_SetItem(strides, at, Owned(PyLong_FromLongLong(form.strides[at])).release());
    }
    const Owned ticket_bytes(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(ticket.data()), ticket.size()));
    return Py_BuildValue("O(ii)OOL", ticket_bytes.get(), int(form.code), int(form.bits), sizes.get(), strides.get(),
                         static_cast<long long>(form.offset));
  });
}

PyObject* leave_block(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    PyObject *storage = arguments[0], *empty = arguments[1];
    const Owned attributes = attributes_of(storage);
    if (PyObject* found = block_in(attributes, storage)) {
      HoldObject* block = as_hold(found);
      const Owned kept = make_kept(empty, storage, block->hold.length, Py_None);
      check(PyDict_SetItem(attributes, NAME("_torchshare_kept"), kept));
      call(torch().swap, storage, empty);
      Py_CLEAR(block->wrapper);
      check(PyDict_DelItem(attributes, NAME("_torchshare_block")));
    }
    Py_RETURN_NONE;
  });
}

PyObject* meet_torch(PyObject*, PyObject*) {
  return entry([] { return torch(), Py_NewRef(Py_None); });
}

PyObject* meet_storages(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    return PyBool_FromLong(learn_ordinary(arguments[0], arguments[1]));
  });
}

PyMethodDef storage_functions[] = {
    method("meet_storages", meet_storages, METH_FASTCALL),
    method("meet_torch", meet_torch, METH_NOARGS),
    method("move", move_function, METH_FASTCALL),
    method("block_of", block_of, METH_O),
    method("storage_of", storage_of, METH_O),
    method("empty_tensor", empty_tensor, METH_FASTCALL),
    method("first_tensor", first_tensor, METH_FASTCALL),
    method("read_view", read_view, METH_O),
    method("leave_block", leave_block, METH_FASTCALL),
    {},
};

}  // namespace

Owned block_for(HeapObject* heap, PyObject* storage, PyObject* tensor) { return move_in(heap, storage, tensor, false); }

int add_storages(PyObject* module) { return PyModule_AddFunctions(module, storage_functions); }

}  // namespace torchshare::python
