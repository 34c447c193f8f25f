// The gather of rows as Python functions, in the submodule `rows`. _sparse/gather_numpy.py describes them.
#include "reference.h"
// Python.h comes first.
#include <array>

#include "../rows/gather.h"

namespace torchshare::python {
namespace {

// The arguments of a kernel: a bytes object that lists `Item`s, and then `Count` addresses and sizes.
template <class Item, size_t Count>
std::pair<rows::List<Item>, std::array<int64_t, Count>> parse(PyObject* const* arguments, Py_ssize_t count) {
  expect_arguments(count, 1 + Count);
  char* items;
  Py_ssize_t bytes;
  check(PyBytes_AsStringAndSize(arguments[0], &items, &bytes));
  std::array<int64_t, Count> numbers;
  std::transform(arguments + 1, arguments + count, numbers.begin(), integer);
  return {{reinterpret_cast<const Item*>(items), int64_t(bytes / sizeof(Item))}, numbers};
}

template <class T>
T* at(int64_t address) {
  return reinterpret_cast<T*>(address);
}

// Calls `body` without the GIL, with a zero of the integer type that has `index_bytes`.
template <class Body>
void with_index(int64_t index_bytes, Body body) {
  without_gil([&] { index_bytes == sizeof(int32_t) ? body(int32_t()) : body(int64_t()); });
}

// The kernels that fill a batch begin with these numbers.
enum Source { kColumns, kIndexBytes, kValues, kValueBytes, kRest };

template <class Index, class Numbers>
rows::Entries<Index> entries_in(const Numbers& numbers) {
  return {at<Index>(numbers[kColumns]), at<char>(numbers[kValues]), numbers[kValueBytes]};
}

PyObject* pack(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 2);
    PyObject* list = arguments[0];
    const int64_t length = integer(arguments[1]);
    if (!PyList_CheckExact(list)) Py_RETURN_NONE;
    const Py_ssize_t size = PyList_Size(list);
    Owned packed(PyBytes_FromStringAndSize(nullptr, size * sizeof(int64_t)));
    auto* numbers = reinterpret_cast<int64_t*>(PyBytes_AsString(packed));
    for (Py_ssize_t place = 0; place < size; ++place) {
      PyObject* item = PyList_GetItem(list, place);
      if (!PyLong_CheckExact(item)) Py_RETURN_NONE;
      int overflow;
      const int64_t number = PyLong_AsLongLongAndOverflow(item, &overflow);
      if (overflow || number < -length || number >= length) Py_RETURN_NONE;
      numbers[place] = number < 0 ? number + length : number;
    }
    return packed.release();
  });
}

PyObject* copy_rows(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    const auto given = parse<int64_t, 4>(arguments, count);
    without_gil([&] {
      const auto [table, stride, row_bytes, target] = given.second;
      rows::copy_rows(given.first, at<char>(table), stride, row_bytes, at<char>(target));
    });
    Py_RETURN_NONE;
  });
}

PyObject* find_spans(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    const auto given = parse<int64_t, 3>(arguments, count);
    const int64_t offsets = given.second[0], index_bytes = given.second[1], stored = given.second[2];
    const Owned bytes(PyBytes_FromStringAndSize(nullptr, given.first.size * sizeof(rows::Span)));
    auto* spans = reinterpret_cast<rows::Span*>(PyBytes_AsString(bytes));
    int64_t total;
    with_index(index_bytes, [&](auto zero) {
      total = rows::find_spans(given.first, at<decltype(zero)>(offsets), stored, spans);
    });
    return tuple_of(bytes, Owned(PyLong_FromLongLong(total))).release();
  });
}

PyObject* fill_csr(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    const auto given = parse<rows::Span, kRest + 3>(arguments, count);
    const int64_t* rest = &given.second[kRest];
    with_index(given.second[kIndexBytes], [&](auto zero) {
      using Index = decltype(zero);
      rows::fill_csr(given.first, entries_in<Index>(given.second), at<Index>(rest[0]), at<Index>(rest[1]),
                     at<char>(rest[2]));
    });
    Py_RETURN_NONE;
  });
}

PyObject* fill_coo(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    const auto given = parse<rows::Span, kRest + 4>(arguments, count);
    const int64_t* rest = &given.second[kRest];
    bool in_order;
    with_index(given.second[kIndexBytes], [&](auto zero) {
      in_order = rows::fill_coo(given.first, entries_in<decltype(zero)>(given.second), rest[0], at<int64_t>(rest[1]),
                                at<int64_t>(rest[2]), at<char>(rest[3]));
    });
    return PyBool_FromLong(in_order);
  });
}

PyObject* fill_dense(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    const auto given = parse<rows::Span, kRest + 2>(arguments, count);
    const int64_t* rest = &given.second[kRest];
    bool in_order;
    with_index(given.second[kIndexBytes], [&](auto zero) {
      in_order = rows::fill_dense(given.first, entries_in<decltype(zero)>(given.second), rest[0], at<char>(rest[1]));
    });
    return PyBool_FromLong(in_order);
  });
}

PyMethodDef row_functions[] = {
    method("pack", pack, METH_FASTCALL),
    method("copy_rows", copy_rows, METH_FASTCALL),
    method("find_spans", find_spans, METH_FASTCALL),
    method("fill_csr", fill_csr, METH_FASTCALL),
    method("fill_coo", fill_coo, METH_FASTCALL),
    method("fill_dense", fill_dense, METH_FASTCALL),
    {},
};

}  // namespace

int add_rows(PyObject* module) {
  PyObject* rows = PyModule_New("torchshare._native.rows");
  const bool added =
      rows && PyModule_AddFunctions(rows, row_functions) == 0 && PyModule_AddObjectRef(module, "rows", rows) == 0;
  Py_XDECREF(rows);
  return added ? 0 : -1;
}

}  // namespace torchshare::python
