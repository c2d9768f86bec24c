/* Under any auditor, the loader sets static thread-local storage aside before it knows what a program's libraries
 * need. They then take it from the surplus that is meant for libraries that are loaded later. So the program may fail
 * to start, as under ThreadSanitizer, or a later dlopen may. If they could take more than we have added to that
 * surplus, the program starts again without us. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "auditor.h"

__asm__(".symver dladdr,dladdr@" OLDEST);

#define ROOM_FOR_A_NAMESPACE 288 /* what glibc adds to the surplus for each, an auditor's included */
#define USUAL_NAMESPACES 4
#define MOST_NAMESPACES 16
#define SETTING "glibc.rtld.nns="
#define LOST_TO_ROUNDING 64

/* The loader has also fixed the storage's alignment by then. */
#ifdef __x86_64__
#define MOST_ALIGNMENT 64
#else
#define MOST_ALIGNMENT 16
#endif

static bool has_started;

/* Notes when all is first loaded. Until then, nothing of the program has run. */
EXPORT void la_activity(uintptr_t *cookie, unsigned kind) { (void)cookie, has_started |= kind == LA_ACT_CONSISTENT; }

/* Returns a library's thread-local storage. Any of it may be made static, and on aarch64 no flag says so. */
static uint64_t storage_in(const ElfW(Phdr) * parts, int part_count) {
    for (const ElfW(Phdr) *part = parts; part < parts + part_count; part++)
        if (part->p_type == PT_TLS) return part->p_align > MOST_ALIGNMENT ? UINT32_MAX : part->p_memsz + part->p_align;
    return 0;
}

static uint64_t storage_of(const struct link_map *map) {
    Dl_info found;
    if (!map->l_ld || !dladdr(map->l_ld, &found) || memcmp(found.dli_fbase, ELFMAG, SELFMAG)) return 0;
    const ElfW(Ehdr) *header = found.dli_fbase;
    return storage_in((void *)((char *)header + header->e_phoff), header->e_phnum);
}

static int add_our_own(struct dl_phdr_info *library, size_t size, void *total) {
    (void)size;
    *(uint64_t *)total += storage_in(library->dlpi_phdr, library->dlpi_phnum);
    return 0;
}

static const char *namespaces_asked_for(void) {
    const char *last = NULL;
    for (const char *at = getenv("GLIBC_TUNABLES") ?: ""; (at = strstr(at, SETTING));) last = at += strlen(SETTING);
    return last;
}

/* Returns the surplus that we have added. What the job itself has asked for, it needs. */
static uint64_t room_added(bool has_our_setting) {
    return ROOM_FOR_A_NAMESPACE * (1 + (has_our_setting ? AUDITED_NAMESPACES - USUAL_NAMESPACES : 0));
}

static int count_auditors(const char *list) {
    int found = 1;
    while ((list = strchr(list, ':'))) found++, list++;
    return found;
}

/* Restores our tunable, which a script that sets one of its own has usually dropped. */
static bool put_our_setting_back(const char *auditors) {
    const char *others = getenv("GLIBC_TUNABLES") ?: "";
    char *all;
    return !namespaces_asked_for() && AUDITED_NAMESPACES + count_auditors(auditors) <= MOST_NAMESPACES &&
           asprintf(&all, "%s%#x%s%s", SETTING, AUDITED_NAMESPACES, *others ? ":" : "", others) > 0 &&
           setenv("GLIBC_TUNABLES", all, true) == 0;
}

static bool leave_ourselves_out(const char *auditors) {
    Dl_info self;
    char *rest = strdup(auditors), *others = calloc(strlen(auditors) + 1, 1), *end = others;
    if (!rest || !others || !dladdr(&has_started, &self)) return false;
    for (char *name; (name = strsep(&rest, ":"));)
        if (*name && strcmp(last_name(name), last_name(self.dli_fname)))
            end = stpcpy(stpcpy(end, end == others ? "" : ":"), name);
    return strcmp(others, auditors) && (*others ? setenv("LD_AUDIT", others, true) : unsetenv("LD_AUDIT")) == 0;
}

void retreat_if_in_the_way(const struct link_map *map) {
    static uint64_t needed;
    const char *auditors = getenv("LD_AUDIT");
    if (has_started || !*map->l_name || !auditors) return;
    if (!needed) needed = LOST_TO_ROUNDING, dl_iterate_phdr(add_our_own, &needed);
    const char *asked = namespaces_asked_for();
    bool is_ours = asked && !strncmp(asked, "0x", 2) && strtol(asked, NULL, 16) == AUDITED_NAMESPACES;
    if ((needed += storage_of(map)) <= room_added(is_ours)) return;
    if ((needed <= room_added(true) && put_our_setting_back(auditors)) || leave_ourselves_out(auditors)) start_again();
    has_started = true; /* It may yet fit. */
}
