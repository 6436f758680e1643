/* Finds a graph's regions, in one pass over its nodes.
 *
 * A node joins the open region if its rule takes it. Any other goes before the region, or if it
 * needs one of the region's values, waits until after it. The region closes when a node that could
 * join needs one that waits. It then becomes a single node if that is estimated to be quicker.
 */
#include "compile/lanes/region.h"

#include "graph/edit.h"
#include "value/tree.h"

#include <string.h>

enum { LONGEST_PROGRAM = 1 << 22 };

/* A region gives way to one with other axes if it is this small, or this many nodes have passed it
 * by. */
enum { FEW_NODES = 4, PATIENCE = 8 };

/* Estimates for steps, in nanoseconds. */
#define CALL_COST 3000.0
#define STEP_COST 300.0
#define CALLED_ELEMENT_COST 0.5
#define MAPPED_ELEMENT_COST 0.07

typedef enum standing { OUTSIDE, INSIDE, WAITING } standing;

typedef struct held_node {
    graph_node *node;
    standing standing;
    bool stays; /* a view inside the region that is made again after it */
} held_node;

typedef struct partition {
    region r;
    graph *g;
    const kernels *set;
    graph_node **nodes; /* the new list */
    held_node *held;    /* those inside the open region or waiting for it, in their order */
    size_t node_count, held_count, inside_count, passed_count;
    standing *standings; /* of each value */
    size_t *inner_uses;  /* of each value, by nodes that vanish into the region */
    bool has_drawn;
} partition;

const lane_rule *lane_rule_of(const op_record *op) {
    const lane_entry *entry = registry_find(RULES_LANES, op);
    const lowering_rule *for_steps = entry ? NULL : lowering_rule_of(op);
    return entry ? &entry->rule : for_steps ? for_steps->in_lanes : NULL;
}

static const graph_value *result_of(const partition *self, const graph_node *node, size_t index) {
    return graph_value_of(self->g, items_of(node->results)[index]);
}

static void set_standing(partition *self, const graph_node *node, standing to) {
    for (size_t i = 0; i < item_count(node->results); i++) {
        const graph_value *value = result_of(self, node, i);
        if (!value)
            continue;
        self->standings[value->id] = to;
        self->inner_uses[value->id] = 0;
        if (to != INSIDE) {
            memory_free(self->r.values[value->id].scalars);
            self->r.values[value->id] = (lane_value){0};
        }
    }
}

/* Closing -------------------------------------------------------------------------------------- */

static double cost_as_steps(const graph_node *node) {
    const lowering_rule *rule = lowering_rule_of(node->op);
    if (node->is_view || (rule && rule->any_size))
        return 0;
    bool is_called = !rule || !rule->run, is_map = rule && rule->in_lanes;
    double elements = item_count(node->results) ? (double)bl_numel(items_of(node->results)[0]) : 0;
    for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);) {
        is_called |= dtype_code(walk.tensor) == dtype_code(BL_FLOAT64) &&
                     !meta_of(walk.tensor).wrapped_number;
        elements =
            (double)bl_numel(walk.tensor) > elements ? (double)bl_numel(walk.tensor) : elements;
    }
    return (is_called ? CALL_COST : STEP_COST) +
           elements * (is_called || !is_map ? CALLED_ELEMENT_COST : MAPPED_ELEMENT_COST);
}

/* Stores what is needed after the region, and gives the tuple of those refs; or none if it cannot.
 */
static bl_value store_outputs(partition *self) {
    bl_value *outputs = NULL;
    size_t count = 0;
    bool fits = true;
    for (size_t n = self->held_count; n-- > 0 && fits;) {
        held_node *at = &self->held[n];
        for (size_t i = 0; at->standing == INSIDE && i < item_count(at->node->results); i++) {
            const graph_value *value = result_of(self, at->node, i);
            if (!value || self->inner_uses[value->id] == value->uses)
                continue;
            at->stays = at->node->is_view;
            fits = fits && (at->stays || (lane_store(&self->r, value) &&
                                          grow_array(&outputs, count, sizeof *outputs)));
            if (fits && !at->stays)
                outputs[count++] = value->ref;
        }
        for (tensor_walk walk = walk_tensors(at->node->op, at->node->args);
             at->standing == INSIDE && !at->stays && next_tensor(&walk);)
            self->inner_uses[graph_value_of(self->g, walk.tensor)->id]++;
    }
    bl_value tuple = fits && count > 0 ? bl_tuple(count, outputs) : BL_NONE;
    memory_free(outputs);
    return tuple;
}

