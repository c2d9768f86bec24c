/* Closing any descriptor of a file drops all the process's POSIX locks on it. So once a process has taken one, we
 * neither open nor close that file behind its back. Nothing is ever forgotten, so threads need no lock. */
#include "descriptors.h"

#define CELLS 2048
#define MOST_STEPS 32

static uint64_t cells[CELLS];
static bool is_full; /* Once it is full, every file counts as locked. */

void note_as_locked(uint64_t key) {
    key |= 1;
    for (unsigned step = 0; step < MOST_STEPS; step++) {
        uint64_t found = 0, *cell = &cells[(key / 2 + step) % CELLS];
        if (__atomic_compare_exchange_n(cell, &found, key, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE) || found == key)
            return;
    }
    STORE(is_full, true);
}

bool was_locked(uint64_t key) {
    key |= 1;
    for (unsigned step = 0; step < MOST_STEPS; step++) {
        uint64_t found = LOAD(cells[(key / 2 + step) % CELLS]);
        if (!found || found == key) return found;
    }
    return LOAD(is_full);
}
