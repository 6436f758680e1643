/* What a run of a function did to the world outside it, so that the run can be taken back. */
#ifndef DISPATCH_JOURNAL_H
#define DISPATCH_JOURNAL_H

#include "dispatch/level.h"

/* A tensor from outside that was written to, as the level below sees it. */
typedef struct journal_entry {
    bl_value target, backup;
    bool grad; /* the grad mode of the write */
} journal_entry;

/* Zero but for `args` at first, and released with journal_free. A level that points to one fills
 * it in. */
struct journal {
    bl_value args; /* borrowed: the function's, as the level below sees them */
    journal_entry *entries;
    size_t count;
    const op_record *irreversible; /* an op that gave a tensor from outside another shape */
    bl_value marks;                /* retained: where each generator stood before its first draw */
    size_t draw_count;
};

/* Comes before each op at a level that has a journal. These all give none or an error. */
bl_value journal_note(level *at, const op_record *op, const bl_value *args);

/* Copies `contents` to an entry's target, in the grad mode of its write. */
bl_value journal_write(const journal_entry *entry, bl_value contents);

/* These are for after the level has closed. */
bl_value journal_undo_writes(const journal *self);
bl_value journal_undo_draws(const journal *self);
void journal_free(journal *self);

/* Whether the tensor has its memory in common with one in the tree. */
bool shares_memory_with_any(bl_value tensor, bl_value tree);

#endif
