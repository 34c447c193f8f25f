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

char* address_of(PyObject* storage) { return reinterpret_cast<char*>(integer(call(torch().data_ptr, storage))); }

// Borrowed, or null. The attribute counts only while the addresses agree.
PyObject* block_in(PyObject* attributes, const char* address) {
  PyObject* block = PyDict_GetItem(attributes, NAME("_torchshare_block"));
  return block && as_hold(block)->hold.address == address ? block : nullptr;
}

Owned storage_now(HoldObject* block) { return block->wrapper ? call(block->wrapper) : Owned::borrow(Py_None); }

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
  const Form bytes{kDlpackUnsigned, 8, 1, {int64_t(block->hold.length)}, {1}};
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

// Returns the block, or nothing if the storage has changed meanwhile.
Owned try_to_move(HeapObject* heap, PyObject* storage, PyObject* attributes, PyObject* tensor, char* address) {
  const uint64_t length = integer(call(torch().nbytes, storage));
  if (length == 0 || !address) return Owned::borrow(Py_None);
  const heap::Allocation allocation = heap->heap->allocate(length);
  Owned block(wrap(heap, allocation.hold));
  const Owned other = new_storage(as_hold(block));
  Owned reference(PyWeakref_NewRef(storage, nullptr));
  const bool alone = tensor != Py_None && is_only_user(tensor, storage);
  const Owned kept = alone ? Owned() : make_kept(other, length, attributes, tensor);
  if (is_moving(storage) || address_of(storage) != address) return {};

  copy(*heap->heap, allocation, storage, address);
  // What this replaces is dropped at the end, since dropping a buffer can run Python.
  PyObject* earlier = PyDict_GetItem(attributes, NAME("_torchshare_kept"));
  const Owned dropped = earlier ? Owned::borrow(earlier) : Owned();
  if (kept) check(PyDict_SetItem(attributes, NAME("_torchshare_kept"), kept));
  call(torch().swap, storage, other);
  tie(as_hold(block), attributes, std::move(reference));
  if (alone && earlier) check(PyDict_DelItem(attributes, NAME("_torchshare_kept")));
  return block;
}

Owned move_in(HeapObject* heap, PyObject* storage, PyObject* tensor, bool even_if_shared) {
  const Owned attributes = attributes_of(storage);
  while (true) {
    while (is_moving(storage)) without_gil([] { std::this_thread::sleep_for(std::chrono::microseconds(100)); });
    char* address = address_of(storage);
    if (PyObject* block = block_in(attributes, address)) return Owned::borrow(block);
    if (!even_if_shared && is_true(call(torch().is_shared, storage))) return Owned::borrow(Py_None);
    if (Owned block = try_to_move(heap, storage, attributes, tensor, address)) return block;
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
    const Owned attributes = attributes_of(storage);
    const bool named = PyDict_GetItem(attributes, NAME("_torchshare_block"));
    PyObject* block = named ? block_in(attributes, address_of(storage)) : nullptr;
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

// False unless DLPack can describe the view, and it reaches from the first of `length` bytes to the last.
bool read_form(Form& form, uint64_t length, PyObject* dtype, PyObject* sizes, PyObject* strides) {
  PyObject* type = PyDict_GetItem(torch().dlpack_types, dtype);
  const Py_ssize_t dimensions = PyTuple_Size(sizes);
  check(dimensions);
  if (!type || dimensions > Form::kMostDimensions || dimensions != PyTuple_Size(strides)) return false;
  form.code = integer(PyTuple_GetItem(type, 0));
  form.bits = integer(PyTuple_GetItem(type, 1));
  form.dimensions = dimensions;
  uint64_t last = 0;
  for (Py_ssize_t at = 0; at < dimensions; ++at) {
    form.sizes[at] = integer(PyTuple_GetItem(sizes, at));
    form.strides[at] = integer(PyTuple_GetItem(strides, at));
    if (form.sizes[at] < 1 || form.strides[at] < 0) return false;
    last += (form.sizes[at] - 1) * form.strides[at];
  }
  return (last + 1) * (form.bits / 8) == length;
}

PyObject* first_tensor(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 4);
    HoldObject* block = as_hold(arguments[0]);
    Form form;
    if (storage_now(block) == Py_None && read_form(form, block->hold.length, arguments[1], arguments[2], arguments[3])) {
      Owned tensor = tensor_over(block, form);
      if (adopt(block, call(torch().untyped_storage, tensor))) return tensor.release();
    }
    Py_RETURN_NONE;
  });
}

PyObject* leave_block(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    PyObject *storage = arguments[0], *empty = arguments[1];
    const Owned attributes = attributes_of(storage);
    if (PyObject* found = block_in(attributes, address_of(storage))) {
      HoldObject* block = as_hold(found);
      const Owned kept = make_kept(empty, block->hold.length, attributes, Py_None);
      check(PyDict_SetItem(attributes, NAME("_torchshare_kept"), kept));
      call(torch().swap, storage, empty);
      Py_CLEAR(block->wrapper);
      check(PyDict_DelItem(attributes, NAME("_torchshare_block")));
    }
    Py_RETURN_NONE;
  });
}

PyMethodDef storage_functions[] = {
    method("move", move_function, METH_FASTCALL),
    method("block_of", block_of, METH_O),
    method("storage_of", storage_of, METH_O),
    method("first_tensor", first_tensor, METH_FASTCALL),
    method("leave_block", leave_block, METH_FASTCALL),
    {},
};

}  // namespace

Owned share(HeapObject* heap, PyObject* storage, PyObject* tensor) { return move_in(heap, storage, tensor, false); }

int add_storages(PyObject* module) { return PyModule_AddFunctions(module, storage_functions); }

}  // namespace torchshare::python
