PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
SEAWEEDFS := $(CURDIR)/.seaweedfs
PYTEST := PATH="$$PATH:$(SEAWEEDFS)/bin" $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-slow test-all lint gpu seaweedfs chromium

demo: .venv/.installed
	$(BIN)/shardscan demo

test: .venv/.installed-dev
	$(PYTEST) -m 'not slow'

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow

test-all: test test-slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: .venv/.installed-dev
	PYTHON=$(BIN)/python benchmarks/gpu.sh

# The S3 server for the slow tests, which skip without it.
seaweedfs:
	test -x "$(SEAWEEDFS)/bin/weed" || micromamba create -y -p "$(SEAWEEDFS)" --override-channels -c conda-forge seaweedfs

# The browser for the report's tests, which skip without it. This needs Debian, and root or sudo.
chromium:
	command -v chromium || $(if $(filter 0,$(shell id -u)),,sudo) sh -c \
	  'apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium' >/dev/null

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@ .venv/.installed
