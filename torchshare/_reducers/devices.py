"""Memory on devices other than the CPU.

CUDA has its reducers in cuda.py. Any other device relies on the reducers of its own library.

If a device's library has registered a reducer, the pickler calls that in place of torchshare's. A tensor or
storage that still arrives here is passed to the functions that `torch.multiprocessing.reductions` holds at
that moment, since the library may have replaced those.
"""

import contextlib
import operator
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._compat.layouts import buffers
from .._compat.torch_names import reductions
from .._config import options
from .._pickling.message import Message
from ..errors import TorchShareError
from . import Reduced
from .callables import hooks

_KNOWN = ("cpu", "meta", "cuda")


class _Thread(threading.local):
    tries_exports = False


_thread = _Thread()


@contextlib.contextmanager
def trying_exports() -> Iterator[None]:
    """Within this context, a rehearsal really exports CUDA memory, and then releases it again.

    There is no other way to find out whether torch can export it.
    """
    outer, _thread.tries_exports = _thread.tries_exports, True
    try:
        yield
    finally:
        _thread.tries_exports = outer


def is_known(tensor: Tensor) -> bool:
    return tensor.device.type in _KNOWN


def reduce_plain(tensor: Tensor, message: Message) -> Any:
    """Let torch, or the device's library, reduce an exact Tensor or Parameter.

    Returns None if torchshare has to reduce the tensor itself.
    """
    if message.remote or tensor.is_conj() or tensor.is_neg() or not tensor.is_leaf:
        return None
    if tensor.is_cuda:
        from . import cuda

        return cuda.reduce_as_torch_does(tensor, _extras(tensor), message)
    if is_known(tensor) or _extras(tensor):
        return None
    if not message.dry:
        return reductions.reduce_tensor(tensor)
    # In a rehearsal, try the storages. Torch's `reduce_tensor` leaves them to the reducer for storages, so
    # that reducer decides whether the tensor can go.
    left = buffers(tensor) if _is_stock(reductions.reduce_tensor) else ()
    return list, ([buffer.untyped_storage() for buffer in left],)


def reduce_unknown(tensor: Tensor, message: Message) -> Reduced:
    """Reduce the memory of a tensor on an unknown device to an alias that is nothing but data.

    The pickler comes to the alias next, and `reduce_plain` passes it to the device's library.
    """
    if message.remote:
        raise _refusal(tensor.device, message)
    alias = tensor.detach()
    torch._C._set_conj(alias, False)
    torch._C._set_neg(alias, False)
    return operator.getitem, ([alias], 0)


def reduce_storage(storage: UntypedStorage, message: Message) -> Reduced:
    if message.remote:
        raise _refusal(storage.device, message)
    if storage.device.type == "cuda":
        from . import cuda

        return cuda.reduce_storage(storage, message, try_export=_thread.tries_exports)
    if _is_stock(reductions.reduce_storage):
        raise _refusal(storage.device, message)
    return (object, ()) if message.dry else reductions.reduce_storage(storage)


def _extras(tensor: Tensor) -> list[str]:
    """Names what torchshare would send with the tensor, and torch's reducer would drop."""
    extras = [f"the attribute {name!r}" for name in tensor.__dict__]
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if options.hooks else ()
    sent = (hook for table in tables if table for hook in table.values() if hooks.travels(hook))
    extras += [f"the hook {hooks.name_of(hook)}" for hook in sent]
    if getattr(tensor, "grad_dtype", tensor.dtype) is not tensor.dtype:
        extras.append("its grad_dtype")
    return extras


def _is_stock(reducer: Any) -> bool:
    """Whether `reducer` is torch's function, which knows no other device, or torchshare's wrapper of it."""
    # A wrapper may have copied `__module__` from torch's function, but its globals are its own.
    module = getattr(reducer, "__globals__", {}).get("__name__", "")
    if module.startswith("torchshare."):
        return _is_stock(reducer.__wrapped__)
    return module == reductions.__name__


def _refusal(device: torch.device, message: Message) -> TorchShareError:
    where = "to another host" if message.remote else "between processes"
    return TorchShareError(f"Memory on {device} cannot be shared {where}. Send tensor.cpu() instead.")
