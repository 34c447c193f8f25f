# Each target works alone in a fresh clone: it makes .venv, installs and compiles what it needs.
PYTHON ?= python3
BIN := .venv/bin
# The environments of test-versions. Each is made in this folder, unless it is there already.
ENVS ?= .venv-versions
# The environment of test-cuda-build. Point it to one that has requirements/cuda.txt to save 3 GB of downloads.
CUDA_ENV ?= $(ENVS)/cuda
VERSIONS ?= 2.6 2.8 2.10 2.14
SUITES ?= $(addprefix tests/,channels heap reducers pickling diagnose patches sparse system training cuda compat docs)
# Tests spend much of their time waiting for processes, so three workers keep two cores busy.
PYTEST := -m pytest -n 3 --dist loadfile --no-loadscope-reorder
# Hundreds of processes import these, so they get bytecode even where Python is told to write none.
COMPILE := -m compileall -q torchshare tests/support.py benchmarks
NATIVE := $(shell find torchshare/csrc -type f)

.PHONY: demo test test-all test-cuda test-cuda-build test-fallback test-gpu test-versions test-install lint bench soak dist clean

demo: .venv/.built
	$(BIN)/python examples/text_classifier.py $(ARGS)

test: .venv/.built .venv/.test
	$(BIN)/python $(COMPILE)
	$(BIN)/python $(PYTEST) --ignore tests/install -m "not slow" $(ARGS)

test-all: test
	$(BIN)/python $(PYTEST) --ignore tests/install -m slow $(ARGS)

# The CUDA tests that need only the simulated driver. `make test` runs them too.
test-cuda: .venv/.built .venv/.test
	$(BIN)/python -m pytest tests/cuda $(ARGS)

# Torch's CUDA build on a stand-in for the CUDA runtime: all that test-gpu runs, and then every CUDA test. Needs
# Linux and 5 GB of disk, and no GPU.
test-cuda-build: $(CUDA_ENV)/.ready
	$(CUDA_ENV)/bin/python tests/cuda/stand_in/run.py -u tests/cuda/on_hardware.py
	$(CUDA_ENV)/bin/python tests/cuda/stand_in/run.py -m pytest tests/cuda $(ARGS)

# The same features on torch's transport.
test-fallback: .venv/.built .venv/.test
	TORCHSHARE_TRANSPORT=torch $(BIN)/python $(PYTEST) tests/channels --ignore tests/channels/queue tests/patches tests/reducers/test_layouts.py $(ARGS)

# On a machine with a GPU, in the Python that has its torch, and with no network: compiles in place, then runs
# the selftest, a Hogwild run and a short benchmark, in under eight minutes.
test-gpu:
	$(PYTHON) -u tests/cuda/on_hardware.py

# The tests on the heap, on conda-forge's CPU builds of other versions of torch. Needs micromamba. The one
# extension serves them all. For a single version, use `make test-torch-2.6`.
test-versions: $(VERSIONS:%=test-torch-%)

test-torch-%: .venv/.built $(ENVS)/torch-%/.ready
	$(ENVS)/torch-$*/bin/python $(COMPILE)
	$(ENVS)/torch-$*/bin/python -m torchshare doctor
	$(ENVS)/torch-$*/bin/python -c "import torchshare$(IMPORTS_$*); assert torchshare.stats().transport == 'heap'"
	$(ENVS)/torch-$*/bin/python $(PYTEST) $(SUITES) $(ARGS)

PACKAGES_2.6 := python=3.12
PACKAGES_2.8 := python=3.11 pytorch_sparse
PACKAGES_2.10 := python=3.14
PACKAGES_2.14 := python=3.13
IMPORTS_2.8 := , torch_sparse

# Builds the sdist and the wheel, and tries them and a git URL outside the checkout.
test-install: .venv/.built .venv/.test
	$(BIN)/python -m pytest tests/install $(ARGS)

lint: .venv/.built .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.built .venv/.test
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.built .venv/.test
	$(BIN)/python -m benchmarks.soak $(ARGS)

dist: .venv/.test
	$(BIN)/python -m build

clean:
	rm -rf .venv .venv-versions build dist results *.egg-info torchshare/*.so

.venv/.base: requirements/base.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/base.txt
	touch $@

.venv/.test: .venv/.base requirements/test.txt requirements/runner.txt
	$(BIN)/pip install --quiet -r requirements/test.txt
	touch $@

# The extension is optional for pip, which then hides the compiler's errors. Here they are shown.
.venv/.built: .venv/.base pyproject.toml setup.py $(NATIVE)
	rm -f torchshare/*.so
	$(BIN)/pip install --verbose --no-deps --editable . > .venv/build.log 2>&1 || { cat .venv/build.log; false; }
	[ "$$(uname)" != Linux ] || ls torchshare/_native*.so > /dev/null || { cat .venv/build.log; false; }
	touch $@

$(CUDA_ENV)/.ready: requirements/cuda.txt requirements/runner.txt
	[ -x $(@D)/bin/python ] || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r requirements/cuda.txt
	touch $@

.PRECIOUS: $(ENVS)/torch-%/.ready
$(ENVS)/torch-%/.ready: requirements/runner.txt
	[ -x $(@D)/bin/python ] || micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge \
		'pytorch=$*.*=cpu*' $(PACKAGES_$*) numpy scipy cloudpickle pip
	$(@D)/bin/python -m pip install --quiet -r requirements/runner.txt
	touch $@

# PyPI's newest torch, for `make test-torch-pypi`. It is a CUDA build of several GB.
$(ENVS)/torch-pypi/.ready: requirements/runner.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch numpy scipy cloudpickle -r requirements/runner.txt
	touch $@
