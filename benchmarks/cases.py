"""What a suite is made of.

A suite is a module with a function `cases(settings)`, and a line in `runner.SUITES`. The runner imports it in
a process that has imported torch, and forks each trial from there. So a suite must not import torchshare at
its top: a trial that needs torchshare imports it, and the other trials run on stock torch.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

KIB = 1 << 10
MIB = 1 << 20

# What one trial measured. The last word of a name is its unit: `seconds`, `bytes`, or `share` for a part
# of a whole. A figure named `checksum` is not recorded, but must be equal in all trials of a case.
Figures = dict[str, float]
Trial = Callable[[], Figures]


class Settings(NamedTuple):
    seconds: float = 0.5  # how long a trial measures, if it can go on for any time
    quick: bool = False  # asks for tiny sizes, to check that the suite runs
    tensordict: bool = False  # adds TensorDict to the peers of the messages


class Ratio(NamedTuple):
    """One peer's figure divided by another's, in each round. It may have a target."""

    title: str
    over: Sequence[str]  # the peers of the numerator; the smallest of their figures counts
    under: str  # the peer of the denominator
    figure: str = "seconds"
    under_figure: str = ""  # the figure of the denominator, if it differs from the numerator's
    at_least: float | None = None
    at_most: float | None = None


class Case(NamedTuple):
    """One job, with a trial for each peer that can do it."""

    name: str
    title: str
    trials: Mapping[str, Trial]
    ratios: Sequence[Ratio] = ()
    once: bool = False  # whether it runs in the first round only


class WrongResult(Exception):
    """What arrived in a trial is not what was sent."""
