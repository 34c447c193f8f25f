"""The text classifier and the drop-in program in examples/, run as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import torchshare
from examples import corpus
from tests.support import ROOT, TIMEOUT, run_command

COMMAND = [sys.executable, str(ROOT / "examples" / "text_classifier.py")]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}


def run_demo(*arguments):
    return run_command([*COMMAND, *map(str, arguments)], check=False)


def scores(result):
    assert result.returncode == 0, result.stderr
    match = re.search(r"^accuracy: (\d\.\d\d) \(baseline (\d\.\d\d)\)$", result.stdout, re.MULTILINE)
    return float(match[1]), float(match[2])


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.slow
def test_beats_the_baseline_on_the_standard_library():
    result = run_demo("--examples", 10_000)
    accuracy, baseline = scores(result)
    assert accuracy >= baseline + 0.2
    assert f"transport: {torchshare.stats().transport}\n" in result.stdout
    assert re.search(r"[\d,]+ examples a second", result.stdout)
    assert "100%" in result.stderr


@pytest.mark.slow
def test_learns_a_folder_of_mixed_encodings_under_spawn(tmp_path):
    texts = {"french": "le garçon boit un café à côté", "german": "der Bär läuft über die Straße"}
    encodings = ["utf-8", "utf-16", "latin-1"]
    write(tmp_path, {f"{name}/{code}.txt": texts[name].encode(code) for name in texts for code in encodings})
    result = run_demo(tmp_path, "--start-method", "spawn", "--readers", 1, "--workers", 1, "--examples", 2000)
    assert scores(result) == (1.0, 0.5)
    assert "Warning" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "name"), [(0, "reader 0"), (1, "worker 0")])
def test_a_killed_process_ends_the_run(victim, name):
    options = ["--start-method", "fork", "--readers", "1", "--workers", "1", "--examples", "1000000000"]
    with subprocess.Popen([*COMMAND, *options], env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as demo:
        try:
            assert any("0%" in line for line in demo.stderr)
            main = Path(f"/proc/{demo.pid}/task/{demo.pid}/children")
            in_start_order = [psutil.Process(int(pid)) for pid in main.read_text().split()]
            in_start_order[victim].kill()
            _, errors = demo.communicate(timeout=TIMEOUT)
        finally:
            demo.kill()
    assert demo.returncode == 1
    assert f"{name} died with exit code -9" in errors
    assert not any(child.is_running() for child in in_start_order)


def test_the_example_with_a_standard_queue():
    result = run_command([sys.executable, str(ROOT / "examples" / "drop_in.py")])
    assert result.stdout == "1000 sparse batches arrived, with a sum of 64000\n"


@pytest.mark.slow
def test_a_missing_folder_is_one_line_of_error(tmp_path):
    result = run_demo(tmp_path / "nowhere")
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: {tmp_path / 'nowhere'} does not exist")
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({}, "no classes"),
        ({"loose.txt": b"words"}, "no classes"),
        ({"a/empty.txt": b"", "b/blank.txt": b" \n\n"}, "no classes"),
        ({"a/1.txt": b"one", "a/2.txt": b"two", ".git/HEAD": b"ref"}, r"only one class \(a\)"),
        ({"a/1.txt": b"one", "b/1.txt": b"two"}, "too little text"),
    ],
)
def test_unusable_folders_are_refused(tmp_path, files, complaint):
    with pytest.raises(corpus.CorpusError, match=complaint):
        corpus.load(write(tmp_path, files))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "latin-1"])
def test_decoding(encoding):
    assert corpus.decode("déjà vu".encode(encoding)) == "déjà vu"


def test_whole_files_are_held_out(tmp_path):
    files = {f"{name}/{i}.txt": f"{name}{i}\n".encode() * 50 for name in "ab" for i in range(10)}
    data = corpus.load(write(tmp_path, files))
    train, held_out = ({example.text.split()[0] for example in part} for part in (data.train, data.held_out))
    assert (len(train), len(held_out)) == (16, 4)
    assert not train & held_out
