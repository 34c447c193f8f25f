"""Publishes a run: keeps it as benchmarks/published.json, and makes the tables and the plot of the docs."""

import argparse
import json
import sys
from pathlib import Path

from ..runner import SUITES
from .pages import fill
from .results import Results

ROOT = Path(__file__).parents[2]
PUBLISHED = ROOT / "benchmarks/published.json"
PAGES = ("README.md", "docs/performance.md")


def read(path: Path) -> Results:
    return Results(json.loads(path.read_text()))


def why_unfit(results: Results) -> str:
    """Why this run must not go into the docs, or an empty string."""
    if results.quick:
        return "a run with --quick is no measurement"
    if failures := results.failures():
        return f"a trial failed, so run its case again with --only: {failures[0]}"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("run", nargs="?", type=Path, default=PUBLISHED, help="default: the published one")
    path = parser.parse_args().run
    try:
        results = read(path)
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"{path} is not the JSON of `python -m benchmarks`: {error!r}")
    if missing := SUITES.keys() - {row.suite for row in results.rows}:
        sys.exit(f"The docs are unchanged, because the run lacks --only {','.join(sorted(missing))}.")
    if reason := why_unfit(results):
        sys.exit(f"The docs are unchanged, because {reason}.")

    from .plot import draw  # Only the plot needs matplotlib.

    draw(results, ROOT / "docs/figures/peers.png")
    for page in PAGES:
        (ROOT / page).write_text(fill((ROOT / page).read_text(), results))
    PUBLISHED.write_text(path.read_text())
    print(f"Wrote {', '.join(PAGES)}, docs/figures/peers.png and {PUBLISHED.relative_to(ROOT)}.")


if __name__ == "__main__":
    main()
