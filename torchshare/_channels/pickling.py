"""ForkingPickler: each dump is a message, on the route that the calling channel has announced."""

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .. import _diagnose, _message
from .._message import Message, thread
from .._reducers import trailer
from .._reducers.table import Table, table_for

_set_up = pickle.Pickler.__init__
_dump = pickle.Pickler.dump
_new = pickle.Pickler.__new__


def _write(pickler: Any, buffer: io.BytesIO, obj: object) -> None:
    outer, route = thread.message, thread.route
    thread.message = message = Message()
    message.table = pickler.dispatch_table
    if route is not None:
        message.route = route
        thread.route = None  # a dump inside a reducer goes wherever that puts it
    if outer is not None and outer.dry:
        message.dry = route is None
    try:
        _dump(pickler, obj)
        if message.hooks is not None and not message.dry:
            trailer.append_trailer(pickler, buffer, message)
    except BaseException as error:
        _message.cancel(message.undo)
        if isinstance(error, Exception):
            _diagnose.add_path(error, obj, message)
        raise
    finally:
        thread.message, thread.route = outer, route
    thread.undo = message.undo


def dumps(stock: Any) -> Any:
    def dumps(cls: type, obj: object, protocol: int | None = None) -> memoryview:
        if cls is not ForkingPickler:
            return stock.__func__(cls, obj, protocol)
        buffer = io.BytesIO()
        pickler: Any = _new(ForkingPickler)
        _set_up(pickler, buffer, protocol)
        pickler.dispatch_table = Table() if protocol is None else table_for(protocol)
        try:
            _write(pickler, buffer, obj)
        except Exception as error:
            route = thread.route
            substitute = route and route.recover and route.recover(error, obj)
            if substitute is None:
                raise
            return memoryview(pickle.dumps(substitute))
        return buffer.getbuffer()

    return classmethod(dumps)


def init(stock: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, file: Any, protocol: int | None = None, *rest: Any, **named: Any) -> None:
        # A message goes through a buffer, since its trailer changes its last byte.
        self._torchshare_files = io.BytesIO(), file.write
        stock(self, self._torchshare_files[0], protocol, *rest, **named)
        table = table_for(protocol)
        table.update(self.dispatch_table)
        self.dispatch_table = table

    return __init__


def dump(stock: Callable[..., None]) -> Callable[..., None]:
    def dump(self: Any, obj: object) -> None:
        if not hasattr(self, "_torchshare_files"):
            return stock(self, obj)
        buffer, write = self._torchshare_files
        buffer.seek(0)
        buffer.truncate()
        _write(self, buffer, obj)
        return write_or_cancel(write, buffer.getvalue())

    return dump


def write_or_cancel(write: Callable[[Any], object], data: Any) -> None:
    """Write this thread's last message."""
    try:
        write(data)
    except (OSError, ValueError):
        # After anything else, such as Ctrl-C, the message may be whole in the channel, and keeps its tickets.
        _message.cancel(thread.undo)
        raise


def dup_fd(stock: Callable[[int], Any]) -> Callable[[int], Any]:
    def DupFd(fd: int) -> Any:
        return None if _message.current().dry else stock(fd)

    return DupFd
