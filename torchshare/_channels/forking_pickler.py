"""ForkingPickler, for programs and libraries that call it themselves. Each dump is a message."""

import io
import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._pickling.kinds import Table
from .._pickling.message import BARE, Message, current, thread
from .._pickling.pickler import dump as dump_message
from .._pickling.trial import Trial
from ..errors import TorchShareError
from . import sending


def init(stock: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, file: Any, protocol: int | None = None, /, *rest: Any, **named: Any) -> None:
        # The pickle goes to a buffer first, since appending the trailer of hooks rewrites its last byte.
        self._torchshare_files = io.BytesIO(), file.write
        stock(self, self._torchshare_files[0], protocol, *rest, **named)
        self.dispatch_table = table = Table(self.dispatch_table)
        if protocol is not None:
            table.protocol = pickle.HIGHEST_PROTOCOL if protocol < 0 else protocol

    return __init__


def dump(stock: Callable[..., None]) -> Callable[..., None]:
    def dump(self: Any, obj: object, /) -> None:
        if not hasattr(self, "_torchshare_files"):
            return stock(self, obj)
        (buffer, write), table, outer = self._torchshare_files, self.dispatch_table, thread.message
        buffer.seek(0)
        buffer.truncate()
        if isinstance(outer, Trial):  # A reducer has called us, and nothing may be pinned for it.
            trial = Trial(outer, outer.rules)
            trial.table = table
            dump_message(obj, trial, self, buffer)
            return write(buffer.getvalue())
        # If the outer message has no table, a channel has called a pickler that the program gave it, and this
        # dump takes that channel's route. Otherwise the program or a reducer gets the bytes, with no route.
        message = Message(outer.route if outer is not None and outer.table is None else BARE)
        message.table, own = table, {Tensor: table[Tensor]} if Tensor in table else {}
        try:
            sending.run(obj, message, self, buffer)
        finally:
            table.pop(Tensor, None)  # The native reducer serves this message alone.
            table.update(own)
        message.commit()
        write(message.data)
        return None

    return dump


def dup_fd(stock: Callable[[int], Any]) -> Callable[[int], Any]:
    """Any reducer may call `DupFd`, which keeps a descriptor open until a receiver has fetched it."""

    def DupFd(fd: int) -> Any:
        if current().route.copy_storage is not None:
            raise TorchShareError(
                "A descriptor, such as that of a Connection or a socket, can go to one process only, and "
                "this value is for many. Wrap it in torchshare.Local(factory), which builds one in each."
            )
        return current().effect(stock, fd)

    return DupFd
