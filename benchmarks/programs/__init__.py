"""The suite `programs`: whole jobs, with and without `import torchshare`.

Each module here is an ordinary program, and only `counts` knows of torchshare. A program returns a checksum
of its result, which must be the same with and without the import.
"""

import gc
import importlib
import resource
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

from ..cases import Case, Figures, Ratio, Settings
from ..processes import FORK, import_torchshare
from ..timing import time_of

Program = Callable[[], float]

RATIOS = [
    Ratio("wall time", ["stock"], "torchshare"),
    Ratio("CPU time", ["stock"], "torchshare", "cpu_seconds"),
]


def run(program: Program, with_import: bool, watch: Callable[[BaseProcess], Figures]) -> Figures:
    """Runs a program in a fork, which `watch` starts and waits for.

    Torchshare is imported before the fork, as torch is. An import after it would copy many inherited pages,
    which a real program does not.
    """
    if with_import:
        import_torchshare()
    checksum = FORK.RawValue("d")
    gc.freeze()
    process = FORK.Process(target=lambda: setattr(checksum, "value", program()))
    figures = watch(process)
    if process.exitcode:
        raise RuntimeError(f"the program ended with code {process.exitcode}")
    return figures | {"checksum": checksum.value}


def _times(process: BaseProcess) -> Figures:
    seconds = time_of(lambda: (process.start(), process.join()))
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)  # It includes the children of the program.
    return {"seconds": seconds, "cpu_seconds": usage.ru_utime + usage.ru_stime}


def measure(program: Program, with_import: bool) -> Figures:
    return run(program, with_import, _times)


def cases(
    settings: Settings, trial: Callable[..., Figures] = measure, ratios: Sequence[Ratio] = RATIOS
) -> list[Case]:
    # These imports are here because spawned workers import this package, and must not pay for them.
    from . import actors, arrays, counts, graphs, images, spawned, text, volumes

    importlib.import_module("torch._dynamo")  # The first optimizer would import it, which takes a second.
    graphs.Network()  # The first layer of its kind generates code.
    shrink = 20 if settings.quick else 1
    folder = Path(tempfile.mkdtemp())
    images.write_photos(folder, 384 // shrink)
    programs = {
        "images": ("JPEG DataLoader, small CNN", partial(images.main, folder)),
        "text": ("Padded text DataLoader", partial(text.main, text.make_texts(19_200 // shrink))),
        "graphs": ("PyG training", partial(graphs.main, graphs.make_graphs(6400 // shrink))),
        "volumes": ("DataLoader of 1 to 40 MiB a batch", partial(volumes.main, 60 // shrink)),
        "actors": ("Actors and a learner", partial(actors.main, 600 // shrink)),
        "arrays": ("NumPy batches from a Pool", partial(arrays.main, 600 // shrink)),
        "spawned": ("A model for spawned workers", partial(spawned.main, 1 if settings.quick else 6)),
    }
    matrix = counts.make_counts(40_000 // shrink)
    autoencoder = partial(counts.with_slices, *matrix), partial(counts.with_rows, *matrix)

    def case(name: str, title: str, stock: Program, ours: Program) -> Case:
        trials = {"stock": partial(trial, stock, False), "torchshare": partial(trial, ours, True)}
        return Case(name, title, trials, ratios)

    return [
        *(case(name, title, program, program) for name, (title, program) in programs.items()),
        case("counts", "Autoencoder: SciPy slices, then `Rows`", *autoencoder),
    ]
