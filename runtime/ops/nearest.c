#include "ops/nearest.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

enum { LONGEST_NAME = 128 }; /* of the wanted name, no more is looked at */

static size_t edit_distance(const char *a, const char *b) {
    size_t row[LONGEST_NAME + 1], length = strnlen(b, LONGEST_NAME);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (size_t i = 0; a[i]; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            bool same = tolower((unsigned char)a[i]) == tolower((unsigned char)b[j - 1]);
            size_t replaced = diagonal + !same;
            size_t skipped = (row[j] < row[j - 1] ? row[j] : row[j - 1]) + 1;
            diagonal = row[j];
            row[j] = replaced < skipped ? replaced : skipped;
        }
    }
    return row[length];
}

void nearest_consider(nearest_name *search, const char *candidate) {
    size_t distance = edit_distance(candidate, search->wanted);
    if (!search->found || distance < search->distance ||
        (distance == search->distance && strlen(candidate) < strlen(search->found))) {
        search->found = candidate;
        search->distance = distance;
    }
}
