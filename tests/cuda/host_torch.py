"""Makes a CPU build of torch work with CUDA tensors whose memory is the simulated driver's, or the host's.

The tensors and storages are real, on real `cuda` devices, so the product meets no stand-in of its own. An
operator runs its CPU kernel on the same bytes. Torch's CUDA IPC is modelled on its source
(torch/csrc/StorageSharing.cpp and CudaIPCTypes.cpp): this shows that torchshare follows that protocol, and
nothing about the protocol on a GPU.
"""

import ctypes
import functools
import mmap
import os
import struct
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace

import torch

from torchshare._commands.selftest.cuda import raw
from torchshare._compat import storages

POSSIBLE = not torch.backends.cuda.is_built()

_CUDA, _MAIA, _META = 1, 8, 14  # c10::DeviceType
_Key = torch._C.DispatchKey
_DENSE_METADATA_OPS = {"set_", "as_strided", "view", "_reshape_alias", "view_as_real", "view_as_complex"}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
state = SimpleNamespace(started_in=None, libraries=[], exports=[], caches_emptied=0)


def managed_tensor(capsule):
    return _capsule_pointer(capsule, b"dltensor")


def _cuda_bytes(storage, index):
    """A CUDA tensor of bytes that owns a CPU storage."""
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(0, dtype=torch.uint8).set_(storage))
    (ctypes.c_int32 * 2).from_address(managed_tensor(capsule) + 8)[:] = 2, index  # kDLCUDA
    return torch.from_dlpack(capsule)


def _to_cuda(tensor, index):
    storage = _cuda_bytes(tensor.untyped_storage(), index).untyped_storage()
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(0, dtype=tensor.dtype))
    (ctypes.c_int32 * 2).from_address(managed_tensor(capsule) + 8)[:] = 2, index
    return torch.from_dlpack(capsule).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_unknown_device():
    """A tensor on a device for which this torch has no kernels. It does not need `install`."""
    _add_device_guard(_MAIA)
    capsule = torch.utils.dlpack.to_dlpack(torch.zeros(2))
    ctypes.c_int32.from_address(managed_tensor(capsule) + 8).value = 17  # kDLMAIA
    return torch.from_dlpack(capsule)


def _host_storage(storage):
    return torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), len(storage)
    )


def _to_host(value):
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if isinstance(value, torch.Tensor) and value.is_cuda:
        storage = _host_storage(value.untyped_storage())
        return torch.empty(0, dtype=value.dtype).set_(
            storage, value.storage_offset(), value.shape, value.stride()
        )
    return value


def _map(function, value):
    """Torch's own tree_map makes reference cycles in some versions, which would keep the tensors alive."""
    if isinstance(value, list | tuple):
        return type(value)([_map(function, item) for item in value])
    if isinstance(value, dict):
        return {name: _map(function, item) for name, item in value.items()}
    return function(value)


def _run_on_host(op, args, kwargs):
    devices, originals = [], {}

    def there(value):
        if isinstance(value, torch.Tensor | torch.device):
            devices.append(getattr(value, "device", value))
        twin = _to_host(value)
        originals[id(twin)] = value
        return twin

    def back(value):
        if not isinstance(value, torch.Tensor):
            return value
        index = next(device.index or 0 for device in devices if device.type == "cuda")
        return originals[id(value)] if id(value) in originals else _to_cuda(value, index)

    host_args, host_kwargs = _map(there, (args, kwargs))
    return _map(back, op(*host_args, **host_kwargs))


def _as_on_cpu(key, op, *args, **kwargs):
    """For kernels that touch no element, and so do not mind the device."""
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def _dense_kernel(op, *args, **kwargs):
    if op._opname in _DENSE_METADATA_OPS:
        return _as_on_cpu(_Key.CPU, op, *args, **kwargs)
    return _run_on_host(op, args, kwargs)


def _add_kernels():
    fallbacks, aten = state.libraries[:] = (
        torch.library.Library("_", "IMPL"),
        torch.library.Library("aten", "IMPL"),
    )
    fallbacks.fallback(_dense_kernel, "CUDA")
    aten.impl("copy_", _copy, "CUDA")
    for kind in "Sparse", "SparseCsr":
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(f"{kind}CPU"):
            if not name.startswith("aten::"):
                continue
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            aten.impl(op, functools.partial(_as_on_cpu, getattr(_Key, f"{kind}CPU"), op), f"{kind}CUDA")


def _add_device_guard(device_type):
    """Give a type of device the guard of `meta`, which does nothing."""
    c10 = ctypes.CDLL(Path(torch.__file__).parent / "lib" / "libc10.so")
    guards = (ctypes.c_void_p * 15).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[device_type] = guards[device_type] or guards[_META]


