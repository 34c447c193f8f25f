"""The gather for torch's own data sets: `TensorDataset`, and the `Subset`s around a table.

The program may change a TensorDataset's tensors at any time, so nothing is remembered between batches.
"""

import math
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import has_torch_function
from torch.utils.data import TensorDataset

from .._compat.layouts import SPARSE, buffers
from . import gather
from .collate import batch_maker, is_ordinary, stack_dense
from .gather import Matrix, Picks

_INDEX_TYPES = torch.int32, torch.int64


def through(subset: Any, table: object, rows: Any) -> Any:
    """The rows of `table` that stand behind these rows of the subset, which may hold further subsets."""
    while subset is not table:
        indices, subset = subset.indices, subset.dataset
        is_array = isinstance(indices, Tensor | numpy.ndarray) and indices.ndim == 1
        if is_array and (picks := gather.pack(rows, len(indices))) is not None:
            rows = indices[gather.unpack(picks)].tolist()
        else:
            rows = [indices[row] for row in rows]
    return rows


def collated(dataset: TensorDataset, rows: Any) -> list[Tensor] | None:
    """What `default_collate` makes of these samples, or None to leave the batch, or its error, to torch."""
    tensors, length, batch = dataset.tensors, None, []
    if has_torch_function(tensors):
        return None
    for tensor in tensors:
        if not is_ordinary(tensor) or not (shape := tensor.shape):
            return None
        if shape[0] != length:
            length, picks = shape[0], gather.pack(rows, shape[0])
        if not picks:
            return None
        if (layout := tensor.layout) is torch.strided and tensor.data_ptr():
            batch.append(_of_dense(tensor, picks))
        elif layout in _OF_SPARSE and _is_matrix(tensor):
            batch.append(_OF_SPARSE[layout](tensor, picks))
        else:
            return None
    return batch


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim == tensor.sparse_dim() == 2


def _of_dense(tensor: Tensor, picks: Picks) -> Tensor:
    (_, *row), size = tensor.shape, tensor.itemsize
    if tensor.is_contiguous() or tensor[0].is_contiguous():
        rows = tensor.data_ptr(), tensor.stride()[0] * size, math.prod(row) * size
        return gather.dense_rows((rows, row, tensor, tensor), picks)
    if len(row) > 2:  # Stacking keeps images in the channels-last order.
        return stack_dense([tensor[number] for number in gather.unpack(picks).tolist()])
    batch = batch_maker()(tensor, (len(picks) // 8, *row))
    return torch.index_select(tensor, 0, torch.from_numpy(gather.unpack(picks)), out=batch)


def _of_csr(tensor: Tensor, picks: Picks) -> Tensor:
    batch = gather.coo_rows(_csr_matrix(tensor), picks)
    # Torch does not check that the columns of a CSR row are sorted, and SciPy does not promise it.
    return batch if batch.is_coalesced() else batch.coalesce()


def _of_coo(tensor: Tensor, picks: Picks) -> Tensor:
    """A COO matrix has no offsets, so those of the wanted rows are searched for."""
    wanted, (indices, values) = torch.from_numpy(gather.unpack(picks)), buffers(tensor)
    if not tensor.is_coalesced():
        is_wanted = torch.zeros(tensor.shape[0], dtype=torch.bool).index_fill_(0, wanted, True)
        places = is_wanted.index_select(0, indices[0]).nonzero()[:, 0]
        places = places[indices[0, places].argsort(stable=True)]
        indices, values = indices[:, places], _of_dense(values, places.numpy().tobytes())
    rows, columns = indices.contiguous()
    # Each wanted row has two offsets, and the rows between them are never picked.
    offsets = torch.searchsorted(rows, torch.stack([wanted, wanted + 1], 1)).flatten()
    every_other = numpy.arange(0, len(offsets), 2, dtype=numpy.int64).tobytes()
    batch = gather.coo_rows(_matrix(offsets, columns, values, tensor.shape[1]), every_other)
    # Torch calls a row of a COO matrix coalesced only if it has at most one entry.
    return batch if offsets.diff()[::2].max() < 2 else batch._coalesced_(False)


_OF_SPARSE = {torch.sparse_csr: _of_csr, torch.sparse_coo: _of_coo}


def _csr_matrix(tensor: Tensor) -> Matrix:
    (height, width), offsets = tensor.shape, tensor.crow_indices()
    if offsets.numel() != height + 1:
        raise gather.damaged(f"it has {offsets.numel()} offsets for {height} rows")
    return _matrix(offsets, tensor.col_indices(), tensor.values(), width)


def _matrix(offsets: Tensor, columns: Tensor, values: Tensor, width: int) -> Matrix:
    if offsets.dtype is not columns.dtype or offsets.dtype not in _INDEX_TYPES:
        offsets, columns = offsets.long(), columns.long()
    offsets, columns, values = parts = offsets.contiguous(), columns.contiguous(), values.contiguous()
    size, stored = columns.element_size(), min(columns.numel(), values.numel())
    entries = columns.data_ptr(), size, values.data_ptr(), values.element_size()
    return Matrix((offsets.data_ptr(), size, stored), entries, width, columns, values, parts)


def indexed(tensor: Tensor, index: Any) -> Tensor:
    """`tensor[index]`, where a sparse tensor also takes several rows. A CSR matrix gives CSR, others COO."""
    if getattr(tensor, "layout", None) not in SPARSE or not gather.is_several(index):
        return tensor[index]
    is_mask = str(getattr(index, "dtype", "")).endswith("uint8")  # as it is for a dense tensor
    picks = gather.resolve(index != 0 if is_mask else index, tensor.shape[0])
    if tensor.layout is torch.sparse_csr and is_ordinary(tensor) and _is_matrix(tensor):
        return gather.csr_rows(_csr_matrix(tensor), picks)
    return tensor.to_sparse_coo().index_select(0, torch.from_numpy(gather.unpack(picks)).to(tensor.device))
