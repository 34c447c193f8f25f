"""Stacking samples into a batch: dense ones in a worker, sparse tensors, and SciPy's rows.

A stacked sparse batch is COO whatever the samples' layout. Torch's batched compressed layouts need the same
number of entries in every sample, and a layout that changed from batch to batch would be a trap.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from .._compat.layouts import BY_ROW, SPARSE, buffers
from .._heap import storages
from ..errors import TorchShareError


def batch_maker() -> Callable[[Tensor, tuple[int, ...]], Tensor]:
    """What makes an uncleared tensor of a shape, with the dtype of a given CPU tensor.

    In a DataLoader's worker the tensor is in the heap, so that sending it copies nothing.
    """
    return _empty if get_worker_info() is None else _empty_in_heap


_empty = Tensor.new_empty


def _empty_in_heap(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    tensor = storages.empty(shape, like.dtype)
    return like.new_empty(shape) if tensor is None else tensor


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a tensor is on the CPU, and its bytes say all that there is to know of its elements."""
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.requires_grad:
        return False
    return not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())


def stack_dense(samples: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(samples), out=batch_maker()(samples[0], (len(samples), *samples[0].shape)))


def stack_scipy(samples: Sequence[Any]) -> Tensor:
    """SciPy's matrices have two dimensions, so a sample with one row counts as that row."""
    scipy, shape = sys.modules["scipy.sparse"], samples[0].shape
    for number, sample in enumerate(samples):
        if not scipy.issparse(sample) or sample.shape != shape:
            found = (
                f"has the shape {sample.shape}" if scipy.issparse(sample) else f"is a {type(sample).__name__}"
            )
            raise TorchShareError(
                f"Sample 0 of this batch is a SciPy matrix of the shape {shape}, but sample {number} "
                f"{found}. Give them one form, or pass your own collate_fn."
            )
    stacked = scipy.vstack([sample.reshape(1, math.prod(shape)) for sample in samples], format="csr")
    stacked.sum_duplicates()
    stacked = stacked.tocoo()
    shape = shape[1:] if shape[:-1] == (1,) else shape
    indices = numpy.stack([stacked.row, *numpy.unravel_index(stacked.col, shape)])
    parts = torch.from_numpy(indices), torch.from_numpy(stacked.data), (len(samples), *shape)
    return torch.sparse_coo_tensor(*parts, device="cpu", is_coalesced=True, check_invariants=False)


def stack_sparse(samples: Sequence[Tensor]) -> Tensor:
    for number, sample in enumerate(samples):
        if getattr(sample, "layout", None) not in SPARSE:
            raise TorchShareError(
                f"Sample {number} of this batch is not sparse, but others are. Call to_sparse() on it."
            )
        if sample.shape != samples[0].shape or sample.dense_dim() != samples[0].dense_dim():
            raise TorchShareError(
                f"Sparse samples must be of equal size to be stacked, but sample 0 is {_form(samples[0])} "
                f"and sample {number} is {_form(sample)}. Give them one size, or pass your own collate_fn."
            )
    parts = [entries(sample) for sample in samples]
    indices, values = _join(parts)
    if all(sample.layout is torch.sparse_csr for sample in samples):
        # Torch does not check that the columns of a CSR row are sorted, and SciPy does not promise it.
        coalesced = _columns_ascend(indices)
    else:
        coalesced = all(sample.is_sparse and sample.is_coalesced() for sample in samples)
    size = len(samples), *samples[0].shape
    batch = torch.sparse_coo_tensor(indices, values, size, is_coalesced=coalesced, check_invariants=False)
    # A valid compressed sample has no duplicates, so this only sorts its entries.
    return batch if coalesced or any(sample.is_sparse for sample in samples) else batch.coalesce()


def _columns_ascend(indices: Tensor) -> bool:
    steps = indices.diff()
    return bool((steps[:-1].any(0) | (steps[-1] > 0)).all())


def _form(sample: Tensor) -> str:
    return f"{list(sample.shape)} with {sample.dense_dim()} dense dimensions"


def _join(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Join the parts' indices and values, adding a first index that is the number of the part."""
    indices = torch.cat([own for own, _ in parts], 1)
    counts = torch.tensor([own.shape[1] for own, _ in parts], device=indices.device)
    return torch.cat([torch.repeat_interleave(counts)[None], indices]), torch.cat([own for _, own in parts])


def entries(sample: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values that the sample has as a COO tensor."""
    if sample.is_sparse:
        if sample.requires_grad:
            # Gradients flow through indices() and values(), but not through _indices() and _values().
            sample = sample.coalesce()
            return sample.indices(), sample.values()
        return sample._indices(), sample._values()
    compressed, plain, _ = buffers(sample)
    return _expand(sample.layout, compressed.long(), plain.long(), sample.values())


def _expand(layout: torch.layout, compressed: Tensor, plain: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    if compressed.dim() > 1:
        return _join([_expand(layout, *parts) for parts in zip(compressed, plain, values, strict=True)])
    major = torch.repeat_interleave(compressed.diff())
    by_row = layout in BY_ROW
    rows, columns = (major, plain) if by_row else (plain, major)
    if layout in (torch.sparse_bsr, torch.sparse_bsc):
        height, width = values.shape[1:3]
        rows = rows[:, None, None] * height + torch.arange(height, device=rows.device)[:, None]
        columns = columns[:, None, None] * width + torch.arange(width, device=rows.device)
        rows, columns = (index.flatten() for index in torch.broadcast_tensors(rows, columns))
        values = values.flatten(0, 2)
    return torch.stack([rows, columns]), values
