"""`Rows`: a data set of matrices and tables, whose batches are gathered at once.

`columns.py` and `mapped.py` have the kinds of column. `reading.py` turns the user's objects into them, and
`matrices.py` checks and orders the sparse ones. `saving.py` writes them to a file.
"""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch.utils.data import Dataset

from ..._pickling import message
from ..._sparse import gather
from . import reading, saving
from .columns import LAYOUTS


class Rows(Dataset[Any]):
    """A data set whose sample `i` is row `i` of each column. It is one copy for all processes.

    `Rows(x, y)` gives samples and batches that unpack as `x, y`, and `Rows({"x": x, "y": y})` gives dicts.
    `data[rows]` is a batch, for a list of row numbers, a slice or a mask.

    Args:
        columns: sparse matrices of SciPy, torch or torch_sparse, dense tensors, NumPy arrays, pandas series,
            frames of numbers, or lists. Each is copied, except a `numpy.memmap`, which stays in its file.
            A categorical column gives its codes, and a column of strings gives a list.
        layout: that of a sparse column's batches: `torch.sparse_csr` (the default), `torch.sparse_coo`, or
            `torch.strided` for dense ones.

    Raises:
        TypeError: If a column holds something other than numbers or strings.
        ValueError: If the columns differ in length, a matrix is damaged, or a value is missing.
    """

    def __init__(self, *columns: Any, layout: torch.layout | None = None) -> None:
        layout = torch.sparse_csr if layout is None else layout
        if layout not in LAYOUTS:
            raise ValueError(
                f"layout is torch.sparse_csr, torch.sparse_coo or torch.strided, not {layout!r}."
            )
        by_name = len(columns) == 1 and isinstance(columns[0], Mapping) and not hasattr(columns[0], "tocsr")
        given = dict(columns[0] if by_name else enumerate(columns))
        if not given:
            raise TypeError("Rows() needs at least one column.")
        self._names = list(given) if by_name else None
        self._columns = [reading.read(value, f"Column {name!r}", layout) for name, value in given.items()]
        self._length = self._columns[0].length
        if any(column.length != self._length for column in self._columns):
            lengths = (
                f"column {name!r} has {own.length:,}" for name, own in zip(given, self._columns, strict=True)
            )
            raise ValueError(f"All columns need the same number of rows, but {', '.join(lengths)}.")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if gather.is_several(index):
            picks = gather.resolve(index, self._length)
            return self._named([column.batch(picks) for column in self._columns], tuple)
        picks = gather.pack([index], self._length) or gather.refuse([index], index, self._length)
        return self._named([column.sample(picks) for column in self._columns], tuple)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._length:,} rows of {len(self._columns)} columns>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self) is not Rows or message.thread.message is not None or vars(self).keys() != _ATTRIBUTES:
            return super().__reduce_ex__(protocol)
        return saving.reduce_rows(self._columns, lambda parts: self._named(parts, tuple))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_columns" in state:
            vars(self).update(state)
        else:
            columns, layout = saving.arguments_of(state)
            Rows.__init__(self, *columns, layout=layout)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _torchshare_batch(self, rows: Any) -> Any:
        """What a DataLoader with the default `collate_fn` delivers, or None if it has to collate samples.

        It has to where a subclass has samples of its own.
        """
        if type(self).__getitem__ is not _GET or hasattr(self, "__getitems__"):
            return None
        if (picks := gather.pack(rows, self._length)) is None:
            return None
        return self._named([column.batch(picks) for column in self._columns], list)

    def _named(self, parts: list[Any], sequence: type) -> Any:
        return sequence(parts) if self._names is None else dict(zip(self._names, parts, strict=True))


_GET = Rows.__getitem__
_ATTRIBUTES = {"_names", "_columns", "_length"}
