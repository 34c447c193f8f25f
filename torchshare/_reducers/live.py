"""Live objects that arrive as their local twins: the standard streams, and thread-local data."""

import io
import operator
import sys
import threading
from collections.abc import Sequence
from typing import Any

from .. import _message
from . import Reduced


def reduce_stream(stream: Any) -> Any:
    if not isinstance(stream, io.StringIO):  # pickle can copy that, and so programs may rely on it
        for name in ("stdout", "stderr"):
            if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
                return make_stream, (name,)
    return stream.__reduce_ex__(_message.current().table.protocol)


def make_stream(name: str) -> Any:
    return getattr(sys, name)


def reduce_thread_local(local: Any) -> Any:
    message = _message.current()
    if reduces_itself(type(local)):
        return local.__reduce_ex__(message.table.protocol)
    values = (message.thread_values or {}).get(id(local))
    if values is None:
        values = dict(local.__dict__)
        if not message.dry and _on_helper_thread():
            _message.leave_out(
                "The content of a threading.local",
                "it was out of sight when the message was queued, and another thread pickles it",
                "Keep it in a plain attribute, list or dict, or send it through a Pipe or SimpleQueue.",
            )
    return make_thread_local, (type(local),), (values,), None, None, fill_thread_local


def reduces_itself(cls: Any) -> bool:
    return any(
        getattr(cls, name) is not getattr(object, name)
        for name in ("__reduce_ex__", "__reduce__", "__getstate__")
    )


def _on_helper_thread() -> bool:
    name = threading.current_thread().name
    return name == "QueueFeederThread" or name.endswith("(_handle_tasks)")


def make_thread_local(cls: type[threading.local]) -> threading.local:
    return cls.__new__(cls)


def fill_thread_local(local: threading.local, state: tuple[dict[str, Any]]) -> None:
    local.__dict__.update(state[0])


class WithThreadValues:
    """Arrives as `obj`, and has the rest of its message use this thread's values of `locals_`."""

    def __init__(self, obj: object, locals_: Sequence[threading.local]) -> None:
        self.obj = obj
        self.values = [(local, dict(local.__dict__)) for local in locals_]

    def __reduce__(self) -> Reduced:
        _message.current().thread_values = {id(local): values for local, values in self.values}
        return operator.getitem, ([self.obj], 0)
