/* A plan's writes to the caller's tensors. They come last, when nothing can miss any more.
 *
 * A graph has each written tensor's whole new contents. Where those are the old ones with small
 * parts replaced, as after cache[i] = row, the plan writes only the parts.
 */
#include "compile/lower.h"

#include "graph/edit.h"

/* A call to libtorch costs about as much as copying this many elements. */
enum { CALL_COST = 4096, MOST_PATCHES = 256 };

/* A node's op, to be done in place on `part`. */
typedef struct patch {
    const graph_node *node;
    strided part;
    struct call_site *call;
} patch;

typedef struct patcher {
    const lowering *l;
    patch *patches; /* in the order in which they must be done */
    size_t count;
    int64_t budget; /* how many more elements are worth patching in the tensor at hand */
} patcher;

static bool coincide(const strided *a, const strided *b) {
    bool same = a->buffer == b->buffer && a->offset == b->offset && a->rank == b->rank;
    for (int d = 0; same && d < a->rank; d++)
        same = a->sizes[d] == b->sizes[d] && (a->sizes[d] == 1 || a->strides[d] == b->strides[d]);
    return same;
}

/* The rule of a node that can be done in place, or NULL. A mask may choose any number of elements,
 * so that reading them would not show whether writing them works. */
static const lowering_rule *patching_rule(const graph_node *node) {
    const lowering_rule *rule = node && !node->written ? lowering_rule_of(node->op) : NULL;
    if (!rule || !rule->in_place)
        return NULL;
    for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);)
        if (is_tuple(node->args[walk.param]) && dtype_size(walk.tensor) == 1)
            return NULL;
    return rule;
}

static bool add_patch(patcher *self, const graph_node *node, const strided *part) {
    for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);)
        self->budget -= walk.param > 0 ? bl_numel(walk.tensor) : 0;
    plan *p = self->l->plan;
    p->failed |= !grow_array(&self->patches, self->count, sizeof *self->patches);
    if (!p->failed)
        self->patches[self->count++] = (patch){node, *part};
    return !p->failed && self->budget >= 0;
}

/* Adds the patches that take `target` from the elements of `old` to those of `ref`. False if there
 * are none, or they cost too much. `depth` bounds the stack. */
static bool find_patches(patcher *self, const strided *target, const strided *old, bl_value ref,
                         int depth) {
    const lowering *l = self->l;
    strided wanted = tensor_for(l, ref);
    if (coincide(&wanted, old))
        return true;
    const graph_node *node = graph_producer(l->g, ref);
    const lowering_rule *rule = patching_rule(node);
    self->budget -= CALL_COST;
    if (!rule || self->budget < 0 || depth == MOST_PATCHES ||
        !find_patches(self, target, old, node->args[0], depth + 1))
        return false;
    if (!rule->view)
        return add_patch(self, node, target);
    strided part = rule->view(l->plan, *target, node->args + 2);
    strided old_part = rule->view(l->plan, tensor_for(l, node->args[0]), node->args + 2);
    size_t count = self->count;
    if (find_patches(self, &part, &old_part, node->args[1], depth + 1))
        return true;
    self->count = count;
    return add_patch(self, node, &part);
}

/* A copy of `x` that no write to the caller's tensors changes. */
static strided snapshot(plan *p, const strided *x) {
    strided copy = add_tensor(p, p->buffers[x->buffer].dtype, x->rank, x->sizes);
    add_copy(p, &copy, x);
    return copy;
}

/* Adds the steps that a patch needs before any write, and keeps its call for later. */
static void prepare_patch(const lowering *l, patch *change) {
    plan *p = l->plan;
    const graph_node *node = change->node;
    const lowering_rule *rule = lowering_rule_of(node->op);
    struct call_site *call = change->call = call_site_new(p, node);
    if (!call)
        return;
    call->instead = op_named(rule->in_place);
    call->node->effect = true;
    call->tensors[call->argument_count++] = change->part;
    for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);) {
        strided x = tensor_for(l, walk.tensor);
        if (walk.param > 0 && !meta_of(walk.tensor).wrapped_number)
            call->tensors[call->argument_count++] = snapshot(p, &x);
    }
    struct call_site *check = rule->check ? call_site_new(p, call->node) : NULL;
    if (!check)
        return;
    check->instead = op_named(rule->check);
    for (; check->argument_count < call->argument_count; check->argument_count++)
        check->tensors[check->argument_count] = call->tensors[check->argument_count];
    add_call(p, check);
}

static void overwrite(const lowering *l, const graph_write *write) {
    plan *p = l->plan;
    shim_meta meta = value_meta(write->target);
    strided *pair = &p->writes[2 * p->write_count++];
    pair[0] = pair[1] = l->tensors[write->target->id];
    pair[1].buffer = add_buffer(p, IN_ARENA, meta.dtype, meta.numel);
    pair[1].offset = 0;
    dims dense = dense_strides(&meta);
    for (int d = 0; d < meta.rank; d++)
        pair[1].strides[d] = dense.at[d];
    add_copy(p, &pair[1], &l->tensors[write->source->id]);
    p->buffers[pair[1].buffer].kept = true;
}

/* All are computed before any is written, since one may be what another held. */
void lower_writes(lowering *l) {
    plan *p = l->plan;
    const graph *g = l->g;
    p->writes = memory_new(2 * g->write_count, sizeof *p->writes);
    p->failed |= !p->writes;
    patcher self = {l};
    for (size_t i = 0; !p->failed && i < g->write_count; i++) {
        const strided *target = &l->tensors[g->writes[i].target->id];
        size_t count = self.count;
        self.budget = count_of(target) / 2;
        /* Even a write that changes nothing must count as one, for autograd. */
        if (!find_patches(&self, target, target, g->writes[i].source->ref, 0) ||
            self.count == count) {
            self.count = count;
            overwrite(l, &g->writes[i]);
        }
    }
    for (size_t i = 0; i < self.count; i++)
        prepare_patch(l, &self.patches[i]);
    for (size_t i = 0; i < self.count; i++)
        if (self.patches[i].call)
            add_call(p, self.patches[i].call);
    memory_free(self.patches);
}
