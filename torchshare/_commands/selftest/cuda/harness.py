"""A second process to check against, and the helpers that the checks share."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any, Self

import cloudpickle

from ...._cuda import driver

_TIMEOUT_S = 60


class NotApplicable(Exception):
    """This machine lacks what a check needs."""


class Peer:
    """A process that runs functions. Their arguments and results cross as in any message."""

    def __init__(self, start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        """Return `function(kept, *args)`, where `kept` is a namespace that lasts as long as the peer."""
        self._pipe.send((cloudpickle.dumps(function), args))
        if not self._pipe.poll(_TIMEOUT_S):
            raise TimeoutError(f"the other process did not answer within {_TIMEOUT_S} s")
        result, error = self._pipe.recv()
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # Otherwise a reference cycle through this frame would keep the arguments alive.

    def keep(self, **objects: object) -> None:
        self.call(lambda kept, objects: kept.__dict__.update(objects), objects)

    def kill(self) -> None:
        self.process.kill()
        self.process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self.process.is_alive():
            self._pipe.send(None)
            self.process.join(_TIMEOUT_S)
        self.kill()
        self._pipe.close()


def _serve(pipe: Connection) -> None:
    kept = SimpleNamespace()
    try:
        while True:
            pipe.send(_answer(pipe, kept))
    except EOFError:
        vars(kept).clear()


def _answer(pipe: Connection, kept: SimpleNamespace) -> tuple[object, Exception | None]:
    try:
        request = pipe.recv()
        if request is None:
            raise EOFError
        return cloudpickle.loads(request[0])(kept, *request[1]), None
    except EOFError:
        raise
    except Exception as error:
        error.add_note(f"In the other process:\n{traceback.format_exc()}")
        return None, error.with_traceback(None)


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: expected {wanted!r:.80}, found {found!r:.80}")


def expect_refusal(words: str, action: Callable[[], object]) -> None:
    try:
        action()
    except RuntimeError as error:
        if words not in str(error):
            raise
    else:
        raise AssertionError(f"expected an error that says {words!r}")


def expect_fork_refusal(obj: object) -> None:
    expect("CUDA counts as started", driver.started(), True)
    with Peer("fork") as child:
        expect_refusal("forked after CUDA", lambda: child.keep(obj=obj))


def reverse_devices(peer: Peer) -> int:
    """Make a peer that has not started CUDA see the GPUs in reverse. Return its ordinal for our cuda:0."""
    count = len(driver.devices())
    if count < 2:
        raise NotApplicable("it takes two GPUs")
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    peer.call(lambda _, value: os.environ.update(CUDA_VISIBLE_DEVICES=value), ",".join(reversed(names)))
    return count - 1


def open_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))
