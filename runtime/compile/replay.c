/* Runs a plan. All that changes is local to the run, so threads may share the plan. */
#include "compile/plan.h"

#include "aten/direct.h"
#include "compile/steps.h"
#include "dispatch/dispatch.h"
#include "dispatch/host.h"
#include "graph/edit.h"
#include "value/tree.h"

#include <batchlift/ops.h>

/* Where a buffer is during this run. */
typedef struct memory {
    char *data;
    shim_tensor *tensor; /* a reference; NULL in the arena */
} memory;

typedef struct replay {
    const plan *plan;
    const bl_value *leaves;
    memory *buffers; /* buffer 0 is the arena */
    const strided *next_argument;
    bool *committed;
} replay;

static shim_meta meta_for(const plan *p, const strided *x) {
    return (shim_meta){p->buffers[x->buffer].dtype, x->rank, x->sizes, x->strides, x->offset};
}

/* Takes over a reference to `tensor`. */
static bool settle(memory *m, shim_tensor *tensor) {
    m->tensor = tensor;
    return tensor && shim_const_data(tensor, (const void **)&m->data);
}

static shim_tensor *new_flat(int dtype, int64_t count) {
    return shim_empty(&(shim_meta){dtype, 1, &count, &(int64_t){1}});
}

static bool find_memory(replay *run, size_t index) {
    const plan *p = run->plan;
    const buffer *b = &p->buffers[index];
    memory *m = &run->buffers[index];
    switch (b->storage) {
    case IN_ARENA:
        m->data = run->buffers[0].data + b->place;
        return true;
    case IN_BLOCK:
        m->data = run->buffers[0].data + p->arena_bytes + b->place;
        return true;
    case IN_OUTPUT:
        if (b->output < 0)
            return settle(m, new_flat(b->dtype, b->count));
        shim_meta meta = meta_for(p, &p->outputs[b->output]);
        return settle(m, shim_empty(&meta));
    case IN_CALL_RESULT:
        return true;
    default:
        return settle(
            m, shim_retain(tensor_of(b->storage == IN_INPUT ? run->leaves[b->place] : b->tensor)));
    }
}

static bl_value tensor_at(const replay *run, const strided *x) {
    const buffer *b = &run->plan->buffers[x->buffer];
    shim_tensor *base = run->buffers[b->storage == IN_ARENA ? 0 : x->buffer].tensor;
    shim_meta meta = meta_for(run->plan, x), whole;
    shim_describe(base, &whole);
    bool same = b->storage != IN_ARENA && x->offset == 0 && whole.rank == x->rank;
    for (int d = 0; same && d < x->rank; d++)
        same = whole.sizes[d] == x->sizes[d] && whole.strides[d] == x->strides[d];
    meta.offset +=
        b->storage == IN_ARENA ? (int64_t)(b->place / shim_dtype_size(b->dtype)) : whole.offset;
    return tensor_adopt(same ? shim_retain(base) : shim_view(base, &meta));
}

static bl_value take_argument(bl_value leaf, void *context) {
    replay *run = context;
    return is_tensor(leaf) && !meta_of(leaf).wrapped_number ? tensor_at(run, run->next_argument++)
                                                            : leaf;
}

/* Later steps rely on the shape, the dtype and the strides that were recorded. */
static bl_value keep_result(replay *run, const graph_node *node, const strided *x, bl_value found) {
    shim_meta meta = meta_of(found), wanted = meta_for(run->plan, x);
    bool fits =
        meta.dense && !meta.device_type && meta.dtype == wanted.dtype && meta.rank == x->rank;
    for (int d = 0; fits && d < x->rank; d++)
        fits = meta.sizes[d] == x->sizes[d];
    if (!fits)
        return fail_guard(node, found);
    if (!same_strides(&meta, x->strides) || meta.conjugate || meta.negative || meta.zero ||
        shim_storage_identity(tensor_of(found)) == shim_storage_identity(run->buffers[0].tensor))
        TRY(found = bl_copy_(tensor_adopt(shim_empty(&wanted)), found));
    return settle(&run->buffers[x->buffer], shim_retain(tensor_of(found))) ? BL_NONE
                                                                           : fail_from_shim();
}

/* Whether a call may write to its first argument, an earlier call's result that is not needed
 * again. A series of indexed writes to one temporary then costs no more than the parts written. */
static bool may_overwrite(const replay *run, const struct call_site *call, int position) {
    const strided *self = &call->tensors[0];
    const buffer *b = call->in_place ? &run->plan->buffers[self->buffer] : NULL;
    if (!b || b->storage != IN_CALL_RESULT || b->kept || b->last != position)
        return false;
    const strided *result = &call->tensors[call->argument_count];
    bool may = b->count == run->plan->buffers[result->buffer].count && self->offset == 0;
    for (int d = 0; d < self->rank; d++)
        may &= self->strides[d] == result->strides[d];
    for (int i = 1; i < call->argument_count; i++)
        may &= call->tensors[i].buffer != self->buffer;
    return may && shim_is_last_holder(run->buffers[self->buffer].tensor);
}

static bl_value run_call(replay *run, const struct call_site *call, int position) {
    const graph_node *node = call->node;
    bool overwrites = may_overwrite(run, call, position);
    bl_value args[OP_MAX_ARGS];
    run->next_argument = call->tensors;
    for (int i = 0; i < node->op->param_count; i++)
        TRY(args[i] = node->op->tensor_params >> i & 1 ? tree_map(node->args[i], take_argument, run)
                                                       : node->args[i]);
    if (call->instead) {
        *run->committed |= call->instead->written_params != 0;
        TRY(dispatch_as(call->instead->name, node->op, args));
        return BL_NONE;
    }
    bl_value results = overwrites ? BL_TUPLE(dispatch_as(call->in_place->name, node->op, args))
                                  : graph_run_node(node, args);
    TRY(results);
    if (item_count(results) != item_count(node->results) ||
        (node->guard && !guard_holds(node, results)))
        return fail_guard(node, results);
    const strided *next = call->tensors + call->argument_count;
    for (size_t i = 0; i < item_count(results); i++)
        if (is_tensor(items_of(node->results)[i]))
            TRY(keep_result(run, node, next++, items_of(results)[i]));
    return BL_NONE;
}

