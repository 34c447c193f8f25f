"""Patches for Tensor and Module, which share sparse and wrapper tensors, and keep them shared."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._compat.layouts import SPARSE, buffers
from .._compat.torch_names import has_torch_function_unary
from .._heap import storages
from .._reducers import storage, wrapper
from .._sparse import steps as sparse_step
from .installation import Action, Feature, Patch, Undo

Method = Callable[..., Any]


def _parts(tensor: Tensor) -> Sequence[Tensor]:
    """The tensors that hold this one's data, if it has no storage of its own."""
    # If the tensor overrides `__torch_function__`, torch's method calls that override first. The override
    # then calls the patched method again with overrides disabled, and that call finds the parts.
    if has_torch_function_unary(tensor):
        return ()
    if wrapper.is_wrapper(tensor):
        return wrapper.inner_tensors(tensor)
    return buffers(tensor) if tensor.layout in SPARSE else ()


def share_memory(stock: Method) -> Method:
    def share_memory_(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        parts = _parts(self)
        if not parts:
            plain = type(self) in (Tensor, Parameter) and self.is_cpu and self.layout is torch.strided
            if plain and not storage.goes_elsewhere():
                # Passing the tensor lets `move_in` see whether an array points into the old memory. If none
                # does, the old memory is freed at once.
                storages.move_in(self.untyped_storage(), self)
            return stock(self, *args, **kwargs)
        for part in parts:
            part.share_memory_(*args, **kwargs)
        if self.layout in SPARSE:
            sparse_step.watch(self)
        return self

    return share_memory_


def is_shared(stock: Method) -> Method:
    def is_shared(self: Tensor, *args: Any, **kwargs: Any) -> bool:
        parts = _parts(self)
        return all(part.is_shared() for part in parts) if parts else stock(self, *args, **kwargs)

    return is_shared


def share_module(stock: Method) -> Method:
    def share_memory(self: Module, *args: Any, **kwargs: Any) -> Module:
        matrix = getattr(sys.modules.get("torch_sparse"), "SparseTensor", None)
        if matrix is not None:
            for module in self.modules():
                _share_matrices(vars(module), matrix, set())
        return stock(self, *args, **kwargs)

    return share_memory


def _share_matrices(value: Any, matrix: type[Any], seen: set[int]) -> None:
    if isinstance(value, matrix):
        value.share_memory_()
    elif isinstance(value, list | tuple | dict) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            _share_matrices(item, matrix, seen)


def load_state(stock: Method) -> Method:
    def load_state_dict(self: Module, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if not assign:
            sparse_step.check_load(self, state_dict)
        return stock(self, state_dict, strict, assign)

    return load_state_dict


def watch_arrived_buffers(stock: Method) -> Method:
    def __setstate__(self: Module, state: Any) -> None:
        stock(self, state)
        sparse_step.watch_buffers(self, if_shared=True)

    return __setstate__


def _resize_by_method() -> Undo:
    """Make the operator `resize_storage_bytes_` call the patched `UntypedStorage.resize_`.

    Compiled code frees a storage with this operator, and torch's kernel for it refuses a storage in the heap.
    """

    def resize_storage_bytes_(tensor: Tensor, size: int) -> None:
        tensor.untyped_storage().resize_(size)

    library = torch.library.Library("inductor", "IMPL")
    library.impl(torch.ops.inductor.resize_storage_bytes_.default, resize_storage_bytes_, "CPU")
    return library._destroy


# This feature stays after uninstall() if this process holds a block.
RESIZING = Feature(
    "resizing in compiled code",
    [Action("registering a CPU kernel for inductor::resize_storage_bytes_", _resize_by_method)],
    requires=["heap"],
)

FEATURES = [
    RESIZING,
    Feature(
        sparse_step.FEATURE,
        [
            # The hook and the kernels stay after uninstall() if this process holds a block.
            Action("a step hook and in-place kernels, once a sparse tensor is shared", sparse_step.allow),
            Patch("torch.nn", "Module.load_state_dict", load_state),
            Patch("torch.nn", "Module.__setstate__", watch_arrived_buffers),
        ],
    ),
    Feature(
        "sharing tensors",
        [
            Patch("torch", "Tensor.share_memory_", share_memory),
            Patch("torch", "Tensor.is_shared", is_shared),
            Patch("torch.nn", "Module.share_memory", share_module),
        ],
    ),
]
