PYTHON ?= python3
BIN := .venv/bin
# Its date says when the environment last matched the two files that describe it.
READY := .venv/.ready

PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# PyPI's torch for Linux brings about 3 GB of CUDA libraries, which this index's build lacks.
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

.PHONY: install demo test test-quick test-sklearn test-cuda lint bench bench-cuda

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@[ "$$(uname)" != Linux ] || command -v nvidia-smi >/dev/null \
		|| $(PIP) --no-deps --retries 0 --index-url $(TORCH_CPU_INDEX) torch 2>/dev/null \
		|| echo "The CPU build of torch is unavailable, so the CUDA build is installed."
	$(PIP) --editable ".[dev]"
	$(BIN)/python -m compileall -q torchlogreg
	touch $@

demo: $(READY)
	$(BIN)/python scripts/train.py model=softmax data=digits

test: $(READY)
	$(BIN)/python -m pytest -q --numprocesses auto $(ARGS)

test-quick: $(READY)
	$(BIN)/python -m pytest -q --numprocesses auto -m "not slow" $(ARGS)

test-sklearn: $(READY)
	FULL_SKLEARN_SUITE=1 $(BIN)/python -m pytest -q tests/estimator/test_scikit_learn_suite.py $(ARGS)

test-cuda: $(READY)
	$(BIN)/python -m pytest -q -rs -m cuda $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	benchmarks/run $(ARGS)

bench-cuda: $(READY)
	$(BIN)/python -m benchmarks.cuda $(ARGS)
