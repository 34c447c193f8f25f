"""Keeps a sparse Parameter or buffer in shared memory while it is stepped, loaded or changed in place.

Torch's `add_`, `sub_`, `mul_`, `copy_` and `zero_` give a sparse tensor new indices and values, which would
end the sharing. So once such a tensor is watched, their kernels are replaced. For a watched tensor, the new
kernels write the result into the shared values. For any other, they do what torch's do.

The pattern of a watched tensor is fixed, since no other process would see new indices.
"""

import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from .._compat import probes
from .._compat.layouts import SPARSE, buffers, values_of
from .._system import forks
from ..errors import TorchShareError

FEATURE = "sparse steps"

_KEEP_GRADIENT = (
    "Keep the gradient within the pattern: torch.sparse.mm(p, x) does, whereas p @ x gives a dense gradient."
)
_ASSIGN = "To use another pattern in this process alone, replace the tensor with a clone() of it first."
_LOAD_FIRST = "Load the checkpoint before the model is shared, or pass assign=True to stop sharing it."

# Each watched tensor by its id, with the device on which it is shared.
_watched: dict[int, tuple[weakref.ref[Tensor], torch.device]] = {}
_undo: list[Callable[[], object]] = []
_lock = forks.lock()
_register_step_hook: Any = None


def allow() -> None:
    """Finds torch's function for registering a step hook, but does not call it yet.

    `watch` registers the hook and the kernels, so a program that shares no sparse tensor pays nothing.
    """
    global _register_step_hook
    _register_step_hook = sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook


def watch(tensor: Tensor) -> None:
    """Keep a sparse tensor in its memory for as long as that memory is shared."""
    if _register_step_hook is None or not probes.works(FEATURE):
        return
    key = id(tensor)
    _watched[key] = weakref.ref(tensor, functools.partial(_watched.pop, key)), tensor.device
    with _lock:
        if not _undo:
            _undo.extend([_replace_kernels()._destroy, _register_step_hook(_check_step).remove])


def watch_buffers(module: Module, *, if_shared: bool = False) -> None:
    for buffer in vars(module).get("_buffers", {}).values():
        if (
            isinstance(buffer, Tensor)
            and buffer.layout in SPARSE
            and (not if_shared or _is_in_shared(buffer))
        ):
            watch(buffer)


def unwatch_all() -> None:
    with _lock:
        while _undo:
            _undo.pop()()
        _watched.clear()


def _is_in_shared(tensor: Tensor) -> bool:
    return tensor.is_cpu and values_of(tensor).is_shared()


def _is_kept(tensor: Tensor) -> bool:
    entry = _watched.get(id(tensor))
    if entry is None:
        return tensor.layout in SPARSE and _is_in_shared(tensor) and _is_alias(tensor)
    return entry[1] == tensor.device and values_of(tensor).is_shared()


def _is_alias(tensor: Tensor) -> bool:
    """Whether it has the memory of a watched tensor, as `p.data` and `p.detach()` do."""
    watched = (reference() for reference, _ in _watched.copy().values())
    return any(each is not None and _addresses(each) == _addresses(tensor) for each in watched)


def _addresses(tensor: Tensor) -> list[int]:
    return [part.data_ptr() for part in buffers(tensor)]


def exact_addends(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `after - before`, and the rounding error of adding that to `before`.

    Adding the two to `before`, one after the other, gives exactly `after`.
    """
    change = after - before
    return change, after - (before + change)


# A step and a load change many tensors, so these two checks refuse them before anything has changed.


def _check_step(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups if _watched else ():
        for parameter in filter(_is_kept, group["params"]):
            if parameter.grad is not None and not _lies_within(parameter.grad, parameter):
                raise _refusal(_describe(parameter), "step", _KEEP_GRADIENT)
            for value in optimizer.state.get(parameter, {}).values():  # such as the momentum
                if isinstance(value, Tensor) and value.layout in SPARSE and _is_in_shared(value):
                    watch(value)


def check_load(module: Module, state: Mapping[str, Any]) -> None:
    """Raise if loading `state` would change the pattern of one of the module's watched tensors."""
    if not _watched or not isinstance(state, Mapping):
        return
    named = *module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)
    for name, tensor in named:
        source = state.get(name) if _is_kept(tensor) else None
        # Torch itself reports a wrong shape.
        if isinstance(source, Tensor) and source.shape == tensor.shape and not _same_pattern(source, tensor):
            raise _refusal(f"The sparse tensor {name!r}", "load", _LOAD_FIRST)


def _describe(tensor: Tensor) -> str:
    return f"A sparse tensor of shape {tuple(tensor.shape)}"


def _refusal(what: str, action: str, remedy: str) -> TorchShareError:
    return TorchShareError(
        f"{what} cannot stay shared: this {action} would change its sparsity pattern, which is fixed while "
        f"it is shared. {remedy}"
    )


def _positions(tensor: Tensor) -> Tensor:
    """One number for each entry of a sparse tensor, which says where the entry is."""
    indices = tensor.detach().to_sparse_coo()._indices()
    positions = indices.new_zeros(indices.shape[1])
    for along, size in zip(indices, tensor.shape, strict=False):
        positions = positions * size + along
    return positions


def _same_indices(a: Tensor, b: Tensor) -> bool:
    return a.layout == b.layout and all(
        torch.equal(ours.to(theirs), theirs)
        for ours, theirs in zip(buffers(a)[:-1], buffers(b)[:-1], strict=True)
    )


