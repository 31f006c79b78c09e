# visdom draws offline only on Python 3.12 and newer, so prefer those, pyenv's included.
CANDIDATES = python3.12 python3.13 $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.1[23]*/bin/python) python3 python3.11
PYTHON ?= $(shell for p in $(CANDIDATES); do \
	$$p -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN = .venv/bin

.PHONY: install demo test lint wheel gpu-check

install: .venv/.installed

.venv/.installed: requirements.txt requirements-dev.txt
	@test -n "$(PYTHON)" || { echo "Python 3.11 to 3.13 with venv is needed: make PYTHON=..." >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements-dev.txt
	@# The last visdom for Python 3.11 needs old build tools and an old tornado. Training works without.
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 12))' || { \
		$(BIN)/python -m pip install wheel "setuptools<81" && \
		$(BIN)/python -m pip install --no-build-isolation "visdom==0.2.4" "tornado<6.6"; } || true
	touch $@

demo: install
	$(BIN)/python train.py train --env=demo

test: install
	$(BIN)/python -m pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: install
	$(BIN)/python -m build

gpu-check: install
	PYTHON=$(BIN)/python bash benchmarks/gpu_check.sh
