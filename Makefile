PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-cluster test-install bench

demo: .venv/ready
	$(BIN)/cbmsweep run demo --preset quick
	$(BIN)/python -m analysis.report results/demo

test: .venv/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest -n 2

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
