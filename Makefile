# onnxruntime, which the tests need, has no build for a later Python than .python-version's.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Both are pure Python. torchattack declares none after 3.13, and torchattacks pins an old requests.
PEERS := --no-deps --ignore-requires-python torchattack torchattacks

.PHONY: test test-slow test-lowest gpu-check lint demo dev

test: dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

test-slow: dev .venv/.tensorflow
	$(BIN)/pytest -m slow

test-lowest: .venv/.lowest
	OMP_NUM_THREADS=1 .venv/lowest/bin/pytest --numprocesses 2

# It installs nothing: it takes .venv if there is one, and otherwise the Python that you name.
gpu-check:
	PYTHONPATH=$(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH)) $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py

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

# Every version that pyproject.toml gives as a floor, exactly.
.venv/.lowest: pyproject.toml | $(BIN)/pip
	$(PYTHON) -m venv .venv/lowest
	grep -oE '[a-z_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > .venv/lowest/floors.txt
	.venv/lowest/bin/pip install --quiet --constraint .venv/lowest/floors.txt --editable '.[dev]'
	.venv/lowest/bin/pip install --quiet $(PEERS)
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	$(PIP) $(PEERS)
	touch $@
