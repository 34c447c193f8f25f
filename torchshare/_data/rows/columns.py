"""The kinds of column. One never changes, so its batches and its copies may all use the same memory.

A column's numbers are NumPy arrays. They begin as private memory, which a forked worker reads without a copy,
and which has huge pages: they make a shuffled batch about 15% faster. When the column is first sent to
another process, they are frozen, and the column goes on with the frozen arrays itself.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from numpy import ndarray
from torch import Tensor

from ..._pickling.kinds import registered
from ..._pickling.message import SKIPPED, current
from ..._sparse import gather
from ..._sparse.gather import Matrix, Picks
from ..freezing import freeze

LAYOUTS = {
    torch.sparse_csr: gather.csr_rows,
    torch.sparse_coo: gather.coo_rows,
    torch.strided: gather.strided_rows,
}


class Column:
    length: int
    batch: Callable[[Picks], Any]

    def sample(self, pick: Picks) -> Any:
        return self.batch(pick)[0]

    def __deepcopy__(self, memo: object) -> "Column":
        return self


class Dense(Column):
    """`array` has contiguous rows, and their bytes are those of `dtype`."""

    def __init__(self, array: ndarray, dtype: torch.dtype) -> None:
        self.length, self.array, self.dtype = len(array), array, dtype
        rows = address(array), array.strides[0], array[:1].nbytes
        self.batch = functools.partial(gather.dense_rows, (rows, array.shape[1:], like(dtype), array))

    def __reduce__(self) -> Any:
        return Dense, (self.array, self.dtype)


class Sparse(Column):
    """`parts` are the offsets, the columns and the values of a CSR matrix whose rows are in order."""

    def __init__(
        self, parts: Sequence[ndarray], width: int, dtype: torch.dtype, rows_of: Callable[..., Tensor]
    ) -> None:
        offsets, columns, values = parts
        self.length, self.dtype, self.rows_of = len(offsets) - 1, dtype, rows_of
        entries = address(columns), columns.itemsize, address(values), values.itemsize
        index = like(getattr(torch, columns.dtype.name))
        bounds = address(offsets), offsets.itemsize, len(columns)
        self.matrix = Matrix(bounds, entries, width, index, like(dtype), parts)
        self.batch = functools.partial(rows_of, self.matrix)

    def sample(self, pick: Picks) -> Tensor:
        if self.rows_of is gather.strided_rows:
            return self.batch(pick)[0]
        # Only COO can have one dimension, so torch too gives that for a row of a CSR matrix.
        row = gather.coo_rows(self.matrix, pick)
        parts = row.indices()[1:], row.values(), row.shape[1:]
        return torch.sparse_coo_tensor(*parts, device="cpu", is_coalesced=True, check_invariants=False)

    def __reduce__(self) -> Any:
        return Sparse, (self.matrix.owner, self.matrix.width, self.dtype, self.rows_of)


class Strings(Column):
    def __init__(self, strings: Sequence[str]) -> None:
        self.length, self.strings = len(strings), strings

    def batch(self, picks: Picks) -> list[str]:
        return [self.strings[row] for row in memoryview(picks).cast("q")]


def address(array: ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def like(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")


def empty(shape: Sequence[int], dtype: torch.dtype) -> tuple[ndarray, Tensor]:
    """A new array for elements of `dtype`, which NumPy may lack, and a tensor through which to fill it."""
    array = numpy.empty(shape, f"i{dtype.itemsize}" if dtype.itemsize <= 8 else numpy.complex128)
    return array, torch.from_numpy(array).view(dtype)


def _reduce(column: Dense | Sparse) -> Any:
    return current().effect(_freeze_and_reduce, column, instead=SKIPPED)


def _freeze_and_reduce(column: Dense | Sparse) -> Any:
    kind, (arrays, *rest) = column.__reduce__()
    frozen = kind(freeze(arrays) if kind is Dense else [*map(freeze, arrays)], *rest)
    # A gather on another thread has its own reference to the old arrays, which keeps them until it ends.
    vars(column).update(vars(frozen))
    return column.__reduce__()


registered[Dense] = registered[Sparse] = _reduce
