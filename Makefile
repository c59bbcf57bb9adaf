PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: test test-slow lint demo dev

test: dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

test-slow: dev .venv/.tensorflow
	$(BIN)/pytest -m slow

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: .venv/.demo
	$(BIN)/spillover demo

dev: .venv/.dev

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[demo]'
	touch $@

# The oracle for Keras models. Its pins conflict with ours, so it has an environment of its own.
.venv/.tensorflow: | $(BIN)/pip
	$(PYTHON) -m venv .venv/tensorflow
	.venv/tensorflow/bin/pip install --quiet tensorflow==2.22.1 tf-keras==2.22.0
	touch $@

# torchattacks pins a release of requests from 2020, which the tests do not need.
.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps torchattacks
	touch $@
