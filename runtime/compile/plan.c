/* Makes plans, and lists them. */
#include "compile/plan.h"

#include "compile/lanes/region.h"
#include "compile/steps.h"
#include "graph/edit.h"
#include "value/text.h"

#include <batchlift/compile.h>
#include <inttypes.h>

static _Thread_local const kernels *chosen_kernels;

static atomic_bool uses_blas;

bool bl_set_use_blas(bool use) {
    return atomic_exchange(&uses_blas, use);
}

void plan_choose_kernels(const kernels *chosen) {
    chosen_kernels = chosen;
}

const kernels *plan_kernels(void) {
    return chosen_kernels ? chosen_kernels : kernels_at(0);
}

static void free_plan(void *payload) {
    plan *p = payload;
    for (size_t i = 0; i < p->step_count; i++)
        free_step(p->steps[i]);
    for (size_t i = 0; i < p->buffer_count; i++)
        value_release(p->buffers[i].tensor);
    value_release(p->result_like);
    value_release(p->result_leaves);
    value_release(p->interpreted);
    value_release(p->why_unrolled);
    memory_free((void *)p->steps);
    memory_free(p->buffers);
    memory_free(p->outputs);
    memory_free(p->writes);
    memory_free(p);
}

const plan *plan_of(bl_value object) {
    return object_payload(object, free_plan);
}

/* Renumbers a buffer, so that a run keeps track only of those that are still in use. */
static void renumber(plan *p, buffer *kept, int *numbers, int *index) {
    if (*index && !numbers[*index]) {
        kept[p->buffer_count] = p->buffers[*index];
        value_retain(p->buffers[*index].tensor);
        numbers[*index] = (int)p->buffer_count++;
    }
    *index = numbers[*index];
}

static void drop_unused_buffers(plan *p) {
    size_t count = p->buffer_count;
    int *numbers = scratch(count, sizeof *numbers);
    buffer *kept = numbers ? memory_new(count, sizeof *kept) : NULL;
    p->failed = !kept;
    if (!kept)
        return;
    p->buffer_count = 1;
    for (size_t position = 0; position < p->step_count; position++) {
        step *s = p->steps[position];
        for (int i = s->operand_count; i-- > 0;)
            renumber(p, kept, numbers, &s->operands[i].buffer);
        for (int i = 0; s->call && i < s->call->argument_count + s->call->result_count; i++)
            renumber(p, kept, numbers, &s->call->tensors[i].buffer);
    }
    for (size_t i = 0; i < item_count(p->result_leaves); i++)
        renumber(p, kept, numbers, &p->outputs[i].buffer);
    for (size_t i = 0; i < 2 * p->write_count; i++)
        renumber(p, kept, numbers, &p->writes[i].buffer);
    for (size_t i = 0; i < count; i++)
        value_release(p->buffers[i].tensor);
    memory_free(p->buffers);
    p->buffers = kept;
}

/* The interpreter would make such a view of the new contents, and not of the caller's tensor. */
static bool returns_view_of_written(const graph *g) {
    bl_value outputs = bl_tree_leaves(g->outputs);
    for (size_t i = 0; i < item_count(outputs); i++) {
        for (const graph_node *view = graph_producer(g, items_of(outputs)[i]);
             view && view->is_view; view = graph_producer(g, view->args[0]))
            for (size_t w = 0; w < g->write_count; w++)
                if (g->writes[w].source == graph_value_of(g, view->args[0]))
                    return true;
    }
    return false;
}

