"""A process that reads the soak's heap again and again, as `python -m torchshare top` does."""

import contextlib
import io
import json
import os
import random
import time

from torchshare._commands import top

from .processes import join, shared_numbers, start

_SECONDS_PER_LOOK = 0.05


class Watcher:
    def __init__(self, rng: random.Random) -> None:
        self._pid = os.getpid()
        self._looks, self._stopping = shared_numbers(1), shared_numbers(1)
        self._process = start("top", self._run, rng, namespaces=0)

    def _run(self, _: random.Random) -> None:
        while not (self._stopping[0] and self._looks[0]):
            with contextlib.redirect_stdout(io.StringIO()) as output:
                top.run(self._pid, as_json=True)
            [heap] = json.loads(output.getvalue())
            if self._pid not in [process["pid"] for process in heap["processes"]]:
                raise AssertionError(f"top does not show the process that runs the soak: {heap}")
            self._looks[0] += 1
            time.sleep(_SECONDS_PER_LOOK)

    def end(self) -> int:
        """Returns how many times it has looked."""
        self._stopping[0] = 1
        join(self._process, (0,))
        return self._looks[0]
