"""Makes the tables and plots of the docs from the runs in benchmarks/results, and compares the runs."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from .pages import fill
from .results import Results
from .tables import by_run

ROOT = Path(__file__).parents[2]
PAGES = ("README.md", "docs/performance.md")


def read_runs(paths: list[Path]) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in paths]


def published_paths() -> list[Path]:
    return sorted((ROOT / "benchmarks/results").glob("*.json"))


def why_unfit(results: Results) -> str:
    """Why these runs must not go into the docs, or an empty string."""
    if len(results.runs) < 2:
        return "they need two runs or more: `python -m benchmarks --out benchmarks/results/NAME.json`"
    if any(run["quick"] for run in results.runs):
        return "a run with --quick is no measurement"
    if len({run["machine"] for run in results.runs}) > 1:
        return "the runs are from different machines, or from different versions of a library"
    if failures := results.failures():
        return f"a trial failed, so run its case again with --only: {failures[0]}"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "runs", nargs="*", type=Path, help="compares these JSON files instead, and leaves the docs alone"
    )
    paths = parser.parse_args().runs
    try:
        results = Results(read_runs(paths or published_paths()))
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"a file is not the JSON of `python -m benchmarks`: {error!r}")
    print(by_run(results))
    if paths:
        return
    if reason := why_unfit(results):
        sys.exit(f"The docs are unchanged, because {reason}.")

    from .plots import draw  # Only the plots need matplotlib.

    draw(results, ROOT / "docs/figures")
    for page in PAGES:
        (ROOT / page).write_text(fill((ROOT / page).read_text(), results))
    print(f"\nWrote {', '.join(PAGES)} and docs/figures.")


if __name__ == "__main__":
    main()
