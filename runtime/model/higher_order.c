/* The nodes that hold graphs: control flow, and the regions of no_grad and autocast. */
#include "aten/saved_model.h"
#include "model/model.h"
#include "value/tensor.h"

#include <batchlift/control.h>
#include <batchlift/ops.h>
#include <string.h>

/* The items of a tuple from `first` on, and those before it. */
static bl_value tail(bl_value tuple, size_t first) {
    TRY(tuple);
    if (first > item_count(tuple))
        return fail("a node that holds a graph has too few arguments or results");
    return bl_tuple(item_count(tuple) - first, items_of(tuple) + first);
}

static bl_value head(bl_value tuple, size_t count) {
    TRY(tail(tuple, count));
    return bl_tuple(count, items_of(tuple));
}

/* A graph of a loop, and the tensors that it takes after those of one step. */
typedef struct loop_graph {
    bl_value f, captured;
} loop_graph;

static bl_value call_step(bl_value args, void *context) {
    const loop_graph *graph = context;
    return bl_apply(graph->f, bl_tree_leaves(BL_TUPLE(args, graph->captured)));
}

static bl_value call_condition(bl_value args, void *graph) {
    return bl_at(call_step(args, graph), 0);
}

static bl_value call_scan_step(bl_value args, void *graph) {
    bl_value outputs = call_step(args, graph);
    size_t carried = item_count(items_of(args)[0]);
    return BL_TUPLE(head(outputs, carried), tail(outputs, carried));
}

/* (predicate, if true, if false, operands). A predicate on sizes is a number. */
static bl_value cond(bl_value args) {
    bl_value predicate = bl_at(args, 0);
    if (is_number(predicate))
        return bl_apply(bl_at(args, bl_as_float(predicate) != 0 ? 1 : 2), bl_at(args, 3));
    return bl_cond(cast(predicate, BL_BOOL), bl_at(args, 1), bl_at(args, 2), bl_at(args, 3));
}

/* (condition, body, carry, captured) */
static bl_value while_loop(bl_value args) {
    loop_graph condition = {bl_at(args, 0), bl_at(args, 3)},
               body = {bl_at(args, 1), bl_at(args, 3)};
    return bl_while_loop(bl_fn(call_condition, &condition), bl_fn(call_step, &body),
                         bl_at(args, 2));
}

/* (body, carry, xs, captured) */
static bl_value scan(bl_value args) {
    loop_graph body = {bl_at(args, 0), bl_at(args, 3)};
    if (item_count(args) > 4)
        return fail("the model's scan has options that are not known");
    return bl_scan(bl_fn(call_scan_step, &body), bl_at(args, 1), bl_at(args, 2));
}

/* (body, xs, captured) */
static bl_value map(bl_value args) {
    return scan(BL_TUPLE(bl_at(args, 0), BL_EMPTY, bl_at(args, 1), bl_at(args, 2)));
}

/* (enabled, graph, operands...) */
static bl_value with_grad_mode(bl_value args) {
    shim_modes saved = shim_get_modes(), modes = saved;
    modes.grad = bl_as_int(bl_at(args, 0)) && !modes.inference;
    shim_set_modes(&modes);
    bl_value outputs = bl_apply(bl_at(args, 1), tail(args, 2));
    shim_set_modes(&saved);
    return outputs;
}

/* (device, dtype or none, enabled, whether to cache, graph, operands...). A cached cast would
 * outlive the call. */
static bl_value with_autocast(bl_value args) {
    const char *device = bl_as_string(bl_at(args, 0));
    shim_autocast settings = {bl_as_int(bl_at(args, 2)), false, dtype_code(bl_at(args, 1))};
    if (!shim_swap_autocast(device, &settings))
        return fail_from_shim();
    bl_value outputs = bl_apply(bl_at(args, 4), tail(args, 5));
    return shim_swap_autocast(device, &settings) ? outputs : fail_from_shim();
}

higher_order_op find_higher_order(const char *target) {
    static const struct {
        const char *target;
        higher_order_op run;
    } known[] = {
        {"torch.ops.higher_order.cond", cond},
        {"torch.ops.higher_order.while_loop", while_loop},
        {"torch.ops.higher_order.scan", scan},
        {"torch.ops.higher_order.map_impl", map},
        {"torch.ops.higher_order.wrap_with_set_grad_enabled", with_grad_mode},
        {"torch.ops.higher_order.wrap_with_autocast", with_autocast},
    };
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(known[i].target, target) == 0)
            return known[i].run;
    return NULL;
}
