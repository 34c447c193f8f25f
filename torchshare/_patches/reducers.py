"""Registers torchshare's reducers with ForkingPickler, in the place of torch's own and of no others.

A reducer of another library stays, whether it is registered before or after the import, and so does the
removal of torch's. Nothing watches for later changes: the reducers look at the table when they are called.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from .._heap import storages
from .._pickling import Reducer
from .._pickling.kinds import registered
from .._reducers import storage as storage_reducer
from .installation import Action, Patch, Undo

_STOCK_MODULES = ("torch.multiprocessing.reductions", "multiprocessing.connection")
_REGISTERED_BY_TORCH = (Tensor, Parameter, UntypedStorage)


def keep_blocks(stock: Callable[..., Any]) -> Reducer:
    """Wraps a reducer that would copy a storage out of the heap."""

    def reduce_storage(storage: Any, /, *args: Any, **kwargs: Any) -> Any:
        in_heap = type(storage) is UntypedStorage and storages.block_of(storage) is not None
        return storage_reducer.reduce_storage(storage) if in_heap else stock(storage, *args, **kwargs)

    reduce_storage.__wrapped__ = stock  # type: ignore[attr-defined]
    return reduce_storage


def guard_blocks() -> Undo:
    """Makes the reducer that is registered for storages leave those in the heap where they are."""
    _replace_storage_reducer(lambda reducer: keep_blocks(_bare(reducer)))
    return lambda: _replace_storage_reducer(_bare)


def _replace_storage_reducer(change: Callable[[Reducer], Reducer]) -> None:
    if UntypedStorage in registered:  # A library may have removed it.
        registered[UntypedStorage] = change(registered[UntypedStorage])


def registering(reducers: dict[type, Reducer]) -> list[Patch | Action]:
    """The changes that register `reducers`, and that keep them when torch registers its own again."""
    registration = _Registration(reducers)
    return [
        Action("registering the reducers", registration.start),
        Patch("torch.multiprocessing.reductions", "init_reductions", registration.init_reductions),
    ]


def for_class(cls: type, reducer: Reducer) -> Action:
    """The change that registers a reducer for a class that torch has none for."""
    return Action(f"registering a reducer for {cls.__name__}", _Registration({cls: reducer}).start)


class _Registration:
    def __init__(self, reducers: dict[type, Reducer]) -> None:
        self._ours = reducers
        self._displaced: dict[type, Reducer | None] = {}

    def start(self) -> Undo:
        self._claim()
        return self._give_back

    def _claim(self) -> None:
        for cls, reducer in self._ours.items():
            current = registered.get(cls)
            removed = current is None and cls in _REGISTERED_BY_TORCH
            if current is not reducer and not removed and not _is_foreign(current):
                self._displaced[cls], registered[cls] = current, reducer

    def _give_back(self) -> None:
        for cls in self._ours:
            if cls in self._displaced and registered.get(cls) is self._ours[cls]:
                if (stock := self._displaced.pop(cls)) is None:
                    del registered[cls]
                else:
                    registered[cls] = stock

    def init_reductions(self, stock: Callable[..., None]) -> Callable[..., None]:
        def init_reductions(*args: Any, **kwargs: Any) -> None:
            stock(*args, **kwargs)
            self._claim()

        return init_reductions


def _home(function: Any) -> str:
    """The module that defines a function. Its `__module__` may be copied from one that it wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _bare(reducer: Any) -> Any:
    """The reducer without the wrapper of `keep_blocks`."""
    return _bare(reducer.__wrapped__) if _home(reducer) == __name__ else reducer


def _is_foreign(reducer: Reducer | None) -> bool:
    home = _home(_bare(reducer))
    is_ours = home.startswith("torchshare.") or getattr(reducer, "__module__", "") == "torchshare._native"
    return reducer is not None and not is_ours and home not in _STOCK_MODULES
