#include "coverage/command/jobs.h"

#include "coverage/command/device.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { NOTE_SIZE = 200 };

typedef struct worker {
    pid_t id;
    atomic_long job; /* -1 between jobs */
    char note[NOTE_SIZE];
} worker;

/* In memory that all the processes share. */
typedef struct board {
    atomic_size_t next;
    worker workers[MAX_WORKERS];
    _Alignas(max_align_t) char results[];
} board;

static worker *this_worker;

void job_note(const char *text) {
    if (this_worker)
        snprintf(this_worker->note, NOTE_SIZE, "%s", text);
}

static _Noreturn void work(const job_list *jobs, board *shared, pid_t parent, bool noisy) {
    int nowhere = open("/dev/null", O_WRONLY);
    dup2(nowhere, STDOUT_FILENO); /* some ops print */
    if (!noisy)
        dup2(nowhere, STDERR_FILENO);
    signal(SIGALRM, SIG_DFL);
    signal(SIGPROF, SIG_DFL);
    for (size_t i; getppid() == parent && (i = shared->next++) < jobs->count;) {
        job_note("");
        this_worker->job = (long)i;
        setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = JOB_CPU_SECONDS}, NULL);
        alarm(JOB_CLOCK_SECONDS);
        bl_scope scope = bl_enter();
        jobs->run(i, shared->results + i * jobs->result_size, jobs->context);
        bl_leave(scope, BL_NONE);
        this_worker->job = -1;
        if (!device_works())
            break; /* a new worker takes over */
    }
    _exit(0);
}

static bool start(const job_list *jobs, board *shared, worker *slot, bool noisy) {
    pid_t parent = getpid();
    slot->job = -1;
    fflush(NULL);
    pid_t id = fork();
    if (id == 0) {
        this_worker = slot;
        work(jobs, shared, parent, noisy);
    }
    slot->id = id > 0 ? id : 0;
    return id > 0;
}

static const char *crash_text(const worker *dead, int status) {
    bl_value how = format_string("exited with status %d", WEXITSTATUS(status));
    if (WIFSIGNALED(status) && (WTERMSIG(status) == SIGALRM || WTERMSIG(status) == SIGPROF))
        how = bl_string("did not finish");
    else if (WIFSIGNALED(status))
        how = format_string("crashed (%s)", strsignal(WTERMSIG(status)));
    const char *separator = *dead->note ? ": " : "";
    return bl_as_string(format_string("%s%s%s", dead->note, separator, bl_as_string(how)));
}

/* Keeps `count` workers going until the jobs are used up. */
static bl_value supervise(const job_list *jobs, const job_settings *settings, board *shared,
                          int count, const char **crashes) {
    int fork_error = 0;
    for (int running = 1; running > 0;) {
        running = 0;
        for (worker *slot = shared->workers; slot < shared->workers + count; slot++) {
            int status = 0;
            if (slot->id && waitpid(slot->id, &status, WNOHANG) != 0) {
                slot->id = 0;
                if (slot->job >= 0)
                    crashes[slot->job] = crash_text(slot, status);
            }
            if (!slot->id && shared->next < jobs->count &&
                !start(jobs, shared, slot, settings->noisy))
                fork_error = errno;
            running += slot->id != 0;
        }
        size_t begun = shared->next;
        if (settings->progress && begun < jobs->count)
            fprintf(stderr, "\r%s: %zu of %zu\033[K", jobs->title, begun, jobs->count);
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    }
    if (settings->progress)
        fputs("\r\033[K", stderr);
    return shared->next < jobs->count ? fail("cannot start a worker: %s", strerror(fork_error))
                                      : BL_NONE;
}

bl_value jobs_run(const job_list *jobs, const job_settings *settings) {
    const char **crashes = (const char **)scratch(jobs->count + 1, sizeof *crashes);
    if (!crashes)
        return OUT_OF_MEMORY;
    size_t size = sizeof(board) + jobs->count * jobs->result_size;
    board *shared = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        return OUT_OF_MEMORY;
    long count = settings->workers > 0 ? settings->workers : sysconf(_SC_NPROCESSORS_ONLN);
    count = count < 1 ? 1 : count;
    bl_value result =
        supervise(jobs, settings, shared, count < MAX_WORKERS ? (int)count : MAX_WORKERS, crashes);
    for (size_t i = 0; i < jobs->count && !bl_failed(result); i++)
        jobs->finish(i, shared->results + i * jobs->result_size, crashes[i], jobs->context);
    munmap(shared, size);
    return result;
}
