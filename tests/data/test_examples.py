"""The examples and the benchmark of this part run, with real gunicorn workers."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from ..support import ROOT, TIMEOUT, eventually, needs_heap, run_command


@pytest.mark.slow
def test_the_workers_of_a_frozen_data_set_stay_smaller():
    output = run_command([sys.executable, ROOT / "examples/million_records.py", "200000"]).stdout
    frozen, plain = [max(map(int, sizes)) for sizes in re.findall(r"200,000 .* (\d+) and (\d+) MiB", output)]
    assert 2 * frozen < plain


@contextlib.contextmanager
def gunicorn(path, *options):
    command = [sys.executable, "-m", "gunicorn", "--workers=2", f"--bind=unix:{path}", "--no-control-socket"]
    command += ["--timeout=0", "--chdir", ROOT / "examples", *options, "serve_model:app"]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "MODEL_NAME": str(path)}
    server = subprocess.Popen(command, env=env, start_new_session=True)
    try:
        eventually(lambda: path.exists() or server.poll() is not None)
        yield server
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def deploy(path, **options):
    return run_command(
        [sys.executable, ROOT / "examples/serve_model.py"], env={"MODEL_NAME": str(path)}, **options
    )


def ask(path, answers):
    """Note the answer of whichever worker takes the request. Returns how many workers have answered."""
    with socket.socket(socket.AF_UNIX) as client, contextlib.suppress(ConnectionError):
        client.settimeout(TIMEOUT)
        client.connect(str(path))
        client.sendall(b"GET /?text=w1+w77+unknown HTTP/1.0\r\n\r\n")
        with client.makefile("rb") as response:
            if body := response.read().partition(b"\r\n\r\n")[2]:  # a worker that is killed gives none
                answer = json.loads(body)
                answers[answer.pop("worker")] = answer
    return len(answers)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["each imports", "preloaded"])
def test_server_workers_share_a_model_that_outlives_its_builder_and_is_replaced(tmp_path, options):
    path, answers = tmp_path / "http", {}
    with gunicorn(path, *options) as server:
        eventually(lambda: ask(path, answers) == 2)
        first = next(iter(answers.values()))
        assert first["loaded_by"] in ([server.pid] if options else answers)
        os.kill(next(iter(answers)) if options else first["loaded_by"], signal.SIGKILL)
        eventually(lambda: ask(path, answers) == 3)
        assert list(answers.values()) == [first] * 3 and len(first["scores"]) == 3
        deployer, version = map(int, re.findall(r"\d+", deploy(path).stdout))
        answers = {}
        eventually(lambda: ask(path, answers) == 2)
    new, same = answers.values()
    assert (version, new["loaded_by"]) == (1, deployer) and same == new and new["scores"] != first["scores"]


@pytest.mark.slow
def test_a_deploy_without_a_service_says_so(tmp_path):
    result = deploy(tmp_path, check=False)
    assert (result.returncode, result.stderr.strip()) == (1, "The service is not running.")


@needs_heap
@pytest.mark.slow
def test_the_actors_learn_cartpole_although_one_is_killed():
    output = run_command([sys.executable, ROOT / "examples/actor_learner.py"], timeout=170).stdout
    first, last = map(int, re.findall(r"\d+", output))
    assert output.count("has died") == 1 and first < 40 and last > 100
