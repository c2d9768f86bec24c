/* Finds two private fields of glibc's link map. They move between releases, so they are found by their values. Until
 * both are, nothing is redirected. */
#include "auditor.h"

#define PUBLIC_WORDS (sizeof(struct link_map) / 8)
#define MOST_WORDS 140 /* fewer than any link map has */

static size_t id_at, origin_at;

static uint64_t *words_of(const struct link_map *map) { return (uint64_t *)map; }

bool knows_layout(void) { return id_at && origin_at; }
FileId *id_of(const struct link_map *map) { return (FileId *)(words_of(map) + id_at); }
char *origin_of(const struct link_map *map) { return (char *)words_of(map)[origin_at]; }

void learn_layout(const struct link_map *map) {
    struct stat status;
    if (*map->l_name != '/' || !map->l_addr || raw_stat(AT_FDCWD, map->l_name, &status, 0) < 0) return;
    const uint64_t *words = words_of(map);
    size_t directory = last_name(map->l_name) - map->l_name - 1;
    id_at = origin_at = 0;
    for (size_t at = PUBLIC_WORDS; at + 2 < MOST_WORDS && !knows_layout(); at++) {
        if (words[at] == status.st_dev && words[at + 1] == status.st_ino) id_at = at;
        /* l_origin comes just before the start and the end of the mapping. */
        if (!origin_at && words[at + 1] == map->l_addr && words[at + 2] > (uint64_t)map->l_ld &&
            words[at] > UINT16_MAX && words[at] != UINT64_MAX && !strncmp((char *)words[at], map->l_name, directory))
            origin_at = at;
    }
}

const struct link_map *find_loaded(const struct link_map *map, FileId id) {
    while (map->l_prev) map = map->l_prev;
    for (; map; map = map->l_next)
        if (id_of(map)->device == id.device && id_of(map)->ino == id.ino) return map;
    return NULL;
}
