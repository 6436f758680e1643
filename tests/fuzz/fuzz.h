/* Seeded random tests, which are quick by default. scripts/fuzz runs them for longer. */
#ifndef TESTS_FUZZ_FUZZ_H
#define TESTS_FUZZ_FUZZ_H

#include "tests/support/programs.h"

/* Whether BATCHLIFT_FUZZ, which is "FIRST COUNT", asks for other cases than the quick ones. */
bool fuzzing_at_length(void);

/* Runs cases 0 to `quick_count` - 1, or those that were asked for, each in a scope of its own and
 * with its number as the state for random_below. Returns how many gave true. */
size_t fuzz(size_t quick_count, bool (*run_case)(uint64_t *state));

/* Any item of an array. */
#define ONE_OF(state, array) (array)[random_below(state, COUNT_OF(array))]

enum { FUZZ_ROOM = 8192 };

typedef struct fuzz_input {
    size_t size;
    char bytes[FUZZ_ROOM];
} fuzz_input;

/* `text`, with " for each ', after a few random edits. Edits may put in the `words`, which end in a
 * NULL, and most of them leave JSON well formed. */
fuzz_input mutated(uint64_t *state, const char *text, const char *const *words);

#endif
