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
  return new Torch{get("Tensor"), get("forward_ad"), get("from_dlpack"), get("swap"), get("revive"),
                   get("untyped_storage"), get("data_ptr"), get("nbytes"), get("shared_by_torch"), get("resizable"),
                   get("DLPACK_TYPES"), get("SPARSE_LAYOUTS"), integer(get("COUNT_AT")),
                   numbers_in(get("OFFSETS")), numbers_in(get("DENSE_KEYS")), numbers_in(get("SPARSE_KEYS"))};
}

// The fields of Offsets in _compat/tensors.py.
enum Offset { kTensor, kStorage, kData, kKeys, kAutograd, kDimensions, kOffset };

template <class T>
T field(const void* start, uint64_t offset) {
  return __atomic_load_n(reinterpret_cast<const T*>(static_cast<const char*>(start) + offset), __ATOMIC_RELAXED);
}

// The C++ object behind a tensor or a storage.
const void* behind(PyObject* self, Offset kind) {
  const std::vector<uint64_t>& offsets = torch().offsets;
  if (offsets.empty()) return reinterpret_cast<void*>(integer(attribute(self, NAME("_cdata"))));
  return field<const void*>(self, offsets[kind]);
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

// Torch calls these two on any thread, with or without the GIL.
void drop_block(void* block) {
  if (!Py_IsInitialized()) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  Py_DECREF(static_cast<PyObject*>(block));
  PyGILState_Release(state);
}

void end_export(Export* self) {
  drop_block(self->block);
  delete self;
}

// The first fields of a c10::StorageImpl after its reference counts.
struct StorageStart {
  void* data;
  void (*deleter)(void*);
  void* context;  // the deleter's argument
  int8_t device_type, device_index;
  int64_t length;
  std::array<uint8_t, 4> flags;  // whether its length is symbolic, it is resizable, was received, or checks each access
};

constexpr std::array<uint8_t, 4> kResizable{0, 1, 0, 0}, kFixed{0, 0, 0, 0};
void (*ordinary_deleter)(void*) = nullptr;  // null unless the layout above was confirmed

StorageStart& start_of(PyObject* storage) {
  auto* start = static_cast<const char*>(behind(storage, kStorage)) + torch().offsets[kData];
  return *reinterpret_cast<StorageStart*>(const_cast<char*>(start));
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
  if (object(Py_TYPE(tensor)) != t.tensor_type || t.offsets.empty()) return Plain::No;
  // The dispatch keys rule out every special kind of tensor at once, also those that torch adds later.
  const auto keys = field<uint64_t>(behind(tensor, kTensor), t.offsets[kKeys]);
  const bool dense = std::count(t.dense_keys.begin(), t.dense_keys.end(), keys);
  if (!dense && !std::count(t.sparse_keys.begin(), t.sparse_keys.end(), keys)) return Plain::No;
  if (is_true(Owned(PyObject_GenericGetDict(tensor, nullptr)))) return Plain::No;
  if (field<const void*>(behind(tensor, kTensor), t.offsets[kAutograd])) {
    for (PyObject* name : {NAME("requires_grad"), NAME("_backward_hooks"), NAME("_post_accumulate_grad_hooks")}) {
      if (is_true(attribute(tensor, name))) return Plain::No;
    }
    if (integer(attribute(t.forward_ad, NAME("_current_level"))) >= 0) return Plain::No;  // It may have a tangent.
  }
  return dense ? Plain::Dense : Plain::Sparse;
}

bool is_only_user(PyObject* tensor, PyObject* storage) {
  const Torch& t = torch();
  // Each count includes one for the Python object. An array from numpy() adds one to the storage's, and a
  // DLPack export adds one to the storage's or to a tensor's.
  const auto count = [&](PyObject* self, Offset kind) { return field<uint32_t>(behind(self, kind), t.count_at); };
  if (t.count_at < 0 || count(tensor, kTensor) != 1) return false;
  if (count(storage, kStorage) != 3) return count(storage, kStorage) == 2;
  const Owned base = attribute(tensor, NAME("_base"));
  const bool is_base = base != Py_None && object(Py_TYPE(base.get())) == t.tensor_type &&
                       attribute(base, NAME("layout")) == attribute(tensor, NAME("layout")) &&
                       call(t.untyped_storage, base) == storage;
  // Those calls may have run Python, so the counts come after them.
  return is_base && count(base, kTensor) == 2 && count(tensor, kTensor) == 1 && count(storage, kStorage) == 3;
}

bool read_form(PyObject* tensor, Form& form) {
  const Torch& t = torch();
  PyObject* type = PyDict_GetItem(t.dlpack_types, attribute(tensor, NAME("dtype")));
  const auto number = [&](Offset kind, int place) {
    return field<int64_t>(behind(tensor, kTensor), t.offsets[kind] + place * sizeof(int64_t));
  };
  form.dimensions = number(kDimensions, 0);
  if (!type || form.dimensions > Form::kMostDimensions) return false;
  form.code = integer(PyTuple_GetItem(type, 0));
  form.bits = integer(PyTuple_GetItem(type, 1));
  form.offset = number(kOffset, 0);
  for (int at = 0; at < form.dimensions; ++at) {
    form.sizes[at] = number(kDimensions, 1 + at);
    form.strides[at] = number(kDimensions, 1 + Form::kMostDimensions + at);
    if (form.strides[at] < 0) return false;
  }
  return true;
}

char* address_now(PyObject* storage) {
  const Torch& t = torch();
  if (t.offsets.empty()) return reinterpret_cast<char*>(integer(call(t.data_ptr, storage)));
  return field<char*>(behind(storage, kStorage), t.offsets[kData]);
}

bool learn_ordinary(PyObject* ordinary, PyObject* fixed) {
  const auto is_as_expected = [](PyObject* storage, const std::array<uint8_t, 4>& flags) {
    const StorageStart& start = start_of(storage);
    return start.device_type == 0 && start.length == integer(call(torch().nbytes, storage)) && start.flags == flags;
  };
  const bool known = !torch().offsets.empty() && is_as_expected(ordinary, kResizable) && is_as_expected(fixed, kFixed) &&
                     start_of(ordinary).context == start_of(ordinary).data;
  ordinary_deleter = known ? start_of(ordinary).deleter : nullptr;
  return known;
}

uint64_t ordinary_length(PyObject* storage) {
  if (!ordinary_deleter) return 0;
  const StorageStart& start = start_of(storage);
  const bool owns = start.deleter == ordinary_deleter && start.data && start.context == start.data;
  return owns && start.device_type == 0 && start.flags == kResizable ? start.length : 0;
}

void point_to(PyObject* storage, HoldObject* block) noexcept {
  StorageStart& start = start_of(storage);
  start.data = block->hold.address;
  start.deleter = drop_block;
  start.context = Py_NewRef(object(block));
  start.flags = kFixed;
}

void free_ordinary(void* address) noexcept { ordinary_deleter(address); }

Owned tensor_over(HoldObject* block, const Form& form) {
  auto* self = new Export{block->hold.address, kDlpackCpu, 0, int32_t(form.dimensions), uint8_t(form.code),
                          uint8_t(form.bits), 1, nullptr, nullptr, 0, Py_NewRef(object(block)), end_export, form};
  self->sizes = self->form.sizes.data();
  self->strides = self->form.strides.data();
  const Owned capsule(PyCapsule_New(self, "dltensor", nullptr));
  PyObject* tensor = PyObject_CallFunctionObjArgs(torch().from_dlpack, capsule.get(), nullptr);
  return Owned(tensor);  // after a failure torch may or may not have freed the export, so it is left alone
}

}  // namespace torchshare::python