bl_value plan_new(bl_value recorded) {
    static void (*const passes[])(plan *) = {optimise_steps, drop_unused_buffers, find_stages,
                                             schedule_steps, place_buffers};
    plan *p = memory_new(1, sizeof *p);
    bl_value object = p ? object_new(p, free_plan) : OUT_OF_MEMORY;
    TRY(object);
    graph *g = graph_of(recorded);
    TRY(graph_simplify(g));
    p->kernels = plan_kernels();
    p->uses_blas = uses_blas;
    p->why_unrolled = value_retain(g->why_unrolled);
    TRY(find_lane_regions(g, p->kernels));
    TRY(widen_bfloat16(g));
    for (size_t i = 0; i < g->node_count; i++)
        p->draws |= g->nodes[i]->draws;
    for (size_t i = 0; p->draws && !g->nodes[i]->draws; i++)
        g->nodes[i]->early = g->nodes[i]->effect;
    if (!lower_graph(p, g)) {
        if (returns_view_of_written(g))
            return fail("the function returns a view of a tensor that it writes to");
        p->interpreted = value_retain(recorded);
    }
    for (size_t i = 0; i < COUNT_OF(passes) && !p->failed && is_none(p->interpreted); i++)
        passes[i](p);
    return p->failed ? OUT_OF_MEMORY : object;
}

static void put_buffers(text *out, const plan *p, const step *s, bool results) {
    static const char *const prefixes[] = {[IN_ARENA] = "t",    [IN_BLOCK] = "b",
                                           [IN_OUTPUT] = "out", [IN_CALL_RESULT] = "r",
                                           [IN_INPUT] = "arg",  [IN_HELD] = "held"};
    bool written;
    for (int i = 0, count = 0, index; (index = buffer_at(s, i, &written)) >= 0; i++) {
        const buffer *b = &p->buffers[index];
        if (written == results)
            text_add(out, "%s%s%zu", count++ ? ", " : "", prefixes[b->storage],
                     b->storage == IN_INPUT ? b->place : (size_t)index);
    }
}

static void put_step(text *out, const plan *p, const step *s) {
    static const char *const kinds[] = {"map", "product", "max_pool", "unpool"};
    static const char *const opcodes[] = {"",    "",     "neg", "abs", "round", "sqrt", "exp",
                                          "log", "tanh", "erf", "+",   "-",     "*",    "/",
                                          "max", "min",  "<",   "<=",  "==",    "!=",   "where"};
    text_add(out, s->blocks ? "\n  " : "\n");
    put_buffers(out, p, s, true);
    text_add(out, " = %s%s(", s->call ? "call " : "",
             s->call         ? (s->call->instead ? s->call->instead : s->call->node->op)->name
             : is_copy(p, s) ? "copy"
                             : kinds[s->kind]);
    put_buffers(out, p, s, false);
    text_add(out, ")");
    if (s->call && calls_function(s->call->node))
        text_add(out, ": %s", bl_as_string(s->call->node->args[2]));
    for (int d = 0; d < s->rank; d++)
        text_add(out, "%s%" PRId64, d ? " x " : " over ", s->sizes[d]);
    for (int i = 0, count = 0; i < s->length; i++)
        if (s->program[i].op > OP_CONSTANT)
            text_add(out, "%s %s", count++ ? "" : ":", opcodes[s->program[i].op]);
    if (s->combine)
        text_add(out, ", reduced by %s", opcodes[s->combine]);
    text_add(out, "%s%s%s%s", s->call && s->call->node->guard ? ", guarded" : "",
             !s->call && !s->items ? ", in place" : "", s->threaded ? ", threaded" : "",
             s->streams ? ", streamed" : "");
}

bl_value plan_text(bl_value object) {
    const plan *p = plan_of(object);
    if (!is_none(p->interpreted))
        return format_string("replayed op by op:\n%s",
                             bl_as_string(graph_text(graph_of(p->interpreted))));
    text out = {0};
    text_add(&out, "%zu steps, %zu bytes of temporaries, %s kernels", p->step_count, arena_size(p),
             p->kernels->name);
    for (size_t i = 0; i < p->step_count; i++) {
        const step *s = p->steps[i];
        if (s->blocks && (i == 0 || p->steps[i - 1]->stage_end != s->stage_end))
            text_add(&out, "\nin %" PRId64 " blocks:", s->blocks);
        put_step(&out, p, s);
    }
    if (p->write_count)
        text_add(&out, "\nthen overwrites %zu of its tensors", p->write_count);
    if (!is_none(p->why_unrolled))
        text_add(&out, "\ncontrol flow is unrolled: %s", bl_as_string(p->why_unrolled));
    return text_finish(&out);
}
