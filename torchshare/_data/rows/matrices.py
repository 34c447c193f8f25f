"""Reading a sparse matrix of any library and format into CSR form, with ascending columns and no repeats.

The libraries' own conversions trust a matrix, and would crash on a damaged one, so its indices are checked
first. The user's matrix is never changed. It is copied in pieces, which need little memory beside the copy.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from numpy import ndarray
from torch import Tensor

from ..._compat.layouts import BY_ROW, SPARSE, buffers
from ..._sparse import collate
from .columns import empty

_PIECE = 1 << 16  # The most rows, and the most entries unless one row has more.


class _Damaged(Exception):
    """Its text says what is wrong with the matrix."""


class Csr(NamedTuple):
    """A row's columns may be in any order, and may repeat."""

    offsets: ndarray
    columns: ndarray
    values: ndarray


def is_sparse(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout in SPARSE
    scipy = sys.modules.get("scipy.sparse")
    return bool(scipy and scipy.issparse(value))


def read(value: Any, dtype: torch.dtype, label: str) -> list[ndarray]:
    """New arrays of the offsets, the columns and the values. The last holds the bytes of `dtype`."""
    shape = tuple(value.shape)
    if len(shape) != 2 or (isinstance(value, Tensor) and value.dense_dim()):
        raise TypeError(
            f"{label} is sparse with the shape {shape}, but must have two dimensions, both sparse."
        )
    try:
        csr = _csr_of_tensor(value.detach().cpu()) if isinstance(value, Tensor) else _csr_of_scipy(value)
        return _ordered_copy(csr, shape[1], dtype)
    except _Damaged as cause:
        raise ValueError(
            f"{label} is a damaged sparse matrix: {cause}. Check the code that built it."
        ) from None


def _csr_of_scipy(matrix: Any) -> Csr:
    height, width = matrix.shape
    if matrix.format in ("csr", "csc", "coo") and matrix.data.ndim != 1:
        raise _Damaged(f"its values have {matrix.data.ndim} dimensions")
    if matrix.format == "csr":
        _check_compressed(matrix.indptr, matrix.indices, matrix.data, height, width)
        return Csr(matrix.indptr, matrix.indices, matrix.data)
    if matrix.format == "csc":
        _check_compressed(matrix.indptr, matrix.indices, matrix.data, width, height)
    elif matrix.format == "bsr":
        tall, wide = matrix.blocksize
        _check_compressed(matrix.indptr, matrix.indices, matrix.data, height // tall, width // wide)
    elif matrix.format == "coo":
        _check_coordinates(matrix.row, matrix.col, matrix.data, height, width)
    elif matrix.format == "lil" and not len(matrix.rows) == len(matrix.data) == height:
        raise _Damaged(f"it does not have {height} lists of entries")
    elif matrix.format == "lil" and list(map(len, matrix.rows)) != list(map(len, matrix.data)):
        raise _Damaged("a row has another number of columns than of values")
    elif matrix.format == "dia" and len(matrix.offsets) != len(matrix.data):
        raise _Damaged(f"it has {len(matrix.offsets)} offsets for {len(matrix.data)} diagonals")
    return _csr_of_scipy(matrix.tocsr())


def _csr_of_tensor(tensor: Tensor) -> Csr:
    height, width = tensor.shape
    if not tensor.is_sparse:
        offsets, indices, values = buffers(tensor)
        tall, wide = values.shape[1:] or (1, 1)
        sides = (height // tall, width // wide)[:: 1 if tensor.layout in BY_ROW else -1]
        _check_compressed(offsets.numpy(), indices.numpy(), values, *sides)
        if tensor.layout is torch.sparse_csr:
            return Csr(offsets.numpy(), indices.numpy(), _numbers(values))
        if offsets[-1] != len(indices):
            raise _Damaged(f"its offsets end at {offsets[-1]}, but it has {len(indices)} entries")
    coordinates, values = collate.entries(tensor)
    rows, columns = coordinates.numpy()
    _check_coordinates(rows, columns, values, height, width)
    ends = numpy.bincount(rows, minlength=height).cumsum()
    order = slice(None) if (rows[1:] >= rows[:-1]).all() else rows.argsort(kind="stable")
    return Csr(numpy.concatenate([[0], ends]), columns[order], _numbers(values)[order])


def _numbers(values: Tensor) -> ndarray:
    """NumPy lacks some of torch's small floats. Each of them is exact as a float32."""
    if not hasattr(numpy, str(values.dtype).removeprefix("torch.")) and values.dtype is not torch.bool:
        values = values.to(torch.complex64 if values.is_complex() else torch.float32)
    return values.numpy(force=True)


def _check_compressed(offsets: ndarray, indices: ndarray, values: Any, lines: int, across: int) -> None:
    if offsets.dtype.kind not in "iu" or offsets.shape != (lines + 1,):
        raise _Damaged(f"it needs {lines + 1} integer offsets, but has {offsets.size} of {offsets.dtype}")
    if offsets[0] != 0 or (offsets[1:] < offsets[:-1]).any():
        raise _Damaged("its offsets do not ascend from 0")
    if len(indices) != len(values) or offsets[-1] > len(indices):
        raise _Damaged(
            f"its offsets end at {offsets[-1]}, with {len(indices)} indices and {len(values)} values"
        )
    _check_indices(indices[: offsets[-1]], across)


def _check_coordinates(rows: ndarray, columns: ndarray, values: Any, height: int, width: int) -> None:
    if not len(rows) == len(columns) == len(values):
        raise _Damaged(
            f"it has {len(rows)} row indices, {len(columns)} column indices and {len(values)} values"
        )
    _check_indices(rows, height)
    _check_indices(columns, width)


def _check_indices(indices: ndarray, size: int) -> None:
    if indices.dtype.kind not in "iu" or indices.ndim != 1:
        raise _Damaged("its indices are not a flat array of integers")
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not 0 <= index < size:
            raise _Damaged(f"it has the index {index} in a dimension of size {size}")


def _ordered_copy(csr: Csr, width: int, dtype: torch.dtype) -> list[ndarray]:
    stored, index_bytes = int(csr.offsets[-1]), max(csr.offsets.itemsize, csr.columns.itemsize)
    index = numpy.int32 if index_bytes <= 4 and max(width, stored) < 1 << 31 else numpy.int64
    offsets, columns = numpy.zeros(len(csr.offsets), index), numpy.empty(stored, index)
    values, target = empty([stored], dtype)
    done = 0
    for first, piece in _pieces(csr):
        piece = piece if _is_ordered(piece) else _ordered(piece, width)
        offsets[first : first + len(piece.offsets)] = piece.offsets + done
        span = slice(done, done := done + len(piece.columns))
        columns[span] = piece.columns
        target[span] = torch.from_numpy(piece.values.astype(piece.values.dtype.name))
    return [offsets, columns[:done], values[:done]]


def _pieces(csr: Csr) -> Iterator[tuple[int, Csr]]:
    """Runs of rows as matrices of their own, each with the number of its first row."""
    first = 0
    while first < len(csr.offsets) - 1:
        offsets = csr.offsets[first : first + _PIECE + 1].astype(numpy.int64)
        count = max(1, int(offsets.searchsorted(offsets[0] + _PIECE, "right")) - 1)
        span = slice(offsets[0], offsets[count])
        yield first, Csr(offsets[: count + 1] - offsets[0], csr.columns[span], csr.values[span])
        first += count


def _is_ordered(csr: Csr) -> bool:
    rises = numpy.ones(len(csr.columns) + 1, bool)
    rises[1:-1] = csr.columns[1:] > csr.columns[:-1]
    rises[csr.offsets] = True  # A row's first column may be any.
    return bool(rises.all())


def _ordered(csr: Csr, width: int) -> Csr:
    """Sorts each row, and adds up the values of a repeated entry, as the dense form does."""
    rows = numpy.repeat(numpy.arange(len(csr.offsets) - 1), numpy.diff(csr.offsets))
    if len(csr.offsets) * width < 1 << 63:  # One key sorts several times faster than two.
        order = (rows * width + csr.columns.astype(numpy.int64)).argsort(kind="stable")
    else:
        order = numpy.lexsort((csr.columns, rows))
    columns, values = csr.columns[order], csr.values[order]
    is_new = numpy.concatenate([[True], (columns[1:] != columns[:-1]) | (rows[1:] != rows[:-1])])
    sums = values[is_new]
    numpy.add.at(sums, is_new.cumsum()[~is_new] - 1, values[~is_new])
    return Csr(is_new.nonzero()[0].searchsorted(csr.offsets), columns[is_new], sums)
