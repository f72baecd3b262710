PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
# The test processes already occupy all cores, so further threads in each only add overhead.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS=1
PYTEST := $(ONE_THREAD) OMP_WAIT_POLICY=PASSIVE THP_MEM_ALLOC_ENABLE=1 $(BIN)/pytest --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-fast lint install

demo: install
	$(BIN)/glionode demo

test: install
	$(PYTEST) --numprocesses 3 --durations=40

test-fast: install
	$(PYTEST) --numprocesses 2 -m 'not slow' --quiet

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

# An environment of another Python version is replaced.
.venv/lib/python$(PYTHON_VERSION):
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml constraints.txt | .venv/lib/python$(PYTHON_VERSION)
	$(BIN)/pip install --quiet --disable-pip-version-check $(PIP_OPTIONS) --constraint constraints.txt --editable '.[dev]'
	touch $@
