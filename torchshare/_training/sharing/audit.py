"""Checks that the tensors which the workers and the monitor use are still the shared ones."""

import warnings
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ..._compat.layouts import values_of
from ...errors import TorchShareError, TorchShareWarning
from . import loose_state, optimizer_state
from .contents import Contents, contents_of, modules_of, parameters_of
from .reach import Reach

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_REMEDY = (
    "Update parameters in place (p.sub_(x) or p.copy_(x), not p.data = x), and move, convert or extend the "
    "model before hogwild()."
)
_SPARSE_REMEDY = "Step a sparse parameter with an optimizer, or write to p.detach().values()."


class PrivateState(NamedTuple):
    parameter: int  # its position in the optimizer
    name: str
    value: Any


class OptimizerFindings(NamedTuple):
    private_state: list[PrivateState]
    loose_state: loose_state.Values
    stepped: bool  # whether the optimizer has taken a step, which torch's schedulers check


class Findings(NamedTuple):
    """What one worker has changed in its own memory only. Tensors and schedulers are given by path."""

    copied_buffers: list[str]  # rebound, and then copied to the shared ones
    lost_buffers: list[str]  # rebound to something that does not fit there
    written_copies: list[str]  # tensors outside the model that are this process's own
    stepped_schedulers: list[str]
    optimizers: list[OptimizerFindings]


