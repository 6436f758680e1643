/* Transforms on several threads at once. */
#include "tests/support/programs.h"

#include "aten/mutexes.h"
#include "value/lock.h"

#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { THREADS = 4, ROUNDS = 20 };

typedef struct worker {
    pthread_t thread;
    bl_value f, args, expected, last;
    int mismatches;
} worker;

static void *work(void *context) {
    worker *self = context;
    for (int round = 0; round < ROUNDS; round++) {
        bl_scope scope = bl_enter();
        bl_value result = bl_apply(self->f, self->args);
        self->mismatches += difference(result, self->expected, 1e-12) != NULL;
        bl_drop(self->last);
        self->last = bl_keep(result);
        self->mismatches += bl_failed(bl_leave(scope, BL_NONE));
    }
    return NULL;
}

TEST(four_threads_run_different_transforms) {
    bl_value one = BL_TUPLE(RANDOM(3, 3), RANDOM(2, 3)), shared_w = BL_TUPLE(BL_NONE, 0);
    bl_value batch = BL_TUPLE(bl_at(one, 0), RANDOM(5, 2, 3));
    worker workers[THREADS] = {
        {.f = bl_vmap(bl_grad(random_loss(1)), .in_dims = shared_w), .args = batch},
        {.f = bl_jacfwd(random_program(2)), .args = one},
        {.f = bl_vmap(bl_hessian(random_loss(3)), .in_dims = shared_w), .args = batch},
        {.f = bl_jacrev(random_program(4), .chunk_size = 4), .args = one}};
    for (int i = 0; i < THREADS; i++)
        assert_ok(workers[i].expected = bl_apply(workers[i].f, workers[i].args));
    for (int i = 0; i < THREADS; i++)
        ck_assert_int_eq(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
    for (int i = 0; i < THREADS; i++) {
        ck_assert_int_eq(pthread_join(workers[i].thread, NULL), 0);
        ck_assert_int_eq(workers[i].mismatches, 0);
        assert_close(workers[i].last, workers[i].expected);
        bl_drop(workers[i].last); /* kept on the other thread; the leak check sees it go */
    }
}

static void *negate(void *context) {
    *(bl_value *)context = bl_keep(bl_neg(*(bl_value *)context));
    return NULL;
}

FUNCTION(use_on_another_thread) {
    bl_value value = ARG(0);
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, negate, &value), 0);
    ck_assert_int_eq(pthread_join(thread, NULL), 0);
    value_hold(value);
    bl_drop(value);
    return value;
}

TEST(a_mapped_tensor_belongs_to_its_thread) {
    assert_fails(BL_CALL(bl_vmap(FN(use_on_another_thread)), f32("[1, 2]")), "escaped from vmap");
}

typedef struct holder {
    pthread_barrier_t holding;
    int index; /* of our locks, and then the shim's */
} holder;

static void set_locked(int index, bool locked) {
    if (index < LOCKS)
        (locked ? lock : unlock)((lock_name)index);
    else
        (locked ? pthread_mutex_lock : pthread_mutex_unlock)(shim_mutex(index - LOCKS));
}

static void *hold_for_a_while(void *context) {
    holder *self = context;
    set_locked(self->index, true);
    pthread_barrier_wait(&self->holding);
    nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    set_locked(self->index, false);
    return NULL;
}

TEST_ROUNDS(a_child_is_not_stuck_on_a_lock_that_another_thread_held, LOCKS + SHIM_MUTEXES) {
    bl_value f = bl_compile(bl_vmap(bl_op("neg"))), x = f32("[1, 2]"), expected = f32("[-1, -2]");
    holder other = {.index = _i};
    pthread_t thread;
    pthread_barrier_init(&other.holding, NULL, 2);
    ck_assert_int_eq(pthread_create(&thread, NULL, hold_for_a_while, &other), 0);
    pthread_barrier_wait(&other.holding);
    pid_t child = fork();
    if (child == 0) {
        signal(SIGALRM, SIG_DFL);
        alarm(60);
        set_locked(_i, true);
        set_locked(_i, false);
        _exit(difference(BL_CALL(f, x), expected, 0) != NULL);
    }
    int status = -1;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    ck_assert_int_eq(pthread_join(thread, NULL), 0);
    pthread_barrier_destroy(&other.holding);
    ck_assert_int_eq(status, 0);
}
