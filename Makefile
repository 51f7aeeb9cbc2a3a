PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test test-slow test-gpu test-cluster test-install bench

demo: .venv/ready
	$(BIN)/cbmsweep run demo --preset quick
	$(BIN)/python -m analysis.report results/demo

# The pages that are written from the code are checked in, so the site needs neither torch nor Ray.
docs: | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt latex2mathml mkdocs mkdocs-material 'mkdocstrings[python]'
	$(BIN)/mkdocs build

test: .venv/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/mkdocs build --quiet
	$(BIN)/python -m compileall -q cbmcore sweeps analysis
	$(BIN)/pytest -n 2 -m "not slow"

test-slow: .venv/ready-dev
	$(BIN)/pytest -n 2 -m slow

# It installs nothing, and runs on any Python with torch, timm, pydantic and pytest: make test-gpu GPU_PYTHON=python3
GPU_PYTHON ?= $(if $(wildcard $(BIN)/pytest),$(BIN)/python,$(PYTHON))
test-gpu:
	CBMSWEEP_REAL_GPU=1 $(GPU_PYTHON) -m pytest -o addopts=-ra --confcutdir tests/test_gpu tests/test_gpu
	$(GPU_PYTHON) -m benchmarks.fine_tuning

# Needs root, sshd, rsync and iproute2.
test-cluster: .venv/ready-dev
	$(BIN)/pytest -s tests/manual/ray_up.py

test-install: .venv/ready-dev
	$(BIN)/pytest tests/manual/install.py

bench: .venv/ready-bench
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/ready: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/ready-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[$*]'
	touch $@ .venv/ready
