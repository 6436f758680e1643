/* Finds the name that a misspelt one most likely stands for. Case does not count. */
#ifndef OPS_NEAREST_H
#define OPS_NEAREST_H

#include <stddef.h>

typedef struct nearest_name {
    const char *wanted;
    const char *found; /* the best candidate so far, or NULL */
    size_t distance;
} nearest_name;

void nearest_consider(nearest_name *search, const char *candidate);

#endif
