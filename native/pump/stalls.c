/* Times the calls on the source that are under way, so that a hung mount can be told from a slow one:
 * on a slow one each call returns, however long a whole file takes. */
#include "pump.h"

#define MOST_TIMED 512

static int64_t begun_at[MOST_TIMED + 1]; /* 0 for none; the last is shared by calls that find no other */

/* Starts a timer, and returns its number. The call counts as begun only once `patience` has run out. */
QUICK int begin_source_call(int64_t patience) {
    int64_t now = now_ms() + patience;
    int timer = 0;
    for (; timer < MOST_TIMED; timer++)
        if (!LOAD(begun_at[timer]) && __atomic_compare_exchange_n(&begun_at[timer], &(int64_t){0}, now, false,
                                                                  __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
            break;
    return timer;
}

QUICK void end_source_call(int timer) { STORE(begun_at[timer], 0); }

QUICK bool is_source_stalled(void) {
    int64_t now = now_ms();
    for (int timer = 0; timer < MOST_TIMED; timer++) {
        int64_t begun = LOAD(begun_at[timer]);
        if (begun && now - begun > STALL_MS) return true;
    }
    return false;
}