class WorkerAudit:
    """Notes how things stand before the training function runs, and compares afterwards."""

    def __init__(self, model: Any, contents: Contents, reach: Reach, followed: list[Any]) -> None:
        """`followed` are the schedulers that hogwild() steps, with those inside them."""
        self.model = model
        optimizers = contents.optimizers
        self.copies = [
            (path, tensor, tensor._version) for path, tensor in reach.tensors() if _is_private(tensor)
        ]
        self.schedulers = [
            (path, each, each.last_epoch)
            for path, each in reach.schedulers()
            if hasattr(each, "last_epoch") and each.optimizer in optimizers and each not in followed
        ]
        self.buffers = {path: buffer.detach() for path, buffer in contents.buffers.items()}
        self.optimizers = [(each, parameters_of(each), loose_state.read(each)) for each in optimizers]
        state = [tensor for optimizer in optimizers for tensor in optimizer_state.tensors(optimizer)]
        # The tensors are kept, so that no private tensor can later get the address of a shared one.
        self.memory = {_address(tensor): values_of(tensor) for tensor in (*contents.tensors.values(), *state)}

    def finish(self, with_values: bool, settings: dict[Optimizer, set[tuple[int, str]]]) -> Findings:
        """Raise if a parameter is private. Copy rebound buffers to the shared ones.

        `settings` has the group and the name of each value that came from a scheduler or the monitor.
        """
        contents = contents_of(self.model, "model")
        if private := {path: p for path, p in contents.parameters.items() if not self._is_shared(p)}:
            sparse = all(parameter.layout != torch.strided for parameter in private.values())
            raise TorchShareError(
                f"This worker trained a private copy of {', '.join(private)}, which no other process sees. "
                + (_SPARSE_REMEDY if sparse else _REMEDY)
            )
        written = [path for path, tensor, version in self.copies if tensor._version != version]
        stepped = [
            f"{path} ({type(s).__name__})" for path, s, epoch in self.schedulers if s.last_epoch != epoch
        ]
        optimizers = [
            self._of_optimizer(optimizer, parameters, before, with_values, settings.get(optimizer, set()))
            for optimizer, parameters, before in self.optimizers
        ]
        findings = Findings([], [], written, stepped, optimizers)
        # All are read before any is written, since one may have been rebound to another's memory.
        rebound = {
            path: b.detach().clone() for path, b in contents.buffers.items() if self._is_rebound(path, b)
        }
        for path, buffer in rebound.items():
            copied = _copy_back(buffer, self.buffers.get(path))
            (findings.copied_buffers if copied else findings.lost_buffers).append(path)
        return findings

    def _is_shared(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and _address(value) in self.memory

    def _is_rebound(self, path: str, buffer: torch.Tensor) -> bool:
        return (
            _view(buffer) != _view(self.buffers[path])
            if path in self.buffers
            else not self._is_shared(buffer)
        )

    def _of_optimizer(
        self,
        optimizer: Optimizer,
        stepped: list[torch.Tensor],
        before: loose_state.Values,
        with_values: bool,
        settings: set[tuple[int, str]],
    ) -> OptimizerFindings:
        positions = {id(parameter): position for position, parameter in enumerate(stepped)}
        private = [
            PrivateState(positions[id(parameter)], name, value if with_values else None)
            for parameter, name, value in optimizer_state.entries(optimizer)
            if id(parameter) in positions and not self._is_shared(value)
        ]
        loose = {k: value for k, value in loose_state.changed(optimizer, before).items() if k not in settings}
        return OptimizerFindings(private, loose, getattr(optimizer, "_opt_called", False))


def _is_private(tensor: torch.Tensor) -> bool:
    ordinary = type(tensor) in _PLAIN and tensor.is_cpu and not (tensor.is_inference() or tensor.is_mkldnn)
    return ordinary and not tensor.is_shared()


def _address(tensor: torch.Tensor) -> int:
    return values_of(tensor).untyped_storage().data_ptr()


def _view(tensor: torch.Tensor) -> tuple[Any, ...]:
    values = values_of(tensor)
    return (_address(tensor),) if values.is_nested else (values.data_ptr(), values.shape, values.stride())


def _copy_back(buffer: torch.Tensor, shared: torch.Tensor | None) -> bool:
    if shared is None or (buffer.shape, buffer.dtype) != (shared.shape, shared.dtype):
        return False
    if buffer.layout != torch.strided or shared.layout != torch.strided:
        return False
    shared.copy_(buffer)
    return True


def _rebind(model: Any, path: str, buffer: torch.Tensor) -> None:
    for prefix, module in modules_of(model, "model"):
        if path.startswith(f"{prefix}."):
            owner, _, name = path.removeprefix(f"{prefix}.").rpartition(".")
            setattr(module.get_submodule(owner), name, buffer)


class ParentAudit:
    """The parent's side: acts on what the monitor and the workers have done outside shared memory."""

    def __init__(self, model: Any, contents: Contents, known_private: set[str]) -> None:
        """`known_private` names the optimizer state that a warning has already called private."""
        self._model = model
        self._contents = contents
        self._known_private = known_private
        self._addresses = {path: _address(tensor) for path, tensor in contents.parameters.items()}
        self._buffers = {path: buffer.detach() for path, buffer in contents.buffers.items()}
        self._state = self._state_tensors()

    def _state_tensors(self) -> list[tuple[Optimizer, torch.Tensor, str, torch.Tensor]]:
        return [
            (optimizer, parameter, name, value)
            for optimizer in self._contents.optimizers
            for parameter, name, value in optimizer_state.entries(optimizer)
            if isinstance(value, torch.Tensor)
        ]

    def keep_shared(self) -> None:
        """Copy the buffers and optimizer state that the monitor has replaced to the shared ones.

        Raise if it has replaced a parameter, or state that does not fit the shared tensor.
        """
        now = contents_of(self._model, "model")
        lost = [path for path, p in now.parameters.items() if _address(p) != self._addresses.get(path)]
        # A checkpoint has no state for a parameter that had never been stepped, so that is made anew.
        for optimizer in {each for each, parameter, *_ in self._state if not each.state.get(parameter)}:
            optimizer_state.make(optimizer)
        for optimizer, parameter, name, shared in self._state:
            value = optimizer.state.get(parameter, {}).get(name)
            if value is shared:
                continue
            if value is not None and _copy_back(torch.as_tensor(value).to(shared.dtype), shared):
                optimizer.state[parameter][name] = shared
            else:
                lost.append(f"{type(optimizer).__name__}'s {name}")
        if lost:
            raise TorchShareError(
                f"The monitor has replaced {', '.join(dict.fromkeys(lost))}, so it is no longer what the "
                "workers train. Change tensors in place, and move or convert only a copy of the model."
            )
        self._share_rebound_buffers(now)
        self._contents.wait_for_gpus()

    def _share_rebound_buffers(self, now: Contents) -> None:
        # All are read before any is written, since one may have been rebound to another's memory.
        rebound = {
            path: buffer.detach().clone()
            for path, buffer in now.buffers.items()
            if path in self._buffers and _view(buffer) != _view(self._buffers[path])
        }
        for path, value in rebound.items():
            if _copy_back(value, self._buffers[path]):
                _rebind(self._model, path, self._buffers[path].detach())
            else:
                del self._buffers[path]
                warnings.warn(
                    f"The monitor has given {path} another shape, dtype or layout, so the parent no longer "
                    "sees what the workers write to it. Update it in place, or use a copy of the model.",
                    TorchShareWarning,
                    stacklevel=1,
                )

    def take_over(self, findings: list[Findings]) -> list[str]:
        """Take over what the workers kept to themselves, where possible. Return the warnings to give."""
        notes = _notes_on_tensors(findings)
        if paths := sorted({path for found in findings for path in found.stepped_schedulers}):
            notes.append(
                f"Each worker stepped its own copy of {', '.join(paths)}, so those steps are lost, and the "
                "next call starts from the same point. Pass it as scheduler= and do not step it, or step it "
                "in a monitor."
            )
        for number, optimizer in enumerate(self._contents.optimizers):
            names = _adopt_state(optimizer, [found.optimizers[number] for found in findings])
            names = {name for name in names if not optimizer_state.covers(self._known_private, name)}
            if len(findings) > 1 and names:
                notes.append(optimizer_state.describe_private(optimizer, names))
        self._state = self._state_tensors()
        return notes


def _adopt_state(optimizer: Any, by_rank: list[OptimizerFindings]) -> set[str]:
    """Give the parent's optimizer worker 0's private state. Return the names of all workers' such state."""
    parameters = parameters_of(optimizer)
    for entry in by_rank[0].private_state:
        optimizer.state[parameters[entry.parameter]][entry.name] = entry.value
    loose_state.write(optimizer, by_rank[0].loose_state)
    if any(found.stepped for found in by_rank):
        optimizer._opt_called = True  # or else torch warns when the parent steps a scheduler
    names = {entry.name for found in by_rank for entry in found.private_state}
    return names | {str(location) for found in by_rank for location in found.loose_state}


def _notes_on_tensors(findings: list[Findings]) -> list[str]:
    several = len(findings) > 1
    notes = []
    if several and (paths := sorted({path for found in findings for path in found.copied_buffers})):
        notes.append(
            f"Each worker had its own {', '.join(paths)}, and the model has that of the last to end. To "
            "share a buffer, update it in place: self.mean.copy_(x), not self.mean = x."
        )
    if paths := sorted({path for found in findings for path in found.lost_buffers}):
        notes.append(
            f"What the workers assigned to {', '.join(paths)} is lost, since it does not fit the shared "
            "buffer. Give a buffer its final shape and dtype before hogwild(), and update it in place."
        )
    if paths := sorted({path for found in findings for path in found.written_copies}):
        notes.append(
            f"What the workers wrote to {', '.join(paths)} is lost, since each has its own copy. "
            "Call torchshare.share() on it before hogwild(), or, if it is only scratch space, make it in the "
            "worker."
        )
    return notes
