"""Keeps a sparse Parameter in shared memory while an optimizer steps it.

In-place arithmetic on a COO tensor replaces its indices and values, which would end the sharing. So for the
length of a step the tensor is bound to a private snapshot. Afterwards the snapshot's change is added to the
shared values, and the tensor is bound to those again. If a step raises, the next step does that for it.
Compressed layouts are updated in place, and only need their pattern checked.

The pattern of a shared tensor is fixed, since no other process would see new indices.
"""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from .._compat import probes
from .._compat.layouts import buffers, values_of
from .._compat.torch_names import RemovableHandle
from .._config import options
from ..errors import TorchShareError, TorchShareWarning

FEATURE = "sparse steps"

# This flag is an attribute of the Parameter, so that it travels with the Parameter to other processes.
_MUST_STAY_SHARED = "_torchshare_must_stay_shared"
_NEW_PATTERN = (
    "this step would change its sparsity pattern, which is fixed while it is shared. Keep the gradient "
    "within the pattern: torch.sparse.mm(p, x) does, whereas p @ x gives a dense gradient"
)
_REPLACED = (
    "its values were replaced outside optimizer.step(), as add_(), copy_() and load_state_dict() do to "
    "a sparse tensor. Write to p.detach().values() instead, or share it again"
)


class _Snapshot(NamedTuple):
    values: torch.Tensor
    thread: int
    depth: int  # how many nested step() calls were running when the snapshot was taken


@dataclass
class _Home:
    """The shared memory of a watched tensor."""

    owner: weakref.ref[torch.Tensor]
    values: torch.Tensor
    indices: torch.Tensor | None  # None for a compressed layout
    coalesced: bool
    snapshot: _Snapshot | None = None


_homes: dict[int, _Home] = {}
_hooks: list[RemovableHandle] = []
_registrars: dict[Callable[..., None], Callable[[Any], RemovableHandle]] = {}


def allow() -> None:
    """Finds torch's functions for registering step hooks, but does not call them yet.

    `watch` registers the hooks, so a program that shares no sparse Parameter pays nothing for them.
    """
    module = sys.modules["torch.optim.optimizer"]
    _registrars.update(
        {
            _before_step: module.register_optimizer_step_pre_hook,
            _after_step: module.register_optimizer_step_post_hook,
        }
    )


def watch(parameter: torch.Tensor) -> None:
    """Keep a sparse tensor in the memory that it has now, through every optimizer's steps."""
    if not probes.works(FEATURE):
        return
    key = id(parameter)
    known = _homes.get(key)
    if known and known.snapshot and known.snapshot.thread != threading.get_ident():
        return
    homes, data = _homes, parameter.detach()
    owner = weakref.ref(parameter, lambda _: homes.pop(key, None))
    indices = data._indices() if data.is_sparse else None
    _homes[key] = _Home(owner, values_of(data), indices, data.is_sparse and data.is_coalesced())
    if not _hooks:
        _hooks.extend(register(hook) for hook, register in _registrars.items())


def insist(parameter: torch.Tensor) -> None:
    """Like `watch`, but a step that would end the sharing is an error, not a warning."""
    setattr(parameter, _MUST_STAY_SHARED, True)
    watch(parameter)


def unwatch_all() -> None:
    while _hooks:
        _hooks.pop().remove()
    _homes.clear()


