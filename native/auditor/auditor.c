/* Has the loader map a library's copy, and then makes it take that for the source. */
#include "auditor.h"
#include "../shim/copies.h"
#include "../shim/lookup.h"
#include "../shim/session.h"

#include <stdlib.h>
#include <sys/mman.h>

#define FIRST_WITHOUT_COST 2 /* before this version, any auditor sent every call through the PLT to a profiler */
#define NO_SUCH_FILE "/proc/self/absent" /* NULL would leave the loader a stale errno, which can end its search */

#define MOST_SOURCES 4096

typedef struct {
    FileId id;
    int64_t mtime;
} Source;

static Source sources[MOST_SOURCES]; /* These are the sources of the copies that were loaded last. */
static size_t source_count;

/* This is what the loader was last sent to. */
static struct {
    int fd;
    FileId copy;
    Source source;
    uint64_t size;
    int origin;
    const struct link_map *disguised; /* a virtual library that is loaded already, and has the copy's id for now */
    char link[PATH_SIZE + FD_PATH_SIZE], given[PATH_SIZE], absolute[PATH_SIZE];
} pending = {.fd = -1};

static FileId id_in(const struct stat *status) { return (FileId){status->st_dev, status->st_ino}; }
static int64_t mtime_in(const struct stat *status) {
    return status->st_mtim.tv_sec * 1000000000ll + status->st_mtim.tv_nsec;
}
static bool is_same(FileId one, FileId other) { return one.device == other.device && one.ino == other.ino; }

/* Closes the pending copy. If the loader passed it over, the program may have reused its number since. */
static void drop_pending(void) {
    struct stat status;
    if (pending.fd >= 0 && raw_fstat(pending.fd, &status) == 0 && is_same(id_in(&status), pending.copy))
        raw_close(pending.fd);
    if (pending.disguised) *id_of(pending.disguised) = pending.source.id;
    pending.fd = -1, pending.disguised = NULL;
}

static bool find_source(uint32_t id, const char *path) {
    struct stat status;
    if (!(has_fallback(id) && shared.session->findings.inodes_differ)) {
        const Entry *entry = &shared.entries[id];
        pending.source = (Source){{shared.session->findings.devices[entry->device], entry->ino}, entry->mtime};
        return true;
    }
    if (raw_stat(AT_FDCWD, path, &status, 0) < 0) return false;
    pending.source = (Source){id_in(&status), mtime_in(&status)};
    return true;
}

/* Makes the loader forget a library whose inode number has been reused. A copy's mapping does not hold its source's
 * inode, so after a deletion the loader would take a new library for the old one. */
static void forget_if_reused(const char *path, const struct link_map *loader) {
    struct stat status;
    if (!source_count || raw_stat(AT_FDCWD, path, &status, 0) < 0) return;
    for (Source *source = sources; source < sources + SMALLER(source_count, MOST_SOURCES); source++) {
        if (!is_same(source->id, id_in(&status)) || source->mtime == mtime_in(&status)) continue;
        const struct link_map *map = find_loaded(loader, source->id);
        source->id = (FileId){0};
        if (map) *id_of(map) = source->id;
    }
}

/* Returns the entry to load, or NO_ENTRY. The loader will not open the source, so we do for an untrusted path. */
static uint32_t check_at_source(Found found, const char *path) {
    bool is_allowed_in =
        found.kind == TRUSTED && (!has_fallback(found.entry) || is_allowed(own_rights(), found.entry, R_OK));
    if (is_allowed_in && (!has_fallback(found.entry) || may_be_copied(&shared, owner_of(found.entry))))
        return found.entry;
    if (found.kind < CHECKED) return NO_ENTRY;
    found.kind = CHECKED;
    struct stat status;
    int fd = raw_open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC), reason;
    if (fd < 0) return NO_ENTRY;
    uint32_t id = raw_fstat(fd, &status) == 0 ? entry_of_source(fd, &status, found, AT_FDCWD, path, &reason) : NO_ENTRY;
    return raw_close(fd), id;
}

static int open_copy(uint32_t id) {
    if (!S_ISREG(shared.entries[id].mode)) return -1;
    const Entry *entry = &shared.entries[owner_of(id)];
    note_use(owner_of(id), USE_LOADED);
    Reply reply = {.origin = ORIGIN_NODE};
    int fd = open_ready_copy(whole_piece(entry), O_CLOEXEC);
    if (fd < 0 && (is_serving() || !has_fallback(id)))
        fd = ask_agent((Request){.op = OP_MAP, .piece = whole_piece(entry)}, &reply, O_CLOEXEC);
    if (fd >= 0 && reply.status != STATUS_OK) return raw_close(fd), -1;
    pending.origin = reply.origin;
    return fd;
}

