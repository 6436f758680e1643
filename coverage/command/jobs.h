/* Runs checks in worker processes, so that one that crashes or hangs costs only its own row. */
#ifndef COVERAGE_COMMAND_JOBS_H
#define COVERAGE_COMMAND_JOBS_H

#include "value/value.h"

/* A job's limit counts processor time, so that a busy machine fails none. The clock's is for one
 * that waits forever. */
enum { JOB_CPU_SECONDS = 60, JOB_CLOCK_SECONDS = 600, MAX_WORKERS = 64 };

typedef struct job_settings {
    int workers;   /* 0 for one a core */
    bool progress; /* shown on standard error */
    bool noisy;    /* lets the workers write to standard error, as libtorch's warnings do */
} job_settings;

typedef struct job_list {
    const char *title;
    size_t count;
    size_t result_size;
    /* Runs in a worker, in a scope of its own. `result` starts zeroed, and holds no pointers to
     * anything that the worker made. */
    void (*run)(size_t index, void *result, void *context);
    /* Runs in the caller's process for each job, in order. `crash` is NULL, or says how the job
     * died, in which case `result` is as the job left it. */
    void (*finish)(size_t index, const void *result, const char *crash, void *context);
    void *context;
} job_list;

/* Returns none or an error. */
bl_value jobs_run(const job_list *jobs, const job_settings *settings);

/* Says what the running job is at, for the report of a crash. */
void job_note(const char *text);

#endif