def _lies_within(other: Tensor, tensor: Tensor) -> bool:
    """Whether each entry of `other` has an entry of `tensor` at its position."""
    if other.layout not in SPARSE or other.dense_dim() != tensor.dense_dim():
        return False
    if _same_indices(other, tensor):
        return True
    return bool(torch.isin(_positions(other).to(tensor.device), _positions(tensor)).all())


def _same_pattern(a: Tensor, b: Tensor) -> bool:
    return _lies_within(a, b) and _lies_within(b, a)


def _values_in_order(source: Tensor, pattern: Tensor) -> Tensor:
    """The values of a COO tensor that lies within `pattern`, summed by position, in the pattern's order."""
    known, order = _positions(pattern).sort(stable=True)
    values = source._values()
    slots = order[torch.searchsorted(known, _positions(source))]
    return values.new_zeros(len(known), *values.shape[1:]).index_add_(0, slots, values)


# Torch's kernels cannot be called once they are replaced. These do the same by the operators that they call.


def _torch_add(tensor: Tensor, other: Any, alpha: Any = 1) -> Tensor:
    return torch.add(tensor, other, alpha=alpha, out=tensor)


def _torch_sub(tensor: Tensor, other: Any, alpha: Any = 1) -> Tensor:
    return torch.sub(tensor, other, alpha=alpha, out=tensor)


def _torch_mul(tensor: Tensor, other: Any) -> Tensor:
    if tensor.is_sparse:
        return torch.mul(tensor, other, out=tensor)
    product = tensor * other
    return tensor.zero_().add_(product)


def _torch_copy(tensor: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    source = torch.as_tensor(source)  # It may be a number.
    if not (tensor.is_sparse and source.is_sparse):
        raise RuntimeError(
            "copy_() between dense and sparse Tensors is not implemented! "
            f"Found self type = {tensor.type()} and src type = {source.type()}"
        )
    return torch.ops.aten.copy_sparse_to_sparse_(tensor, source, non_blocking)


def _torch_zero(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        return tensor.sparse_resize_and_clear_(tensor.shape, tensor.sparse_dim(), tensor.dense_dim())
    # No other operator clears a compressed tensor, but torch has the same function for the meta device.
    meta = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCsrMeta)
    return torch.ops.aten.zero_.default.redispatch(meta, tensor)


def _merging(operator: Callable[..., Tensor]) -> Callable[..., None]:
    """Makes `operator` work on a private copy of a COO tensor, and add its change to the shared values.

    Adding the change keeps what other processes have written meanwhile.
    """

    def merge(tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        before = tensor.detach().clone()
        after = operator(before.clone(), *args, **kwargs)
        old, new = before._values(), after._values()
        if not _lies_within(after, before):
            raise _refusal(_describe(tensor), "operation", _ASSIGN)
        if not _same_indices(after, before):
            # A position can have several entries, and the operator may have spread its value over them
            # differently. So the old values are summed by position too.
            summed, new = _values_in_order(before, before), _values_in_order(after, before)
            new = new if torch.equal(summed, old) else new - summed + old
        values = values_of(tensor)
        if values.dtype is torch.bool or not (new - old).isfinite().all():
            values.copy_(new)
        else:
            for addend in exact_addends(old, new):
                values.add_(addend)

    return merge


def _add_compressed(tensor: Tensor, other: Tensor, alpha: Any = 1) -> None:
    if not _lies_within(other, tensor):
        raise _refusal(_describe(tensor), "operation", _ASSIGN)
    _torch_add(tensor, other, alpha)


def _copy_values(tensor: Tensor, source: Any, non_blocking: bool = False) -> None:
    source = torch.as_tensor(source)
    if source.shape != tensor.shape or not source.is_sparse or not _same_pattern(source, tensor):
        raise _refusal(_describe(tensor), "copy", _ASSIGN)
    source = source.detach().to(tensor.device)
    same = _same_indices(source, tensor)
    values_of(tensor).copy_(source._values() if same else _values_in_order(source, tensor))


def _zero_values(tensor: Tensor) -> None:
    values_of(tensor).zero_()


# For each layout and operator: what torch does, and what is done to a watched tensor.
_KERNELS: dict[tuple[str, str], tuple[Callable[..., Tensor], Callable[..., None]]] = {
    ("Sparse", "add_.Tensor"): (_torch_add, _merging(_torch_add)),
    ("Sparse", "sub_.Tensor"): (_torch_sub, _merging(_torch_sub)),
    ("Sparse", "mul_.Tensor"): (_torch_mul, _merging(_torch_mul)),
    ("Sparse", "mul_.Scalar"): (_torch_mul, _merging(_torch_mul)),
    ("Sparse", "copy_"): (_torch_copy, _copy_values),
    ("Sparse", "zero_"): (_torch_zero, _zero_values),
    ("SparseCsr", "add_.Tensor"): (_torch_add, _add_compressed),
    ("SparseCsr", "zero_"): (_torch_zero, _zero_values),
}


def _kernel(usual: Callable[..., Tensor], in_place: Callable[..., None]) -> Callable[..., Tensor]:
    def kernel(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with torch._C.DisableTorchFunction():  # A subclass has seen this call already.
            (in_place if _is_kept(tensor) else usual)(tensor, *args, **kwargs)
        return tensor

    return kernel


def _replace_kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # Torch warns of a kernel that is replaced.
        for (layout, operator), functions in _KERNELS.items():
            for device in "CPU", "CUDA":
                library.impl(operator, _kernel(*functions), layout + device)
    return library
