/* Running a function again, with the host's own autograd working inside it.
 *
 * Most levels keep no graph on their wrappers, since few functions want one. When a function turns
 * out to, its run is taken back. The next time, the user's functions that are called at that depth
 * of transforms get a level on top that keeps a graph: see autodiff/plain.c.
 */
#ifndef DISPATCH_RESTART_H
#define DISPATCH_RESTART_H

#include "dispatch/journal.h"

/* Asks for that at the current depth, and gives the error by which to leave the function. Gives
 * none if it cannot be had, or has been given already. */
bl_value restart_request(void);

/* For whoever can take the run back: whether to run it again. From then on the request is granted,
 * until what restart_save gave before the first run is restored. */
bool restart_is_due(void);
uint64_t restart_save(void);
void restart_restore(uint64_t saved);

/* Calls `run` until no restart is due. If no transform outside can take runs back, it gets a
 * journal for its level, whose writes to `args` and to other tensors from outside are undone; else
 * NULL. */
bl_value run_restarting(bl_value (*run)(void *context, journal *record), void *context,
                        bl_value args);

/* Runs the code of a user's function, under the level that keeps a graph if that was asked for. */
bl_value run_users_function(bl_value f, bl_value args);
void restart_set_runner(bl_value (*with_autograd)(bl_value f, bl_value args));

#endif
