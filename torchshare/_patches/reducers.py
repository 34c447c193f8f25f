"""Registers torchshare's reducers with ForkingPickler, in the place of torch's own and of no others.

A reducer of another library stays, whether it is registered before or after the import. One for storages
was written to be called by torch's reducer for tensors, so that one is put back with it. It then gets
every storage but those in the heap, which it could only copy.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from .._compat.torch_names import TypedStorage
from .._heap import storages
from .._reducers import Reducer
from .._reducers import storage as storage_reducer
from .._reducers.table import registered
from .installation import Action, Patch, Undo

_STOCK_MODULES = ("torch.multiprocessing.reductions", "multiprocessing.connection")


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


def storages_go_elsewhere() -> bool:
    """Whether another library has registered a reducer for storages."""
    return _is_foreign(registered.get(UntypedStorage)) or _is_foreign(registered.get(TypedStorage))


def registering(reducers: dict[type, Reducer]) -> list[Patch | Action]:
    """The changes that register `reducers`, and that keep them when torch registers its own again."""
    registration = _Registration(reducers)
    return [
        Action("registering the reducers", registration.start),
        Patch("torch.multiprocessing.reductions", "init_reductions", registration.init_reductions),
        Patch("multiprocessing.reduction", "ForkingPickler.register", registration.register_method),
        Patch("multiprocessing.reduction", "register", registration.register_function),
    ]


def for_class(cls: type, reducer: Reducer) -> Action:
    """The change that registers a reducer for a class that torch has none for."""
    return Action(f"registering a reducer for {cls.__name__}", _Registration({cls: reducer}).start)


class _Registration:
    def __init__(self, reducers: dict[type, Reducer]) -> None:
        self._ours = reducers
        self._displaced: dict[type, Reducer | None] = {}
        self._standing_aside = False

    def start(self) -> Undo:
        self._claim()
        return lambda: self._give_back(*self._ours)

    def _claim(self) -> None:
        for cls, reducer in self._ours.items():
            current = registered.get(cls)
            if current is not reducer and not _is_foreign(current):
                self._displaced[cls], registered[cls] = current, reducer
        self._make_way()

    def _make_way(self) -> None:
        if storages_go_elsewhere():
            self._give_back(Tensor, Parameter, UntypedStorage)
            guard_blocks()
            self._standing_aside = True
        elif self._standing_aside:  # The library has put back the reducer that it had found.
            self._standing_aside = False
            self._claim()

    def _give_back(self, *classes: type) -> None:
        for cls in classes:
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

    def register_function(self, stock: Callable[..., None]) -> Callable[..., None]:
        def register(*args: Any, **kwargs: Any) -> None:
            stock(*args, **kwargs)
            self._make_way()

        return register

    def register_method(self, stock: Any) -> Any:
        return classmethod(self.register_function(stock.__func__))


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
