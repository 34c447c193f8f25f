"""Files of format 1 (commit c0ab5c0) still load, and the examples of the last release still run."""

import json
import pickle
import re
import sys
import uuid
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, run_command
from tests.training.nodes import two_nodes
from tests.training.support import finish

HERE = Path(__file__).parent
COMMIT = "2ca5779"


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
def test_its_queue_delivers(examples):
    assert "with a sum of 64000" in run_command([sys.executable, examples / "drop_in.py"]).stdout


@pytest.mark.slow
def test_its_frozen_records_keep_the_workers_smaller(examples):
    output = run_command([sys.executable, examples / "million_records.py", "200000"]).stdout
    frozen, plain = [max(map(int, sizes)) for sizes in re.findall(r"200,000 .* (\d+) and (\d+) MiB", output)]
    assert 2 * frozen < plain


@pytest.mark.slow
def test_its_word_vectors_follow_their_schedule(examples, tmp_path):
    options = "--out", tmp_path, "--steps", "300", "--check-every", "50", "--patience", "100"
    run_command([sys.executable, examples / "word_vectors.py", *options])
    assert torch.load(tmp_path / "latest.pt")["scheduler"]["last_epoch"] == 300
    assert torch.load(tmp_path / "best.pt")["score"] > 0.5


@pytest.mark.slow
def test_its_server_answers(examples, monkeypatch):
    monkeypatch.setenv("MODEL_NAME", uuid.uuid4().hex)
    ask = "from serve_model import app; print(app({'QUERY_STRING': 'text=w1'}, lambda *_: None)[0].decode())"
    assert len(json.loads(run_command([sys.executable, "-c", ask], cwd=examples).stdout)["scores"]) == 3


@pytest.mark.slow
def test_its_hosts_agree(examples):
    with two_nodes([examples / "several_hosts.py"]) as launchers:
        first, second = map(finish, launchers)
    accuracy, baseline, _ = numbers(first)
    assert first == second and accuracy > baseline + 0.2