def _copy(target, source, non_blocking=False):
    _to_host(target).copy_(_to_host(source))
    return target


def _init():
    if _in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if state.started_in is None:
        raw.call("cuInit", 0)
        state.started_in = os.getpid()


def _in_bad_fork():
    return state.started_in not in (None, os.getpid())


def _synchronize(device=None):
    with raw.context_of(torch.device(device or "cuda").index or 0):
        raw.call("cuCtxSynchronize")


def _physical(index):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return int(visible.split(",")[index]) if visible else index


def _device_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(visible.split(",")) if visible else len(os.environ.get("SIMULATED_GPUS", "ss"))


# Torch's IPC. All storages of a GPU lie in one segment of the allocator, and so have one handle. A storage's
# offset in it is the descriptor of the file that holds its bytes. A counter is another file.

_HANDLE = struct.Struct("ii")  # pid, physical device


def _path(pid, descriptor):
    return f"/proc/{pid}/fd/{descriptor}"


def _share_cuda(storage):
    if vars(storage).get("received"):
        raise RuntimeError("Attempted to send CUDA tensor received from another process")
    if vars(storage).get("foreign"):
        raise RuntimeError("invalid device pointer")
    if "descriptor" not in vars(storage):
        with tempfile.TemporaryFile() as file:
            storage.descriptor = os.dup(file.fileno())
        storage.file = torch.UntypedStorage.from_file(_path("self", storage.descriptor), True, len(storage))
        storage.file.copy_(_host_storage(storage))
        storages.swap(storage, _cuda_bytes(storage.file, storage.device.index).untyped_storage())
    counter = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    counter.write(b"+")
    state.exports.append(SimpleNamespace(counter=counter, memory=storage.file))
    handle = _HANDLE.pack(os.getpid(), _physical(storage.device.index))
    counter_path = _path(os.getpid(), counter.fileno()).encode()
    return storage.device.index, handle, len(storage), storage.descriptor, counter_path, 0, bytes(64), True


def _new_shared_cuda(index, handle, nbytes, descriptor, counter, counter_offset, event, event_recorded):
    pid, physical = _HANDLE.unpack(handle)
    if pid == os.getpid() or physical != _physical(index) or not os.path.exists(_path(pid, descriptor)):
        raise RuntimeError("CUDA error: invalid resource handle")
    with open(_path(pid, descriptor), "r+b") as file:
        memory = mmap.mmap(file.fileno(), nbytes)
    weakref.finalize(memory, _release_counter, counter, counter_offset)
    storage = _cuda_bytes(
        torch.frombuffer(memory, dtype=torch.uint8).untyped_storage(), index
    ).untyped_storage()
    storage.received = True
    return storage


def _release_counter(counter, offset):
    if os.path.exists(counter):
        with Path(counter.decode()).open("ab") as file:
            file.write(b"-")


def counters():
    """The counter of each send that this process has made through torch's IPC."""
    return [2 - os.fstat(export.counter.fileno()).st_size for export in state.exports]


def _has_standard_deleter(address):
    """Exporting a storage replaces its deleter, and one that was received never had the allocator's."""
    return not vars(torch.UntypedStorage._new_with_weak_ptr(address)).keys() & {
        "descriptor",
        "received",
        "foreign",
    }


def _pin_memory(tensor, device=None):
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def _add_pinning():
    torch.Tensor.pin_memory = _pin_memory
    torch.Tensor.is_pinned = lambda tensor: "pinned" in vars(tensor.untyped_storage())
    torch.cuda.set_device = torch.accelerator.set_device_index = lambda index: None
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_device_index = lambda: 0


def _count(name):
    setattr(state, name, getattr(state, name) + 1)


def install():
    """For good: call it in a process of its own."""
    _add_device_guard(_CUDA)
    _add_kernels()
    _add_pinning()
    torch.autograd.set_multithreading_enabled(False)
    torch.version.cuda = "13.0"
    vars(torch.cuda).update(
        _lazy_init=_init,
        init=_init,
        is_available=lambda: True,
        is_initialized=lambda: state.started_in == os.getpid(),
        _is_in_bad_fork=_in_bad_fork,
        current_device=lambda: 0,
        device_count=_device_count,
        get_device_properties=lambda index: SimpleNamespace(uuid=f"uuid-{_physical(index)}"),
        synchronize=_synchronize,
        empty_cache=lambda: _count("caches_emptied"),
    )
    torch._C._has_Standard_Deleter = _has_standard_deleter
    torch.UntypedStorage._share_cuda_ = _share_cuda
    torch.UntypedStorage._new_shared_cuda = staticmethod(_new_shared_cuda)
    torch.UntypedStorage._release_ipc_counter_cuda = staticmethod(_release_counter)
