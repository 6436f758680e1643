/* Runs the suites that the test files registered. CK_RUN_SUITE=rules/loss picks one. */
#include "tests/support/support.h"

#include "dispatch/dispatch.h"
#include "dispatch/probe.h"

#include <stdlib.h>

enum { MOST_TESTS = 4096, TIMEOUT_SECONDS = 300 };

static struct registered {
    const char *file;
    const TTest *const *test;
    int rounds;
} tests[MOST_TESTS];
static size_t test_count;

static bl_scope outer_scope, test_scope;
static size_t values_before;

void add_test(const char *file, const TTest *const *test, int rounds) {
    if (test_count == MOST_TESTS)
        abort();
    tests[test_count++] = (struct registered){file, test, rounds};
}

static void set_up(void) {
    bl_set_fallback(BL_FALLBACK_ERROR);
    bl_seed(0);
    probe_forget();
    values_before = value_live_count();
    outer_scope = bl_enter();
    test_scope = bl_enter();
}

static void tear_down(void) {
    assert_ok(bl_leave(test_scope, BL_NONE));
    bl_leave(outer_scope, BL_NONE);
    probe_forget();
    ck_assert_msg(value_live_count() == values_before, "the test leaked %td values",
                  (ptrdiff_t)(value_live_count() - values_before));
}

static TCase *add_suite(SRunner *runner, const char *file) {
    const char *name = file + strlen(file); /* the file's folder and stem */
    for (int slashes = 0; name > file && (slashes += name[-1] == '/') < 2;)
        name--;
    name = bl_as_string(format_string("%.*s", (int)strcspn(name, "."), name));
    Suite *suite = suite_create(name);
    TCase *group = tcase_create(name);
    tcase_add_checked_fixture(group, set_up, tear_down);
    tcase_set_timeout(group, TIMEOUT_SECONDS);
    suite_add_tcase(suite, group);
    srunner_add_suite(runner, suite);
    return group;
}

int main(void) {
    if (bl_failed(runtime_start())) {
        bl_print(runtime_start());
        return 1;
    }
    SRunner *runner = srunner_create(NULL);
    TCase *group = NULL;
    for (size_t i = 0; i < test_count; i++) {
        if (i == 0 || strcmp(tests[i].file, tests[i - 1].file) != 0)
            group = add_suite(runner, tests[i].file);
        tcase_add_loop_test(group, *tests[i].test, 0, tests[i].rounds);
    }
    srunner_run_all(runner, CK_ENV);
    bool passed = srunner_ntests_failed(runner) == 0 && srunner_ntests_run(runner) > 0;
    srunner_free(runner);
    return passed ? 0 : 1;
}
