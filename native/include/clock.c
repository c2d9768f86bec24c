/* The kernel's clocks. A preloaded library such as libfaketime moves libc's, but the agent's leases do not move. */
#include "clock.h"

#include <elf.h>
#include <link.h>
#include <string.h>
#include <sys/auxv.h>

#include "basics.h"
#include "kernel.h"

typedef int Clock(clockid_t, struct timespec *);

static int ask_the_kernel(clockid_t clock, struct timespec *now) { return syscall(SYS_clock_gettime, clock, now); }

/* Finds clock_gettime. The kernel maps all of the vDSO's file, so its sections can be read. */
static Clock *find_in_vdso(void) {
    int error = errno;
    const char *image = (const char *)getauxval(AT_SYSINFO_EHDR);
    errno = error;
    if (!image) return NULL;
    const ElfW(Ehdr) *header = (const void *)image;
    const ElfW(Shdr) *sections = (const void *)(image + header->e_shoff);
    for (const ElfW(Shdr) *table = sections; table < sections + header->e_shnum; table++) {
        if (table->sh_type != SHT_DYNSYM) continue;
        const ElfW(Sym) *symbols = (const void *)(image + table->sh_offset);
        for (const ElfW(Sym) *symbol = symbols; symbol < symbols + table->sh_size / sizeof *symbol; symbol++) {
            const char *name = image + sections[table->sh_link].sh_offset + symbol->st_name;
            if (strcmp(name, "__vdso_clock_gettime") && strcmp(name, "__kernel_clock_gettime")) continue;
            const ElfW(Shdr) *code = &sections[symbol->st_shndx];
            return (Clock *)(image + code->sh_offset + (symbol->st_value - code->sh_addr));
        }
    }
    return NULL;
}

int64_t kernel_time_ns(clockid_t clock) {
    static Clock *found;
    if (!LOAD(found)) STORE(found, find_in_vdso() ?: ask_the_kernel);
    struct timespec now = {0};
    LOAD(found)(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}
