#include "dispatch/pool.h"

#include "value/value.h"

#include <batchlift/settings.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/queue.h>

/* Sizes are rounded up to one of 8 steps per power of two, and a request takes an idle buffer that
 * is fewer than SLACK steps larger, so that batches of varying size reuse the same buffers. */
enum { SMALLEST = 32 << 10, STEPS = 8, SLACK = 4, CLASSES = 64 * STEPS, BUCKETS = 4093 };
enum { ALIGNMENT = 64, HUGE_PAGE = 2 << 20 };

typedef struct pooled {
    void *buffer;
    size_t bytes;
    int size_class;
    LIST_ENTRY(pooled) in_list; /* its address's bucket while in use, its size class while idle */
    TAILQ_ENTRY(pooled) by_age;
} pooled;

LIST_HEAD(pooled_list, pooled);

static struct {
    pthread_mutex_t lock;
    struct pooled_list in_use[BUCKETS], idle[CLASSES];
    TAILQ_HEAD(, pooled) oldest_first;
    size_t used_bytes, most_used_bytes, idle_bytes, limit;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER,
          .oldest_first = TAILQ_HEAD_INITIALIZER(pool.oldest_first),
          .limit = (size_t)1 << 30};

static _Thread_local int active;

void pool_begin(void) {
    active++;
}

void pool_end(void) {
    active--;
}

static int round_up(size_t *bytes) {
    int shift = 60 - __builtin_clzll(*bytes - 1);
    size_t steps = ((*bytes - 1) >> shift) + 1;
    *bytes = steps << shift;
    return shift * STEPS + (int)steps - STEPS;
}

static struct pooled_list *bucket_of(const void *buffer) {
    return &pool.in_use[(uintptr_t)buffer / ALIGNMENT % BUCKETS];
}

static void end_idleness(pooled *idle) {
    LIST_REMOVE(idle, in_list);
    TAILQ_REMOVE(&pool.oldest_first, idle, by_age);
    pool.idle_bytes -= idle->bytes;
}

static void trim_to(size_t idle_bytes) {
    for (pooled *oldest = TAILQ_FIRST(&pool.oldest_first), *next;
         oldest && pool.idle_bytes > idle_bytes; oldest = next) {
        next = TAILQ_NEXT(oldest, by_age);
        end_idleness(oldest);
        free(oldest->buffer);
        memory_free(oldest);
    }
}

static pooled *pooled_new(size_t bytes, int size_class) {
    /* Idle buffers of other sizes must not pile up far past what was ever needed at once. */
    trim_to(2 * pool.most_used_bytes - pool.used_bytes);
    pooled *fresh = memory_new(1, sizeof *fresh);
    bool huge = bytes >= (size_t)2 * HUGE_PAGE;
    if (!fresh || posix_memalign(&fresh->buffer, huge ? HUGE_PAGE : ALIGNMENT, bytes) != 0) {
        memory_free(fresh);
        trim_to(0);
        return NULL;
    }
#ifdef MADV_HUGEPAGE
    if (huge)
        madvise(fresh->buffer, bytes, MADV_HUGEPAGE);
#endif
    fresh->bytes = bytes;
    fresh->size_class = size_class;
    return fresh;
}

void *pool_allocate(size_t bytes) {
    if (bytes < SMALLEST || !active || bytes > SIZE_MAX / 4)
        return NULL;
    int size_class = round_up(&bytes);
    pthread_mutex_lock(&pool.lock);
    pooled *found = NULL;
    for (int larger = 0; !found && larger < SLACK; larger++)
        found = LIST_FIRST(&pool.idle[size_class + larger]);
    if (found)
        end_idleness(found);
    else if (pool.limit > 0) /* even one too large to keep is better off with huge pages */
        found = pooled_new(bytes, size_class);
    if (found) {
        LIST_INSERT_HEAD(bucket_of(found->buffer), found, in_list);
        pool.used_bytes += found->bytes;
        if (pool.used_bytes > pool.most_used_bytes)
            pool.most_used_bytes = pool.used_bytes;
    }
    pthread_mutex_unlock(&pool.lock);
    return found ? found->buffer : NULL;
}

bool pool_free(void *buffer) {
    pthread_mutex_lock(&pool.lock);
    pooled *found = LIST_FIRST(bucket_of(buffer));
    while (found && found->buffer != buffer)
        found = LIST_NEXT(found, in_list);
    bool ours = found != NULL;
    if (ours) {
        LIST_REMOVE(found, in_list);
        LIST_INSERT_HEAD(&pool.idle[found->size_class], found, in_list);
        if (found->bytes > pool.limit)
            TAILQ_INSERT_HEAD(&pool.oldest_first, found, by_age);
        else
            TAILQ_INSERT_TAIL(&pool.oldest_first, found, by_age);
        pool.used_bytes -= found->bytes;
        pool.idle_bytes += found->bytes;
        trim_to(pool.limit);
    }
    pthread_mutex_unlock(&pool.lock);
    return ours;
}

size_t bl_set_pool_limit(size_t bytes) {
    pthread_mutex_lock(&pool.lock);
    size_t previous = pool.limit;
    pool.limit = bytes;
    trim_to(bytes);
    pthread_mutex_unlock(&pool.lock);
    return previous;
}

size_t bl_empty_pool(void) {
    pthread_mutex_lock(&pool.lock);
    size_t freed = pool.idle_bytes;
    trim_to(0);
    pool.most_used_bytes = pool.used_bytes;
    pthread_mutex_unlock(&pool.lock);
    return freed;
}
