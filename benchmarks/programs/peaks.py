"""The suite `peaks`: the most memory that each whole program takes, with and without `import torchshare`.

Reading a program's memory stops it, so these trials are apart from the timed ones.
"""

from functools import partial
from multiprocessing.process import BaseProcess

from .. import footprint, programs
from ..cases import MIB, Case, Figures, Ratio, Settings

BOUND = Ratio(
    "peak, over stock's plus 5% or 10 MiB", ["torchshare"], "stock", "peak_bytes", "bound_bytes", at_most=1
)


def _peak(process: BaseProcess) -> Figures:
    peak = footprint.peak_of(process)
    return {"peak_bytes": peak, "bound_bytes": max(1.05 * peak, peak + 10 * MIB)}


def cases(settings: Settings) -> list[Case]:
    return programs.cases(settings, partial(programs.run, watch=_peak), [BOUND])
