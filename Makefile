# Every target sets up what it needs in .venv, and leaves git clean.
VENV ?= .venv
BIN := $(VENV)/bin
RECENT := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11 python; do \
	$$name -c '$(RECENT)' 2>/dev/null && echo $$name && break; done)

PIP := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile
# Through pip, which may be set up to find a build without CUDA.
TORCH = $(shell grep -o 'torch==[0-9.]*' pyproject.toml)

# The newest Python that Stepwell supports comes from conda-forge, and has its own environment.
NEWEST := 3.14
NEWEST_PYTHON := .venv-$(NEWEST)-base/bin/python

# This linter is a single program, so pinning it needs no lock file.
OXLINT_VERSION := 1.100.0
OXLINT_HOME := $(VENV)/oxlint-$(OXLINT_VERSION)
OXLINT := $(OXLINT_HOME)/node_modules/.bin/oxlint

PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup

.PHONY: demo test test-all test-reuse test-newest lint lint-js format schema

# Without bytecode, each of the thousands of processes that the tests start compiles Stepwell anew.
unexport PYTHONDONTWRITEBYTECODE

demo: $(VENV)/.has-examples
	examples/demo.sh $(BIN)/stepwell

test: $(VENV)/.has-test
	$(PYTEST)

# These tests cover what depends most on Python's version: bytecode, hooks and processes.
test-reuse: $(VENV)/.has-test
	$(PYTEST) tests/fingerprint tests/observe
	tests/servers/isolated.sh $(PYTEST) --timeout 600 -m "not long and not extras" tests/reuse \
		tests/e2e/test_load_record.py tests/e2e/test_preloading.py tests/e2e/test_lazy_models.py

test-newest: $(NEWEST_PYTHON)
	$(MAKE) test-reuse VENV=.venv-$(NEWEST) PYTHON=$(NEWEST_PYTHON)

# Needs root on Debian, Node.js and micromamba: it installs and starts real servers and engines.
test-all: $(VENV)/.has-test-all
	tests/slow-tier.sh $(BIN)/pytest

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

lint-js: $(OXLINT)
	$(OXLINT) --deny-warnings --format unix src/stepwell/web/static

format: $(VENV)/.has-lint
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .

schema: $(VENV)/.has-test
	$(BIN)/stepwell schema > src/stepwell/stepwell.schema.json

$(NEWEST_PYTHON):
	rm -rf .venv-$(NEWEST)-base
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv-$(NEWEST)-base" \
		--override-channels --channel conda-forge python=$(NEWEST)

$(OXLINT):
	npm install --no-audit --no-fund --no-package-lock --loglevel error \
		--prefix $(OXLINT_HOME) oxlint@$(OXLINT_VERSION)

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or newer isn't on PATH. Name one: make PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(PIP) uv

# uv is many times quicker. pip is for machines that reach only the mirror in its configuration.
$(VENV)/.has-%: pyproject.toml | $(BIN)/uv
	$(if $(filter test-all,$*),$(PIP) $(TORCH))
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[$*]' || $(PIP) --editable '.[$*]'
	@touch $@
