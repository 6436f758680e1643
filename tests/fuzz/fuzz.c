#include "tests/fuzz/fuzz.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

bool fuzzing_at_length(void) {
    return getenv("BATCHLIFT_FUZZ") != NULL;
}

size_t fuzz(size_t quick_count, bool (*run_case)(uint64_t *state)) {
    const char *asked = getenv("BATCHLIFT_FUZZ");
    char *rest = NULL;
    size_t first = asked ? strtoul(asked, &rest, 10) : 0;
    size_t count = asked ? strtoul(rest, NULL, 10) : quick_count, accepted = 0;
    for (size_t number = first; number < first + count; number++) {
        if (asked) /* so that a crash shows which case to run again */
            fprintf(stderr, "\rcase %zu ", number);
        uint64_t state = number;
        bl_scope outer = bl_enter(), scope = bl_enter();
        accepted += run_case(&state);
        bl_leave(scope, BL_NONE);
        bl_leave(outer, BL_NONE);
    }
    return accepted;
}

static void replace(fuzz_input *input, size_t at, size_t length, const char *with, size_t size) {
    if (input->size - length + size >= FUZZ_ROOM)
        return;
    memmove(input->bytes + at + size, input->bytes + at + length, input->size - at - length);
    memcpy(input->bytes + at, with, size);
    input->size += size - length;
}

/* The length of the first run of `member` characters from `*at` on, which moves to its start. */
static size_t next_run(const fuzz_input *input, size_t *at, int (*member)(int)) {
    while (*at < input->size && !member((unsigned char)input->bytes[*at]))
        ++*at;
    while (*at > 0 && member((unsigned char)input->bytes[*at - 1]))
        --*at;
    size_t end = *at;
    while (end < input->size && member((unsigned char)input->bytes[end]))
        end++;
    return end - *at;
}

static int is_name_character(int c) {
    return isalnum(c) || c == '_';
}

static void edit(uint64_t *state, fuzz_input *input, const char *word) {
    /* clang-format off */
    static const char *const numbers[] = {
        "0", "1", "2", "3", "-1", "8", "65", "0.5", "1e308", "2147483648", "4294967297",
        "9223372036854775807", "-9223372036854775808", "18446744073709551616", "null", "true", "[]",
        "{}", "[[1]]", "\"\""};
    /* clang-format on */
    size_t at = random_below(state, (unsigned)input->size + 1), length;
    size_t stretch = random_below(state, (unsigned)(input->size - at) + 1);
    char byte = (char)random_below(state, 256), copy[FUZZ_ROOM];
    switch (random_below(state, 16)) {
    case 0:
        replace(input, at, stretch > 0, &byte, 1);
        break;
    case 1:
        replace(input, at, stretch, "", 0);
        break;
    case 2:
        replace(input, at, 0, memcpy(copy, input->bytes + at, stretch), stretch);
        break;
    case 3:
        replace(input, at, 0, memset(copy, word[0], 3000), 3000);
        break;
    case 4:
    case 5:
        replace(input, at, 0, word, strlen(word));
        break;
    default:
        length = next_run(input, &at, byte & 1 ? isdigit : is_name_character);
        word = byte & 1 ? ONE_OF(state, numbers) : word;
        replace(input, at, length, word, strlen(word));
    }
}

fuzz_input mutated(uint64_t *state, const char *text, const char *const *words) {
    fuzz_input input = {0};
    for (; *text && input.size < FUZZ_ROOM - 1; text++)
        input.bytes[input.size++] = *text == '\'' ? '"' : *text;
    unsigned word_count = 1;
    while (words[word_count])
        word_count++;
    do
        edit(state, &input, words[random_below(state, word_count)]);
    while (random_below(state, 5) < 2);
    return input;
}
