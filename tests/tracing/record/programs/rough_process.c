/* Reads FILE in ways that upset a careless tracer, and prints how many reads it made. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define READS 3000
static int file;
static long *made;

static void read_some(int count) {
    for (char byte; count--; __atomic_fetch_add(made, 1, __ATOMIC_RELAXED))
        if (pread(file, &byte, 1, 0) != 1)
            abort();
}

static void *reader(void *unused) { return read_some(READS), unused; }
static void on_alarm(int number) { read_some(number == SIGALRM); }

int main(int count, char **words) {
    if (count != 3)
        return 2;
    const char *way = words[1];
    made = mmap(NULL, sizeof *made, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    file = open(words[2], O_RDONLY);
    read_some(10);
    if (!strcmp(way, "threads")) {
        pthread_t threads[8];
        for (int index = 0; index < 8; index++)
            pthread_create(&threads[index], NULL, reader, NULL);
        for (int index = 0; index < 8; index++)
            pthread_join(threads[index], NULL);
    } else if (!strcmp(way, "signals")) {
        signal(SIGALRM, on_alarm);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, NULL);
        read_some(30 * READS);
        signal(SIGALRM, SIG_IGN);
    } else if (!strcmp(way, "vfork")) {
        if (vfork() == 0) {
            close(file);
            _exit(0);
        }
    } else if (!strcmp(way, "closing")) {
        closefrom(3);
        int ends[2];
        char byte;
        if (pipe(ends) || write(ends[1], "x", 1) != 1 || read(ends[0], &byte, 1) != 1)
            abort();
        file = open(words[2], O_RDONLY);
    } else if (!strcmp(way, "dup")) {
        int copy = fcntl(dup(file), F_DUPFD_CLOEXEC, 100);
        close(file);
        file = dup2(copy, 200);
    } else if ((strcmp(way, "clone") ? fork() : syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)) == 0) {
        read_some(READS);
        if (!strcmp(way, "killed"))
            raise(SIGKILL);
        if (!strcmp(way, "exec"))
            execlp("true", "true", NULL);
        _exit(0);
    }
    read_some(READS);
    wait(NULL);
    printf("%ld\n", *made);
    return 0;
}