static bool read_at(int fd, void *into, size_t size, uint64_t offset) {
    return syscall(SYS_pread64, fd, into, size, offset) == (long)size;
}

extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden"))); /* our own, from the linker */

/* Tells a program from the few libraries, such as libc, that also name an interpreter. */
static bool is_a_program(int fd, const ElfW(Phdr) * dynamic) {
    ElfW(Dyn) tag;
    for (uint64_t at = dynamic->p_offset; read_at(fd, &tag, sizeof tag, at) && tag.d_tag != DT_NULL; at += sizeof tag)
        if (tag.d_tag == DT_FLAGS_1) return tag.d_un.d_val & DF_1_PIE;
    return false;
}

static bool is_a_library_for_us(int fd) {
    ElfW(Ehdr) header;
    if (!read_at(fd, &header, sizeof header, 0) || memcmp(header.e_ident, __ehdr_start.e_ident, EI_OSABI) ||
        header.e_type != ET_DYN || header.e_machine != __ehdr_start.e_machine)
        return false;
    ElfW(Phdr) part;
    bool has_interpreter = false;
    for (size_t i = 0; i < header.e_phnum && read_at(fd, &part, sizeof part, header.e_phoff + i * sizeof part); i++) {
        has_interpreter |= part.p_type == PT_INTERP;
        if (part.p_type == PT_DYNAMIC) return !has_interpreter || !is_a_program(fd, &part);
    }
    return false;
}

static bool can_be_run(int fd) {
    long page = syscall(SYS_mmap, NULL, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd, 0);
    return page != -1 && syscall(SYS_munmap, page, 1) == 0;
}

/* Returns whether the loader will accept the copy. If not, it gets the source, which its complaint then names. */
static bool can_be_loaded(int fd, const char *path) {
    return is_a_library_for_us(fd) && (can_be_run(fd) || (notice_unseen(UNSEEN_NOEXEC_TIER, path), false));
}

/* Returns the path of a real copy, for a virtual library whose copy in the cache will not do. */
static char *make_library_real(const char *path) {
    if (all_have_fallbacks() || look_up(AT_FDCWD, path, FOLLOW).kind < CHECKED) return NULL;
    uint32_t id = find_virtual_file(AT_FDCWD, path, pending.link);
    return id != NO_ENTRY && make_real(id, pending.link) ? pending.link : NULL;
}

/* Returns the copy's link, padded with slashes so that the source's path can later overwrite it in the loader. */
static char *format_link(int fd) {
    char buffer[FD_PATH_SIZE];
    size_t padding = SMALLER(strlen(pending.absolute) + 2, PATH_SIZE - FD_PATH_SIZE);
    strcpy((char *)memset(pending.link, '/', padding) + padding, format_descriptor_path(buffer, fd));
    return pending.link;
}

