PYTHON ?= python3
VENV ?= .venv
# The tests mostly wait, so more of them than there are cores can run at once.
JOBS ?= 4

include native/native.mk

.PHONY: demo test test-long test-conda test-floors test-seaweedfs lint wheels

# Four nodes on this machine, with and without milkweed. DATA=DIR reads a directory of yours.
demo: $(VENV)/.base libraries
	@$(VENV)/bin/python examples/demo.py $(if $(DATA),"$(DATA)")

# TESTS picks some, long or not, or passes options to pytest. One that lacks its program is skipped, or fails if CI is set.
test: PICKED = $(if $(filter tests%,$(TESTS)),,-m 'not long')
test-long: PICKED = -m long
test test-long: $(VENV)/.test libraries
	@$(VENV)/bin/python -m compileall -q src # for thousands of processes, even under PYTHONDONTWRITEBYTECODE
	PATH="$(abspath $(VENV))/bin:$$PATH" $(VENV)/bin/python -m pytest -q -n $(JOBS) --dist worksteal --ignore tests/launchers $(PICKED) $(TESTS)

# What can differ between S3 servers. S3_SERVER=seaweedfs make test-long runs all its tests against it.
test-seaweedfs: $(VENV)/.test libraries
	S3_SERVER=seaweedfs $(VENV)/bin/python -m pytest -q tests/sources/objects -m 'not simple_server' \
		-k 'real or odd_keys or shell_tools or parallel_ranges or replaced_and or public_bucket'

# A pool, an archive and a bucket, under conda-forge's newest Python and its 3.11. Needs micromamba.
test-conda:
	scripts/check_conda.sh python
	scripts/check_conda.sh python=3.11

test-floors:
	$(PYTHON) scripts/check_floors.py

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
