/* statx, which old headers lack. */
#pragma once
#include <stdint.h>
#include <sys/syscall.h>

#ifndef SYS_statx
#ifdef __x86_64__
#define SYS_statx 332
#else
#define SYS_statx 291
#endif
#endif

typedef struct {
    int64_t seconds;
    uint32_t nanoseconds, unused;
} StatxTime;

typedef struct {
    uint32_t mask, blksize;
    uint64_t attributes;
    uint32_t nlink, uid, gid;
    uint16_t mode, unused;
    uint64_t ino, size, blocks, attributes_mask;
    StatxTime atime, btime, ctime, mtime;
    uint32_t rdev_major, rdev_minor, dev_major, dev_minor;
    uint64_t later_fields[14];
} Statx;

#define BASIC_STATS 0x7ffu
#define BIRTH_TIME 0x800u
#define FORCE_SYNC 0x2000
#define DONT_SYNC 0x4000
