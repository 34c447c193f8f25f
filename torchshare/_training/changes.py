"""What a process has replaced instead of updating it in place, and so has changed in its own memory only.

There is one rule. What one worker has replaced comes back to the parent when it ends: a buffer, an
optimizer's state, or the state of a scheduler that it has stepped. If two workers replace the same thing,
neither has seen the other's changes, so the second to claim it raises. A replaced parameter always raises. A
worker looks for these after its first optimizer step, then ever more seldom, and when it ends.
"""

import mmap
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._compat.torch_names import DisableTorchFunctionSubclass
from .._system import interrupts
from .._system.shared_memory import SharedValue
from ..errors import TorchShareError
from . import optimizers
from .foreign_optimizers import SharedState, State, copy_into, fingerprint, fits
from .reach import Reach, path_to
from .schedule import Settings
from .sharing import contents_of, parts_of

Slot = tuple[int, str]  # a position in Watched.modules, and the name of a buffer there

_IN_PLACE = (
    "Update parameters in place (p.sub_(x) or p.copy_(x), not p.data = x), and move, convert or extend the "
    "model before hogwild()."
)
_SPARSE_IN_PLACE = "Step a sparse parameter with an optimizer, or write to p.detach().values()."
_BUFFER_IN_PLACE = (
    "Give it its final shape and dtype before hogwild(), and update it in place: self.mean.copy_(x), not "
    "self.mean = x."
)
_STATE_AHEAD = (
    "Make the optimizer inside the training function, which is then that worker's own. If the state is that "
    "of a frozen parameter, unfreeze it before hogwild()."
)
_SHARE_BORROWED = (
    "Its memory belongs to an array or a file, and is too large for hogwild() to copy unasked. Call "
    "torchshare.share() on it first."
)
_MAPPED_BY_ONE_PROCESS, _OF_A_FILE, _SWAPPED = 1 << 56, 1 << 61, 1 << 62  # bits in /proc/self/pagemap


class Watched(NamedTuple):
    """What the job reaches. In a worker that is not forked, None stands for what pickling has left out."""

    modules: list[Any]
    tensors: list[Any]
    optimizers: list[Any]
    states: list[Any]  # the SharedState of each optimizer
    schedulers: list[Any]
    generators: list[Any]
    borrowed: list[Any]  # the tensors that are not shared, and must not be written to

    @classmethod
    def of(cls, reach: Reach, states: dict[Optimizer, SharedState], borrowed: list[Tensor]) -> "Watched":
        found = list(dict.fromkeys([*states, *reach.of_kind(Optimizer)]))
        return cls(
            [each for each in reach.of_kind(nn.Module) if "_buffers" in vars(each)],  # not a mere wrapper
            reach.of_kind(Tensor),
            found,
            [states.get(optimizer) for optimizer in found],
            reach.of_kind(LRScheduler),
            [each for each in reach.of_kind(torch.Generator) if each is not torch.default_generator],
            borrowed,
        )


class Changes(NamedTuple):
    """What comes back from one worker. Each object is given by its position in `Watched`."""

    buffers: dict[Slot, Tensor | None]  # those that do not fit the shared ones
    state: dict[int, Any]
    stepped: list[int]  # the optimizers that have taken a step, which torch's schedulers check
    schedulers: dict[int, Any]
    generators: dict[int, Tensor]
    # For each borrowed tensor, the pages that may have been written, and their checksum.
    pages: dict[int, tuple[list[int], int]]


def _present(objects: list[Any]) -> Iterator[tuple[int, Any]]:
    return ((index, obj) for index, obj in enumerate(objects) if obj is not None)


def _address(tensor: Tensor) -> int:
    with DisableTorchFunctionSubclass():
        return parts[-1].untyped_storage().data_ptr() if (parts := parts_of(tensor)) else 0