def exact_addends(before: torch.Tensor, after: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `after - before`, and the rounding error of adding that to `before`.

    Adding the two to `before`, one after the other, gives exactly `after`.
    """
    change = after - before
    return change, after - (before + change)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    watched = list(_watched(optimizer))
    if not watched:
        return
    depth = _depth(sys._getframe(1))
    with torch.no_grad():
        _wind_up(watched, depth)
        for tensor, _home in watched:
            if _leaves_pattern(tensor):
                _give_up(tensor, _NEW_PATTERN)
        for tensor, home in watched:
            if home.indices is not None and home.snapshot is None and id(tensor) in _homes:
                home.snapshot = _Snapshot(home.values.clone(), threading.get_ident(), depth)
                _bind(tensor, home, home.snapshot.values.clone())


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if watched := list(_watched(optimizer)):
        with torch.no_grad():
            _wind_up(watched, _depth(sys._getframe(1)))


def _watched(optimizer: Optimizer) -> Iterator[tuple[torch.Tensor, _Home]]:
    """The optimizer's watched parameters, and their shared COO state, such as momentum."""
    if not _homes:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if home := _homes.get(id(parameter)):
                yield parameter, home
                yield from _watched_state(optimizer.state.get(parameter, {}))


def _watched_state(state: dict[str, Any]) -> Iterator[tuple[torch.Tensor, _Home]]:
    for value in state.values():
        if isinstance(value, torch.Tensor) and value.is_sparse:
            if id(value) not in _homes and value.is_cpu and values_of(value).is_shared():
                watch(value)
            if home := _homes.get(id(value)):
                yield value, home


def _depth(step: FrameType) -> int:
    """How many step() calls are running: an optimizer may call its base class's, or wrap another."""
    count = 0
    frame: FrameType | None = step
    while frame is not None:
        count += frame.f_code is step.f_code
        frame = frame.f_back
    return count


def _wind_up(watched: list[tuple[torch.Tensor, _Home]], depth: int) -> None:
    """Merge each tensor's change into its shared values, and bind the tensor to those values again.

    Tensors that an enclosing step() call is still working on are skipped.
    """
    losses = []
    for tensor, home in watched:
        if home.snapshot is None:
            if values_of(tensor).data_ptr() != home.values.data_ptr():
                losses.append((tensor, _REPLACED))
        elif home.snapshot.depth >= depth:
            before, home.snapshot = home.snapshot.values, None
            merged = _merge(tensor.detach(), before, home)
            if merged or _must_stay_shared(tensor):
                _bind(tensor, home, home.values)
            if not merged:
                losses.append((tensor, _NEW_PATTERN))
    for tensor, reason in losses:
        _give_up(tensor, reason)


def _merge(stepped: torch.Tensor, before: torch.Tensor, home: _Home) -> bool:
    """Add a step's change to the shared values, if it lies within their pattern."""
    assert home.indices is not None
    after = stepped._values()
    if not torch.equal(stepped._indices(), home.indices):
        aligned = _align(stepped._indices(), after, home.indices, stepped.shape)
        # A position can have several entries, and the step may have spread its value over them differently.
        # So the values from before the step are summed by position too.
        summed = _align(home.indices, before, home.indices, stepped.shape)
        if aligned is None or summed is None:
            return False
        before, after = summed, aligned
    for addend in exact_addends(before, after):
        home.values.add_(addend)
    return True


def _align(
    indices: torch.Tensor, values: torch.Tensor, pattern: torch.Tensor, shape: torch.Size
) -> torch.Tensor | None:
    """Sum the entries by position, in the order of `pattern`. Return None if a non-zero one is outside it."""
    known, order = _positions(pattern, shape).sort(stable=True)
    positions = _positions(indices, shape)
    inside = torch.isin(positions, known)
    if values[~inside].any():
        return None
    slots = order[torch.searchsorted(known, positions[inside])]
    return values.new_zeros(len(known), *values.shape[1:]).index_add_(0, slots, values[inside])


def _positions(indices: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    positions = indices.new_zeros(indices.shape[1])
    for along, size in zip(indices, shape, strict=False):
        positions = positions * size + along
    return positions


def _leaves_pattern(tensor: torch.Tensor) -> bool:
    """Whether the gradient shows, before the step, that the pattern would change."""
    gradient = tensor.grad
    if gradient is None:
        return False
    if gradient.layout == torch.strided:
        return True
    if tensor.is_sparse or _same_compressed_pattern(tensor.detach(), gradient):
        return False
    pattern, entries = tensor.detach().to_sparse_coo()._indices(), gradient.to_sparse_coo()._indices()
    return not torch.isin(_positions(entries, tensor.shape), _positions(pattern, tensor.shape)).all()


def _same_compressed_pattern(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.layout == b.layout and all(map(torch.equal, buffers(a)[:-1], buffers(b)[:-1]))


def _bind(tensor: torch.Tensor, home: _Home, values: torch.Tensor) -> None:
    assert home.indices is not None
    # A step may also write to the indices in place, so a snapshot gets its own copy of them.
    indices = home.indices if values is home.values else home.indices.clone()
    tensor.data = torch.sparse_coo_tensor(
        indices, values, tensor.shape, is_coalesced=home.coalesced, check_invariants=False
    )


def _must_stay_shared(tensor: torch.Tensor) -> bool:
    return options.strict or getattr(tensor, _MUST_STAY_SHARED, False)


def _give_up(tensor: torch.Tensor, reason: str) -> None:
    text = f"A sparse tensor of shape {tuple(tensor.shape)} cannot stay shared: {reason}."
    if _must_stay_shared(tensor):
        raise TorchShareError(text)
    if _homes.pop(id(tensor), None):
        warnings.warn(f"{text} Other processes no longer see its updates.", TorchShareWarning, stacklevel=2)
