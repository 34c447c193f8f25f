"""Judges the targets, and writes the results as Markdown tables and JSON."""

import importlib.metadata
import operator
import os
import platform
import re
import statistics
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .runner import Cell
from .suites import Row, Suite, Target
from .trial import MIB

RELATIONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


class Verdict(NamedTuple):
    target: Target
    figure: float | None  # None where a cell is missing

    @property
    def status(self) -> str:
        if self.figure is None:
            return "not measured"
        return "met" if RELATIONS[self.target.relation](self.figure, self.target.bound) else "MISSED"


class Result(NamedTuple):
    row: Row
    cells: dict[str, Cell]

    def best(self, columns: tuple[str, ...]) -> float | None:
        """The least cost among those of `columns` that were run. None if one failed: it may be the best."""
        cells = [self.cells[column] for column in columns if column in self.cells]
        return (
            None if any(cell.error for cell in cells) else min((cell.value for cell in cells), default=None)
        )

    def verdicts(self) -> list[Verdict]:
        verdicts = []
        for target in self.row.targets:
            over, under = self.best(target.over), self.best(target.under) if target.under else 1.0
            verdicts.append(Verdict(target, None if over is None or under is None else over / under))
        return verdicts


class Report(NamedTuple):
    suite: Suite
    results: list[Result]


def _digits(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:#.3g}".rstrip(".")


def _time_text(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{_digits(seconds * scale)} {unit}"


def percentile_99(cell: Cell) -> float | None:
    samples = cell.samples
    return statistics.quantiles(samples, n=100, method="inclusive")[-1] if len(samples) >= 100 else None


def _latency_text(cell: Cell) -> str:
    tail = percentile_99(cell)
    return f"{_time_text(cell.value)} / " + (
        _time_text(tail) if tail else f"{_time_text(max(cell.samples))}*"
    )


class Unit(NamedTuple):
    caption: str
    stored: str
    text: Callable[[Cell], str]


UNITS = {
    "time": Unit("time for each", "seconds", lambda cell: _time_text(cell.value)),
    "latency": Unit("median / 99th percentile; * is the slowest of under 100", "seconds", _latency_text),
    "bytes": Unit("growth", "bytes", lambda cell: f"{cell.value / MIB:,.1f} MiB"),
    "share": Unit("at the worst moment", "share", lambda cell: f"{cell.value:.3f}"),
}


def _markdown(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cell_text(cell: Cell | None, unit: Unit) -> str:
    return "" if cell is None else "FAILED" if cell.error else unit.text(cell)


def _verdict_line(result: Result, verdict: Verdict) -> list[str]:
    target, figure = verdict
    wanted = f"{target.relation} {target.bound:g}"
    return [result.row.title, target.name, "" if figure is None else f"{figure:.4g}", wanted, verdict.status]


def tables(report: Report) -> str:
    unit = UNITS[report.suite.unit]
    widest_first = sorted(report.results, key=lambda result: -len(result.cells))
    columns = list(dict.fromkeys(column for result in widest_first for column in result.cells))
    figures = [
        [result.row.title, *(_cell_text(result.cells.get(column), unit) for column in columns)]
        for result in report.results
    ]
    parts = [f"## {report.suite.name}: {report.suite.title} ({unit.caption})"]
    parts.append(_markdown([["", *columns], *figures]))
    if verdicts := [
        _verdict_line(result, verdict) for result in report.results for verdict in result.verdicts()
    ]:
        parts.append(_markdown([["", "target", "measured", "wanted", "status"], *verdicts]))
    return "\n\n".join(parts) + "\n"


def _all_cells(reports: list[Report]) -> list[tuple[str, Cell]]:
    return [
        (f"{report.suite.name}/{result.row.name}, {column}", cell)
        for report in reports
        for result in report.results
        for column, cell in result.cells.items()
    ]


def failures(reports: list[Report]) -> list[str]:
    return [f"{place}: {cell.error}" for place, cell in _all_cells(reports) if cell.error]


def transports(reports: list[Report]) -> list[str]:
    return sorted({outcome.transport for _, cell in _all_cells(reports) for outcome in cell.rounds} - {""})


def tally(reports: list[Report]) -> str:
    statuses = [
        verdict.status for report in reports for result in report.results for verdict in result.verdicts()
    ]
    return ", ".join(
        f"{statuses.count(status)} {status.lower()}" for status in ("met", "MISSED", "not measured")
    )


def machine() -> dict[str, str]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    facts = {
        "cpu": f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}",
        "linux": platform.release(),
        "python": platform.python_version(),
    }
    for package in ("torch", "numpy", "tensordict", "ray"):
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def _cell_record(trial_measure: str, cell: Cell) -> dict[str, Any]:
    if cell.error:
        return {"error": cell.error}
    record = {"median": cell.value, "rounds": cell.medians}
    if trial_measure == "throughput":
        record["messages_a_second"] = 1 / cell.value
    elif trial_measure == "latency":
        record |= {"p99": percentile_99(cell), "max": max(cell.samples), "samples": len(cell.samples)}
    return record


def _result_record(result: Result) -> dict[str, Any]:
    cells = {
        column: _cell_record(result.row.cells[column].measure, cell) for column, cell in result.cells.items()
    }
    targets = [
        {**verdict.target._asdict(), "measured": verdict.figure, "status": verdict.status}
        for verdict in result.verdicts()
    ]
    return {"title": result.row.title, "cells": cells, "targets": targets}


def records(reports: list[Report]) -> dict[str, Any]:
    return {
        report.suite.name: {
            "title": report.suite.title,
            "unit": UNITS[report.suite.unit].stored,
            "trial_seconds": report.suite.seconds,
            "rows": {result.row.name: _result_record(result) for result in report.results},
        }
        for report in reports
    }