/* Adds the region's node to the list and gives true, unless steps are quicker. */
static bl_value add_region(partition *self) {
    double as_steps = 0;
    size_t computing = 0;
    for (size_t n = 0; n < self->held_count; n++) {
        double cost = self->held[n].standing == INSIDE ? cost_as_steps(self->held[n].node) : 0;
        as_steps += cost;
        computing += cost > 0;
    }
    bl_value outputs = computing > 1 ? store_outputs(self) : BL_NONE;
    if (is_none(outputs) || bl_failed(outputs))
        return bl_failed(outputs) ? outputs : bl_bool(false);
    bl_value object = lane_program_new(&self->r.code, self->g, outputs, self->set);
    TRY(object);
    const lane_program *p = lane_program_of(object);
    /* Steps in float32 also share their passes over memory with their neighbours. */
    if ((p->code.is_double ? 1 : 2) * (p->nanoseconds + CALL_COST) > as_steps)
        return bl_bool(false);
    bl_value *inputs = scratch(p->input_count, sizeof *inputs);
    for (size_t i = 0; inputs && i < p->input_count; i++)
        inputs[i] = p->tensors[i].ref;
    bl_value title =
        format_string("%zu instructions in %s over %lld lanes", p->code.length - p->code.setup_end,
                      p->code.is_double ? "float64" : "float32",
                      (long long)(p->code.axes[0] * p->code.axes[1] * p->code.axes[2]));
    graph_node *node = inputs ? graph_function_node(self->g, lane_function(object), title,
                                                    bl_tuple(p->input_count, inputs), outputs)
                              : NULL;
    if (!node)
        return OUT_OF_MEMORY;
    for (size_t n = 0; n < self->held_count; n++)
        node->effect |= self->held[n].standing == INSIDE && self->held[n].node->effect;
    self->nodes[self->node_count++] = node;
    return bl_bool(true);
}

static bl_value close_region(partition *self) {
    bl_scope scope = bl_enter();
    bl_value added = bl_leave(scope, add_region(self));
    for (size_t n = 0; n < self->held_count; n++) {
        held_node at = self->held[n];
        set_standing(self, at.node, OUTSIDE);
        if (bl_failed(added) || !bl_as_int(added) || at.standing == WAITING || at.stays)
            self->nodes[self->node_count++] = at.node;
        else
            graph_drop_node(self->g, at.node);
    }
    draft_free(&self->r.code);
    self->r.has_axes = false;
    self->held_count = self->inside_count = 0;
    return bl_failed(added) ? added : BL_NONE;
}

/* Joining -------------------------------------------------------------------------------------- */

static bool is_plain(const graph *g, bl_value ref) {
    shim_meta meta = value_meta(graph_value_of(g, ref));
    return meta.numel > 0 && meta.rank < STEP_RANK - 2 && !meta.device_type && !meta.conjugate &&
           !meta.negative;
}

/* The dtype of the node's first tensor that is float32 or float64; none if it is no node for lanes.
 */
static bl_value real_type_of(const partition *self, const graph_node *node) {
    bl_value type = BL_BOOL, results = node->results;
    for (size_t i = 0; i < item_count(results); i++)
        if (!is_tensor(items_of(results)[i]) || !is_plain(self->g, items_of(results)[i]))
            return BL_NONE;
    for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);) {
        if (!is_plain(self->g, walk.tensor))
            return BL_NONE;
        if (is_floating(walk.tensor) && !is_floating(type) && !meta_of(walk.tensor).wrapped_number)
            type = bl_dtype_of(walk.tensor);
    }
    return is_floating(type) && dtype_size(type) < 4 ? BL_NONE : type;
}

