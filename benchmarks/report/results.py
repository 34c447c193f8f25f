"""The results of one or more runs, and the ratios that follow from them."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..cases import Ratio


class Spread(NamedTuple):
    """The values of one ratio in every round, with a list for each run."""

    runs: list[list[float]]

    @property
    def values(self) -> list[float]:
        return [value for run in self.runs for value in run]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def runs_agree(self) -> bool:
        """Whether in every pair of runs, one has its median within the range of the other, or 1% from it."""

        def within(run: list[float], other: list[float]) -> bool:
            return 0.99 * min(other) <= statistics.median(run) <= 1.01 * max(other)

        return all(within(a, b) or within(b, a) for a, b in itertools.combinations(self.runs, 2))


def _quotients(peers: dict[str, dict[str, list[float]]], ratio: Ratio) -> list[float]:
    """The ratio in each round of one run. There is none if a peer failed, since it may have been the best."""
    if not {*ratio.over, ratio.under} <= peers.keys():
        return []
    above = zip(*(peers[peer][ratio.figure] for peer in ratio.over), strict=True)
    below = peers[ratio.under][ratio.under_figure or ratio.figure]
    return [min(rivals) / own for rivals, own in zip(above, below, strict=True) if own]


class Row:
    """One case, with its rounds from every run that has it."""

    def __init__(self, suite: str, name: str, runs: list[dict[str, Any]]) -> None:
        self.suite, self.name, self._runs = suite, name, runs
        self.title: str = runs[0]["title"]
        self.ratios = {ratio["title"]: Ratio(**ratio) for ratio in runs[0]["ratios"]}
        self.errors = [f"{peer}: {error}" for run in runs for peer, error in run["errors"].items()]
        self.peers = list(dict.fromkeys(peer for run in runs for peer in run["peers"]))

    def figures(self, peer: str) -> list[str]:
        return list(dict.fromkeys(name for run in self._runs for name in run["peers"].get(peer, ())))

    def values(self, peer: str, figure: str = "seconds") -> list[float]:
        return [value for run in self._runs for value in run["peers"].get(peer, {}).get(figure, ())]

    def spread(self, ratio: Ratio | str) -> Spread | None:
        """A ratio, or the case's ratio with this title. It is None if it was not measured."""
        wanted = self.ratios.get(ratio) if isinstance(ratio, str) else ratio
        runs = [rounds for run in self._runs if wanted and (rounds := _quotients(run["peers"], wanted))]
        return Spread(runs) if runs else None


class Results:
    def __init__(self, runs: Sequence[dict[str, Any]]) -> None:
        self.runs = runs
        found: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for run in runs:
            for suite, cases in run["suites"].items():
                for name, case in cases.items():
                    found.setdefault((suite, name), []).append(case)
        self.rows = [Row(suite, name, records) for (suite, name), records in found.items()]

    def select(self, suite: str, *names: str) -> list[Row]:
        """The rows of a suite that have one of these names, or all of them."""
        return [row for row in self.rows if row.suite == suite and (not names or row.name in names)]

    def failures(self) -> list[str]:
        return [f"{row.suite}/{row.name}, {error}" for row in self.rows for error in row.errors]


def spreads(rows: Sequence[Row]) -> Iterator[tuple[Row, Ratio, Spread]]:
    """Every ratio that was measured in these rows."""
    for row in rows:
        for ratio in row.ratios.values():
            if spread := row.spread(ratio):
                yield row, ratio, spread
