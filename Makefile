# Each target works alone in a fresh clone: it makes .venv, installs and compiles what it needs.
PYTHON ?= python3
BIN := .venv/bin
OLD := .venv-old
PYTEST := -m pytest -n 2 --dist loadfile --no-loadscope-reorder
NATIVE := $(shell find torchshare/csrc -type f)

.PHONY: demo test test-cuda test-fallback test-old-torch test-install lint bench soak dist clean

demo: .venv/.built
	$(BIN)/python examples/text_classifier.py $(ARGS)

test: .venv/.built .venv/.test
	$(BIN)/python $(PYTEST) --ignore tests/install $(ARGS)

# The product's CUDA code against the simulated driver. Needs no GPU.
test-cuda: .venv/.built .venv/.test
	$(BIN)/python -m pytest tests/cuda $(ARGS)

# The same features on torch's transport.
test-fallback: .venv/.built .venv/.test
	TORCHSHARE_TRANSPORT=torch $(BIN)/python $(PYTEST) tests/transport $(ARGS)

# Torch 2.8, which cannot use the heap, with torch_sparse. Needs micromamba.
test-old-torch: $(OLD)/.ready
	$(OLD)/bin/python -c "import torch_sparse"
	$(OLD)/bin/python $(PYTEST) tests/transport tests/fidelity $(ARGS)

# Builds the sdist and the wheel, and tries them and a git URL outside the checkout.
test-install: .venv/.built .venv/.test
	$(BIN)/python -m pytest tests/install $(ARGS)

lint: .venv/.built .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.built .venv/.test
	$(BIN)/python -m benchmarks.transport $(ARGS)

soak: .venv/.built .venv/.test
	$(BIN)/python -m benchmarks.soak $(ARGS)

dist: .venv/.test
	$(BIN)/python -m build

clean:
	rm -rf .venv $(OLD) build dist results *.egg-info torchshare/*.so

.venv/.base: requirements/base.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/base.txt
	touch $@

.venv/.test: .venv/.base requirements/test.txt requirements/runner.txt
	$(BIN)/pip install --quiet -r requirements/test.txt
	touch $@

# The extension is optional for pip, which then hides the compiler's errors. Here they are shown.
.venv/.built: .venv/.base pyproject.toml $(NATIVE)
	rm -f torchshare/*.so
	$(BIN)/pip install --verbose --no-deps --editable . > .venv/build.log 2>&1 || { cat .venv/build.log; false; }
	[ "$$(uname)" != Linux ] || ls torchshare/_native*.so > /dev/null || { cat .venv/build.log; false; }
	touch $@

$(OLD)/.ready: requirements/runner.txt
	micromamba create --quiet --yes --prefix $(CURDIR)/$(OLD) --channel conda-forge \
		python=3.11 'pytorch=2.8.*=cpu*' pytorch_sparse numpy cloudpickle pip
	$(OLD)/bin/python -m pip install --quiet -r requirements/runner.txt
	touch $@
