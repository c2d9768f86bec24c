#pragma once
#include <stdint.h>
#include <time.h>

int64_t kernel_time_ns(clockid_t clock); /* keeps errno, and is safe in a signal handler */
