import argparse
import importlib
import math
import re
import sys

import psutil
import pytest
import torch

from tests.support import ROOT

from .nodes import two_nodes
from .support import finish, is_gone, output_of, program, wait_until


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", text)]


@pytest.mark.slow
def test_hogwild_classifier():
    accuracy, baseline = numbers(output_of([sys.executable, ROOT / "examples/hogwild_classifier.py"]))
    assert accuracy > baseline + 0.2


@pytest.mark.slow
def test_word_vectors_resume_after_a_kill_stop_early_and_keep_their_best(tmp_path):
    steps = 100_000
    command = [sys.executable, ROOT / "examples/word_vectors.py", "--out", tmp_path, "--steps", str(steps)]
    command += ["--check-every", "50", "--patience", "2", "--min-gain", "0.01"]
    with program(command) as first:
        assert any(line.startswith("step ") for line in first.stdout), first.stderr.read()
        workers = psutil.Process(first.pid).children()
        first.kill()
        wait_until(lambda: all(is_gone(worker.pid) for worker in workers))
    killed_at = torch.load(tmp_path / "latest.pt")["scheduler"]["last_epoch"]
    assert killed_at >= 50 and len(workers) >= 2

    output = output_of(command)
    assert f"resuming at step {killed_at}\n" in output and "stopping early" in output
    log = re.findall(r"^step (\d+): rate (\S+), loss \S+, held-out score (\S+)$", output, re.MULTILINE)
    for step, rate, _ in log:
        assert killed_at < int(step) < steps
        assert float(rate) == pytest.approx(0.01 * (1 + math.cos(math.pi * int(step) / steps)), abs=1e-10)
    best = torch.load(tmp_path / "best.pt")
    assert best["score"] > 0.58 and best["score"] >= max(float(score) for *_, score in log) - 1e-4
    assert f"best held-out score: {best['score']:.4f}" in output  # measured anew, on the saved weights


def test_word_vectors_keep_a_best_that_is_newer_than_the_latest_checkpoint(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("word_vectors")
    args, words = argparse.Namespace(out=tmp_path, steps=10), ["a", "b"]
    killed = example.Experiment(args, words, torch.zeros(20, dtype=torch.long))
    killed.keep_if_best(0.6)
    killed.save_latest()
    killed.keep_if_best(0.8)  # the kill comes before the next save_latest()
    example.Experiment(args, words, torch.zeros(20, dtype=torch.long)).keep_if_best(0.7)
    assert torch.load(tmp_path / "best.pt")["score"] == 0.8


@pytest.mark.slow
def test_several_hosts():
    with two_nodes([ROOT / "examples/several_hosts.py"]) as launchers:
        first, second = map(finish, launchers)
    accuracy, baseline, _ = numbers(first)
    assert first == second and accuracy > baseline + 0.2
