"""The results of a run, and the ratios that follow from them."""

from typing import Any

from ..cases import Ratio


class Row:
    """One case, with the figures of all its rounds."""

    def __init__(self, suite: str, name: str, case: dict[str, Any]) -> None:
        self.suite, self.name = suite, name
        self.title: str = case["title"]
        self.peers: dict[str, dict[str, list[float]]] = case["peers"]
        self.ratios = {ratio["title"]: Ratio(**ratio) for ratio in case["ratios"]}
        self.errors = [f"{peer}: {error}" for peer, error in case["errors"].items()]

    def values(self, peer: str, figure: str = "seconds") -> list[float]:
        return self.peers.get(peer, {}).get(figure, [])

    def quotients(self, title: str) -> list[float]:
        """A ratio in each round. There is none if a peer failed, since that may have been the best."""
        ratio = self.ratios.get(title)
        if ratio is None or not {*ratio.over, ratio.under} <= self.peers.keys():
            return []
        above = zip(*(self.peers[peer][ratio.figure] for peer in ratio.over), strict=True)
        below = self.peers[ratio.under][ratio.under_figure or ratio.figure]
        return [min(rivals) / own for rivals, own in zip(above, below, strict=True) if own]


class Results:
    def __init__(self, run: dict[str, Any]) -> None:
        self.machine: str = run["machine"]
        self.quick: bool = run["quick"]
        suites = run["suites"].items()
        self.rows = [Row(suite, name, case) for suite, cases in suites for name, case in cases.items()]

    def select(self, suite: str, *names: str) -> list[Row]:
        """The rows of a suite that have one of these names, or all of them."""
        return [row for row in self.rows if row.suite == suite and (not names or row.name in names)]

    def failures(self) -> list[str]:
        return [f"{row.suite}/{row.name}, {error}" for row in self.rows for error in row.errors]