static void run_kernel(const replay *run, const step *s, int64_t block, int64_t worker) {
    const plan *p = run->plan;
    step_run work;
    work.step = s;
    for (int i = 0; i < s->operand_count; i++) {
        const operand *x = &s->operands[i];
        work.data[i] =
            run->buffers[x->buffer].data + (x->offset + block * x->block_stride) * x->width;
        if (worker && p->buffers[x->buffer].storage == IN_BLOCK)
            work.data[i] += (size_t)worker * p->block_bytes;
    }
    bool is_double = s->kind == STEP_PRODUCT && s->operands[0].width == sizeof(double);
    kernel chosen = is_double ? p->kernels->run_product_double : p->kernels->run[s->kind];
    if (s->threaded && s->items)
        shim_parallel(s->items, chosen, &work);
    else if (s->items)
        chosen(0, s->items, &work);
}

typedef struct stage_run {
    const replay *run;
    int begin;
    _Atomic int64_t next_block;
} stage_run;

/* A thread that stands for several workers needs the memory of only one. */
static void run_blocks(int64_t worker, int64_t end, void *context) {
    (void)end;
    stage_run *stage = context;
    step *const *steps = stage->run->plan->steps;
    const step *first = steps[stage->begin];
    for (int64_t block; (block = stage->next_block++) < first->blocks;) {
        bool last = first->tail && block == first->blocks - 1;
        for (int position = stage->begin; position < first->stage_end; position++)
            run_kernel(stage->run, last ? steps[position]->tail : steps[position], block, worker);
    }
}

static void release_spent(replay *run, int position) {
    bool written;
    for (int i = 0, index; (index = buffer_at(run->plan->steps[position], i, &written)) >= 0; i++) {
        const buffer *b = &run->plan->buffers[index];
        if (b->storage == IN_CALL_RESULT && b->last == position && !b->kept) {
            shim_release(run->buffers[index].tensor);
            run->buffers[index].tensor = NULL;
        }
    }
}

static bl_value run_steps(replay *run) {
    const plan *p = run->plan;
    bool found = settle(&run->buffers[0], new_flat(dtype_code(BL_UINT8), (int64_t)arena_size(p)));
    for (size_t i = 1; found && i < p->buffer_count; i++)
        found = find_memory(run, i);
    if (!found)
        return fail_from_shim();
    for (int position = 0; position < (int)p->step_count;) {
        const step *s = p->steps[position];
        if (!*run->committed)
            TRY(check_interrupt());
        if (s->kind == STEP_CALL) {
            bl_scope scope = bl_enter();
            TRY(bl_leave(scope, run_call(run, s->call, position)));
        } else if (s->blocks) {
            shim_parallel(p->workers, run_blocks, &(stage_run){run, position});
        } else {
            run_kernel(run, s, 0, 0);
        }
        do
            release_spent(run, position++);
        while (position < s->stage_end);
    }
    return BL_NONE;
}

static bl_value take_output(bl_value leaf, void *context) {
    replay *run = context;
    const strided *x = run->next_argument++;
    return x->buffer ? tensor_at(run, x) : leaf;
}

typedef struct request {
    const plan *plan;
    size_t count;
    const bl_value *leaves;
    bool committed; /* it has begun to write to the caller's tensors */
} request;

static bl_value run_request(void *context) {
    request *asked = context;
    const plan *p = asked->plan;
    if (!is_none(p->interpreted)) {
        const graph *g = graph_of(p->interpreted);
        bl_value args = tree_unflatten(g->inputs, bl_tuple(asked->count, asked->leaves));
        return graph_run(g, args);
    }
    replay run = {p, asked->leaves, memory_new(p->buffer_count, sizeof(memory)),
                  .committed = &asked->committed};
    if (!run.buffers)
        return OUT_OF_MEMORY;
    bl_value result = run_steps(&run);
    run.next_argument = p->outputs;
    if (!bl_failed(result))
        result = tree_map(p->result_like, take_output, &run);
    for (size_t i = 0; i < p->write_count && !bl_failed(result); i++) {
        asked->committed = true;
        bl_scope scope = bl_enter(); /* so that thousands of writes reuse a few slots */
        const strided *pair = &p->writes[2 * i];
        bl_value written = bl_copy_(tensor_at(&run, &pair[0]), tensor_at(&run, &pair[1]));
        written = bl_leave(scope, bl_failed(written) ? written : BL_NONE);
        result = bl_failed(written) ? written : result;
    }
    for (size_t i = 0; i < p->buffer_count; i++)
        if (run.buffers[i].tensor)
            shim_release(run.buffers[i].tensor);
    memory_free(run.buffers);
    return result;
}

bl_value plan_run(bl_value object, size_t count, const bl_value *leaves, bool *missed) {
    request asked = {plan_of(object), count, leaves};
    bl_value result = run_unseen(run_request, &asked);
    /* Guards come before any draw. Another failure may be a draw's doing, which a new one would
     * hide. */
    *missed = bl_failed(result) && !asked.committed &&
              failure_class(result) != SHIM_HOST_EXCEPTION &&
              (!asked.plan->draws || failure_class(result) == SHIM_GUARD_FAILED);
    return result;
}
