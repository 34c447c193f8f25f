"""The envelope, in which a failure reaches the process that has to raise it.

A feeder thread or a pool's worker that cannot pickle a message has no caller to raise the error to. A pool or
a DataLoader that cannot load a message would wait for it for ever. An envelope serves both cases. It holds a
label, such as the number of a task, and either an error or a pickle. Opening it gives the pickle's object, or
else a stand-in that delivers the error in the way that the channel's reader expects.
"""

import functools
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.data import get_worker_info

from .._diagnose import holds_tensor
from .._heap import family
from .._pickling import Reduced
from .._pickling.message import Message, Route
from .._pickling.namespaces import has_name
from .._system import interrupts
from ..errors import TorchShareError


class Envelope(NamedTuple):
    cargo: str
    label: tuple[Any, ...]
    content: object

    def __reduce__(self) -> Reduced:
        return open_envelope, tuple(self)


def for_failure(route: Route, obj: Any, error: Exception) -> Envelope | None:
    """What to send in the place of `obj`, which cannot be pickled. None if the sender is to raise."""
    cargo = CARGOES.get(route.cargo or "")
    failure = cargo and cargo.pack(error, obj)
    if cargo is None or failure is None:
        return None
    return Envelope(route.cargo or "", tuple(obj[: cargo.labels]) if cargo.labels else (), failure)


def seal(message: Message, obj: Any) -> Message:
    """Put the pickle of `obj` into an envelope, if it has a label and torchshare may fail to load it."""
    cargo = message.route.cargo
    if cargo in LABELLED and b"torchshare" in message.data and type(obj) is tuple:
        message.data = pickle.dumps(Envelope(cargo, obj[: CARGOES[cargo].labels], message.data))
    return message


def open_envelope(cargo: str, label: tuple[Any, ...], content: Any) -> object:
    if type(content) is not bytes:
        return (*label, *CARGOES[cargo].stand_in(content))
    try:
        return pickle.loads(content)
    except Exception as error:
        family.cancel_unread(content)
        interrupts.reraise(error)
        return (*label, *CARGOES[cargo].stand_in(error))


def raise_error(error: Exception) -> NoReturn:
    raise error


def _failed_item(error: Exception, item: object) -> Exception | None:
    """An item with a tensor fails in `get`. For any other, the feeder prints the error, as usual."""
    if isinstance(error, TorchShareError):
        return error
    if not holds_tensor(item):
        return None
    cause = "".join(traceback.format_exception_only(error)).strip()
    return TorchShareError(f"The process that put this item could not pickle it. {cause}")


def _failed_task(error: Exception, _: object) -> None:
    if isinstance(error, StopIteration):  # The loop over `imap` would take it for the end of the results.
        raise RuntimeError("Pickling a task raised StopIteration.") from error


def _refused_result(error: Exception, result: Any) -> Exception | None:
    """Pool reports a result that cannot be sent as MaybeEncodingError. A refusal is both kinds of error."""
    return _refused_result_class()(error, result[2][1]) if isinstance(error, TorchShareError) else None


@functools.cache
def _refused_result_class() -> Any:
    from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]

    class RefusedResult(MaybeEncodingError, TorchShareError):
        def __reduce__(self) -> Reduced:
            return make_refused_result, (self.exc, self.value)

    RefusedResult.__qualname__ = RefusedResult.__name__
    return RefusedResult


def make_refused_result(cause: str, value: str) -> Exception:
    error = _refused_result_class()(None, None)
    error.args = error.exc, error.value = cause, value
    return error


def _failed_batch(error: Exception, item: Any) -> object:
    info = get_worker_info()
    failure = _wrapped(error, f"in DataLoader worker process {info.id if info else 0}, while sending a batch")
    if isinstance(item[1], type(failure)):  # It is the data set's own error, whose class cannot be pickled.
        failure.exc_type, failure.exc_msg = RuntimeError, item[1].exc_msg
    if not has_name(failure.exc_type):
        failure.exc_type = RuntimeError
    return failure


def _wrapped(error: Any, where: str = "while receiving a batch") -> Any:
    """The form in which a DataLoader expects an error."""
    if not isinstance(error, Exception):
        return error
    failure = torch._utils.ExceptionWrapper((type(error), error, error.__traceback__), where)
    if isinstance(error, StopIteration):  # The training loop would take it for the end of the epoch.
        failure.exc_type = RuntimeError
    return failure


class Cargo(NamedTuple):
    """What a queue's pipe carries."""

    labels: int  # How many items at the start of a message form its label, such as a task's number.
    pack: Callable[[Exception, Any], object]  # Gives the failure to send for an object, or None to raise.
    stand_in: Callable[[Any], tuple[Any, ...]]  # Gives the items that follow the label, for a failure.


CARGOES = {
    "objects": Cargo(0, lambda *_: None, raise_error),  # SimpleQueue, and a queue that reports by itself
    "items": Cargo(0, _failed_item, raise_error),  # Queue
    "tasks": Cargo(2, _failed_task, lambda error: (raise_error, (error,), {})),
    "results": Cargo(2, _refused_result, lambda error: ((False, error),)),
    "batches": Cargo(1, _failed_batch, lambda failure: (_wrapped(failure),)),
}
LABELLED = {name for name, cargo in CARGOES.items() if cargo.labels}
