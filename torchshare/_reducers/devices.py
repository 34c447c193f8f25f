"""Memory on devices other than the CPU.

CUDA has its reducers in cuda.py. Any other device relies on the reducers of its own library.

If a device's library has registered a reducer, the pickler calls that in place of torchshare's. A tensor or
storage that still arrives here is passed to the functions that `torch.multiprocessing.reductions` holds at
that moment, since the library may have replaced those.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._compat.torch_names import reductions
from .._config import options
from .._pickling import Reduced
from .._pickling.message import SKIPPED, Message
from .._system import imports
from ..errors import TorchShareError
from . import hooks

_KNOWN = ("cpu", "meta", "cuda")


@functools.cache
def cuda_reducers() -> Any:
    """The module cuda.py. Most programs send no CUDA tensor, so `import torchshare` does not load it."""
    with imports.lock:
        from . import cuda
    return cuda


def is_known(tensor: Tensor) -> bool:
    return tensor.device.type in _KNOWN


def reduce_plain(tensor: Tensor, message: Message) -> Any:
    """Let torch, or the device's library, reduce an exact Tensor or Parameter.

    Returns None if torchshare has to reduce the tensor itself.
    """
    if message.remote or tensor.is_conj() or tensor.is_neg() or not tensor.is_leaf:
        return None
    if tensor.is_cuda:
        return cuda_reducers().reduce_as_torch_does(tensor, _extras(tensor), message)
    if is_known(tensor) or _extras(tensor):
        return None
    if _is_stock(reductions.reduce_tensor):
        return reductions.reduce_tensor(tensor)  # It has no effect, and leaves the storages to their reducer.
    return message.effect(reductions.reduce_tensor, tensor, instead=SKIPPED)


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
        return cuda_reducers().reduce_storage(storage, message)
    if _is_stock(reductions.reduce_storage):
        raise _refusal(storage.device, message)
    return message.effect(reductions.reduce_storage, storage, instead=SKIPPED)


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
