"""Measure torchshare beside its peers, and say which targets it meets.

Exits with 1 if a trial fails or a message arrives wrong. A missed target is only reported.
"""

import argparse
import fnmatch
import importlib.util
import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from . import report
from .runner import Runner, why_unavailable
from .suites import SUITES, Row, Suite
from .trial import MIB, PEERS


def _some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return text.split(",")

    return parse


def _parse_arguments() -> argparse.Namespace:
    names = [suite.name for suite in SUITES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transport", description=__doc__)
    add = parser.add_argument
    add("--only", type=_some_of(names), default=names, metavar="SUITE,..", help=", ".join(names))
    add("--rows", default="*", metavar="ROW,..", help="names from --list; * and ? are wildcards")
    add("--peers", type=_some_of(PEERS), default=PEERS, metavar="PEER,..", help=", ".join(PEERS))
    add("--rounds", type=int, help="turns for each trial (default: 1 to 11, by suite)")
    add("--seconds", type=float, help="how long a trial measures, after its warm-up (default: 0.1 or 0.2)")
    add(
        "--quick",
        action="store_true",
        help="one short round, nothing over 16 MiB: a check, not a measurement",
    )
    add("--list", action="store_true", help="print the chosen rows and stop")
    add(
        "--out",
        type=Path,
        default=Path("results"),
        help="folder for tables, JSON and plots (default: results)",
    )
    args = parser.parse_args()
    if any(value is not None and value <= 0 for value in (args.rounds, args.seconds)):
        parser.error("--rounds and --seconds must be above 0")
    args.rounds = args.rounds or (1 if args.quick else None)
    args.seconds = args.seconds or (0.005 if args.quick else None)
    return args


def _is_chosen(row: Row, args: argparse.Namespace) -> bool:
    if args.quick and any(trial.message.size > 16 * MIB for trial in row.cells.values()):
        return False
    return any(fnmatch.fnmatch(row.name.lower(), pattern) for pattern in args.rows.lower().split(","))


def _choose(args: argparse.Namespace, peers: set[str]) -> list[Suite]:
    suites = []
    for suite in SUITES:
        rows = [
            row._replace(cells=cells, rounds=args.rounds or row.rounds)
            for row in suite.rows
            if _is_chosen(row, args)
            and (cells := {column: trial for column, trial in row.cells.items() if trial.peer in peers})
        ]
        if rows and suite.name in args.only:
            suites.append(suite._replace(rows=rows, seconds=args.seconds or suite.seconds))
    return suites


def _run(suite: Suite, runner: Runner) -> report.Report:
    results = []
    for row in suite.rows:
        start = time.monotonic()
        results.append(report.Result(row, runner.run_row(row, row.rounds or suite.rounds, suite.seconds)))
        print(f"{suite.name}/{row.name}: {time.monotonic() - start:.1f} s", file=sys.stderr, flush=True)
    return report.Report(suite, results)


def _save(reports: list[report.Report], notes: list[str], args: argparse.Namespace) -> None:
    """Called after each suite, so that an interrupted run keeps what it has."""
    document = {
        "machine": report.machine(),
        "transports": report.transports(reports),
        "notes": notes,
        "suites": report.records(reports),
    }
    (args.out / "transport.json").write_text(json.dumps(document, indent=1) + "\n")
    (args.out / "transport.md").write_text("\n".join(map(report.tables, reports)))
    if importlib.util.find_spec("matplotlib"):
        from . import plots

        plots.draw(reports[-1], args.out)


def main() -> int:
    args = _parse_arguments()
    used = {
        trial.peer
        for suite in _choose(args, set(args.peers))
        for row in suite.rows
        for trial in row.cells.values()
    }
    skipped = {peer: reason for peer in sorted(used) if (reason := why_unavailable(peer))}
    notes = [f"{peer} is skipped: {reason}" for peer, reason in skipped.items()]
    if not importlib.util.find_spec("matplotlib"):
        notes.append("plots are skipped: matplotlib is not installed")
    suites = _choose(args, used - set(skipped))
    if not suites:
        sys.exit(
            "\n".join([*notes, "error: no row matches --only, --rows and --peers; --list shows them all"])
        )
    if args.list:
        print("\n".join(f"{s.name:<10} {row.name:<22} {row.title}" for s in suites for row in s.rows))
        return 0

    args.out.mkdir(parents=True, exist_ok=True)
    print(", ".join(f"{name} {fact}" for name, fact in report.machine().items()), *notes, "", sep="\n")
    reports: list[report.Report] = []
    with closing(Runner()) as runner:
        for suite in suites:
            reports.append(_run(suite, runner))
            print(report.tables(reports[-1]), flush=True)
            _save(reports, notes, args)

    for failure in report.failures(reports):
        print(f"FAILED {failure}")
    for transport in report.transports(reports):
        print(f"transport: {transport}")
    print(f"targets: {report.tally(reports)}\nresults: {args.out}")
    return 1 if report.failures(reports) else 0


if __name__ == "__main__":
    sys.exit(main())
