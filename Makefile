PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
CFLAGS ?= -O2 -g
LIB ?= src/milkweed/_lib

# Fortified and 64-bit-offset headers rename the very functions that we define.
COMPILE = $(CC) $(CFLAGS) -std=gnu11 -Wall -Wextra -Werror -D_GNU_SOURCE -U_FORTIFY_SOURCE \
	-U_FILE_OFFSET_BITS -fPIC -fno-plt -fvisibility=hidden -shared -Ibuild -Icommon

LIBRARIES = $(patsubst %/,$(LIB)/libmilkweed-%.so,$(sort $(dir $(wildcard shim/*.c s3shim/*.c pump/*.c tracer/*.c))))

.PHONY: libraries demo test lint wheels
libraries: $(LIBRARIES)

# Four nodes on this machine, with and without milkweed. DATA=DIR reads a directory of yours.
demo: $(VENV)/.base libraries
	@$(VENV)/bin/python examples/demo.py $(if $(DATA),"$(DATA)")

# TESTS picks some, or passes options to pytest. Those whose programs are missing are skipped.
test: $(VENV)/.test libraries
	PATH="$(abspath $(VENV))/bin:$$PATH" $(VENV)/bin/python -m pytest -q -n $(JOBS) --ignore tests/launchers $(TESTS)

lint: $(VENV)/.test $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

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

$(filter-out %-pump.so,$(LIBRARIES)): common/hooks.c

# Renamed into place, since a running job may have the old one mapped.
.SECONDEXPANSION:
$(LIB)/libmilkweed-%.so: $$(wildcard %/*.c %/*.h common/*.h) build/layout.h
	@mkdir -p $(LIB)
	$(COMPILE) -o $@.new $(filter %.c,$^) $(LDFLAGS) -Wl,--version-script=common/exports.map \
		-Wl,--as-needed -ldl -pthread
	@mv $@.new $@

build/layout.h: src/milkweed/layout.py scripts/layout_header.py
	@mkdir -p build
	$(PYTHON) scripts/layout_header.py > $@.new
	@mv $@.new $@
