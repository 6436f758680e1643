/* A CUDA graph has fixed addresses. So a replay copies the arguments into the tensors that it was
 * captured on, and small results out into new ones. The nodes that make large results, such as the
 * products that give a layer's per-example gradients, are left out and run after it, into new
 * memory. What the function captured is read where it is. */
#include "compile/cuda_graph.h"

#include "aten/cuda.h"
#include "aten/direct.h"
#include "dispatch/dispatch.h"
#include "dispatch/random.h"
#include "value/tree.h"

#include <batchlift/ops.h>
#include <pthread.h>

enum {
    RUNS_BEFORE_CAPTURE = 1, /* a plan that is replayed only once is not worth it */
    MOST_CAPTURES = 4,       /* of one plan, whose surroundings keep changing */
    /* A launch saved pays for copying this much: about 5 microseconds, at 500 GB/s. */
    BYTES_PER_LAUNCH = 2500000,
    MEMORY_SHARE = 8 /* all graphs together hold at most this part of the device's memory */
};

typedef struct cuda_graph {
    pthread_mutex_t lock;
    bl_value recorded;
    int device;
    bool *later;    /* for each node, whether it is left out */
    bool *is_fresh; /* for each value, whether such a node makes its memory */
    uint64_t bytes; /* at least what a capture holds on to */
    int runs, captures_left;
    shim_cuda_graph *captured;
    uint64_t surroundings;
    bl_value inputs, progress; /* the tree that it reads, and what it gives (see graph_start) */
} cuda_graph;

static _Atomic uint64_t bytes_held;

static void drop_capture(cuda_graph *self) {
    bytes_held -= self->captured ? self->bytes : 0;
    shim_cuda_graph_free(self->captured);
    value_release(self->inputs);
    value_release(self->progress);
    self->captured = NULL;
    self->inputs = self->progress = BL_NONE;
}

static void free_cuda_graph(void *payload) {
    cuda_graph *self = payload;
    drop_capture(self);
    value_release(self->recorded);
    pthread_mutex_destroy(&self->lock);
    memory_free(self->later);
    memory_free(self);
}

/* Which graphs to capture ---------------------------------------------------------------------- */

static uint64_t bytes_of(bl_value tensor) {
    return (uint64_t)meta_of(tensor).numel * dtype_size(tensor);
}

static bool is_on(bl_value tensor, int device) {
    shim_meta meta = meta_of(tensor);
    return meta.device_type == SHIM_CUDA && meta.device_index == device;
}

/* The host's part of a node runs only during the capture. */
static bool can_capture_node(const graph_node *node, int device) {
    if (node->guard || !node->op->builtin)
        return false;
    return !node->draws ||
           (is_on(bl_at(node->results, 0), device) && random_uses_default(node->op, node->args));
}

/* The value whose memory a view shares. */
static const graph_value *owner_of(const graph *g, const graph_value *value) {
    while (value->node && value->node->is_view)
        value = graph_value_of(g, value->node->args[0]);
    return value;
}

/* Leaves out the nodes that make the large results, and all that take what those give. A draw stays
 * in, since draws must keep their order. */
static bool choose_later_nodes(cuda_graph *self, const graph *g, bl_value outputs) {
    bool *left_out = scratch(g->value_count, sizeof *left_out);
    for (size_t i = 0; left_out && i < item_count(outputs); i++) {
        const graph_value *value = graph_value_of(g, items_of(outputs)[i]);
        if (value && bytes_of(value->ref) > BYTES_PER_LAUNCH && owner_of(g, value)->node)
            left_out[owner_of(g, value)->id] = !owner_of(g, value)->node->draws;
    }
    for (size_t i = 0; left_out && i < g->node_count; i++) {
        const graph_node *node = g->nodes[i];
        bool later = false;
        for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);)
            later |= left_out[graph_value_of(g, walk.tensor)->id];
        for (size_t r = 0; r < item_count(node->results); r++) {
            const graph_value *result = graph_value_of(g, items_of(node->results)[r]);
            later |= result && left_out[result->id];
        }
        for (size_t r = 0; later && r < item_count(node->results); r++) {
            const graph_value *result = graph_value_of(g, items_of(node->results)[r]);
            if (result)
                left_out[result->id] = true;
        }
        if (later && node->draws)
            return false;
        self->later[i] = later;
    }
    for (size_t i = 0; left_out && i < g->value_count; i++)
        self->is_fresh[i] = left_out[owner_of(g, g->values[i])->id];
    return left_out != NULL;
}

