/* Levels and wrappers.
 *
 * Each running transform is a level. An op enters at the thread's current level, which handles it
 * by calling ops one level down, and so on until libtorch's own kernel runs. A tensor belongs to a
 * level by being a wrapper: a real at::Tensor that points to a cell, which holds what the level
 * below sees.
 */
#ifndef DISPATCH_LEVEL_H
#define DISPATCH_LEVEL_H

#include "ops/catalog.h"

typedef struct level level;
typedef struct cell cell;
typedef struct journal journal;

typedef struct level_type {
    const char *name;
    /* Runs an op on bound arguments. `self` is current on entry, and must be again on return. */
    bl_value (*run)(level *self, const op_record *op, const bl_value *args);
    /* Optional: what ops at or above this level get in place of `tensor`. */
    bl_value (*substitute)(level *self, bl_value tensor);
    /* Optional: `f` as it would run at this level, for a custom rule that runs below or later. */
    bl_value (*keep_effect)(level *self, bl_value f);
    /* Optional: whether the host may read the elements of this level's wrapper. Default: yes. */
    bool (*readable)(const cell *wrapped);
    /* For a level with batched wrappers: none if the examples in the plain tensor `all` are equal.
     * With `all` none, each example must have its own memory. See read_agreed. */
    bl_value (*agree)(level *self, bl_value all, const char *read);
    /* For such a level too: lets each example run alone, or else gives `refusal`. */
    bl_value (*take_singly)(level *self, const char *reason, bl_value refusal);
    /* Optional: shows the derivatives outside that a torch::autograd::Function has given this
     * wrapper. Gives `refusal` if it cannot. */
    bl_value (*follow_function)(level *self, bl_value result, bl_value refusal);
    /* For a level with a journal and no wrappers: whether its function made this tensor. */
    bool (*made_here)(const level *self, bl_value tensor);
    /* For a level that serves the host: what stands in its graph for the tensors in a tuple. */
    bl_value (*find_inputs)(level *self, bl_value inputs);
    /* And the tensors from outside that require grad and have such a stand-in; none past the last.
     */
    bl_value (*source_at)(const level *self, size_t index);
    /* Optional: is shown each function with rules of its own that is called at this level. */
    void (*see_function)(level *self, bl_value f, bl_value args);
    /* Optional: frees what the level holds, once its last wrapper is gone. */
    void (*destroy)(level *self);
    /* Whether its wrappers count writes by themselves, as autograd on them needs. */
    bool own_versions;
    /* Whether autograd keeps a graph on its wrappers that can be run backward. */
    bool keeps_graph;
    /* Whether that graph is for the function's own use of autograd (restart.h). */
    bool serves_host;
    /* Whether the ops that reach it will be replayed, on other elements. Such a level is a
     * recording_level. */
    bool records;
} level_type;

/* The first member of each type's own struct. */
struct level {
    const level_type *type;
    level *parent; /* meaningful only while the level is open */
    int depth;
    atomic_int references;
    atomic_bool open;
    atomic_int transparent; /* while positive, its wrappers stand for what they hold */
    bool substituting;      /* it or a level below substitutes tensors */
    /* Whether autograd below may have missed a computation that attached its own derivative. */
    atomic_bool hid_from_autograd;
    /* Whether the function set requires_grad on a wrapper, although the level keeps no graph. */
    atomic_bool asked_to_track;
    /* Whether libtorch has asked for the memory of a batched wrapper since the last op. */
    atomic_bool refused_memory;
    journal *journal;       /* NULL unless the level is open and its run may be taken back */
    shim_modes outer_modes; /* libtorch's thread state when the level was opened */
};

enum { MOST_BATCH_SIZES = 6 };

/* Whether control flow becomes nodes of a recording (control/loop.h), and how that has gone. */
typedef struct kept_loops {
    bool are_kept, unrolls_short;
    bool is_differentiated; /* what is recorded may be run under a derivative */
    int64_t saved_steps;    /* of a while_loop, for reverse mode; 0 to go by its bound */
    bool were_met;
    bl_value failure; /* none, or the first error of one, retained */
} kept_loops;

/* What a level that records must be told, because no op of it shows that. */
typedef struct recording_level {
    level base;
    atomic_bool was_bypassed; /* ops ran on its wrappers without coming to it */
    atomic_bool was_read;     /* the host read the memory of one of them */
    bool has_groups;      /* a vmap's examples fell into groups, whose sizes vary between calls */
    bool stops_grad_mode; /* the function runs with it off, whatever its caller had */
    int64_t batch_sizes[MOST_BATCH_SIZES]; /* of the first vmaps that differ in that; then zeros */
    bool met_leftover;  /* an op took a wrapper that an earlier recording left behind */
    bool has_host_data; /* a tensor was filled by the host, maybe otherwise next time */
    bool replays_draws; /* a replay that fails from here on cannot be taken back */
    bl_value unseen;    /* none, or a retained string: what else the function depends on */
    bool is_tracing;    /* its tensors only stand in for others: see graph/trace.h */
    kept_loops loops;
} recording_level;

