"""How a DataLoader makes a batch: sparse samples are stacked, and a table's rows are gathered at once.

The code that does so is imported by the first loader that needs it.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.utils.data import Subset, TensorDataset, default_collate, get_worker_info

from .._compat import names
from .._compat.layouts import SPARSE
from .._heap import family
from .._system import imports
from .installation import Action, Feature, Patch, Undo

Method = Callable[..., Any]

_COLLATE = "torch.utils.data._utils.collate"

# The methods and functions in whose place the gather may work: torch's own, and our replacements for them.
# Whatever the program has put there instead is still called.
_standard: set[object] = set()


def _is_torchs(function: Method) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.utils.data.")


def _standing_in(new: Method, stock: Method) -> Method:
    if _is_torchs(stock):
        _standard.add(new)
    return new


def _map() -> dict[Any, Method]:
    """Torch's table of collate functions by type. It is changed in place, since other code refers to it."""
    return torch.utils.data._utils.collate.default_collate_fn_map


@functools.cache
def _collate() -> ModuleType:
    with imports.lock:
        from .._sparse import collate
    return collate


@functools.cache
def _datasets() -> ModuleType:
    with imports.lock:
        from .._sparse import gather_datasets
    return gather_datasets


def collate_tensors(stock: Method) -> Method:
    is_torchs = _is_torchs(stock)

    def collate_tensor_fn(batch: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        if any(getattr(sample, "layout", None) in SPARSE for sample in batch):
            return _collate().stack_sparse(batch)
        # Torch would have the memory of the batch cleared first.
        if is_torchs and get_worker_info() and family.home() and _collate().is_ordinary(batch[0]):
            return _collate().stack_dense(batch)
        try:
            return stock(batch, *args, **kwargs)
        except RuntimeError as error:
            if "not resizable" not in str(error):
                raise
        # The samples differ in size. A worker allocates the shared batch for the sum of all samples, and then
        # fails to resize it to fit the first, with an obscure error. Stack them as a loader without workers
        # does, which raises an error that names the sizes.
        return torch.stack(list(batch))

    return _standing_in(collate_tensor_fn, stock)


def _enter_tensors() -> Undo:
    functions = _map()
    stock = functions[Tensor]
    ours = functions[Tensor] = collate_tensors(stock)
    return lambda: functions.update({Tensor: stock} if functions.get(Tensor) is ours else {})


def collate_scipy_fn(batch: Sequence[Any], *, collate_fn_map: dict[Any, Method]) -> Any:
    # An entry that the program has added later stands behind ours in the map, but is the one that it wants.
    for kind, function in collate_fn_map.items():
        if function is not collate_scipy_fn and isinstance(batch[0], kind):
            return function(batch, collate_fn_map=collate_fn_map)
    return _collate().stack_scipy(batch)


def _enter_scipy() -> Undo:
    functions, scipy = _map(), sys.modules["scipy.sparse"]
    kinds = scipy.spmatrix, scipy.sparray
    functions.setdefault(kinds, collate_scipy_fn)
    return lambda: functions.get(kinds) is collate_scipy_fn and functions.pop(kinds)


def fetch_rows(stock: Method) -> Method:
    def fetch(self: Any, possibly_batched_index: Any) -> Any:
        if self.auto_collation and self.collate_fn is default_collate:
            table = self.dataset
            while type(table) is Subset and _is_torchs(Subset.__getitems__):
                table = table.dataset
            if gather := _gather_of(table):
                rows = possibly_batched_index
                if table is not self.dataset:
                    rows = _datasets().through(self.dataset, table, rows)
                if (batch := gather(table, rows)) is not None:
                    return batch
        return stock(self, possibly_batched_index)

    return fetch if _is_torchs(stock) and _is_torchs(default_collate) else stock


def _gather_of(table: Any) -> Method | None:
    """The function that takes this data set and row numbers, and returns their batch or None."""
    if type(table) is not TensorDataset:
        # It is looked up on the class, since a wrapper may pass unknown attributes on to the data set in it.
        return getattr(type(table), "_torchshare_batch", None)
    functions = _map()
    usual = TensorDataset.__getitem__ in _standard and functions.get(Tensor) in _standard
    changed = tuple in functions or hasattr(table, "__getitems__")
    return _datasets().collated if usual and not changed else None


def next_batch(stock: Method) -> Method:
    """Torch marks each batch for the profiler even if none runs, which takes as long as a gather."""

    by_rows = torch.utils.data.dataloader._DatasetKind.Map

    def __next__(self: Any) -> Any:
        if profiler._is_profiler_enabled or self._dataset_kind != by_rows or self._sampler_iter is None:
            return stock(self)
        batch = self._next_data()
        self._num_yielded += 1
        return batch

    # With any other name in its code, it may do more than this.
    return (
        __next__ if _is_torchs(stock) and names.IN_LOADERS_NEXT.issuperset(stock.__code__.co_names) else stock
    )


def take_rows(stock: Method) -> Method:
    def __getitem__(self: TensorDataset, index: Any) -> Any:
        if type(index) is int or all(
            getattr(tensor, "layout", None) not in SPARSE for tensor in self.tensors
        ):
            return stock(self, index)
        return tuple(_datasets().indexed(tensor, index) for tensor in self.tensors)

    return _standing_in(__getitem__, stock)


FEATURES = [
    Feature(
        "collate",
        [
            Patch(_COLLATE, "collate_tensor_fn", collate_tensors),
            Action("replacing the entry for Tensor in default_collate_fn_map", _enter_tensors),
        ],
    ),
    Feature(
        "collating SciPy rows",
        [Action("adding SciPy's matrices to default_collate_fn_map", _enter_scipy)],
        when="scipy.sparse",
    ),
    Feature("rows of sparse tensors", [Patch("torch.utils.data", "TensorDataset.__getitem__", take_rows)]),
    Feature(
        "gathering rows", [Patch("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch", fetch_rows)]
    ),
    Feature(
        "quick loaders", [Patch("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", next_batch)]
    ),
]
