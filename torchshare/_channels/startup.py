"""The start-up data of a spawn or forkserver child, which brings it into the family.

The parent reserves a seat in the heap, which is a placeholder for the child, and passes its descriptor. The
seat keeps the tensors among the child's arguments alive until the child has loaded them or died, whatever
becomes of the parent.
"""

import os
from collections.abc import Callable
from multiprocessing import context, current_process, reduction
from typing import Any

from .. import _config
from .._heap import family
from .._pickling import Call
from .._pickling.message import BARE, Route, thread
from .._system import allocator, imports, interrupts
from ..errors import TorchShareError
from . import replaced, sending

_SEAT = "_torchshare_seat"
_ROUTE = "_torchshare_route"


def dump(stock: Callable[..., None]) -> Callable[..., None]:
    def dump(obj: Any, file: Any, protocol: int | None = None, *args: Any, **kwargs: Any) -> None:
        popen = context.get_spawning_popen()
        if (
            not any(cls.__module__.startswith("multiprocessing.") for cls in type(popen).__mro__)
            or thread.message is not None
        ):
            return stock(obj, file, protocol, *args, **kwargs)
        if type(obj) is dict and "sys_path" in obj:
            return stock({**obj, "torchshare": _invitation(popen)}, file, protocol, *args, **kwargs)
        data, route = Call(arrive, Call(family.join_parent), obj), getattr(popen, _ROUTE, BARE)
        if args or kwargs or protocol is not None or replaced.method(stock) or replaced.pickling():
            return sending.in_the_programs_way(route, lambda: stock(data, file, protocol, *args, **kwargs))
        with imports.lock:
            from .._pickling.by_value import ForChild
        return sending.write_by(file.write, sending.encode(data, route, ForChild()), None)

    return dump


def _invitation(popen: Any) -> Call:
    # The child loads this before it has its sys.path, so it may name only the standard library. It is stored
    # on the child's process object until torchshare is imported, by the main module or by the arguments.
    heap = family.home()
    seat = channel = None
    shelf = []
    if heap is not None:
        with interrupts.suppress(TorchShareError):  # then the child starts a family of its own
            descriptor, channel = heap.reserve_seat()
            setattr(popen, _SEAT, descriptor)
            seat = reduction.DupFd(descriptor)
            shelf = [reduction.DupFd(end) for end in heap.open_shelf()]
    setattr(popen, _ROUTE, Route(channel, kept=[]))
    return Call(setattr, Call(current_process), family.START, (_config.variables(), seat, *shelf))


def arrive(_: None, process: Any) -> Any:
    family.leave_seat()
    return process


def launch(stock: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            if forks := getattr(self, "method", None) == "fork":
                allocator.return_freed_memory()  # Parent and child would each copy a free page to reuse it.
            stock(self, *args, **kwargs)
            if not forks:
                allocator.return_freed_memory()  # The arguments' tensors have just moved to the heap.
        finally:
            vars(self).pop(_ROUTE, None)
            if _SEAT in vars(self):
                os.close(vars(self).pop(_SEAT))

    return __init__
