"""Broadcasts sparse buffers for DistributedDataParallel, as their index and value tensors."""

import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from .._compat.layouts import SPARSE, buffers
from ..errors import TorchShareError


def refuse_sparse_parameters(model: Any) -> None:
    for name, parameter in model.module.named_parameters():
        if not (parameter.requires_grad and parameter.layout in SPARSE):
            continue
        if not model.parameters_to_ignore & {name, f".{name}"}:
            raise TorchShareError(
                f"DistributedDataParallel cannot average the gradient of the sparse Parameter {name!r}. "
                "Train its values as a dense Parameter, make it a buffer, or add its name to the "
                "module's _ddp_params_and_buffers_to_ignore."
            )
        # Torch looks up a parameter of the top module with a leading dot, so both spellings are added.
        model.parameters_to_ignore |= {name, name if "." in name else f".{name}"}


@torch.no_grad()
def broadcast(tensors: list[Tensor], module: Module, group: Any, bucket_size: int, source: int) -> None:
    if not tensors:
        return
    parts: list[Tensor] = []
    for tensor, (entries, coalesced) in zip(tensors, _agree(tensors, module, group, source), strict=True):
        if tensor._nnz() != entries:
            tensor = _replace(module, tensor, _resized(tensor, entries))
        elif any(map(_overlaps, buffers(tensor))):  # expanded values cannot be written
            tensor = _replace(module, tensor, tensor.detach().clone())
        if tensor.is_sparse:
            tensor._coalesced_(bool(coalesced))
        parts += [buffer.data for buffer in buffers(tensor) if buffer.numel()]
    if parts:
        dist._broadcast_coalesced(group, parts, bucket_size, source)


def _agree(tensors: list[Tensor], module: Module, group: Any, source: int) -> list[tuple[int, int]]:
    """Returns each tensor's number of entries and coalesced flag on the source rank.

    Raises if the ranks differ in a tensor's size, layout or dtype.
    """
    rows = []
    for tensor in tensors:
        form = zlib.crc32(_form(tensor).encode())
        own = tensor._nnz(), tensor.is_sparse and tensor.is_coalesced()
        rows.append([form, -form, *(own if group.rank() == source else (0, 0))])
    largest = torch.tensor(rows, dtype=torch.int64, device=tensors[0].device)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    agreed = largest.tolist()
    for tensor, (highest, lowest, _, _) in zip(tensors, agreed, strict=True):
        if highest != -lowest:
            name = next(n for n, t in (*module.named_buffers(), *module.named_parameters()) if t is tensor)
            raise TorchShareError(
                f"The sparse tensor {name!r} differs between the ranks in size, layout or dtype (here: "
                f"{_form(tensor)}), so it cannot be broadcast. To keep one for each rank, add its name to "
                "the module's _ddp_params_and_buffers_to_ignore."
            )
    return [(entries, coalesced) for _, _, entries, coalesced in agreed]


def _form(tensor: Tensor) -> str:
    indices, *_, values = buffers(tensor)
    entry = [*values.shape[1 if tensor.is_sparse else indices.dim() :]]
    return f"{[*tensor.shape]}, {tensor.layout}, {indices.dtype} indices, {tensor.dtype} entries of {entry}"


def _overlaps(buffer: Tensor) -> bool:
    return any(size > 1 and step == 0 for size, step in zip(buffer.shape, buffer.stride(), strict=True))


def _resized(tensor: Tensor, entries: int) -> Tensor:
    """A tensor of the same form with room for that many entries."""

    def along(buffer: Tensor, dimension: int) -> Tensor:
        return buffer.new_zeros(*buffer.shape[:dimension], entries, *buffer.shape[dimension + 1 :])

    if tensor.is_sparse:
        indices, values = buffers(tensor)
        return torch.sparse_coo_tensor(
            along(indices, 1), along(values, 0), tensor.shape, check_invariants=False
        )
    compressed, plain, values = buffers(tensor)
    batch = compressed.dim() - 1
    parts = compressed.clone(), along(plain, batch), along(values, batch)
    return torch.sparse_compressed_tensor(*parts, tensor.shape, layout=tensor.layout, check_invariants=False)


def _replace(module: Module, old: Tensor, new: Tensor) -> Tensor:
    if isinstance(old, torch.nn.Parameter):
        new = torch.nn.Parameter(new, requires_grad=False)
    vars(new.requires_grad_(old.requires_grad)).update(vars(old))
    for owner in module.modules():
        tables: tuple[Any, ...] = owner._buffers, owner._parameters
        for table in tables:
            table.update({name: new for name, value in table.items() if value is old})
    return new
