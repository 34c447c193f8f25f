"""The suite `programs`: whole jobs, with and without `import torchshare`.

Each module here is an ordinary program that knows nothing of torchshare. Its `main` returns a checksum of
its result, which must be the same with and without the import.
"""

import importlib
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..cases import Case, Figures, Ratio, Settings
from ..processes import FORK, import_torchshare, proc_bytes

SAMPLE_SECONDS = 0.01
RATIOS = [
    Ratio("wall time", ["stock"], "torchshare"),
    Ratio("CPU time", ["stock"], "torchshare", "cpu_seconds"),
]


def _memory_in_use() -> int:
    """The private and shared memory of the whole machine.

    The processes' own counts, such as PSS, miss the shared pages that nobody has mapped: those of unread
    messages and of freed blocks. The machine's count has each page once, but other programs disturb it.
    """
    return proc_bytes("meminfo", "AnonPages", "Shmem")


def measure(program: Callable[[], float], with_import: bool) -> Figures:
    """Runs a program in a fork, from before the import until its processes have ended."""
    checksum = FORK.RawValue("d")

    def run() -> None:
        if with_import:
            import_torchshare()
        checksum.value = program()

    process = FORK.Process(target=run)
    peak = before = _memory_in_use()
    began = time.perf_counter()
    process.start()
    while process.is_alive():
        peak = max(peak, _memory_in_use())
        process.join(SAMPLE_SECONDS)
    seconds = time.perf_counter() - began
    if process.exitcode:
        raise RuntimeError(f"the program ended with code {process.exitcode}")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)  # It includes the children of the program.
    return {
        "seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": peak - before,
        "checksum": checksum.value,
    }


def cases(settings: Settings) -> list[Case]:
    # These imports are here because spawned workers import this package, and must not pay for them.
    from . import actors, arrays, graphs, images, spawned, text

    importlib.import_module("torch._dynamo")  # The first optimizer would import it, which takes a second.
    graphs.Network()  # The first layer of its kind generates code.
    shrink = 20 if settings.quick else 1
    folder = Path(tempfile.mkdtemp())
    images.write_photos(folder, 384 // shrink)
    programs = {
        "images": ("JPEG DataLoader, small CNN", partial(images.main, folder)),
        "text": ("Padded text DataLoader", partial(text.main, text.make_texts(19_200 // shrink))),
        "graphs": ("PyG training", partial(graphs.main, graphs.make_graphs(6400 // shrink))),
        "actors": ("Actors and a learner", partial(actors.main, 600 // shrink)),
        "arrays": ("NumPy batches from a Pool", partial(arrays.main, 600 // shrink)),
        "spawned": ("A model for spawned workers", partial(spawned.main, 1 if settings.quick else 6)),
    }
    return [
        Case(
            name,
            title,
            {"stock": partial(measure, program, False), "torchshare": partial(measure, program, True)},
            RATIOS,
        )
        for name, (title, program) in programs.items()
    ]
