"""Copying chosen rows of a dense table or a CSR matrix into a new batch.

The kernels copy bytes between addresses. The extension's do so without the GIL, and `gather_numpy.py` has
the same ones for an installation without it. In a DataLoader's worker the batch is made in the heap.

A batch takes some tens of microseconds, most of them in Python and torch. So a `Table` or a `Matrix` holds
the kernels' arguments ready, and the functions here make few calls.
"""

import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy
import torch
from torch import Tensor

from .._system import extension
from ..errors import TorchShareError
from . import gather_numpy
from .collate import batch_maker

# Row numbers, as 64-bit integers. `pack` has checked them, and none is negative.
Picks = bytes


class Kernels(Protocol):
    """The functions of csrc/python/rows.cpp. gather_numpy.py shows their parameters, and what they do."""

    def pack(self, rows: object, length: int, /) -> Picks | None: ...
    def copy_rows(self, picks: Picks, /, *numbers: int) -> None: ...
    def find_spans(self, picks: Picks, /, *numbers: int) -> tuple[bytes, int]: ...
    def fill_csr(self, spans: bytes, /, *numbers: int) -> None: ...
    def fill_coo(self, spans: bytes, /, *numbers: int) -> bool: ...
    def fill_dense(self, spans: bytes, /, *numbers: int) -> bool: ...


# Dense rows, each of which is contiguous. A TensorDataset needs a new one for each batch, and a plain
# tuple is the quickest to make. It has:
# - the first row's address, the bytes from one row to the next, and the bytes of a row;
# - the shape of a row;
# - any CPU tensor with the batch's dtype;
# - what keeps the address valid.
Table = tuple[tuple[int, int, int], Sequence[int], Tensor, object]


class Matrix(NamedTuple):
    """A CSR matrix, whose offsets and columns are both int32 or both int64."""

    offsets: tuple[int, int, int]  # Their address, the bytes of one, and the number of entries.
    entries: tuple[int, int, int, int]  # The columns' address and the bytes of one, then the values'.
    width: int
    like_index: Tensor
    like_value: Tensor
    owner: Any


kernels: Kernels = getattr(extension.native, "rows", gather_numpy)  # type: ignore[arg-type]

_CPU = torch.device("cpu")
_LONG = torch.empty(0, dtype=torch.int64, device=_CPU)


def pack(rows: Any, length: int) -> Picks | None:
    """None unless `rows` is a flat collection of integers, each of which is an index into `length` rows."""
    if (picks := kernels.pack(rows, length)) is not None:
        return picks
    numbers = _as_array(rows)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        return None
    return kernels.pack(numbers.tolist(), length)


def is_several(index: Any) -> bool:
    """Whether an index stands for a batch of rows. A tuple does not: it indexes several dimensions."""
    return isinstance(index, list | slice | range) or getattr(index, "ndim", 0) > 0


def resolve(index: Any, length: int) -> Picks:
    """The rows that a list or an array of numbers, a slice or a mask stands for. Raises as a list would."""
    rows = list(range(length)[index]) if isinstance(index, slice) else index
    if (picks := pack(rows, length)) is not None:
        return picks
    numbers = _as_array(rows)
    if numbers.dtype != bool:
        refuse(rows, index, length)
    if numbers.shape != (length,):
        raise IndexError(f"A mask of the shape {numbers.shape} does not fit {length:,} rows.")
    return numbers.nonzero()[0].astype(numpy.int64).tobytes()


def refuse(rows: Any, index: object, length: int) -> NoReturn:
    """Say why `pack` does not take the rows that the program's index stands for."""
    numbers = _as_array(rows)
    items = numbers.tolist()
    if numbers.ndim == 1 and all(type(item) is int for item in items):
        wrong = next(item for item in items if not -length <= item < length)
        raise IndexError(f"Row {wrong} is out of range for {length:,} rows.")
    raise TypeError(
        "Rows are picked by an integer, a slice, a mask or a flat list of integers, "
        f"not by {reprlib.repr(index)}."
    )


def _as_array(rows: Any) -> numpy.ndarray:
    if isinstance(rows, Tensor):
        return rows.numpy(force=True)
    if not isinstance(rows, list | tuple) and getattr(rows, "dtype", None) != numpy.dtype(object):
        return numpy.asarray(rows)
    # NumPy would raise for items of different shapes. Whatever is no integer becomes None instead.
    items = (row.item() if getattr(row, "ndim", None) == 0 else row for row in rows)
    return numpy.array([item if isinstance(item, int) else None for item in items])


def unpack(picks: Picks) -> numpy.ndarray:
    return numpy.frombuffer(bytearray(picks), numpy.int64)


def dense_rows(table: Table, picks: Picks) -> Tensor:
    rows, row_shape, like, _ = table
    batch = batch_maker()(like, (len(picks) // 8, *row_shape))
    kernels.copy_rows(picks, *rows, batch.data_ptr())
    return batch


def csr_rows(matrix: Matrix, picks: Picks) -> Tensor:
    offsets, entries, width, index, value, _ = matrix
    spans, total = _spans(offsets, picks)
    if total >= 1 << 31 and index.dtype is torch.int32:
        raise TorchShareError(f"A batch of {total:,} entries is too large for int32. Take fewer rows.")
    height, new = len(picks) // 8, batch_maker()
    ends, columns, values = new(index, (height + 1,)), new(index, (total,)), new(value, (total,))
    kernels.fill_csr(spans, *entries, ends.data_ptr(), columns.data_ptr(), values.data_ptr())
    size = height, width
    return torch.sparse_csr_tensor(ends, columns, values, size, device=_CPU, check_invariants=False)


def coo_rows(matrix: Matrix, picks: Picks) -> Tensor:
    """The entries keep their order. The batch is marked as coalesced if that order makes it so."""
    offsets, entries, width, _, value, _ = matrix
    spans, total = _spans(offsets, picks)
    new = batch_maker()
    indices, values = new(_LONG, (2, total)), new(value, (total,))
    rows = indices.data_ptr()
    in_order = kernels.fill_coo(spans, *entries, width, rows, rows + 8 * total, values.data_ptr())
    if not in_order and (indices[1].min() < 0 or indices[1].max() >= width):
        raise damaged(f"it has a column number outside its width of {width}")
    size = len(picks) // 8, width
    return torch.sparse_coo_tensor(
        indices, values, size, device=_CPU, is_coalesced=in_order, check_invariants=False
    )


def strided_rows(matrix: Matrix, picks: Picks) -> Tensor:
    offsets, entries, width, _, value, _ = matrix
    batch = batch_maker()(value, (len(picks) // 8, width))
    if not kernels.fill_dense(_spans(offsets, picks)[0], *entries, width, batch.data_ptr()):
        raise damaged(f"the columns of a row do not ascend within its width of {width}")
    return batch


def _spans(offsets: tuple[int, int, int], picks: Picks) -> tuple[bytes, int]:
    found = kernels.find_spans(picks, *offsets)
    if found[1] < 0:
        raise damaged("the offsets of its rows do not ascend within its entries")
    return found


def damaged(cause: str) -> TorchShareError:
    return TorchShareError(f"This sparse matrix is damaged: {cause}. Check the code that built its indices.")
