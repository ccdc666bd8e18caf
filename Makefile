PYTHON ?= python3
BIN := .venv/bin
# Compiling every module would take over a minute, and few of them are ever imported.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

.PHONY: bench demo gpu-check install lint test test-all test-hosts

demo: install
	$(BIN)/fgrpo demo

install: .venv/.installed

bench: .venv/.installed-dev
	PYTHONPATH=benchmarks $(BIN)/python -m speed $(ARGS)

# It installs nothing, so that it needs no network. Run `make install` first, or use your own environment.
gpu-check:
	PYTHONPATH=benchmarks $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m gpu_check $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Each worker has one thread, and so do the processes that it starts.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

test-all: test test-hosts .venv/.installed-peers .venv/trl-oldest/.installed
	$(BIN)/pytest -m slow --ignore tests/integrations/hosts
	PYTHONPATH=$(CURDIR)/.venv/trl-oldest $(BIN)/pytest tests/integrations/test_trl.py

# TRL and verl train on the CPU, each in an environment made as docs/scaling.md says.
test-hosts: export OMP_NUM_THREADS = 1
test-hosts: export HF_HUB_OFFLINE = 1
test-hosts: .venv/trl/.installed .venv/verl/.installed
	.venv/trl/bin/pytest -m slow tests/integrations/hosts/test_trl_training.py
	.venv/verl/bin/pytest -m verl tests/integrations/test_verl.py tests/integrations/hosts/test_verl_training.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/.installed

.venv/.installed-peers: .venv/.installed-dev
	$(INSTALL) '.[dev,wandb,trackio]' 'transformers[serving]'
	touch $@

.venv/trl-oldest/.installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target .venv/trl-oldest trl==1.0.0
	touch $@

.venv/trl/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PYTHON) -m venv .venv/trl
	.venv/trl/bin/python -m pip install --quiet --constraint constraints.txt hypothesis --editable '.[trl]'
	touch $@

# verl needs an older transformers than constraints.txt names.
.venv/verl/.installed: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv --clear .venv/verl
	.venv/verl/bin/python -m pip install --quiet $(shell grep ^torch== constraints.txt) \
		'verl[verl-core]==0.9.1' hypothesis --editable .
	touch $@