/* Returns whether the loader can open the link, for which it needs one descriptor more than for the source. */
static bool can_be_opened(const char *link, struct stat *status) {
    int fd = raw_open(link, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return false;
    bool is_known = raw_fstat(fd, status) == 0;
    return raw_close(fd), is_known;
}

static char *redirect(const char *path, const struct link_map *loader) {
    if (strlen(path) >= PATH_SIZE || !make_absolute(AT_FDCWD, path, pending.absolute) ||
        strlen(pending.absolute) + 2 > PATH_SIZE - FD_PATH_SIZE)
        return NULL;
    after_rights_changed(false); /* the calls that change them are not seen from here */
    Found found = look_up(AT_FDCWD, path, FOLLOW | OR_ABSENT);
    if (found.kind == ABSENT) return strcpy(pending.link, NO_SUCH_FILE);
    uint32_t id = check_at_source(found, path);
    if (id == NO_ENTRY) return forget_if_reused(path, loader), NULL;
    /* It may be loaded under another name. The loader finds that out by the id of the source, or else of the copy. */
    if (!find_source(id, path)) return NULL;
    const struct link_map *loaded = find_loaded(loader, pending.source.id);
    int fd = loaded && has_fallback(id) ? -1 : open_copy(id);
    if (fd >= 0 && !has_fallback(id) && !can_be_run(fd))
        raw_close(fd), fd = make_library_real(path) ? raw_open(pending.link, O_RDONLY | O_CLOEXEC) : -1;
    struct stat status;
    bool has_room = fd >= 0 && (!is_in_memory(fd) || take_memory_to_map(id));
    char *link = has_room && can_be_loaded(fd, path) ? format_link(fd) : NULL;
    if (!link || !can_be_opened(link, &status)) { /* there may be no /proc */
        if (fd >= 0) raw_close(fd);
        return NULL;
    }
    pending.fd = fd, pending.copy = id_in(&status), pending.size = status.st_size;
    if ((pending.disguised = loaded)) *id_of(loaded) = pending.copy;
    strcpy(pending.given, path);
    return link;
}

EXPORT unsigned la_version(unsigned version) {
    if (getenv("MILKWEED_ASKS_AUDITOR")) _exit(version >= FIRST_WITHOUT_COST ? AUDITOR_WORKS : 0);
    return version >= FIRST_WITHOUT_COST ? FIRST_WITHOUT_COST : 0;
}

/* Keeps the loader from a needless stat. After a failed try, the loader stats the directory, which it does not ask us
 * about; and it tries up to twenty for each one of a RUNPATH, by the processor's features. So where that is absent too,
 * its buffer is made empty. It keeps the buffer's start for the next try, where we put the slash back: no other auditor
 * must see it meanwhile. */
static void spare_the_source_a_stat(char *tried) {
    char *slash = strrchr(tried, '/');
    if (*tried != '/' || strchr(getenv("LD_AUDIT") ?: ":", ':')) return;
    *slash = '\0';
    bool is_absent = look_up(AT_FDCWD, tried, FOLLOW | OR_ABSENT).kind == ABSENT;
    *slash = '/';
    if (is_absent) *tried = '\0';
}

/* Expands a $ORIGIN of dlopen's. The loader does so only after asking us, and would then miss a virtual library. */
static const char *with_origin(const char *name, const struct link_map *caller) {
    static char path[PATH_SIZE];
    const char *rest = !strncmp(name, "$ORIGIN/", 8) ? name + 7 : !strncmp(name, "${ORIGIN}/", 10) ? name + 9 : NULL;
    if (!rest || all_have_fallbacks() || !knows_layout()) return name;
    if (!*caller->l_name) { /* it is the program, whose origin the loader may not have needed yet */
        long length = syscall(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", path, sizeof path - 1);
        if (length <= 0) return name;
        path[length] = '\0', *strrchr(path, '/') = '\0';
    } else if (origin_of(caller) && origin_of(caller) != (char *)-1 && strlen(origin_of(caller)) < sizeof path) {
        strcpy(path, origin_of(caller));
    } else {
        return name;
    }
    return root_of(path) == ROOT_VIRTUAL && strlen(path) + strlen(rest) < sizeof path ? strcat(path, rest) : name;
}

/* The loader calls this for the name that was asked for, and then for each path of a search. It keeps the text that we
 * return only for the first; the others it only opens. */
EXPORT char *la_objsearch(const char *name, uintptr_t *cookie, unsigned kind) {
    drop_pending();
    bool is_a_try = kind == LA_SER_RUNPATH || kind == LA_SER_LIBPATH;
    if (is_a_try && !*name) *(char *)name = '/';
    const char *path = has_session() && kind == LA_SER_ORIG ? with_origin(name, (struct link_map *)*cookie) : name;
    bool is_a_path = strchr(path, '/') && !strchr(path, '$') && has_session();
    char *link = !is_a_path       ? NULL
                 : knows_layout() ? redirect(path, (struct link_map *)*cookie)
                                  : make_library_real(path);
    bool is_absent = link && !strcmp(link, NO_SUCH_FILE);
    if (is_absent && is_a_try) spare_the_source_a_stat((char *)name);
    return link && !(is_absent && kind == LA_SER_ORIG) ? link : (char *)name;
}

/* Drops the pending copy if the library that is going is the one that has its id. */
EXPORT unsigned la_objclose(uintptr_t *cookie) {
    if (pending.disguised == (struct link_map *)*cookie) drop_pending();
    return 0;
}

/* Gives a loaded copy its source's name, before its needs are looked for and before any of its code runs. */
EXPORT unsigned la_objopen(struct link_map *map, Lmid_t space, uintptr_t *cookie) {
    (void)space, (void)cookie;
    retreat_if_in_the_way(map);
    if (!knows_layout()) learn_layout(map);
    if (pending.fd >= 0 && is_same(*id_of(map), pending.copy)) {
        *id_of(map) = pending.source.id;
        sources[source_count++ % MOST_SOURCES] = pending.source;
        if (!strcmp(map->l_name, pending.link)) {
            strcpy(map->l_name, pending.given);
            *strrchr(strcpy(origin_of(map), pending.absolute), '/') = '\0';
        }
        is_first_on_node(hash_name(1, map->l_name, strlen(map->l_name))); /* libraries.c then passes it over. */
        STORE(shared.session->findings.has_loaded_copies, true);
        count_read(pending.origin, pending.size);
        drop_pending();
    }
    return 0;
}
