/* Reading on the host a tensor that has a value for each example. */
#ifndef DISPATCH_READING_H
#define DISPATCH_READING_H

#include "dispatch/level.h"

/* The plain tensor that all examples of all enclosing vmaps have for `tensor`. A vmap whose
 * examples differ splits its batch, for which it gives up this run of its function: see
 * vmap/split.h. `read` names the call in reports. With `in_place`, the reader wants an example's
 * own memory, so examples that are equal are split too. No recording sees the read. */
bl_value read_agreed(bl_value tensor, const char *read, bool in_place);

/* Tells this thread's recording, if any, that the function depends on more than it can see. */
void note_unseen(const char *reason);

#endif
