"""The kernels of csrc/rows/gather.h for an installation without the extension.

`picks` holds a 64-bit row number for each row of the batch. `spans` holds two 64-bit numbers for each: the
place of its first entry in the matrix, and its number of entries. Other arguments are addresses and sizes.
"""

from types import SimpleNamespace

import numpy
from numpy import ndarray


def pack(rows: object, length: int) -> bytes | None:
    """The picks for a list of Python's integers that are all in range, and otherwise None."""
    if type(rows) is not list or not set(map(type, rows)) <= {int}:
        return None
    if rows and not -length <= min(rows) <= max(rows) < length:
        return None
    return (numpy.array(rows, numpy.int64) % (length or 1)).tobytes()


def copy_rows(picks: bytes, table: int, stride: int, row_bytes: int, target: int) -> None:
    rows = numpy.frombuffer(picks, numpy.int64)
    if row_bytes:
        _array(target, f"V{row_bytes}", len(rows))[:] = _take(table, f"V{row_bytes}", rows, stride)


def find_spans(picks: bytes, offsets: int, index_bytes: int, stored: int) -> tuple[bytes, int]:
    """The spans and their total of entries, which is -1 if an offset is outside the `stored` entries."""
    rows = numpy.frombuffer(picks, numpy.int64)
    starts, ends = (_take(offsets, f"i{index_bytes}", at).astype(numpy.int64) for at in (rows, rows + 1))
    outside = ((starts < 0) | (ends < starts) | (ends > stored)).any()
    return numpy.stack([starts, ends - starts], 1).tobytes(), -1 if outside else int((ends - starts).sum())


def fill_csr(spans: bytes, *numbers: int) -> None:
    *entries, ends_target, columns_target, values_target = numbers
    counts, columns, values = _entries(spans, *entries)
    _write(ends_target, numpy.concatenate([[0], counts.cumsum()]).astype(columns.dtype))
    _write(columns_target, columns)
    _write(values_target, values)


def fill_coo(spans: bytes, *numbers: int) -> bool:
    """Returns whether the columns of each row ascend, without repeats, from 0 to below the width."""
    *entries, width, rows_target, columns_target, values_target = numbers
    counts, columns, values = _entries(spans, *entries)
    rows = numpy.arange(len(counts), dtype=numpy.int64).repeat(counts)
    _write(rows_target, rows)
    _write(columns_target, columns.astype(numpy.int64))
    _write(values_target, values)
    return _in_order(rows, columns, width)


def fill_dense(spans: bytes, *numbers: int) -> bool:
    """Returns what `fill_coo` returns. If that is False, the batch lacks some values."""
    *entries, width, target = numbers
    counts, columns, values = _entries(spans, *entries)
    rows = numpy.arange(len(counts), dtype=numpy.int64).repeat(counts)
    if not _in_order(rows, columns, width):
        return False
    batch = _array(target, values.dtype.str, len(counts) * width)
    batch.view(numpy.uint8).fill(0)
    batch[rows * width + columns] = values
    return True


def _entries(
    spans: bytes, columns: int, index_bytes: int, values: int, value_bytes: int
) -> tuple[ndarray, ndarray, ndarray]:
    """Each row's number of entries, and the columns and the values of them all."""
    starts, counts = numpy.frombuffer(spans, numpy.int64).reshape(-1, 2).T
    places = numpy.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)
    # NumPy moves an integer several times faster than the same number of plain bytes.
    kind = f"i{value_bytes}" if value_bytes <= 8 else f"V{value_bytes}"
    return counts, _take(columns, f"i{index_bytes}", places), _take(values, kind, places)


def _in_order(rows: ndarray, columns: ndarray, width: int) -> bool:
    ascend = (rows[1:] > rows[:-1]) | (columns[1:] > columns[:-1])
    return not columns.size or bool(ascend.all() and int(columns.min()) >= 0 and int(columns.max()) < width)


def _take(address: int, kind: str, places: ndarray, stride: int | None = None) -> ndarray:
    return _array(address, kind, places.max(initial=-1) + 1, stride)[places]


def _write(address: int, items: ndarray) -> None:
    _array(address, items.dtype.str, len(items))[:] = items


def _array(address: int, kind: str, count: int, stride: int | None = None) -> ndarray:
    if count == 0:  # The address of an empty tensor is null, which NumPy refuses.
        return numpy.empty(0, kind)
    interface = {"version": 3, "data": (address, False), "typestr": numpy.dtype(kind).str, "shape": (count,)}
    strides = None if stride is None else (stride,)
    return numpy.asarray(SimpleNamespace(__array_interface__=interface | {"strides": strides}))
