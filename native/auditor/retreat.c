/* Under any auditor, the loader sets static thread-local storage aside before it knows what a program's libraries
 * need. One that needs more, as under ThreadSanitizer, would fail to start. So it starts again without us. */
#include <stdlib.h>

#include "auditor.h"

static char **arguments;
static bool has_started;

__attribute__((constructor)) static void keep_arguments(int count, char **words) { (void)count, arguments = words; }

/* The first time that all is loaded, nothing of the program has run yet. */
EXPORT void la_activity(uintptr_t *cookie, unsigned kind) { (void)cookie, has_started |= kind == LA_ACT_CONSISTENT; }

static uint64_t static_storage_of(const struct link_map *map) {
    const ElfW(Dyn) *item = map->l_ld;
    while (item && item->d_tag != DT_NULL && !(item->d_tag == DT_FLAGS && item->d_un.d_val & DF_STATIC_TLS)) item++;
    const ElfW(Ehdr) *header = (void *)map->l_addr;
    if (!item || item->d_tag == DT_NULL || !header || memcmp(header->e_ident, ELFMAG, SELFMAG)) return 0;
    const ElfW(Phdr) *parts = (void *)(map->l_addr + header->e_phoff);
    for (int i = 0; i < header->e_phnum; i++)
        if (parts[i].p_type == PT_TLS) return parts[i].p_memsz;
    return 0;
}

void retreat_if_in_the_way(const struct link_map *map) {
    static uint64_t needed;
    if (has_started || !*map->l_name || (needed += static_storage_of(map)) <= SPARE_STATIC_TLS) return;
    char program[PATH_SIZE] = "";
    if (!getenv("LD_AUDIT") || readlink("/proc/self/exe", program, sizeof program - 1) <= 0) return;
    unsetenv("LD_AUDIT");
    execv(program, arguments);
}
