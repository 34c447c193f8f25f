"""Measures torchshare beside its peers, prints the results, and saves them as JSON.

It exits with 1 if a trial fails or something arrives wrong. A missed target is only reported.
"""

import argparse
import compileall
import json
import multiprocessing
import os
import re
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from . import machine
from .cases import Settings
from .report.results import Results
from .report.tables import summary
from .runner import SUITES, Failed, run_suite


def _choice(text: str) -> dict[str, list[str]]:
    """Maps each chosen suite to its chosen cases. An empty list stands for all of them."""
    chosen: dict[str, list[str]] = {}
    for name in text.split(","):
        suite, _, case = name.partition("/")
        if suite not in SUITES:
            raise argparse.ArgumentTypeError(f"there is no suite {suite!r}, only {', '.join(SUITES)}")
        chosen.setdefault(suite, []).extend([case] if case else [])
    return chosen


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("results/run.json"), help="default: %(default)s")
    add(
        "--only",
        type=_choice,
        metavar="SUITE[/CASE],..",
        help=f"runs these, and keeps the others' results in the file; the suites are {', '.join(SUITES)}",
    )
    add("--rounds", type=int, default=3, help="turns for each peer (default: %(default)s)")
    add("--seconds", type=float, default=0.5, help="how long a stream is timed (default: %(default)s)")
    add("--tensordict", action="store_true", help="adds TensorDict to the peers of the messages")
    add("--quick", action="store_true", help="one round of tiny trials: a check, not a measurement")
    options = parser.parse_args()
    if options.rounds <= 0 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be above 0")
    if options.quick:
        options.rounds, options.seconds = 1, 0.01
    return options


def _prepare() -> None:
    """Does once what every trial would otherwise pay for."""
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"))
    import torch.multiprocessing  # noqa: F401

    multiprocessing.set_start_method("fork")
    os.environ["PYTHONWARNINGS"] = "ignore:Sparse"  # For spawned workers.
    warnings.filterwarnings("ignore", "Sparse |This DataLoader will create", UserWarning)
    # An installed package has its bytecode, but a checkout may not.
    compileall.compile_dir(Path(__file__).parents[1] / "torchshare", quiet=2)


def _save(run: dict[str, Any], path: Path) -> None:
    text = json.dumps(run, indent=1)
    text = re.sub(r"\[[^][{}]*\]", lambda flat_list: " ".join(flat_list[0].split()), text)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n")


def main() -> int:
    options = _parse_arguments()
    settings = Settings(options.seconds, options.quick, options.tensordict)
    run = {"machine": machine.description(), "quick": options.quick, "suites": {}}
    if options.only and options.out.exists():
        earlier = json.loads(options.out.read_text())
        if (earlier["machine"], earlier["quick"]) != (run["machine"], run["quick"]):
            sys.exit(f"{options.out} is from another machine or another kind of run: choose another --out.")
        run = earlier
    print(f"On {run['machine']}. The load average is {os.getloadavg()[0]:.1f}.")
    began, failures = time.monotonic(), []
    _prepare()
    for suite, only in (options.only or dict.fromkeys(SUITES, ())).items():
        try:
            cases = run_suite(suite, only, settings, options.rounds)
        except Failed as error:
            failures.append(f"{suite}: {error}")
            continue
        run["suites"][suite] = (run["suites"].get(suite, {}) if only else {}) | cases
        _save(run, options.out)
        results = Results({**run, "suites": {suite: cases}})
        failures += results.failures()
        print(f"\n## {suite}, done after {time.monotonic() - began:.0f} s\n\n{summary(results)}\n")
    print(*(f"FAILED {failure}" for failure in failures), f"The results are in {options.out}.", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