/* Copies of results that share memory, with one another or with the caller's tensors, would not. */
static bool can_copy_outputs(const cuda_graph *self, const graph *g, bl_value outputs,
                             uint64_t *bytes) {
    bool *taken = scratch(g->value_count, sizeof *taken);
    for (size_t i = 0; taken && i < item_count(outputs); i++) {
        const graph_value *value = graph_value_of(g, items_of(outputs)[i]);
        if (!value || self->is_fresh[value->id])
            continue;
        const graph_value *owner = owner_of(g, value);
        if (!is_on(value->ref, self->device) || !owner->node || taken[owner->id])
            return false;
        taken[owner->id] = true;
        *bytes += bytes_of(value->ref);
    }
    return taken != NULL;
}

/* Sets `bytes` too. */
static bool is_worth_capturing(cuda_graph *self, const graph *g) {
    bl_value outputs = bl_tree_leaves(g->outputs);
    uint64_t copied = 0, launches = 0;
    if (g->write_count || g->uses_offsets || bl_failed(outputs) ||
        !choose_later_nodes(self, g, outputs) || !can_copy_outputs(self, g, outputs, &copied))
        return false;
    for (size_t i = 0; i < g->node_count; i++) {
        if (!can_capture_node(g->nodes[i], self->device))
            return false;
        launches += !g->nodes[i]->is_view && !self->later[i];
    }
    for (size_t i = 0; i < g->value_count; i++) {
        const graph_value *value = g->values[i];
        bool is_input = value->origin == FROM_INPUT;
        if ((is_input || value->origin == FROM_CAPTURE) && !is_on(value->ref, self->device))
            return false;
        copied += is_input ? bytes_of(value->ref) : 0;
        if (is_input || (value->node && !value->node->is_view && !self->is_fresh[i]))
            self->bytes += bytes_of(value->ref);
    }
    return copied < launches * BYTES_PER_LAUNCH;
}

bl_value cuda_graph_new(bl_value recorded) {
    const graph *g = graph_of(recorded);
    shim_meta first = {0};
    for (size_t i = 0; i < g->value_count && first.device_type != SHIM_CUDA; i++)
        first = meta_of(g->values[i]->ref);
    if (first.device_type != SHIM_CUDA)
        return BL_NONE;
    cuda_graph *self = memory_new(1, sizeof *self);
    if (!self)
        return OUT_OF_MEMORY;
    pthread_mutex_init(&self->lock, NULL);
    self->recorded = value_retain(recorded);
    self->device = first.device_index;
    self->captures_left = MOST_CAPTURES;
    bl_value object = object_new(self, free_cuda_graph);
    TRY(object);
    self->later = memory_new(g->node_count + g->value_count, sizeof *self->later);
    if (!self->later)
        return OUT_OF_MEMORY;
    self->is_fresh = self->later + g->node_count;
    return is_worth_capturing(self, g) ? object : BL_NONE;
}

/* Capturing and replaying ---------------------------------------------------------------------- */

/* A hash of what a capture takes for granted: libtorch's settings, and where the function's own
 * tensors are. */
static uint64_t surroundings_of(const graph *g) {
    uint64_t hash = shim_cuda_settings();
    for (size_t i = 0; i < g->value_count; i++) {
        const void *data = NULL;
        if (g->values[i]->origin == FROM_CAPTURE &&
            shim_const_data(tensor_of(g->values[i]->tensor), &data))
            hash = (hash ^ hash >> 31 ^ (uintptr_t)data) * 0x9e3779b97f4a7c15U + 1;
    }
    return hash;
}

static bl_value blank_like(bl_value leaf, void *unused) {
    (void)unused;
    return is_tensor(leaf) ? bl_empty_like(leaf) : leaf;
}

/* Fills the tensors of one tree from another, with one launch for many tensors of a dtype. */
static bl_value copy_tree(bl_value to, bl_value from) {
    TRY(to = bl_tree_leaves(to));
    TRY(from = bl_tree_leaves(from));
    size_t count = item_count(to);
    bl_value *targets = scratch(2 * count + 1, sizeof *targets);
    if (!targets)
        return OUT_OF_MEMORY;
    bl_value *sources = targets + count;
    for (uint64_t done = 0;;) {
        size_t taken = 0;
        for (size_t i = 0; i < count; i++) {
            int dtype = meta_of(items_of(to)[i]).dtype;
            if (!is_tensor(items_of(to)[i]) || done >> dtype & 1 ||
                (taken && dtype != dtype_code(targets[0])))
                continue;
            targets[taken] = items_of(to)[i];
            sources[taken++] = items_of(from)[i];
        }
        if (taken == 0)
            return BL_NONE;
        done |= (uint64_t)1 << dtype_code(targets[0]);
        TRY(bl__foreach_copy_(bl_tuple(taken, targets), bl_tuple(taken, sources)));
    }
}

typedef struct call {
    cuda_graph *self;
    bl_value args, result;
} call;

