#include "value/lock.h"

#include "aten/mutexes.h"

enum { CACHE_LINE = 64, ALL_MUTEXES = LOCKS + SHIM_MUTEXES };

static struct {
    _Alignas(CACHE_LINE) pthread_mutex_t mutex;
} locks[LOCKS] = {[LOCK_START] = {PTHREAD_MUTEX_INITIALIZER},
                  [LOCK_CATALOG] = {PTHREAD_MUTEX_INITIALIZER},
                  [LOCK_USER_RULES] = {PTHREAD_MUTEX_INITIALIZER},
                  [LOCK_WARNING_HANDLER] = {PTHREAD_MUTEX_INITIALIZER},
                  [LOCK_PLANS] = {PTHREAD_MUTEX_INITIALIZER},
                  [LOCK_PROBES] = {PTHREAD_MUTEX_INITIALIZER},
                  [LOCK_VIEWS] = {PTHREAD_MUTEX_INITIALIZER},
                  [LOCK_SLOTS] = {PTHREAD_MUTEX_INITIALIZER},
                  [LOCK_POOL] = {PTHREAD_MUTEX_INITIALIZER}};

void lock(lock_name name) {
    pthread_mutex_lock(&locks[name].mutex);
}

void unlock(lock_name name) {
    pthread_mutex_unlock(&locks[name].mutex);
}

/* Counts round and round, through ours and then the shim's. */
static pthread_mutex_t *mutex_at(int position) {
    position %= ALL_MUTEXES;
    return position < LOCKS ? &locks[position].mutex : shim_mutex(position - LOCKS);
}

static void unlock_range(int begin, int end) {
    while (begin < end)
        pthread_mutex_unlock(mutex_at(begin++));
}

/* It waits for one only while it holds no other, so the order in which threads nest them, with
 * libtorch's locks in between, does not matter. */
static void lock_all(void) {
    for (int first = 0;;) {
        pthread_mutex_lock(mutex_at(first));
        int next = first + 1, end = first + ALL_MUTEXES;
        while (next < end && pthread_mutex_trylock(mutex_at(next)) == 0)
            next++;
        if (next == end)
            return;
        unlock_range(first, next);
        first = next % ALL_MUTEXES;
    }
}

static void unlock_all(void) {
    unlock_range(0, ALL_MUTEXES);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock_all, unlock_all, unlock_all);
}
