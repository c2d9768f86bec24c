/* A static program, or one whose environment lacks the shim, changes files unseen. We take it to stay below the paths
 * in its arguments, and in its working directory. Those are doubted when it starts, and again before its parent hears
 * that it has ended. Meanwhile the agent keeps them from being listed anew. */
#include "changes.h"
#include "lookup.h"
#include "mappings.h"
#include "programs.h"
#include "session.h"

#define MOST_WORDS 256
#define SEPARATORS " \t\n=:,;<>|&()'\"`"

/* Adds the doubts for one name. Returns whether it is a link. */
static bool add_name(Doubts *doubts, int directory, const char *path, int how) {
    BUFFER(real_path);
    Resolved found;
    struct stat status;
    if (!real_path) return add_doubt(doubts, 0, SCOPE_ENTRY), false;
    /* Where it fails, the path goes on below a name that is not there, and the buffer has that name. */
    *real_path = '\0';
    resolve(directory, path, how | EXACTLY, real_path, &found);
    bool exists = *real_path && raw_stat(AT_FDCWD, real_path, &status, AT_SYMLINK_NOFOLLOW) == 0;
    if (exists) doubt_names_of(doubts, &status, SCOPE_ENTRY);
    if (*real_path && is_near_a_dataset(real_path)) {
        if (exists) add_doubt(doubts, hash_path(real_path), SCOPE_ENTRY);
        *strrchr(real_path, '/') = '\0';
        /* Removing the name changes its directory, which may lie outside, at the end of a dataset's link. */
        uint32_t parent = find_by_hash(hash_path(real_path));
        if (root_of(real_path) || (parent != NO_ENTRY && is_listed(&shared, parent)))
            add_doubt(doubts, hash_path(real_path), SCOPE_NAMES);
    }
    return exists && S_ISLNK(status.st_mode);
}

static void add_path(Doubts *doubts, int directory, const char *path) {
    if (add_name(doubts, directory, path, 0)) add_name(doubts, directory, path, FOLLOW);
}

/* Adds the doubts for a word, which may be an option with its value, or a whole script. */
static void add_word(Doubts *doubts, int directory, const char *word) {
    BUFFER(part);
    if (*word != '-') add_path(doubts, directory, word);
    if (!part || !word[strcspn(word, SEPARATORS)]) return;
    for (size_t length; *(word += strspn(word, SEPARATORS)); word += length)
        if ((length = strcspn(word, SEPARATORS)) < PATH_SIZE && *word != '-') {
            *(char *)mempcpy(part, word, length) = '\0';
            add_path(doubts, directory, part);
        }
}

void find_what_it_names(Doubts *doubts, int working_directory, Words words) {
    KEEP_ERRNO;
    BUFFER(path);
    Resolved found;
    if (resolve(working_directory, ".", EXACTLY, path, &found) && root_of(path))
        add_doubt(doubts, hash_path(path), SCOPE_NAMES);
    for (int i = 1; words && words[0] && words[i]; i++) {
        if (i == MOST_WORDS) return add_doubt(doubts, 0, SCOPE_ENTRY);
        if (*words[i]) add_word(doubts, working_directory, words[i]);
    }
}

static UnseenRun *take_row(int pid) {
    Trust *trust = &shared.session->trust;
    for (int pass = 0; pass < 2; pass++)
        for (UnseenRun *run = trust->unseen_runs; run < trust->unseen_runs + UNSEEN_RUNS; run++) {
            int expected = pass ? 0 : pid; /* a search of PATH tries several programs in one process */
            if (LOAD(run->pid) == expected &&
                __atomic_compare_exchange_n(&run->pid, &expected, -1, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
                return raise_to(&trust->unseen_run_count, run - trust->unseen_runs + 1), run;
        }
    return NULL;
}

/* Raises a program's doubts, and records it as running. With no `pid`, it has yet to start, or has ended. */
void begin_unseen_run(const Doubts *doubts, int pid) {
    if (!doubts->count) return;
    KEEP_ERRNO;
    UnseenRun *run = pid ? take_row(pid) : NULL;
    if (run) {
        bool fit = doubts->count <= DOUBTS_A_RUN;
        run->count = fit ? doubts->count : 1;
        memcpy(run->doubts, fit ? doubts->each : &(Doubt){0, SCOPE_ENTRY}, run->count * sizeof(Doubt));
        STORE(run->pid, pid);
    }
    raise_doubts(doubts->each, doubts->count);
}

void after_a_child_has_ended(void) {
    /* The programs that mount for ordinary users, such as fusermount, are setuid and so have no shim. */
    after_own_mounts_may_have_changed();
    if (!has_session()) return;
    KEEP_ERRNO;
    Trust *trust = &shared.session->trust;
    for (UnseenRun *run = trust->unseen_runs; run < trust->unseen_runs + LOAD(trust->unseen_run_count); run++) {
        int pid = LOAD(run->pid);
        if (!has_ended(pid)) continue;
        UnseenRun ended = *run;
        raise_doubts(ended.doubts, SMALLER(ended.count, DOUBTS_A_RUN));
        __atomic_compare_exchange_n(&run->pid, &pid, 0, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
    }
    attend_to_mappings();
}
