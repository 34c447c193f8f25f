"""Makes a CPU build of torch work with CUDA tensors whose memory is the simulated driver's, or the host's.

The tensors and storages are real, on real `cuda` devices, so the product meets no stand-in of its own. An
operator runs its CPU kernel on the same bytes. Torch's CUDA IPC is modelled on its source
(torch/csrc/StorageSharing.cpp and CudaIPCTypes.cpp): this shows that torchshare follows that protocol, and
nothing about the protocol on a GPU.
"""

import ctypes
import functools
import os
import struct
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_flatten, tree_map

from torchshare._commands.selftest.cuda import raw
from torchshare._compat import storages

POSSIBLE = not torch.backends.cuda.is_built()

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


def _run_on_host(op, args, kwargs):
    given, spec = tree_flatten((args, kwargs))
    devices = [
        getattr(value, "device", value) for value in given if isinstance(value, torch.Tensor | torch.device)
    ]
    index = next(device.index or 0 for device in devices if device.type == "cuda")
    on_host = [_to_host(value) for value in given]
    originals = {id(twin): value for twin, value in zip(on_host, given, strict=True)}

    def back(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)] if id(value) in originals else _to_cuda(value, index)

    args, kwargs = spec.unflatten(on_host)
    return tree_map(back, op(*args, **kwargs))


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


def _add_device_guard():
    """Give `cuda` the guard of `meta`, which does nothing."""
    c10 = ctypes.CDLL(Path(torch.__file__).parent / "lib" / "libc10.so")
    guards = (ctypes.c_void_p * 15).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[1] or guards[14]  # c10::DeviceType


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
        storage.descriptor = os.memfd_create("torch-ipc")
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
    file = torch.UntypedStorage.from_file(_path(pid, descriptor), True, nbytes)
    storage = _cuda_bytes(file, index).untyped_storage()
    storage.received = True
    weakref.finalize(storage, _release_counter, counter, counter_offset)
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


def _count(name):
    setattr(state, name, getattr(state, name) + 1)


def install():
    """For good: call it in a process of its own."""
    _add_device_guard()
    _add_kernels()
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
