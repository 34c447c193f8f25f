import json
import re
import sys

from tests.support import ROOT

from .nodes import two_nodes
from .support import finish, output_of


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", text)]


def test_hogwild_classifier():
    accuracy, baseline = numbers(output_of([sys.executable, ROOT / "examples/hogwild_classifier.py"]))
    assert accuracy > baseline + 0.2


def test_actor_learner():
    first, last = numbers(output_of([sys.executable, ROOT / "examples/actor_learner.py"]))
    assert first < 0.5 and last > 0.85


def test_several_hosts():
    with two_nodes([ROOT / "examples/several_hosts.py"]) as launchers:
        first, second = map(finish, launchers)
    accuracy, baseline, _ = numbers(first)
    assert first == second and accuracy > baseline + 0.2


def test_the_benchmark_writes_its_figures_and_its_plot(tmp_path):
    output_of([sys.executable, ROOT / "benchmarks/hogwild.py", "--quick", "--out", tmp_path])
    results = json.loads((tmp_path / "hogwild.json").read_text())
    assert [run["accuracy"] > results["baseline"] + 0.05 for run in results["training"].values()] == [
        True
    ] * 4
    assert (tmp_path / "hogwild.png").read_bytes().startswith(b"\x89PNG")
