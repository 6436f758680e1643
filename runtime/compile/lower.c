/* Takes a graph's nodes in order, and finds a rule for each. */
#include "compile/lower.h"

#include "graph/edit.h"

#include <string.h>

static size_t id_of(const lowering *l, bl_value ref) {
    return graph_value_of(l->g, ref)->id;
}

strided tensor_for(const lowering *l, bl_value ref) {
    return l->tensors[id_of(l, ref)];
}

strided tensor_argument(const lowering *l, int index) {
    return tensor_for(l, l->node->args[index]);
}

bool takes_floats(const lowering *l) {
    for (tensor_walk walk = walk_tensors(l->node->op, l->node->args); next_tensor(&walk);)
        if (dtype_code(walk.tensor) != dtype_code(BL_FLOAT32))
            return false;
    return true;
}

bl_value result_ref(const lowering *l, size_t index) {
    return items_of(l->node->results)[index];
}

bool set_result(lowering *l, size_t index, strided tensor) {
    strided shape = strided_shape(result_ref(l, index));
    l->tensors[id_of(l, result_ref(l, index))] =
        view_shaped(l->plan, tensor, shape.rank, shape.sizes);
    return true;
}

/* A tensor like `meta`, at the start of a new buffer. */
static strided tensor_like(plan *p, storage where, const shim_meta *meta, const int64_t *strides) {
    strided x = {add_buffer(p, where, meta->dtype, meta->numel), meta->rank};
    for (int d = 0; d < meta->rank; d++) {
        x.sizes[d] = meta->sizes[d];
        x.strides[d] = strides[d];
    }
    return x;
}

strided held_tensor(plan *p, bl_value tensor) {
    shim_meta meta = meta_of(tensor);
    p->failed |= bl_failed(tensor);
    strided x = tensor_like(p, IN_HELD, &meta, meta.strides);
    if (!p->failed)
        p->buffers[x.buffer].tensor = value_retain(tensor);
    return x;
}

/* `x` with the strides of `meta`, from a copy in `where` if it must be. */
static strided laid_out_as(plan *p, const strided *x, const shim_meta *meta, storage where) {
    dims dense = dense_strides(meta);
    strided real = behind_copies(p, x);
    shim_meta found = *meta;
    found.strides = real.strides;
    bool as_recorded = same_strides(&found, meta->strides);
    if (where == IN_ARENA && (as_recorded || same_strides(&found, dense.at))) {
        /* Kernels look even at the strides of dims of size 1. */
        memcpy(real.strides, as_recorded ? meta->strides : dense.at,
               (size_t)meta->rank * sizeof *dense.at);
        return real;
    }
    strided copy =
        tensor_like(p, where, meta, same_strides(meta, dense.at) ? meta->strides : dense.at);
    add_copy(p, &copy, x);
    return copy;
}

static bool is_operand(bl_value leaf) {
    return is_tensor(leaf) && !meta_of(leaf).wrapped_number;
}

static void lower_call(lowering *l) {
    plan *p = l->plan;
    const graph_node *node = l->node;
    size_t count = item_count(node->results);
    for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);)
        count++;
    struct call_site *call = memory_new(1, sizeof *call + count * sizeof(strided));
    if (!call || !(call->node = copy_node(node))) {
        memory_free(call);
        p->failed = true;
        return;
    }
    strided *next = call->tensors;
    for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);) {
        const graph_value *value = graph_value_of(l->g, walk.tensor);
        shim_meta meta = value_meta(value);
        if (is_operand(walk.tensor))
            *next++ = laid_out_as(p, &l->tensors[value->id], &meta, IN_ARENA);
    }
    call->argument_count = (int)(next - call->tensors);
    for (size_t i = 0; i < item_count(node->results); i++) {
        const graph_value *value = graph_value_of(l->g, result_ref(l, i));
        if (!value)
            continue;
        shim_meta meta = value_meta(value);
        dims dense = dense_strides(&meta);
        *next++ = l->tensors[value->id] = tensor_like(
            p, IN_CALL_RESULT, &meta, same_strides(&meta, dense.at) ? meta.strides : dense.at);
        call->result_count++;
    }
    add_step(p, &(step){STEP_CALL, .call = call});
    if (p->failed) {
        free_node(call->node);
        memory_free(call);
    }
}

static const lowering_rule *rule_of(const op_record *op) {
    const lowering_entry *entry = registry_find(RULES_LOWERING, op);
    return entry ? &entry->rule : NULL;
}

static bool is_computable(bl_value ref) {
    shim_meta meta = meta_of(ref);
    return !is_tensor(ref) || meta.wrapped_number || (meta.numel > 0 && meta.rank < STEP_RANK - 1);
}

static bool lower_by_rule(lowering *l) {
    l->rule = rule_of(l->node->op);
    bool computable = true;
    for (tensor_walk walk = walk_tensors(l->node->op, l->node->args); next_tensor(&walk);)
        computable &= is_computable(walk.tensor);
    for (size_t i = 0; i < item_count(l->node->results); i++)
        computable &= is_computable(result_ref(l, i));
    return l->rule && (computable || l->rule->any_size) && l->rule->run(l);
}

/* The two ends ------------------------------------------------------------------------------- */

