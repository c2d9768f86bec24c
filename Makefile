PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2

include native/native.mk

.PHONY: demo test lint wheels

# Four nodes on this machine, with and without milkweed. DATA=DIR reads a directory of yours.
demo: $(VENV)/.base libraries
	@$(VENV)/bin/python examples/demo.py $(if $(DATA),"$(DATA)")

# TESTS picks some, or passes options to pytest. Those whose programs are missing are skipped.
test: $(VENV)/.test libraries
	PATH="$(abspath $(VENV))/bin:$$PATH" $(VENV)/bin/python -m pytest -q -n $(JOBS) --ignore tests/launchers $(TESTS)

lint: $(VENV)/.test $(VENV)/.lint lint-native
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/python scripts/check_doors.py

wheels: $(VENV)/.release
	$(VENV)/bin/python -m build --sdist
	MILKWEED_WHEEL_ARCH=x86_64 $(VENV)/bin/python -m build --wheel
	MILKWEED_WHEEL_ARCH=aarch64 $(VENV)/bin/python -m build --wheel

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "milkweed needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install -q -e '.$(if $(filter base,$*),,[$*])'
	@touch $@

include launchers.mk
