# Builds and checks the C. The Makefile at the top includes this.
CFLAGS ?= -O2 -g
LIB ?= src/milkweed/_lib

# Fortified and 64-bit-offset headers rename the very functions that we define.
COMPILE = $(CC) $(CFLAGS) -std=gnu11 -Wall -Wextra -Werror -D_GNU_SOURCE -U_FORTIFY_SOURCE \
	-U_FILE_OFFSET_BITS -fPIC -fno-plt -fvisibility=hidden -Ibuild -Inative/include

# The hooks that only virtual datasets need are a library of their own, so other jobs lack them.
SOURCES_shim = $(filter-out $(SOURCES_virtual),$(wildcard native/shim/*.c native/shim/*/*.c))
SOURCES_virtual = native/shim/virtual/libc.c native/shim/virtual/walks.c
SOURCES_auditor = $(wildcard native/auditor/*.c) \
	$(patsubst %,native/shim/%.c,buffers markers session arrival mounts rights agent doubts trust paths copies held_memory observations checked \
	virtual/real_copies)
SOURCES_pump = $(wildcard native/pump/*.c)
SOURCES_tracer = $(wildcard native/tracer/*.c)
HEADERS = $(wildcard native/*/*.h native/*/*/*.h) src/milkweed/tracing/format/layout.h build/layout.h
LIBRARIES = $(patsubst %,$(LIB)/libmilkweed-%.so,shim virtual auditor pump tracer)

.PHONY: libraries lint-native test-tsan
libraries: $(LIBRARIES)

$(LIBRARIES): native/include/clock.c
PRELOADED = $(filter-out %-pump.so %-auditor.so,$(LIBRARIES))
$(PRELOADED): native/include/hooks.c native/include/exports.map
$(PRELOADED): EXPORTS = -Wl,--version-script=native/include/exports.map
$(LIB)/libmilkweed-pump.so: build/pump_exports.h

# Renamed into place, since a running job may have the old one mapped.
.SECONDEXPANSION:
$(LIB)/libmilkweed-%.so: $$(SOURCES_%) $(HEADERS)
	@mkdir -p $(LIB)
	$(COMPILE) -shared -o $@.new $(filter %.c,$^) $(LDFLAGS) $(EXPORTS) -Wl,--as-needed -ldl -pthread
	@mv $@.new $@

build/layout.h: src/milkweed/abi/layout.py scripts/layout_header.py
	@mkdir -p build
	$(PYTHON) scripts/layout_header.py > $@.new
	@mv $@.new $@

build/pump_exports.h: $(SOURCES_pump) scripts/pump_exports.py
	@mkdir -p build
	$(PYTHON) scripts/pump_exports.py $(SOURCES_pump) > $@.new
	@mv $@.new $@

objects = $(patsubst native/%.c,build/objects/%.o,$(SOURCES_$(1)))

lint-native: $(VENV)/.lint $(foreach name,shim pump tracer,$(call objects,$(name)))
	$(VENV)/bin/clang-format --dry-run --Werror $(wildcard native/*/*.[ch] native/*/*/*.[ch])
	$(PYTHON) scripts/check_circles.py $(call objects,shim)
	$(PYTHON) scripts/check_circles.py $(call objects,pump)
	$(PYTHON) scripts/check_circles.py $(call objects,tracer)
	! grep -niE 'bucket|object|\bS3\b' native/shim/*.[ch]

# Not optimised, so that no call is left out.
build/objects/%.o: native/%.c $(HEADERS) build/pump_exports.h
	@mkdir -p $(@D)
	@$(COMPILE) -O0 -g0 -c -o $@ $<

# The second run must fail: it shows that a race, here in a tier's count of its space, would be caught.
# Old versions of ThreadSanitizer cannot cope with randomised addresses on new kernels.
# It cannot follow a child that shares our memory, so the private tmpfs is left out.
SOURCES_tsan = $(filter-out %/private_tmpfs.c,$(SOURCES_pump))
TSAN = $(COMPILE) -O1 -fsanitize=thread -Inative/pump -pthread
RUN_TSAN = folder=$$(mktemp -d) && trap 'rm -rf $$folder' EXIT && TSAN_OPTIONS=halt_on_error=1 setarch -R
test-tsan: build/tsan/sound build/tsan/racy
	$(RUN_TSAN) build/tsan/sound $$folder
	$(RUN_TSAN) build/tsan/racy $$folder 2>&1 | grep 'SUMMARY: ThreadSanitizer: data race.*_space'

build/tsan/sound: tests/native/pump/threads.c $(SOURCES_tsan) native/include/clock.c $(HEADERS) build/pump_exports.h
	@mkdir -p $(@D)
	$(TSAN) -o $@ $(filter %.c,$^)

build/tsan/racy: build/tsan/sound
	sed 's/ADD(state->used, -cost)/state->used -= cost/' native/pump/store.c > $@.c
	$(TSAN) -o $@ $@.c tests/native/pump/threads.c native/include/clock.c $(filter-out %/store.c,$(SOURCES_tsan))