struct cell {
    atomic_int references;
    level *owner;
    uint64_t serial; /* how many cells its thread had made before it */
    bl_value inner;
    bool batched;         /* `inner` has the batch in front, which the wrapper hides */
    bool stands_for_view; /* a copy where the loop has a view, so a write to it would be lost */
    bool is_followed;     /* see follow_function */
    bool may_leave;       /* outside its transform, the wrapper stands for `inner` */
    /* For a view of a tensor made inside vmap: how to make it again (see batch_shared.c). */
    cell *source, *root;
    cell *next_view, *previous_view; /* a ring through the root, oldest view first */
    const op_record *view_op;
    bl_value view_args;
    size_t view_index;
    intptr_t tag; /* for the owner's use */
};

/* Makes a zeroed level of `size` bytes and makes it current. Returns none or an error. */
bl_value level_open(const level_type *type, size_t size, level **opened);

/* Ends the current level, `self`, and gives up the reference that level_open made. */
void level_close(level *self);
void level_retain(level *self);
void level_release(level *self);

/* The level that ops enter at; NULL when they go straight to libtorch. */
level *level_current(void);

/* Whether `owner` is `from` or a level below it. */
bool level_is_visible(const level *owner, const level *from);

/* The level that records, if one is open below the caller; else NULL. */
recording_level *current_recording(void);

/* Adds to its batch_sizes. */
void note_batch_size(int64_t size);

/* Makes `target` current and returns the level that was, for switching back. */
level *level_switch(level *target);

/* The name of the axis that spans processes on this thread, or NULL. It changes what a vmap with
 * that name means. */
const char *spanning_axis(void);
void set_spanning_axis(const char *name);

/* A wrapper of `inner` at `owner`. */
bl_value wrap(level *owner, bl_value inner, bool batched);

/* The serial that this thread's next cell will have. */
uint64_t cell_next_serial(void);

/* The cell of a wrapper; NULL for any other value. */
cell *cell_of(bl_value value);

/* The same, but only for a wrapper at `owner`. */
cell *cell_at(const level *owner, bl_value value);

/* What the level below sees of a tensor or a list of them: itself, unless wrapped at `owner`. */
bl_value unwrap(const level *owner, bl_value value);

/* Whether any enclosing vmap maps a tensor. False for other values. */
bool varies_by_example(bl_value tensor);

/* The plain tensor under all wrappers, borrowed. It has a leading dim for each that is batched. */
bl_value unwrap_fully(bl_value tensor);

/* The same for each tensor in a tree. */
bl_value plain_tensors(bl_value tree);

/* What two tensors, wrapped or not, have in common when they have the same memory underneath. */
const void *memory_identity(bl_value tensor);

/* Whether two tensors, wrapped or not, have the same memory underneath. */
bool share_memory(bl_value a, bl_value b);

/* Whether they also show the same elements of it, in the same order. */
bool same_elements(bl_value a, bl_value b);

/* Whether `tensor` shares memory with any of an op's arguments. */
bool aliases_argument(const op_record *op, const bl_value *args, bl_value tensor);

/* Whether autograd tracks the tensor at any level, or in the host. */
bool requires_grad_anywhere(bl_value tensor);

/* Whether autograd, at any level or in the host, would record an op on these arguments. */
bool records_gradients(const op_record *op, const bl_value *args);

/* Another wrapper of an existing cell. */
bl_value wrap_cell(cell *wrapped);

/* Points `wrapper` at a cell, which may be the one it has, and shows that cell's shape. */
bl_value rewrap(bl_value wrapper, cell *wrapped);

/* After an op ran below `owner`: its written arguments may have been resized. */
bl_value show_written_shapes(const level *owner, const op_record *op, const bl_value *args);

cell *cell_retain(cell *wrapped);
void cell_release(cell *wrapped);

/* Enters `view`, whose `source` is set, in the ring of its root. */
void cell_link_view(cell *view);

/* The view after `last` in a root's ring, retained; NULL at the end. */
cell *cell_next_view(cell *root, cell *last);

/* Whether the host may read the elements. */
bool cell_readable(const cell *wrapped);

#endif
