"""Which kind of column each of the user's objects becomes. `label` names the column in errors."""

import reprlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch
from numpy import ndarray
from torch import Tensor

from ..freezing import freeze
from . import columns, mapped, matrices
from .columns import Column, Dense, Sparse, Strings

_NUMBERS = "biufc"  # NumPy's kinds of dtype that torch has.


def read(value: Any, label: str, layout: torch.layout) -> Column:
    pandas, torch_sparse = sys.modules.get("pandas"), sys.modules.get("torch_sparse")
    if pandas and isinstance(value, pandas.DataFrame):
        if not _is_sparse_frame(value, pandas):
            return _of_table(value.items(), len(value), label)
        stored = [(_at(label, name), series.array.sp_values) for name, series in value.items()]
        value = value.sparse.to_coo()
        for own, part in stored:
            _refuse_rounding(part, value.dtype, own)
    if (arrow := sys.modules.get("pyarrow")) and isinstance(value, arrow.Table | arrow.RecordBatch):
        return _of_table(zip(value.column_names, value.columns, strict=True), len(value), label)
    if torch_sparse and isinstance(value, torch_sparse.SparseTensor):
        value = value.to_torch_sparse_coo_tensor()
    if matrices.is_sparse(value):
        dtype = value.dtype if isinstance(value, Tensor) else _torch_dtype(value.dtype, label)
        return Sparse(matrices.read(value, dtype, label), value.shape[1], dtype, columns.LAYOUTS[layout])
    if isinstance(value, Tensor):
        return _of_tensor(value, label)
    array = _as_array(value, label)
    if array.dtype.kind in "OSUT":
        return Strings(freeze(_checked_strings(array, label)))
    dtype = _torch_dtype(array.dtype, label)
    if (place := mapped.place_of(array)) is not None:
        return mapped.Mapped(array, dtype, place)
    return Dense(numpy.array(array, array.dtype.name, order="C"), dtype)


def _torch_dtype(dtype: numpy.dtype, label: str) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if dtype.kind not in _NUMBERS or not isinstance(found, torch.dtype):
        raise TypeError(f"{label} has the dtype {dtype}, which torch lacks. Convert it with astype().")
    return found


def _of_tensor(tensor: Tensor, label: str) -> Dense:
    if tensor.ndim == 0 or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise TypeError(f"{label} is a scalar, nested, quantized or meta tensor. Give a plain one with rows.")
    array, target = columns.empty(tensor.shape, tensor.dtype)
    target.copy_(tensor.detach())
    return Dense(array, tensor.dtype)


def _is_sparse_frame(frame: Any, pandas: Any) -> bool:
    kinds = set(frame.dtypes)
    return bool(kinds) and all(
        isinstance(each, pandas.SparseDtype) and each.fill_value == 0 for each in kinds
    )


def _at(label: str, name: object) -> str:
    return f"{label}, at {name!r},"


def _of_table(named: Iterable[tuple[object, Any]], length: int, label: str) -> Dense:
    """One table, of the dtype that NumPy gives its columns together."""
    parts = [(_at(label, name), _as_array(each, _at(label, name))) for name, each in named]
    for own, part in parts:
        if part.dtype.kind not in _NUMBERS or part.ndim > 1:
            raise TypeError(f"{own} has no single numbers. Drop it, or give it as a column of its own.")
    table = numpy.empty((length, len(parts)), numpy.result_type(bool, *{p.dtype for _, p in parts}).name)
    for (own, part), target in zip(parts, table.T, strict=True):
        _refuse_rounding(part, table.dtype, own)
        target[:] = part
    return Dense(table, _torch_dtype(table.dtype, label))


def _refuse_rounding(part: ndarray, dtype: numpy.dtype, label: str) -> None:
    if part.dtype.kind in "iu" and dtype.kind in "fc":
        with numpy.errstate(invalid="ignore"):
            if (part.astype(dtype).real.astype(part.dtype) != part).any():
                raise ValueError(
                    f"{label} has integers that {dtype} would round. Make them a column of their own, with "
                    "an integer dtype."
                )


def _as_array(value: Any, label: str) -> ndarray:
    """An array of numbers, or else one that may hold strings."""
    pandas = sys.modules.get("pandas")
    if type(value).__module__.startswith("pyarrow") and getattr(value, "null_count", False):
        raise _missing(label, value.is_null().to_pylist().index(True))
    if pandas and isinstance(value, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
        value = _array_of_series(pandas.Series(value, copy=False), label)
    if numpy.ma.is_masked(value):
        raise _missing(label, numpy.ma.getmaskarray(value).nonzero()[0][0])
    # NumPy would pad a list's strings to one length, turn the numbers among them into strings, and raise for
    # rows of different lengths.
    array = numpy.fromiter(value, object) if isinstance(value, list | tuple) else numpy.asarray(value)
    if array.ndim == 0:
        raise TypeError(f"{label} is a {type(value).__name__}. Give a matrix, an array, a series or a list.")
    if array.dtype == object and array.size and not isinstance(array.flat[0], str | bytes):
        return _numbers_in(array, label)
    return array


def _array_of_series(series: Any, label: str) -> Any:
    if series.dtype.name == "category":
        return series.cat.codes.to_numpy(numpy.int64)  # Torch's losses take no narrower classes.
    if series.dtype.kind not in "fcmM" and series.hasnans:
        raise _missing(label, series.isna().to_numpy().argmax())
    if series.dtype.kind in _NUMBERS and hasattr(series.dtype, "numpy_dtype"):  # A nullable or Arrow dtype.
        missing = {"na_value": numpy.nan} if series.dtype.kind == "f" else {}
        return series.to_numpy(series.dtype.numpy_dtype, **missing)
    return series.to_numpy()


def _numbers_in(objects: ndarray, label: str) -> ndarray:
    """The numbers in an array of objects, each of which may also be a list or an array."""
    shape, per_row = numpy.shape(objects.flat[0]), objects.size // len(objects)
    for place, item in enumerate(objects.flat):
        if shape or type(item) is not float:
            row, found = place // per_row, numpy.asarray(item)
            if found.dtype.kind not in _NUMBERS:
                raise _unfit(label, row, item)
            if found.shape != shape:
                raise ValueError(f"{label} has the shape {shape} in row 0, but {found.shape} in row {row}.")
    numbers = numpy.array(objects.tolist())
    if numbers.dtype.kind in "fc" and (abs(numbers) >= 2**53).any():
        # NumPy makes floats of integers that are mixed with floats, or that are on both sides of 2**63.
        given = numpy.array(objects.tolist(), object)
        whole = [int(item) for item in given.flat if isinstance(item, int | numpy.integer)]
        if len(whole) == given.size and min(whole) >= 0:
            return numpy.array(whole, numpy.uint64).reshape(given.shape)
        for item in whole:
            _refuse_rounding(numpy.array(item), numbers.dtype, label)
    return numbers


def _checked_strings(array: ndarray, label: str) -> Iterator[Any]:
    for row, item in enumerate(array):
        if not isinstance(item, str | bytes):
            raise _unfit(label, row, item)
        yield item.item() if isinstance(item, numpy.generic) else item


def _missing(label: str, row: int) -> ValueError:
    return ValueError(f"{label} has a missing value in row {row}. Fill it in, or drop the row everywhere.")


def _unfit(label: str, row: int, item: object) -> Exception:
    if item is None:
        return _missing(label, row)
    return TypeError(
        f"{label} has {reprlib.repr(item)} in row {row}, but a column holds either numbers or single "
        "strings. For other records, use freeze() in a Dataset of your own."
    )
