#include "torch.h"

#include <algorithm>

namespace torchshare::python {
namespace {

std::vector<uint64_t> numbers_in(PyObject* tuple) {
  std::vector<uint64_t> numbers;
  for (Py_ssize_t at = 0; at < PyTuple_Size(tuple); ++at) {
    numbers.push_back(PyLong_AsUnsignedLongLong(PyTuple_GetItem(tuple, at)));
  }
  return numbers;
}

Torch* load_torch() {
  const Owned module(PyImport_ImportModule("torchshare._compat.tensors"));
  const auto get = [&](const char* name) { return Owned(PyObject_GetAttrString(module, name)).release(); };
  return new Torch{get("Tensor"),          get("forward_ad"),      get("from_dlpack"),
                   get("swap"),            get("untyped_storage"), get("data_ptr"),
                   get("nbytes"),          get("shared_by_torch"), get("DTYPE_NAMES"),
                   get("DLPACK_TYPES"),    get("SPARSE_LAYOUTS"),  integer(get("KEYS_AT")),
                   integer(get("COUNT_AT")), numbers_in(get("DENSE_KEYS")), numbers_in(get("SPARSE_KEYS"))};
}

// A field of the C++ object behind a tensor or a storage.
template <class T>
T field_of(PyObject* self, int64_t offset) {
  const int64_t address = integer(attribute(self, NAME("_cdata")));
  return __atomic_load_n(reinterpret_cast<const T*>(address + offset), __ATOMIC_RELAXED);
}

// The layout of DLPack's DLManagedTensor, followed by what it points to.
struct Export {
  void* data;
  int32_t device_type, device_id, dimensions;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *sizes, *strides;
  uint64_t byte_offset;
  PyObject* block;
  void (*deleter)(Export*);
  Form form;
};

constexpr int32_t kDlpackCpu = 1;

// Torch calls this on any thread, with or without the GIL.
void end_export(Export* self) {
  if (Py_IsInitialized()) {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(self->block);
    PyGILState_Release(state);
  }
  delete self;
}

}  // namespace

const Torch& torch() {
  // A static with an initialiser has a lock, and the import inside it could deadlock with the GIL.
  static const Torch* loaded = nullptr;
  if (!loaded) loaded = load_torch();
  return *loaded;
}

Plain plainness(PyObject* tensor) {
  const Torch& t = torch();
  if (object(Py_TYPE(tensor)) != t.tensor_type || t.keys_at < 0) return Plain::No;
  // The dispatch keys rule out every special kind of tensor at once, also those that torch adds later.
  const auto keys = field_of<uint64_t>(tensor, t.keys_at);
  const bool dense = std::count(t.dense_keys.begin(), t.dense_keys.end(), keys);
  if (!dense && !std::count(t.sparse_keys.begin(), t.sparse_keys.end(), keys)) return Plain::No;
  for (PyObject* name :
       {NAME("requires_grad"), NAME("__dict__"), NAME("_backward_hooks"), NAME("_post_accumulate_grad_hooks")}) {
    if (is_true(attribute(tensor, name))) return Plain::No;
  }
  if (integer(attribute(t.forward_ad, NAME("_current_level"))) >= 0) return Plain::No;  // it may have a tangent
  return dense ? Plain::Dense : Plain::Sparse;
}

bool is_only_user(PyObject* tensor, PyObject* storage) {
  const Torch& t = torch();
  // Each count includes one for the Python object. An array from numpy() adds one to the storage's, and a
  // DLPack export adds one to the storage's or to a tensor's.
  const auto count = [&](PyObject* self) { return field_of<uint32_t>(self, t.count_at); };
  if (t.count_at < 0 || count(tensor) != 1) return false;
  const uint32_t tensors = count(storage) - 1;
  if (tensors != 2) return tensors == 1;
  const Owned base = attribute(tensor, NAME("_base"));
  return base != Py_None && object(Py_TYPE(base.get())) == t.tensor_type && count(base) == 2 &&
         attribute(base, NAME("layout")) == attribute(tensor, NAME("layout")) &&
         call(t.untyped_storage, base) == storage;
}

Owned tensor_over(HoldObject* block, const Form& form) {
  auto* self = new Export{block->hold.address, kDlpackCpu, 0, form.dimensions, form.code, form.bits, 1, nullptr,
                          nullptr, 0, Py_NewRef(object(block)), end_export, form};
  self->sizes = self->form.sizes.data();
  self->strides = self->form.strides.data();
  const Owned capsule(PyCapsule_New(self, "dltensor", nullptr));
  PyObject* tensor = PyObject_CallFunctionObjArgs(torch().from_dlpack, capsule.get(), nullptr);
  return Owned(tensor);  // after a failure torch may or may not have freed the export, so it is left alone
}

}  // namespace torchshare::python
