/* The runtime's locks. A fork waits until it has all of them, so that the child finds none held by
 * a thread that it lacks. Whoever forks may hold Python's GIL: under a lock, call no user's code
 * and release no tensor or function. */
#ifndef VALUE_LOCK_H
#define VALUE_LOCK_H

typedef enum lock_name {
    LOCK_START,
    LOCK_CATALOG,
    LOCK_USER_RULES,
    LOCK_WARNING_HANDLER,
    LOCK_PLANS,
    LOCK_PROBES,
    LOCK_VIEWS,
    LOCK_SLOTS,
    LOCK_POOL,
    LOCKS
} lock_name;

void lock(lock_name name);
void unlock(lock_name name);

#endif