static void lower_sources(lowering *l) {
    for (size_t id = 0; id < l->g->value_count; id++) {
        const graph_value *value = l->g->values[id];
        shim_meta meta = value_meta(value);
        if (value->origin == FROM_INPUT) {
            l->tensors[id] = tensor_like(l->plan, IN_INPUT, &meta, meta.strides);
            l->plan->buffers[l->tensors[id].buffer].place = value->index;
        } else if (value->origin != FROM_NODE && value->uses > 0) {
            l->tensors[id] = held_tensor(l->plan, value->tensor);
        }
    }
}

static const graph_value *written_target(const graph *g, const graph_value *source) {
    for (size_t i = 0; i < g->write_count; i++)
        if (g->writes[i].source == source)
            return g->writes[i].target;
    return NULL;
}

/* An output gets memory of its own, laid out as when it was recorded, unless it was a view: then it
 * is that view of the memory that its source gets. `owned` has what each value has got so far. */
static strided lower_output(lowering *l, const graph_value *value, strided *owned, int depth) {
    enum { LONGEST_CHAIN = 64 };
    plan *p = l->plan;
    const graph_value *target = written_target(l->g, value);
    if (target || value->origin == FROM_INPUT || value->origin == FROM_CAPTURE)
        return l->tensors[(target ? target : value)->id];
    strided *own = &owned[value->id];
    if (own->buffer)
        return *own;
    if (value->node && value->node->is_view && depth < LONGEST_CHAIN) {
        const graph_value *source = graph_value_of(l->g, value->node->args[0]);
        owned[source->id] = lower_output(l, source, owned, depth + 1);
        lower_by_rule(&(lowering){p, l->g, value->node, .tensors = owned});
        if (p->buffers[own->buffer].storage != IN_ARENA)
            return *own;
    }
    shim_meta meta = value_meta(value);
    strided real = behind_copies(p, &l->tensors[value->id]);
    buffer *b = &p->buffers[real.buffer];
    shim_meta found = meta;
    found.strides = real.strides;
    dims dense = dense_strides(&meta);
    if (b->storage == IN_CALL_RESULT && !b->kept && b->count == meta.numel &&
        same_strides(&found, dense.at))
        *own = laid_out_as(p, &real, &meta, IN_ARENA);
    else
        *own = laid_out_as(p, &real, &meta, IN_OUTPUT);
    p->buffers[own->buffer].kept = true;
    return *own;
}

static void lower_ends(lowering *l) {
    plan *p = l->plan;
    const graph *g = l->g;
    bl_value leaves = bl_tree_leaves(g->outputs);
    strided *owned = scratch(g->value_count, sizeof *owned);
    p->outputs = memory_new(item_count(leaves), sizeof *p->outputs);
    p->writes = memory_new(2 * g->write_count, sizeof *p->writes);
    p->failed |= bl_failed(leaves) || !owned || !p->outputs || !p->writes;
    p->result_like = value_retain(g->outputs);
    p->result_leaves = value_retain(leaves);
    for (size_t i = 0; !p->failed && i < item_count(leaves); i++) {
        if (!is_operand(items_of(leaves)[i]))
            continue;
        const strided *x = &p->outputs[i];
        p->outputs[i] = lower_output(l, graph_value_of(g, items_of(leaves)[i]), owned, 0);
        buffer *b = &p->buffers[x->buffer];
        shim_meta meta = {.rank = x->rank, .sizes = x->sizes, .strides = x->strides, .numel = 1};
        if (b->output < 0 && count_of(x) == b->count &&
            same_strides(&meta, dense_strides(&meta).at))
            b->output = (int)i;
    }
    /* All are computed before any is written, since one may be what another held. */
    for (; !p->failed && p->write_count < g->write_count; p->write_count++) {
        strided *pair = &p->writes[2 * p->write_count];
        shim_meta meta = value_meta(g->writes[p->write_count].target);
        pair[0] = l->tensors[g->writes[p->write_count].target->id];
        pair[1] = tensor_like(p, IN_ARENA, &meta, dense_strides(&meta).at);
        add_copy(p, &pair[1], &l->tensors[g->writes[p->write_count].source->id]);
        p->buffers[pair[1].buffer].kept = true;
    }
}

static bool can_express(const graph *g) {
    for (size_t id = 0; id < g->value_count; id++) {
        shim_meta meta = value_meta(g->values[id]);
        if (meta.device_type || meta.conjugate || meta.negative || meta.rank >= STEP_RANK)
            return false;
    }
    for (size_t i = 0; i < g->node_count; i++)
        if (g->nodes[i]->is_view &&
            !(rule_of(g->nodes[i]->op) && rule_of(g->nodes[i]->op)->any_size))
            return false;
    return true;
}

bool lower_graph(plan *p, const graph *g) {
    if (!can_express(g))
        return false;
    lowering l = {p, g, .tensors = scratch(g->value_count, sizeof(strided))};
    add_buffer(p, IN_ARENA, 0, 0); /* buffer 0 stands for none */
    p->failed |= !l.tensors;
    if (p->failed)
        return true;
    lower_sources(&l);
    for (size_t i = 0; i < g->node_count && !p->failed; i++) {
        bl_scope scope = bl_enter();
        l.node = g->nodes[i];
        if (!lower_by_rule(&l))
            lower_call(&l);
        p->failed |= bl_failed(bl_leave(scope, BL_NONE));
    }
    lower_ends(&l);
    return true;
}
