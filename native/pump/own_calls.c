/* Counts the agent's own metadata calls on the source, which the summary gives as a cost. */
#include "pump.h"

static Session *counting;

QUICK void count_own_calls_in(Session *session) { STORE(counting, session); }

QUICK void count_own_calls(uint64_t calls) {
    if (LOAD(counting)) count(counting, COUNTER_OWN_METADATA_CALLS, calls);
}
