/* Deletes the copies that have lost their room. When memory runs short this races the job's own growth, so it
 * must not wait for the GIL between files. */
#include "pump.h"

/* Deletes these units' copies, unless placement has since given them room again. */
BLOCKING void evict_units(Store *store, const uint32_t units[], size_t count) {
    const View *view = store->view;
    for (size_t i = 0; i < count; i++) {
        const Unit *unit = &view->units[units[i]];
        for (uint32_t piece = unit->first; piece < unit->first + unit->count; piece++) {
            int tier = __atomic_load_n(&view->copy_tiers[piece], __ATOMIC_SEQ_CST) & ~UNVERIFIED;
            if (tier == (int)view->session->places.public_tier) continue; /* its copies take none of our room */
            if (tier != __atomic_load_n(&store->reserved[units[i]], __ATOMIC_SEQ_CST)) delete_copy(store, piece);
        }
    }
}
