"""ForkingPickler, for programs and libraries that call it themselves. Each dump is a message."""

import io
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _diagnose
from .._pickling import message as _message
from .._pickling.message import BARE, Message, thread
from .._reducers.table import table_for
from . import sending


def init(stock: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, file: Any, protocol: int | None = None, /, *rest: Any, **named: Any) -> None:
        # The pickle goes to a buffer first, since appending the trailer of hooks rewrites its last byte.
        self._torchshare_files = io.BytesIO(), file.write
        stock(self, self._torchshare_files[0], protocol, *rest, **named)
        table = table_for(protocol)
        table.update(self.dispatch_table)
        self.dispatch_table = table

    return __init__


def dump(stock: Callable[..., None]) -> Callable[..., None]:
    def dump(self: Any, obj: object, /) -> None:
        if not hasattr(self, "_torchshare_files"):
            return stock(self, obj)
        (buffer, write), table = self._torchshare_files, self.dispatch_table
        buffer.seek(0)
        buffer.truncate()
        own = {Tensor: table[Tensor]} if Tensor in table else {}
        message = _message_for(table)
        try:
            sending.run(message, self, buffer, obj)
        except Exception as error:
            _diagnose.add_path(error, obj, message)
            raise
        finally:
            table.pop(Tensor, None)  # The native reducer serves this message alone.
            table.update(own)
        message.commit()
        write(message.data)
        return None

    return dump


def _message_for(table: Any) -> Message:
    outer = thread.message
    if outer is not None and outer.dry:
        message = outer.part(dry=True)
        message.table = table
        return message
    # If the outer message has no table, a channel has called a pickler that the program gave it, and this
    # dump takes that channel's route. Otherwise the program or a reducer gets the bytes, and has no route.
    for_channel = outer is not None and outer.table is None
    return sending.new_message(outer.route if outer and for_channel else BARE, table)


def dup_fd(stock: Callable[[int], Any]) -> Callable[[int], Any]:
    def DupFd(fd: int) -> Any:
        return None if _message.current().dry else stock(fd)

    return DupFd
