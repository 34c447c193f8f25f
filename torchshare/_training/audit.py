"""Finds out, when a worker ends, whether what it trained was still the shared memory."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from .._layouts import values_of
from ..errors import TorchShareError, TorchShareWarning
from . import counters, optimizer_state
from .contents import contents_of, parameters_of

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class PrivateState(NamedTuple):
    parameter: int  # its position in the optimizer
    name: str
    value: Any


class Findings(NamedTuple):
    copied_buffers: list[str]  # rebound, and then copied to the shared ones
    lost_buffers: list[str]  # rebound to something that does not fit there
    written_arguments: list[str]  # private copies, made by the fork
    private_state: list[PrivateState]
    counters: counters.Counters


class Audit:
    def __init__(self, model: Any, optimizer: Optimizer | None, args: tuple[Any, ...]) -> None:
        self.arguments = {path: (tensor, tensor._version) for path, tensor in _private_arguments(args)}
        self.model = model
        self.optimizer = optimizer
        contents = contents_of(model, "model")
        self.buffers = {path: buffer.detach() for path, buffer in contents.buffers.items()}
        self.stepped = parameters_of(optimizer) if optimizer else []
        self.counters = counters.read(optimizer) if optimizer else {}
        shared = [*contents.tensors.values(), *(optimizer_state.tensors(optimizer) if optimizer else ())]
        # Holding the memory keeps its addresses from being used again.
        self.memory = {_address(tensor): values_of(tensor) for tensor in shared}

    def finish(self) -> Findings:
        """Raise if a parameter is private. Copy rebound buffers to the shared ones."""
        contents = contents_of(self.model, "model")
        if private := [path for path, tensor in contents.parameters.items() if not self._is_shared(tensor)]:
            raise TorchShareError(
                f"This worker trained a private copy of {', '.join(private)}, which no other process sees. "
                "Update parameters in place (p.sub_(x) or p.copy_(x), not p.data = x), step sparse ones with "
                "an optimizer, and move, convert or extend the model before hogwild()."
            )
        counted = counters.changed(self.optimizer, self.counters) if self.optimizer else {}
        written = [path for path, (tensor, version) in self.arguments.items() if tensor._version != version]
        findings = Findings([], [], written, self._private_state(), counted)
        for path, buffer in contents.buffers.items():
            if not self._is_shared(buffer):
                copied = _copy_back(buffer, self.buffers.get(path))
                (findings.copied_buffers if copied else findings.lost_buffers).append(path)
        return findings

    def _is_shared(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and _address(value) in self.memory

    def _private_state(self) -> list[PrivateState]:
        if self.optimizer is None:
            return []
        positions = {id(parameter): position for position, parameter in enumerate(self.stepped)}
        return [
            PrivateState(positions[id(parameter)], name, value)
            for parameter, name, value in optimizer_state.entries(self.optimizer)
            if id(parameter) in positions and not self._is_shared(value)
        ]


def _private_arguments(args: tuple[Any, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    # Not inside containers, which may be whole datasets.
    for position, argument in enumerate(args):
        if isinstance(argument, torch.Tensor | torch.nn.Module):
            for path, tensor in contents_of(argument, f"args[{position}]").tensors.items():
                if (
                    type(tensor) in _PLAIN
                    and tensor.is_cpu
                    and not (tensor.is_inference() or tensor.is_shared())
                ):
                    yield path, tensor


def _address(tensor: torch.Tensor) -> int:
    return values_of(tensor).untyped_storage().data_ptr()


def _copy_back(buffer: torch.Tensor, shared: torch.Tensor | None) -> bool:
    if shared is None or (buffer.shape, buffer.dtype) != (shared.shape, shared.dtype):
        return False
    if buffer.layout != torch.strided or shared.layout != torch.strided:
        return False
    shared.copy_(buffer.detach())
    return True


def act_on(findings: list[Findings], optimizer: Optimizer | None, known_private: set[str]) -> None:
    """In the parent: take over what the workers kept to themselves, where possible, and say what it was."""
    notes = _notes_on_tensors(findings)
    if optimizer is not None:
        stepped = parameters_of(optimizer)
        for entry in findings[0].private_state:
            optimizer.state[stepped[entry.parameter]][entry.name] = entry.value
        counters.write(optimizer, findings[0].counters)
        names = {entry.name for found in findings for entry in found.private_state}
        names |= {str(place) for found in findings for place in found.counters}
        if len(findings) > 1 and (
            names := {n for n in names if not optimizer_state.covers(known_private, n)}
        ):
            notes.append(optimizer_state.describe_private(optimizer, names))
    for note in notes:
        warnings.warn(note, TorchShareWarning, stacklevel=3)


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
    if paths := sorted({path for found in findings for path in found.written_arguments}):
        notes.append(
            f"What the workers wrote to {', '.join(paths)} is lost, since a forked worker has its own copy. "
            "Call torchshare.share() on it before hogwild(), or clone it in the worker."
        )
    return notes