static bool try_rule(partition *self, region *r, const graph_node *node, const lane_rule *rule) {
    bl_value type = real_type_of(self, node);
    bool starts = !r->has_axes;
    if (is_none(type) || (starts && !is_floating(type)) ||
        (rule->calls_library && bl_numel(items_of(node->results)[0]) > MOST_LIBRARY_CALLS))
        return false;
    if (starts)
        r->code.is_double = dtype_size(type) == 8;
    r->node = node;
    r->rule = rule;
    bl_scope scope = bl_enter();
    bool joins = (!is_floating(type) || lane_has_real(r, type)) && rule->run(r);
    joins &= !bl_failed(bl_leave(scope, BL_NONE)) && !r->code.failed;
    if (joins)
        return true;
    set_standing(self, node, OUTSIDE);
    if (starts) {
        draft_free(&r->code);
        r->has_axes = false;
    }
    return false;
}

static bool could_start(partition *self, const graph_node *node, const lane_rule *rule) {
    region other = {self->g, .values = self->r.values};
    bool could = try_rule(self, &other, node, rule);
    draft_free(&other.code);
    set_standing(self, node, OUTSIDE);
    return could;
}

static standing latest_argument(const partition *self, const graph_node *node) {
    standing latest = OUTSIDE;
    for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);) {
        standing own = self->standings[graph_value_of(self->g, walk.tensor)->id];
        latest = own > latest ? own : latest;
    }
    return latest;
}

static void put(partition *self, graph_node *node, standing where) {
    set_standing(self, node, where);
    self->inside_count += where == INSIDE;
    self->passed_count = where == INSIDE ? 0 : self->passed_count + !node->is_view;
    if (where == OUTSIDE)
        self->nodes[self->node_count++] = node;
    else
        self->held[self->held_count++] = (held_node){node, where};
}

static bl_value take_node(partition *self, graph_node *node) {
    const lane_rule *rule = lane_rule_of(node->op);
    /* A check that fails in lanes has the function run, for its own error. After a draw, it cannot.
     */
    self->has_drawn |= node->draws;
    if (rule && (node->written || (node->effect && !(rule->checks && !self->has_drawn))))
        rule = NULL;
    standing latest = latest_argument(self, node);
    bool computes = rule && !rule->moves && !rule->checks;
    bl_value outcome = BL_NONE;
    /* Guards must stay before draws. */
    if (node->draws || (computes && latest == WAITING) || self->r.code.length > LONGEST_PROGRAM) {
        outcome = close_region(self);
        latest = OUTSIDE;
    }
    bool joins = (computes || (rule && latest == INSIDE)) && try_rule(self, &self->r, node, rule);
    if (!joins && computes && latest == OUTSIDE && self->inside_count > 0 &&
        (self->inside_count < FEW_NODES || self->passed_count > PATIENCE) &&
        could_start(self, node, rule)) {
        outcome = close_region(self);
        joins = try_rule(self, &self->r, node, rule);
    }
    put(self, node, joins ? INSIDE : latest == OUTSIDE ? OUTSIDE : WAITING);
    return outcome;
}

bl_value find_lane_regions(graph *g, const kernels *set) {
    size_t count = g->node_count, values = g->value_count;
    partition self = {{g, .values = scratch(values, sizeof(lane_value))},
                      g,
                      set,
                      (graph_node **)scratch(2 * count, sizeof *self.nodes),
                      scratch(count, sizeof *self.held),
                      .standings = scratch(values, sizeof *self.standings),
                      .inner_uses = scratch(values, sizeof *self.inner_uses)};
    if (!self.r.values || !self.nodes || !self.held || !self.standings || !self.inner_uses)
        return OUT_OF_MEMORY;
    bl_value outcome = BL_NONE;
    for (size_t i = 0; i <= count; i++) {
        bl_value own = i < count ? take_node(&self, g->nodes[i]) : close_region(&self);
        outcome = bl_failed(own) ? own : outcome;
    }
    /* A region replaces at least two nodes, so the list has not grown. */
    if (count > 0)
        memcpy((void *)g->nodes, (const void *)self.nodes, self.node_count * sizeof *self.nodes);
    g->node_count = self.node_count;
    graph_prune(g);
    return outcome;
}
