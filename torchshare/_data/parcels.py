"""A message for another program of this host, which has neither our pipes nor our authentication key."""

import contextlib
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from .._system import forks

_authkey_lock = forks.lock()


class Parcel(NamedTuple):
    """A message that pins its tensors until the receiver, or `discard`, opens it. It can be opened once."""

    message: bytes
    authkey: bytes  # torch's own transport hands descriptors only to processes that know it

    def open(self) -> Any:
        if b"multiprocessing.resource_sharer" not in self.message:
            # The key is needed only to fetch descriptors from the resource sharer, and this message has none.
            return pickle.loads(self.message)
        process = multiprocessing.current_process()
        with _authkey_lock:
            own, process.authkey = process.authkey, self.authkey
            try:
                return pickle.loads(self.message)
            finally:
                process.authkey = own

    def discard(self) -> None:
        """Release what the parcel pins, if its receiver may not have opened it."""
        with contextlib.suppress(Exception):
            self.open()


def pack(obj: object) -> Parcel:
    with _authkey_lock:
        return Parcel(bytes(ForkingPickler.dumps(obj)), bytes(multiprocessing.current_process().authkey))
