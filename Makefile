PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test test-slow test-gpu test-cluster test-install test-oldest bench

demo: .venv/ready
	$(BIN)/cbmsweep run demo --preset quick
	$(BIN)/cbmsweep report results/demo

# The pages that are written from the code are checked in, so the site needs neither torch nor Ray.
docs: | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt latex2mathml mkdocs mkdocs-material 'mkdocstrings[python]'
	$(BIN)/mkdocs build

test: .venv/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/mkdocs build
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

# The lowest version that each range in pyproject.toml allows. OLDEST_PYTHON may name an older 3.11 than this one.
OLDEST_PYTHON ?= $(PYTHON)
QUICK_TESTS := tests/test_stored_formats.py tests/test_cbmcore/data tests/test_cbmcore/exporting \
	tests/test_cbmcore/training/test_pack.py tests/test_cbmcore/models/encoders/test_backbones.py \
	tests/test_cbmcore/models/encoders/test_hub_encoders.py tests/test_analysis/report/test_two_class_figures.py \
	tests/test_environment.py
test-oldest: .venv/ready-dev
	$(BIN)/uv venv -q --allow-existing --python $(OLDEST_PYTHON) .venv/oldest
	$(BIN)/uv pip install -q --exact --python .venv/oldest --resolution lowest-direct \
		-e '.[clip,hf,medical,onnx,serve]' 'pytest>=8.3' 'pytest-xdist>=3.6' 'httpx>=0.28'
	.venv/oldest/bin/pytest -n 2 -m "not slow" $(QUICK_TESTS)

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