/* Lets libraries set up what they keep, which must not be in the graph's memory. */
static bool warm_up(void *context) {
    const cuda_graph *self = ((call *)context)->self;
    const graph *g = graph_of(self->recorded);
    bl_scope outer = bl_enter(), scope = bl_enter();
    bl_value mark = BL_NONE;
    for (size_t i = 0; i < g->node_count && is_none(mark); i++)
        mark = g->nodes[i]->draws ? random_mark(g->nodes[i]->op, g->nodes[i]->args) : BL_NONE;
    bl_value outcome = bl_failed(mark) ? mark : graph_start(g, self->inputs, self->later);
    outcome = BL_TUPLE(outcome, is_none(mark) ? mark : random_rewind(mark));
    bool ran = !bl_failed(bl_leave(scope, outcome));
    bl_leave(outer, BL_NONE);
    return ran;
}

static bool launch_kernels(void *context) {
    cuda_graph *self = ((call *)context)->self;
    bl_scope outer = bl_enter();
    self->progress = value_retain(graph_start(graph_of(self->recorded), self->inputs, self->later));
    bl_leave(outer, BL_NONE);
    return !bl_failed(self->progress);
}

/* Leaves `captured` NULL if that fails, as it does when a kernel waits for the device. */
static void capture(call *c) {
    cuda_graph *self = c->self;
    uint64_t bytes = self->bytes;
    if ((bytes_held += bytes) <= shim_gpu_memory(self->device) / MEMORY_SHARE) {
        bl_scope outer = bl_enter(), scope = bl_enter();
        self->inputs = value_retain(tree_map(c->args, blank_like, NULL));
        if (!bl_failed(bl_leave(scope, copy_tree(self->inputs, c->args))))
            self->captured = shim_cuda_graph_new(self->device, warm_up, launch_kernels, c);
        bl_leave(outer, BL_NONE);
        self->captures_left = self->captured ? self->captures_left - 1 : 0;
    }
    if (!self->captured) {
        bytes_held -= bytes;
        drop_capture(self);
    }
}

static bool copy_in(void *context) {
    call *c = context;
    return !bl_failed(c->result = copy_tree(c->self->inputs, c->args));
}

static bl_value take_results(const cuda_graph *self) {
    const graph *g = graph_of(self->recorded);
    bl_value refs = bl_tree_leaves(g->outputs);
    bl_value results = bl_tree_leaves(graph_finish(g, self->progress, self->later));
    TRY(refs);
    TRY(results);
    size_t count = item_count(refs);
    bl_value *copies = scratch(2 * count + 1, sizeof *copies);
    if (!copies)
        return OUT_OF_MEMORY;
    bl_value *given = copies + count;
    for (size_t i = 0; i < count; i++) {
        const graph_value *value = graph_value_of(g, items_of(refs)[i]);
        bool copied = value && !self->is_fresh[value->id];
        copies[i] = copied ? bl_empty_like(items_of(results)[i]) : BL_NONE;
        given[i] = copied ? copies[i] : items_of(results)[i];
    }
    TRY(copy_tree(bl_tuple(count, copies), results));
    return tree_unflatten(g->outputs, bl_tuple(count, given));
}

static bool copy_out(void *context) {
    call *c = context;
    return !bl_failed(c->result = take_results(c->self));
}

/* With the lock held. False if there is no captured graph to replay. */
static bool replay(call *c) {
    cuda_graph *self = c->self;
    if ((!self->captured && self->captures_left == 0) || !shim_can_use_cuda_graphs(self->device))
        return false;
    uint64_t surroundings = surroundings_of(graph_of(self->recorded));
    if (self->captured && surroundings != self->surroundings)
        drop_capture(self);
    self->surroundings = surroundings;
    if (self->runs < RUNS_BEFORE_CAPTURE)
        self->runs++;
    else if (!self->captured && self->captures_left > 0)
        capture(c);
    if (self->captured && !shim_cuda_graph_replay(self->captured, copy_in, copy_out, c))
        c->result = fail_from_shim();
    return self->captured != NULL;
}

bl_value cuda_graph_run(bl_value object, bl_value args) {
    TRY(args);
    call c = {object_payload(object, free_cuda_graph), args};
    pthread_mutex_lock(&c.self->lock);
    bool replayed = replay(&c);
    pthread_mutex_unlock(&c.self->lock);
    return replayed ? c.result : graph_run(graph_of(c.self->recorded), args);
}

bool cuda_graph_is_captured(bl_value object) {
    cuda_graph *self = object_payload(object, free_cuda_graph);
    if (!self)
        return false;
    pthread_mutex_lock(&self->lock);
    bool captured = self->captured != NULL;
    pthread_mutex_unlock(&self->lock);
    return captured;
}