def _is_empty(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested and tensor.numel() == 0


def _view(tensor: Tensor | None) -> Any:
    """What tells two tensors apart, unless they are the same view of the same memory."""
    if tensor is None or not (parts := parts_of(tensor)):
        return tensor is None
    values = parts[-1]
    return _address(values) if values.is_nested else (values.data_ptr(), values.shape, values.stride())


def _is_conversion(tensor: Tensor, shared: Tensor | None) -> bool:
    """Whether `tensor` has the shared values, in whatever dtype and on whatever device."""
    if shared is None or (tensor.shape, tensor.layout) != (shared.shape, shared.layout):
        return False
    pairs = zip(parts_of(tensor), parts_of(shared), strict=False)
    return all(torch.equal(own, theirs.to(own)) for own, theirs in pairs)


class _Buffers:
    """The buffers that some modules have at one moment."""

    def __init__(self, modules: Iterable[tuple[int, nn.Module]]) -> None:
        self.modules = dict(modules)
        self.shared = {slot: buffer.detach() for slot, buffer in self._now() if parts_of(buffer)}
        self._views = {slot: _view(buffer) for slot, buffer in self._now()}

    def _now(self) -> Iterator[tuple[Slot, Tensor]]:
        for index, module in self.modules.items():
            yield from (((index, name), each) for name, each in module._buffers.items() if each is not None)

    def rebound(self) -> dict[Slot, Tensor | None]:
        now = dict(self._now())
        slots = dict.fromkeys([*self._views, *now])
        return {slot: now.get(slot) for slot in slots if _view(now.get(slot)) != self._views.get(slot)}

    def publish(self, rebound: dict[Slot, Tensor | None]) -> dict[Slot, Tensor | None]:
        """Copy the values that fit to the shared buffers, and return the others."""
        # All are read before any is written, since one may have been rebound to another's memory.
        values = {slot: None if each is None else each.detach().clone() for slot, each in rebound.items()}
        return {
            slot: each
            for slot, each in values.items()
            if not (slot in self.shared and copy_into(self.shared[slot], each))
        }

    def path(self, slot: Slot, roots: Mapping[str, Any]) -> str:
        return f"{path_to(self.modules[slot[0]], roots)}.{slot[1]}"


def _modules_in(model: Any) -> set[int]:
    return {id(part) for module in contents_of(model, "model").modules for part in module.modules()}


class WorkerSide:
    """Notes how things stand before the training function runs, and compares later."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        watched: Watched,
        followed: list[Any],
        rank: int,
        claims: SharedValue | None,
        unsent: list[Tensor],
    ) -> None:
        """`followed` are the schedulers that hogwild() steps. `claims` is None if there is no other worker.

        `unsent` are tensors that this worker has made for itself, in place of ones that were not sent.
        """
        self._roots, self._watched, self._rank, self._claims = roots, watched, rank, claims
        self._claimed: set[Any] = set()
        self._steps = 0
        self._model_parts = _modules_in(roots["model"])
        self._buffers = _Buffers(_present(watched.modules))
        buffers = {
            id(each) for module in self._buffers.modules.values() for _, each in module._buffers.items()
        }
        tensors = [*watched.tensors, *contents_of(roots["model"], "model").tensors.values()]
        # The data is kept, so that no private tensor can later get the address of a shared one.
        self._data = {id(each): each.detach() for _, each in _present(tensors) if parts_of(each)}
        self._shared = {0, *map(_address, self._data.values())}
        self._tensors = [
            each for each in watched.tensors if id(each) in self._data and id(each) not in buffers
        ]
        self._empty = [
            each for _, each in _present(watched.tensors) if id(each) not in buffers and _is_empty(each)
        ]
        self._groups = {each: len(each.param_groups) for _, each in _present(watched.optimizers)}
        self._parameters = [
            (module, name, each)
            for module in self._buffers.modules.values()
            for name, each in module._parameters.items()
        ]
        self._versions = [(each, each._version) for each in watched.borrowed if not each.is_inference()]
        self._unsent = [(each, each._version) for each in unsent if not each.is_inference()]
        self._state = {index: self._fingerprint_state(index) for index, _ in _present(watched.optimizers)}
        self._epochs = {
            index: getattr(each, "last_epoch", None)
            for index, each in _present(watched.schedulers)
            if not any(each is part for part in followed)
        }
        self._generators = {index: each.get_state() for index, each in _present(watched.generators)}

    def after_step(self, *_: object) -> None:
        """A hook for the steps of all optimizers."""
        if torch.compiler.is_compiling():
            return
        self._steps += 1
        if self._steps.bit_count() == 1:
            self._check()

    def require_shared(self, model: Any, name: str) -> None:
        parameters = contents_of(model, name).parameters
        if private := {path: each for path, each in parameters.items() if _address(each) not in self._shared}:
            self._refuse_private(private)

    def publish_buffers(self) -> dict[Slot, Tensor | None]:
        rebound = self._rebound_buffers()
        self._claim_buffers(rebound)
        return self._buffers.publish(rebound)

    def finish(self, across_hosts: bool) -> Changes:
        self._check()
        self._check_other_tensors()
        watched = self._watched
        buffers = self.publish_buffers()
        for slot in buffers if across_hosts else ():
            if id(watched.modules[slot[0]]) in self._model_parts:
                raise TorchShareError(
                    f"{self._buffers.path(slot, self._roots)} has got another shape or dtype, so the hosts "
                    f"cannot average it. {_BUFFER_IN_PLACE}"
                )
        return Changes(
            buffers,
            self._private_state(),
            [index for index, each in _present(watched.optimizers) if getattr(each, "_opt_called", False)],
            {index: _settings_of(watched.schedulers[index]).read() for index in self._stepped_schedulers()},
            {
                index: state
                for index, before in self._generators.items()
                if not torch.equal(state := watched.generators[index].get_state(), before)
            },
            {index: _own_pages(each) for index, each in enumerate(watched.borrowed)},
        )

    def _check(self) -> None:
        self.require_shared(self._roots["model"], "model")
        for tensor, version in self._versions:
            if tensor._version != version:
                raise TorchShareError(
                    f"This worker has written to its own copy of {path_to(tensor, self._roots)}. "
                    f"{_SHARE_BORROWED}"
                )
        for optimizer, count in self._groups.items():
            if len(optimizer.param_groups) > count:
                raise TorchShareError(
                    f"This worker has added a parameter group to {path_to(optimizer, self._roots)}, which no "
                    "other process sees. Add it before hogwild(), or make an optimizer inside the training "
                    "function."
                )
        self._claim_buffers(self._rebound_buffers())
        for index, values in self._private_state().items():
            if (other := self._claim(("state", index))) is not None:
                optimizer = self._watched.optimizers[index]
                raise TorchShareError(
                    f"This worker and worker {other} have each made state of their own for "
                    f"{type(optimizer).__name__} ({', '.join(sorted({str(key[1]) for key in values}))}), so "
                    "it is not shared. " + (optimizers.why_unfit(optimizer) or _STATE_AHEAD)
                )
        for index in self._stepped_schedulers():
            if (other := self._claim(("scheduler", index))) is not None:
                scheduler = self._watched.schedulers[index]
                raise TorchShareError(
                    f"This worker and worker {other} have each stepped a copy of "
                    f"{path_to(scheduler, self._roots)} ({type(scheduler).__name__}), so it counts the steps "
                    "of neither. Pass it as scheduler= and do not step it, step it in a monitor, or make a "
                    "scheduler inside the training function."
                )

    def _check_other_tensors(self) -> None:
        """Raise if a tensor outside the model has been replaced, unless it was only moved or converted."""
        for tensor, before in self._unsent:
            if tensor._version != before:
                raise TorchShareError(
                    f"This worker has written to its own copy of {path_to(tensor, self._roots)}, since what "
                    "holds that tensor does not pickle it, and the worker was not forked. Pass the tensor in "
                    "args."
                )
        for tensor in filter(parts_of, self._empty):
            raise TorchShareError(
                f"This worker has given memory to {path_to(tensor, self._roots)}, which was empty, so no "
                "other process sees its values. Give it its size before hogwild(), or make it inside the "
                "training function."
            )
        now = [(each, each) for each in self._tensors]
        now += [
            (module._parameters[name], each)
            for module, name, each in self._parameters
            if name in module._parameters
        ]
        for tensor, before in now:
            if tensor is None or id(before) not in self._data or _address(tensor) in self._shared:
                continue
            if not _is_conversion(tensor, self._data[id(before)]):
                self._refuse_private({path_to(tensor, self._roots): tensor})

    def _refuse_private(self, private: dict[str, Tensor]) -> None:
        sparse = all(tensor.layout != torch.strided for tensor in private.values())
        raise TorchShareError(
            f"This worker has a private copy of {', '.join(private)}, so no other process sees what it "
            "learns. " + (_SPARSE_IN_PLACE if sparse else _IN_PLACE)
        )

    def _claim(self, what: Any) -> int | None:
        """Returns the rank of the worker that has claimed `what` before, if there is one."""
        if self._claims is None or what in self._claimed:
            return None
        claims, owners = self._claims, {}

        def claim() -> None:
            owners.update({what: self._rank} | (claims.read() or {}))
            claims.write(owners)

        claims.locked(claim)
        if owners[what] != self._rank:
            return owners[what]
        self._claimed.add(what)
        return None

    def _claim_buffers(self, rebound: Iterable[Slot]) -> None:
        for slot in rebound:
            if (other := self._claim(slot)) is not None:
                raise TorchShareError(
                    f"This worker and worker {other} have each assigned to "
                    f"{self._buffers.path(slot, self._roots)}, so neither sees the other's value. "
                    f"{_BUFFER_IN_PLACE} If each worker is to have its own, register it with "
                    "persistent=False."
                )

    def _rebound_buffers(self) -> dict[Slot, Tensor | None]:
        found = {}
        for slot, value in self._buffers.rebound().items():
            module, shared = self._buffers.modules[slot[0]], self._buffers.shared.get(slot)
            # A buffer that is not persistent is no part of the model's state, but a cache or scratch space.
            is_own = self._claims is not None and slot[1] in getattr(
                module, "_non_persistent_buffers_set", ()
            )
            may_be_same = value is not None and (id(module) not in self._model_parts or fits(shared, value))
            if not is_own and not (may_be_same and _is_conversion(value, shared)):  # type: ignore[arg-type]
                found[slot] = value
        return found

    def _state_outside(self, index: int) -> dict[Any, Any]:
        optimizer = self._watched.optimizers[index]
        return (self._watched.states[index] or State(optimizer)).outside(optimizer)

    def _fingerprint_state(self, index: int) -> dict[Any, Any]:
        return {key: fingerprint(value) for key, value in self._state_outside(index).items()}

    def _private_state(self) -> dict[int, dict[Any, Any]]:
        changed = {
            index: {k: v for k, v in self._state_outside(index).items() if fingerprint(v) != before.get(k)}
            for index, before in self._state.items()
        }
        return {index: values for index, values in changed.items() if values}

    def _stepped_schedulers(self) -> list[int]:
        schedulers = self._watched.schedulers
        return [i for i, epoch in self._epochs.items() if getattr(schedulers[i], "last_epoch", None) != epoch]


def _settings_of(scheduler: Any) -> Settings:
    return Settings(scheduler.optimizer, [scheduler])


def _own_pages(tensor: Tensor) -> tuple[list[int], int]:
    """The pages of a tensor's memory that this forked process no longer has in common with its parent.

    Torch does not count a write through `tensor.data`, and reading a whole mapped file would take too long.
    """
    storage = parts_of(tensor)[-1].untyped_storage()
    first, last = (
        at // mmap.PAGESIZE for at in (storage.data_ptr(), storage.data_ptr() + storage.nbytes() - 1)
    )
    pages = []
    with interrupts.suppress(OSError), open("/proc/self/pagemap", "rb") as file:
        file.seek(8 * first)
        flags = numpy.frombuffer(file.read(8 * (last + 1 - first)), numpy.uint64)
        is_own = (flags & numpy.uint64(_MAPPED_BY_ONE_PROCESS | _SWAPPED) != 0) & (
            flags & numpy.uint64(_OF_A_FILE) == 0
        )
        pages = numpy.flatnonzero(is_own).tolist()
    return pages, _checksum_of_pages(tensor, pages)


def _checksum_of_pages(tensor: Tensor, pages: list[int]) -> int:
    storage = parts_of(tensor)[-1].untyped_storage()
    data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data
    total, start = 0, -(storage.data_ptr() % mmap.PAGESIZE)
    for page in pages:
        at = start + page * mmap.PAGESIZE
        total = zlib.crc32(data[max(at, 0) : at + mmap.PAGESIZE], total)
    return total


class ParentSide:
    """Shares what the monitor has replaced, and takes over what the workers have."""

    def __init__(self, roots: Mapping[str, Any], watched: Watched) -> None:
        self._roots, self._watched = roots, watched
        self._contents = contents_of(roots["model"], "model")
        self._addresses = {path: _address(each) for path, each in self._contents.parameters.items()}
        parts = _modules_in(roots["model"])
        self._buffers = _Buffers(
            (at, module) for at, module in enumerate(watched.modules) if id(module) in parts
        )
        self._versions = [(each, each._version) for each in watched.borrowed if not each.is_inference()]
        self._states = [pair for pair in zip(watched.optimizers, watched.states, strict=True) if pair[1]]

    def load_state(self) -> None:
        for optimizer, state in self._states:
            state.load(optimizer)

    def share_replaced(self) -> None:
        """Copy the buffers and optimizer state that the monitor has replaced to the shared ones, or raise."""
        parameters = contents_of(self._roots["model"], "model").parameters
        lost = [path for path, each in parameters.items() if _address(each) != self._addresses.get(path)]
        for optimizer, state in self._states:
            lost += [
                f"{type(optimizer).__name__}'s {name}" for name in optimizers.store_replaced(optimizer, state)
            ]
        rebound = self._buffers.rebound()
        for slot in rebound.keys() - (unfit := self._buffers.publish(rebound)):
            self._buffers.modules[slot[0]]._buffers[slot[1]] = self._buffers.shared[slot].detach()
        lost += [self._buffers.path(slot, self._roots) for slot in unfit if not self._is_cache(slot)]
        if lost:
            raise TorchShareError(
                f"The monitor has replaced {', '.join(lost)}, so it is no longer what the workers train. "
                "Change tensors in place, and move or convert only a copy of the model."
            )
        for tensor, version in self._versions:
            if tensor._version != version:
                path = path_to(tensor, self._roots)
                raise TorchShareError(
                    f"The workers do not see what the monitor wrote to {path}. {_SHARE_BORROWED}"
                )
        self._contents.wait_for_gpus()

    def _is_cache(self, slot: Slot) -> bool:
        return slot[1] in getattr(self._buffers.modules[slot[0]], "_non_persistent_buffers_set", ())

    def take_over(self, by_rank: list[Changes]) -> None:
        watched = self._watched
        for changes in reversed(by_rank):  # several workers may have drawn from copies of one generator
            for (index, name), buffer in changes.buffers.items():
                watched.modules[index]._buffers[name] = buffer
            for index, values in changes.schedulers.items():
                _settings_of(watched.schedulers[index]).assign(values)
            for index, values in changes.state.items():
                optimizer = watched.optimizers[index]
                State(optimizer).assign(optimizer, values)
            for index in changes.stepped:  # torch would otherwise warn when a scheduler is stepped
                watched.optimizers[index]._opt_called = True
            for index, state in changes.generators.items():
                watched.generators[index].set_state(state.clone())
        for changes in by_rank:
            for index, (pages, theirs) in changes.pages.items():
                if _checksum_of_pages(tensor := watched.borrowed[index], pages) != theirs:
                    path = path_to(tensor, self._roots)
                    raise TorchShareError(
                        f"A process has written to its own copy of {path}. {_SHARE_BORROWED}"
                    )
