/* This part starts programs, and notices those that will run without the shim. */
#pragma once
#include "lookup.h"

/* ---- libraries.c ---- */

void count_libraries(void);

/* ---- unseen.c: programs that run without us. All keep errno. ---- */

typedef char *const *Words;

void find_what_it_names(Doubts *doubts, int working_directory, Words words);
void begin_unseen_run(const Doubts *doubts, int pid);
void after_a_child_has_ended(void);

/* ---- programs.c ---- */

typedef struct {
    int at;
    const char *path; /* empty for `at` itself */
    bool is_searched; /* for in PATH, unless it has a slash */
} Program;

/* Prepares a program. If it will run without us, `doubts` gets what it may change, for begin_unseen_run. */
void before_running(Program program, int working_directory, Words words, Words environment, Doubts *doubts);
bool before_exec(Program program, Words words, Words environment); /* false, with errno set, if it has failed */
