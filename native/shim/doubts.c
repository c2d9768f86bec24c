/* Raises doubts: at once on this node, and through the agent on the job's others, unless they have them already. */
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "lookup.h"
#include "session.h"

/* Adds a doubt, unless it is there. If there are too many, it doubts everything. */
void add_doubt(Doubts *doubts, uint64_t hash, int scope) {
    for (int i = 0; i < doubts->count; i++)
        if (doubts->each[i].hash == hash && doubts->each[i].scope == (uint64_t)scope) return;
    if (doubts->count == MOST_DOUBTS) doubts->count--, hash = 0, scope = SCOPE_ENTRY;
    doubts->each[doubts->count++] = (Doubt){hash, scope};
}

typedef struct {
    const Doubt *doubts;
    int count, status;
} Telling;

static int tell(Telling *telling) {
    return tell_agent(OP_DOUBT, telling->doubts, telling->count * sizeof(Doubt), NULL);
}

static int close_one_and_tell(void *argument) {
    raw_close(0);
    ((Telling *)argument)->status = tell(argument);
    return 0;
}

/* Tells the agent for a program that has no descriptor left, and yet can unlink. As after vfork, a child that shares
 * our memory but not our descriptors does the talking; it signals nobody when it ends. */
static void tell_from_a_child(Telling *telling) {
    const size_t size = 64 << 10;
    uint64_t all = -1, mask;
    char *stack = (char *)syscall(SYS_mmap, NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED) return;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask, sizeof mask);
    int child = clone(close_one_and_tell, stack + size, CLONE_VM | CLONE_VFORK, telling);
    if (child > 0) syscall(SYS_wait4, child, NULL, __WCLONE, NULL);
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
    syscall(SYS_munmap, stack, size);
}

static bool has_agent_told_all(const Doubt *doubts, int count) {
    if (LOAD(shared.session->status.phase) != PHASE_LIVE || now_ms() >= LOAD(shared.session->status.serving_until))
        return false;
    Telling telling = {doubts, count, 0};
    if ((telling.status = tell(&telling)) == STATUS_NO_DESCRIPTORS) tell_from_a_child(&telling);
    return telling.status == STATUS_OK;
}

/* Waits until the other nodes' leases have ended. The agent then promises nothing more until every node has doubted
 * everything. */
static void go_on_untold(void) {
    Trust *trust = &shared.session->trust;
    __atomic_store_n(&trust->is_untold, true, __ATOMIC_SEQ_CST);
    pause_ms(__atomic_load_n(&trust->promised_until, __ATOMIC_SEQ_CST) - now_ms());
}

/* Stamps the doubts on this node. Returns whether any of them is news to the others. */
static bool stamp_all(const Doubt *doubts, int count) {
    bool is_news = false;
    for (const Doubt *doubt = doubts; doubt < doubts + count; doubt++) {
        note_doubt(&shared.session->trust, *doubt);
        uint32_t id = find_by_hash(doubt->hash);
        if (id != NO_ENTRY && !is_displaced(&shared, id)) is_news |= !stamp_doubt(&shared, id, doubt->scope);
    }
    return is_news;
}

void raise_doubts(const Doubt *doubts, int count) {
    Trust *trust = &shared.session->trust;
    bool is_news = stamp_all(doubts, count);
    if (count && LOAD(shared.catalog->reach) && !has_catalog()) {
        /* With no memory or descriptor to map the catalog, not even this node's own entries could be stamped. */
        if (has_agent_told_all(doubts, count)) return;
        go_on_untold();
        STORE(trust->lease_until, 0);
    } else if (is_news && trust->has_other_nodes) {
        if (!has_agent_told_all(doubts, count)) go_on_untold();
        stamp_all(doubts, count); /* a survey may have begun meanwhile */
    }
}

void raise_doubt_about(uint32_t id, int scope) { raise_doubts(&(Doubt){shared.entries[id].hash, scope}, 1); }

static uint64_t key_of_observation(const Observation *observation) {
    return mix(observation->hash, observation->ctime);
}

bool was_dealt_with(const Observation *observation) {
    return recall_recent(shared.session->trust.dealt_with, key_of_observation(observation));
}

/* Notes whether a name is there. A flag may come and go many times, and each time is news again. */
void note_presence(uint64_t hash, bool is_there) {
    uint64_t *dealt_with = shared.session->trust.dealt_with;
    forget_recent(dealt_with, key_of_observation(&(Observation){hash, 0, is_there ? GONE : TIMELESS}));
    if (is_there)
        note_recent(dealt_with, mix(7, hash), NULL);
    else
        forget_recent(dealt_with, mix(7, hash));
}

bool was_there(uint64_t hash) { return recall_recent(shared.session->trust.dealt_with, mix(7, hash)); }

void note_as_dealt_with(const Observation *observation) {
    note_recent(shared.session->trust.dealt_with, key_of_observation(observation), NULL);
}
