// The bounded search through a message for objects of interest. _channels/scan.py describes it, and has
// a version in Python for when this extension is missing.
#include "scan.h"
// Python.h comes first.
#include <cstring>
#include <new>
#include <unordered_set>
#include <vector>

namespace torchshare::python {
namespace {

// A message up to this size is quick to pickle, and fits a pipe. Each object counts for a few bytes.
constexpr Py_ssize_t kSmallBytes = 32 << 10, kBytesPerObject = 16, kBytesPerReport = 96;
constexpr Py_ssize_t kSmallObjects = kSmallBytes / kBytesPerObject;

class Scan {
 public:
  // With `sizing`, it makes no list of what it finds, and stops at the first object that is not plain.
  Scan(PyObject* actions, Py_ssize_t budget, bool sizing) : actions_(actions), budget_(budget), sizing_(sizing) {}
  ~Scan() noexcept(false) {
    if (!Py_IsInitialized()) return;  // see ~Owned()
    for (const Entry& entry : opened_) Py_DECREF(entry.object);
    for (PyObject* list : found_) Py_XDECREF(list);
  }

  // Breadth first, so that one large branch cannot use up the budget of what is near the top.
  void run(PyObject* root) {
    bool ok = visit(root, false);
    for (size_t at = 0; ok && at < opened_.size() && budget_ > 0; ++at) ok = open(opened_[at]);
    if (!ok) throw Raised();
  }

  PyObject* findings() const {
    static PyObject* const empty = PyTuple_New(0);
    return PyTuple_Pack(2, found_[0] ? found_[0] : empty, found_[1] ? found_[1] : empty);
  }

  // A message is small if the scan has seen all of it, and its bytes fit what is left of the budget.
  Survey survey(bool copies_arrays) {
    const bool fits = bytes_ <= budget_ * kBytesPerObject && (copies_arrays || !has_large_array_);
    return {budget_ > 0 && fits, std::move(first_report_)};
  }

 private:
  struct Entry {
    PyObject* object;  // owned, so that it keeps its address for the whole scan
    bool attributes, indirect;
  };

  // False with an exception set.
  bool visit(PyObject* item, bool indirect) {
    --budget_;
    const PyTypeObject* type = Py_TYPE(item);
    if (type == &PyLong_Type || type == &PyFloat_Type || type == &PyBool_Type || item == Py_None) return true;
    if (type != &PyUnicode_Type && type != &PyBytes_Type) return visit_object(item, indirect);
    bytes_ += type == &PyBytes_Type ? Py_SIZE(item) : PyUnicode_GetLength(item);
    return true;
  }

  [[gnu::noinline]] bool visit_object(PyObject* item, bool indirect) {
    const bool shared = Py_REFCNT(item) > 1;  // else there is no second way to it
    Py_INCREF(item);                          // asking for an action runs Python, and other threads with it
    const long action = action_for(item);
    bool ok = action >= 0;
    if (action == kReport) {
      bytes_ += kBytesPerReport;
      if (!first_report_) first_report_ = Owned::borrow(item);
      PyObject*& list = found_[indirect];
      ok = sizing_ || ((list || (list = PyList_New(0))) && PyList_Append(list, item) == 0);
    } else if (action == kMeasure) {
      if (sizing_) measure(item);
    } else if (action == kNamed) {
      ok = !sizing_ || check_module_of(item);
    } else if (action > kReport && (!shared || opened_.empty() || first_visit(item))) {
      const bool attributes = action == kOpenAttributes;
      opened_.push_back({item, attributes, indirect || attributes});
      return true;
    }
    Py_DECREF(item);
    return ok;
  }

  // Adds the size of a NumPy array. One that is read-only may be frozen, and then needs the reducer in Python.
  // One that holds objects has items that this scan cannot see.
  void measure(PyObject* array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO) != 0) {
      PyErr_Clear();  // Some dtypes, such as those of dates, have no buffer.
      budget_ = 0;
      return;
    }
    if (view.readonly || std::strchr(view.format, 'O')) budget_ = 0;
    const bool large = view.len > kSmallBytes;
    has_large_array_ |= large;
    bytes_ += kBytesPerReport + (large ? 0 : view.len);
    PyBuffer_Release(&view);
  }

  // A function or class is plain only if the module that it names has been imported.
  bool check_module_of(PyObject* definition) {
    PyObject* name = PyObject_GetAttr(definition, NAME("__module__"));
    PyObject* action = name ? PyObject_GetItem(actions_, name) : nullptr;
    if (action && !(PyLong_AsLong(action) & kPlainClass)) budget_ = 0;
    Py_XDECREF(name);
    Py_XDECREF(action);
    return action;
  }

  bool first_visit(PyObject* item) { return item != opened_[0].object && seen_.insert(item).second; }

  long action_for(PyObject* item) {
    PyTypeObject* type = Py_TYPE(item);
    if (type == &PyList_Type || type == &PyTuple_Type || type == &PyDict_Type) return kOpenItems;
    if (type != last_type_) {
      PyObject* action = PyObject_GetItem(actions_, reinterpret_cast<PyObject*>(type));
      if (!action) return -1;
      last_action_ = PyLong_AsLong(action);
      last_type_ = type;
      Py_DECREF(action);
    }
    if (sizing_ && !(last_action_ & kPlainClass)) budget_ = 0;
    return last_action_ & ~kPlainClass;
  }

  bool open(const Entry entry) {
    if (!entry.attributes) return open_items(entry.object, entry.indirect);
    PyObject* attributes = PyObject_GenericGetDict(entry.object, nullptr);
    if (!attributes) return false;
    const bool ok = open_items(attributes, true);
    Py_DECREF(attributes);
    return ok;
  }

  bool open_items(PyObject* container, bool indirect) {
    bool ok = true;
    if (PyTuple_Check(container)) {
      for (Py_ssize_t at = 0, size = PyTuple_Size(container); ok && budget_ > 0 && at < size; ++at) {
        ok = visit(PyTuple_GetItem(container, at), indirect);
      }
    } else if (PyList_Check(container)) {
      for (Py_ssize_t at = 0; ok && budget_ > 0 && at < Py_SIZE(container); ++at) {
        ok = visit(PyList_GetItem(container, at), indirect);
      }
    } else if (PyDict_Check(container)) {
      PyObject *key, *value;
      for (Py_ssize_t at = 0; ok && budget_ > 0 && PyDict_Next(container, &at, &key, &value);) {
        Py_INCREF(value);
        ok = visit(key, indirect) && visit(value, indirect);
        Py_DECREF(value);
      }
    }
    return ok;
  }

  PyObject* actions_;
  Py_ssize_t budget_, bytes_ = 0;
  const bool sizing_;
  bool has_large_array_ = false;
  PyObject* found_[2] = {};  // direct and indirect
  Owned first_report_;
  std::vector<Entry> opened_;
  std::unordered_set<PyObject*> seen_;
  PyTypeObject* last_type_ = nullptr;
  long last_action_ = kSkip;
};

PyObject* scan(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return entry([&] {
    expect_arguments(count, 3);
    Scan scan(arguments[1], integer(arguments[2]), false);
    scan.run(arguments[0]);
    return scan.findings();
  });
}

PyMethodDef scan_functions[] = {method("scan", scan, METH_FASTCALL), {}};

}  // namespace

Survey survey(PyObject* root, PyObject* actions, bool copies_arrays) {
  Scan scan(actions, kSmallObjects, true);
  scan.run(root);
  return scan.survey(copies_arrays);
}

int add_scan(PyObject* module) { return PyModule_AddFunctions(module, scan_functions); }

}  // namespace torchshare::python
