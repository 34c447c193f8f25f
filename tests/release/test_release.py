"""What release 0.1.0 (commit c0ab5c0) wrote still loads, and the programs written for it still run."""

import pickle
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, run_command
from tests.training.nodes import two_nodes
from tests.training.support import finish

HERE = Path(__file__).parent
COMMIT = "c0ab5c0"


def test_a_checkpoint_with_a_local():
    model = torch.load(HERE / "format-1.pt", weights_only=False)
    assert model(torch.ones(2)).item() == 6
    assert model.seen is model.same and model.seen.get() == {"count": 7}


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a lambda's code is that of one Python version")
def test_a_pickle_with_a_local_of_a_lambda():
    assert pickle.loads((HERE / "format-1-lambda.pickle").read_bytes())["scale"].get() == 42


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = ["git", "-C", ROOT, "archive", "--output", folder / "examples.tar", COMMIT, "examples"]
    if run_command(archive, check=False).returncode != 0:
        pytest.skip("this checkout lacks the history")
    run_command(["tar", "-xf", "examples.tar"], cwd=folder)
    return folder / "examples"


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", text)]


@pytest.mark.slow
def test_its_classifiers_learn(examples):
    accuracy, baseline = numbers(run_command([sys.executable, examples / "hogwild_classifier.py"]).stdout)
    assert accuracy > baseline + 0.2
    output = run_command([sys.executable, examples / "text_classifier.py", "--examples", "10000"]).stdout
    accuracy, baseline = numbers(re.search(r"^accuracy: .*", output, re.MULTILINE)[0])
    assert accuracy >= baseline + 0.2


@pytest.mark.slow
def test_its_actors_learn(examples):
    first, last = numbers(run_command([sys.executable, examples / "actor_learner.py"]).stdout)
    assert first < 0.5 and last > 0.85


@pytest.mark.slow
def test_its_hosts_agree(examples):
    with two_nodes([examples / "several_hosts.py"]) as launchers:
        first, second = map(finish, launchers)
    accuracy, baseline, _ = numbers(first)
    assert first == second and accuracy > baseline + 0.2
