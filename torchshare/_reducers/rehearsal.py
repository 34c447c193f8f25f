"""Trial runs of pickling, which change nothing.

A pickler cannot take back what it has written. So anything that may have to be left out is tried first.
"""

import pickle
from typing import Any

from .._pickling import message as _message
from .._pickling.message import Message
from .._system import interrupts
from .table import Table


class Sink:
    def write(self, data: Any) -> None:
        pass


def failure_of(obj: object, message: Message) -> Exception | None:
    """What pickling `obj` into `message` would raise. Nothing is moved, pinned or duplicated."""
    # The pickler is kept, so a model that many attributes refer to is tried once. It is dropped after a
    # failure, since it then remembers objects that it has not finished.
    rehearsal, message.rehearsal = message.rehearsal, None
    if rehearsal is None:
        pickler, dry = pickle.Pickler(Sink()), message.part(dry=True)
        pickler.dispatch_table = dry.table = Table()
        rehearsal = pickler, dry
    error = attempt(obj, *rehearsal)
    if error is None:
        message.rehearsal = rehearsal
    return error


def attempt(obj: object, pickler: pickle.Pickler, dry: Message) -> Exception | None:
    try:
        with _message.during(dry):
            pickler.dump(obj)
    except Exception as error:
        interrupts.reraise(error)
        return error.with_traceback(None)
    return None
