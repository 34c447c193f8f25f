"""The package as a stranger gets it: from a wheel, from a git URL, and without a compiler."""

import re
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT, run_command

pytestmark = pytest.mark.timeout(900)

NOT_SOURCE = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist", "results")


def run(*command, cwd, **env):
    return run_command(list(map(str, command)), cwd=cwd, timeout=600, env={"PYTHONPATH": "", **env}).stdout


class Environment:
    """A new virtual environment with torchshare. It borrows torch from this one."""

    def __init__(self, folder, requirement, **env):
        self.folder = folder
        venv.create(folder / "env")
        site = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "env"}))
        pip = sys.executable, "-m", "pip", "--python", folder / "env/bin/python"
        run(*pip, "install", "--no-deps", "--no-cache-dir", requirement, cwd=folder, **env)
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        assert self.python("-c", "import torchshare; print(torchshare.__file__)").startswith(str(site))

    def python(self, *arguments):
        return run(self.folder / "env/bin/python", *arguments, cwd=self.folder)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, with nothing built."""
    folder = shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "torchshare", ignore=NOT_SOURCE)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-m", "All", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    """The sdist, and the wheel that `build` makes from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, source, cwd=folder)
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return sdist, wheel


def test_the_wheel_is_abi3_typed_and_holds_the_package_alone(dist, tmp_path):
    _, wheel = dist
    assert "-cp311-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        extension = archive.extract("torchshare/_native.abi3.so", tmp_path)
    modules = {str(path.relative_to(ROOT)) for path in (ROOT / "torchshare").rglob("*.py")}
    assert names - modules == {
        f"torchshare/{name}" for name in ("py.typed", "_native.pyi", "_native.abi3.so")
    }
    assert modules <= names
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "--dynamic", extension, cwd=tmp_path))
    assert needed and not [name for name in needed if re.search("torch|c10|cuda|python", name)]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_selftest_and_the_demo_run_on_the_heap(origin, source, dist, tmp_path):
    environment = Environment(tmp_path, dist[1] if origin == "wheel" else f"git+{source.as_uri()}")
    selftest = environment.python("-m", "torchshare", "selftest")
    assert selftest.startswith("transport: heap\n") and selftest.endswith("6 passed, 0 failed\n")
    demo = environment.python(source / "examples/text_classifier.py", "--examples", 10_000)
    accuracy, baseline = map(float, re.search(r"accuracy: (\S+) \(baseline (\S+)\)", demo).groups())
    assert "transport: heap\n" in demo and accuracy >= baseline + 0.2


def test_without_a_compiler_it_installs_works_and_says_why_it_is_slow(dist, tmp_path):
    environment = Environment(tmp_path, dist[0], CC="no-such-compiler", CXX="no-such-compiler")
    doctor = environment.python("-m", "torchshare", "doctor")
    assert doctor.startswith("transport: torch\nwhy: the C++ extension is missing")
    assert "install a C++17 compiler" in doctor
    selftest = environment.python("-m", "torchshare", "selftest")
    assert selftest.startswith("transport: torch\n") and selftest.endswith("6 passed, 0 failed\n")


def other_python(folder, *packages):
    if not shutil.which("micromamba"):
        pytest.skip("another Python comes from micromamba, which is not installed")
    run(
        "micromamba",
        "create",
        "-qy",
        "-p",
        folder / "python",
        "-c",
        "conda-forge",
        "pip",
        *packages,
        cwd=folder,
    )
    return folder / "python/bin/python"


def test_a_wheel_from_the_headers_of_3_12_1_counts_references_to_constants(dist, tmp_path):
    """Those headers take None, True and False to be immortal, which they are not in Python 3.11."""
    python = other_python(tmp_path, "python=3.12.1")
    run(python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", dist[0], cwd=tmp_path)
    (wheel,) = tmp_path.glob("*-abi3-*.whl")
    program = """if True:
        import multiprocessing, sys, torch, torchshare

        queue = multiprocessing.Queue()

        def counts_after(messages):
            for _ in range(messages):
                queue.put(torch.ones(1))
                queue.get(timeout=60)
            return [sys.getrefcount(constant) for constant in (None, True, False, NotImplemented)]

        drift = max(abs(a - b) for a, b in zip(counts_after(10), counts_after(1000)))
        print(torchshare.stats().transport, drift < 500)
    """
    assert Environment(tmp_path, wheel).python("-c", program) == "heap True\n"


def test_each_macro_that_returns_a_constant_is_our_own():
    sources = "".join(path.read_text() for path in (ROOT / "torchshare/csrc").rglob("*.*"))
    own = set(re.findall(r"#define (Py_RETURN_\w+) return Py_NewRef\(", sources))
    assert set(re.findall(r"Py_RETURN_\w+", sources)) == own != set()


def test_a_free_threaded_python_installs_it_and_is_told_why_there_is_no_heap(dist, tmp_path):
    python = other_python(tmp_path, "python=3.14", "python-freethreading")
    run(python, "-m", "pip", "install", "--no-deps", "--no-cache-dir", dist[0], cwd=tmp_path)
    # This Python has no torch, so the file that doctor takes its reason from is run by itself.
    (extension,) = tmp_path.glob("python/lib/python3.14t/site-packages/torchshare/_system/extension.py")
    reason = run(python, "-c", f"import runpy; print(runpy.run_path('{extension}')['missing'])", cwd=tmp_path)
    assert reason.startswith("this Python is free-threaded")
