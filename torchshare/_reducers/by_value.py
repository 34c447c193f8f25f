"""A whole object with its functions and classes by value, inside any message."""

import io
import pickle

from .. import _message
from . import Reduced, trailer


class ByValue:
    """Arrives as `obj` itself, also where that holds closures or what a notebook has defined."""

    def __init__(self, obj: object) -> None:
        self.obj = obj

    def __reduce__(self) -> Reduced:
        from .code import ValuePickler

        buffer = io.BytesIO()
        pickler = ValuePickler(buffer, pickle.DEFAULT_PROTOCOL, {})
        with _message.during(_message.current().part(dry=False)) as part:
            part.table = pickler.dispatch_table
            pickler.dump(self.obj)
            if part.hooks is not None and not part.dry:
                trailer.append_trailer(pickler, buffer, part)
        return pickle.loads, (buffer.getvalue(),)
