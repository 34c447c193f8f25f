"""`Rows` in a file, which must load without torchshare too.

The file holds the state of torch's `StackDataset`, which has the same samples, and a layout. It chooses its
class when it is loaded: `Rows` if torchshare is installed, and otherwise `StackDataset`.
"""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch.utils.data import StackDataset

from ..._pickling import Call, Reduced
from .columns import LAYOUTS, Column, Sparse, Strings


def reduce_rows(columns: list[Column], named: Callable[[list[Any]], Any]) -> Reduced:
    installed = Call(filter, importlib.util.find_spec, ["torchshare"])
    package = Call(next, Call(map, importlib.import_module, installed), None)
    gathers = [column.rows_of for column in columns if isinstance(column, Sparse)]
    state = {
        "datasets": named([*map(_saved, columns)]),
        "_length": columns[0].length,
        "layout": next((str(layout) for layout, gather in LAYOUTS.items() if gather in gathers), None),
    }
    return object.__new__, (Call(getattr, package, "Rows", StackDataset),), state


def arguments_of(state: dict[str, Any]) -> tuple[tuple[Any, ...], torch.layout | None]:
    """The columns and the layout, as `Rows` takes them."""
    columns, layouts = state["datasets"], {str(layout): layout for layout in LAYOUTS}
    return columns if type(columns) is tuple else (columns,), layouts.get(state["layout"])


def _saved(column: Any) -> Any:
    if isinstance(column, Strings):
        return list(column.strings)
    if not isinstance(column, Sparse):
        return _tensor(column.array, column.dtype)
    *indices, values = column.matrix.owner
    parts = [Call(torch.tensor, numpy.asarray(each, numpy.result_type(*indices))) for each in indices]
    shape = column.length, column.matrix.width
    return Call(torch.sparse_csr_tensor, *parts, _tensor(values, column.dtype), shape)


def _tensor(array: numpy.ndarray, dtype: torch.dtype) -> Call:
    """This goes by an array, since torch cannot load its own pickle of some dtypes, such as uint16."""
    plain = numpy.ascontiguousarray(array, array.dtype.name)
    return Call(torch.Tensor.view, Call(torch.tensor, plain), dtype)
