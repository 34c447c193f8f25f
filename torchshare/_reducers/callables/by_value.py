"""Sends an object with its functions and classes by value, as part of any message."""

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

from ..._pickling import message as _message
from .. import Reduced
from . import trailer


class ByValue:
    """A wrapper that arrives as `obj` itself, even if `obj` holds closures or a notebook's definitions.

    `make_pickler(file, protocol)` may give a pickler with other rules. Its dispatch table must be a `Table`.
    """

    def __init__(self, obj: object, make_pickler: Callable[[Any, int], Any] | None = None) -> None:
        self.obj, self.make_pickler = obj, make_pickler

    def __reduce__(self) -> Reduced:
        from .code import ValuePickler

        buffer = io.BytesIO()
        make_pickler = self.make_pickler or functools.partial(ValuePickler, known={})
        pickler = make_pickler(buffer, pickle.DEFAULT_PROTOCOL)
        with _message.during(_message.current().part(dry=False)) as part:
            part.table = pickler.dispatch_table
            pickler.dump(self.obj)
            if part.hooks is not None and not part.dry:
                trailer.append_trailer(pickler, buffer, part)
        return pickle.loads, (buffer.getvalue(),)
