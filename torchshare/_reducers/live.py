"""Objects that belong to a process or a thread: the standard streams, and thread-local data."""

import copyreg
import gc
import io
import operator
import sys
import threading
from collections.abc import Sequence
from typing import Any

from .._compat import probes
from .._pickling import Reduced
from .._pickling.message import current
from ..errors import TorchShareError

# Threads that pickle (_WRITERS) or load (_READERS) messages on behalf of another thread. Each is known by the
# name of its target function, or of its class.
_WRITERS = ("_feed", "_handle_tasks")
_READERS = ("_handle_results", "handle_request", "_ExecutorManagerThread", "_pin_memory_loop")
_SEED = "_torchshare_seed"


class _StreamClasses(type):
    def __subclasscheck__(cls, other: type) -> bool:
        # A notebook or a test runner has its own class of stream.
        return issubclass(other, io.TextIOWrapper) or other in (type(sys.stdout), type(sys.stderr))


class Stream(metaclass=_StreamClasses):
    """The classes that `sys.stdout` and `sys.stderr` may have."""


def reduce_stream(stream: Any) -> Any:
    if not isinstance(stream, io.StringIO):  # Stock pickle copies a StringIO, and programs may rely on that.
        for name in ("stdout", "stderr"):
            if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
                return make_stream, (name,)
    return stream.__reduce_ex__(current().protocol)


def make_stream(name: str) -> Any:
    return getattr(sys, name)


def reduce_thread_local(local: Any) -> Any:
    message = current()
    cls = type(local).__base__ if _SEED in vars(type(local)) else type(local)
    if reduces_itself(cls) or not probes.works("thread-local data"):
        return local.__reduce_ex__(message.protocol)
    values = (message.thread_values or {}).get(id(local))
    if values is None:
        values = dict(local.__dict__)
        if _thread_is(_WRITERS):
            raise TorchShareError(
                "The content of a threading.local cannot be sent: it was out of sight when the message was "
                "queued, and another thread pickles it. Keep it in a plain attribute, list or dict, or send "
                "it through a Pipe or SimpleQueue."
            )
    names = copyreg._slotnames(cls)  # type: ignore[attr-defined]
    slots = {name: getattr(local, name) for name in names if hasattr(local, name)}
    return make_thread_local, (cls, *_arguments_of(local)), (values, slots), None, None, fill_thread_local


def reduces_itself(cls: Any) -> bool:
    return any(
        getattr(cls, name) is not getattr(object, name)
        for name in ("__reduce_ex__", "__reduce__", "__getstate__")
    )


def _arguments_of(local: threading.local) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments with which a subclass's `__init__` is called in each thread.

    `threading.local` does not expose them, so they are found through the garbage collector.
    """
    held = gc.get_referents(local)
    for before, arguments, named in zip(held, held[1:], held[2:], strict=False):
        if before is type(local) and type(arguments) is tuple:
            return arguments, named if type(named) is dict and all(type(k) is str for k in named) else {}
    return (), {}


def _thread_is(kinds: tuple[str, ...]) -> bool:
    thread = threading.current_thread()
    return getattr(getattr(thread, "_target", None) or type(thread), "__name__", None) in kinds


def make_thread_local(cls: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> threading.local:
    if _thread_is(_READERS):
        cls = _seeding(cls)
    return cls.__new__(cls, *arguments, **named)


def _seeding(base: Any) -> type:
    """Returns a subclass of `base` that starts every thread with the values that arrived.

    A helper thread is loading the message, and any other thread may be the one that uses it.
    """
    seed: dict[str, Any] = {}

    def __init__(self: Any, *arguments: Any, **named: Any) -> None:
        base.__init__(self, *arguments, **named)
        self.__dict__.update(seed)

    return type(base.__name__, (base,), {"__init__": __init__, "__module__": base.__module__, _SEED: seed})


def fill_thread_local(local: threading.local, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    values, slots = state
    local.__dict__.update(values)
    vars(type(local)).get(_SEED, {}).update(values)
    for name, value in slots.items():
        setattr(local, name, value)


class WithThreadValues:
    """A wrapper that arrives as `obj`. It records the calling thread's values of `locals_`.

    The rest of the message is pickled with those values, even if another thread pickles it.
    """

    def __init__(self, obj: object, locals_: Sequence[threading.local]) -> None:
        self.obj = obj
        self.values = [(local, dict(local.__dict__)) for local in locals_]

    def __reduce__(self) -> Reduced:
        current().thread_values = {id(local): values for local, values in self.values}
        return operator.getitem, ([self.obj], 0)
