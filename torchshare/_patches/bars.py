"""Lets a tqdm bar be pickled and copied. The copy has the same count, and draws nothing.

The pickle refers only to tqdm and the standard library, so that a file that holds it loads without
torchshare.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from .._pickling import ATOMS, trial
from .._pickling.message import Message, thread
from ..errors import TorchShareError
from .installation import Feature, Patch

_OPTIONS = ("total", "desc", "unit", "unit_scale", "unit_divisor", "leave", "bar_format")
_PLAIN_ITERABLES = (range, list, tuple, dict, set, frozenset, str, bytes)
_OWN_WAY = ("__reduce__", "__getstate__")
# The copy's position, in lines. Tqdm draws nothing below the screen, and does not hand a fixed position on to
# another bar.
_OUT_OF_SIGHT = 10_000


def reduce_bar(stock: Callable[[Any, int], Any]) -> Callable[[Any, int], Any]:
    def __reduce_ex__(self: Any, protocol: int) -> Any:
        cls, base = type(self), sys.modules["tqdm.std"].tqdm
        # A bar that was disabled from the start has no stream, and pickles as it is.
        if not hasattr(self, "fp") or any(
            getattr(cls, name) is not getattr(object, name) for name in _OWN_WAY
        ):
            return stock(self, protocol)
        options = {name: getattr(self, name) for name in _OPTIONS}
        own_display = cls.display is not base.display
        if own_display:  # its format may have fields that only the subclass fills
            del options["bar_format"]
        make = functools.partial(
            base, initial=self.n, file=_nowhere(), position=_OUT_OF_SIGHT, disable=False, **options
        )
        state = {"postfix": self.postfix, "disable": self.disable}
        if type(self.iterable) in _PLAIN_ITERABLES:
            state["iterable"] = self.iterable
        elif self.iterable is not None and (message := thread.message):
            state["iterable"] = message.effect(_iterable_to_send, self.iterable, message)
        added = {name: value for name, value in vars(self).items() if name not in _fields(base)}
        # A subclass that draws elsewhere, as a notebook's does, cannot work without its display. It arrives
        # as a plain tqdm bar.
        if cls is base or own_display:
            return make, (), state | {name: value for name, value in added.items() if type(value) in ATOMS}
        return make, (), (state | added, {"__class__": cls})

    return __reduce_ex__


def _iterable_to_send(iterable: object, message: Message) -> object:
    """A bar that is only stored somewhere must not fail a message, even if it wraps a generator."""
    return iterable if trial.failure_of(iterable, message) is None else _Behind(type(iterable).__name__)


class _Behind:
    """Stands for an iterable that cannot be pickled."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __iter__(self) -> NoReturn:
        raise TorchShareError(
            f"This tqdm bar came from another process, and its {self._kind} could not be pickled. Make the "
            "iterable in this process, and wrap it here."
        )


@functools.cache
def _fields(base: Any) -> frozenset[str]:
    """The attributes that tqdm's own classes set."""
    with base(file=_nowhere(), position=_OUT_OF_SIGHT, disable=False) as bar:
        return frozenset({*vars(bar), "iterable_awaitable", "iterable_next", "iterable_iterator"})


def _nowhere() -> object:
    return types.SimpleNamespace(write=len, flush=int)


FEATURES = [Feature("progress bars", [Patch("tqdm.std", "tqdm.__reduce_ex__", reduce_bar)], when="tqdm.std")]
