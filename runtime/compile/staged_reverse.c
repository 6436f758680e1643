/* A staged function in reverse mode.
 *
 * Its forward and its backward pass are traced as one *joint* graph, which is then cut in two. The
 * first part also gives the *residuals*: the values that it computes and the second part reads.
 */
#include "autodiff/saved.h"
#include "compile/staged.h"
#include "dispatch/random.h"
#include "graph/signature.h"
#include "value/tree.h"

#include <batchlift/ops.h>

typedef struct joint {
    bl_value trace;  /* of the function */
    bl_value wanted; /* like its arguments */
    /* The cotangents that are given, and the gradients that are needed; or true for all. The
     * forward part is the same for any, down to the ids of its values. */
    bl_value given, needed;
    bool by_host;
    size_t boundary; /* the first id of the backward part */
    bl_value graph;
} joint;

/* Takes (args, cotangents) and gives (result, which of that is tracked, gradients). The copies cost
 * nothing in a plan, unless two results would share memory. */
static bl_value run_joint(bl_value call, void *context) {
    joint *self = context;
    bl_value pass = partial_vjp(trace_as_function(self->trace), bl_at(call, 0), self->wanted);
    bl_value result = copy_tensors(UNPACK(partial_pass, pass).result, "preserve_format");
    self->boundary = trace_value_count();
    shim_modes saved = shim_get_modes(), modes = saved;
    modes.grad &= !self->by_host;
    shim_set_modes(&modes);
    bl_value gradients = partial_pull(pass, tree_only(bl_at(call, 1), self->given));
    shim_set_modes(&saved);
    return BL_TUPLE(result, UNPACK(partial_pass, pass).tracked,
                    copy_tensors(tree_only(gradients, self->needed), "preserve_format"));
}

static bl_value if_differentiable(bl_value leaf, void *unused) {
    (void)unused;
    return is_differentiable(leaf) ? leaf : BL_NONE;
}

/* Cutting -------------------------------------------------------------------------------------- */

typedef enum role { UNUSED, REPEATED, SAVED } role;

static size_t forward_length(const joint *self) {
    const graph *g = graph_of(self->graph);
    for (size_t i = 0; i < g->node_count; i++)
        for (size_t r = 0; r < item_count(g->nodes[i]->results); r++) {
            const graph_value *value = graph_value_of(g, items_of(g->nodes[i]->results)[r]);
            if (value && value->id >= self->boundary)
                return i;
        }
    return g->node_count;
}

/* A view is made again, from the value that it shows. */
static void note_read(const joint *self, role *roles, bl_value ref) {
    const graph *g = graph_of(self->graph);
    const graph_value *value = graph_value_of(g, ref);
    for (; value && value->id < self->boundary && is_none(value->tensor);
         value = graph_value_of(g, value->node->args[0])) {
        roles[value->id] = value->node && value->node->is_view ? REPEATED : SAVED;
        if (roles[value->id] == SAVED)
            return;
    }
}

/* What the backward part does with each value of the forward part; NULL without memory. */
static role *find_roles(const joint *self) {
    const graph *g = graph_of(self->graph);
    role *roles = scratch(g->value_count, sizeof *roles);
    bl_value gradients = bl_tree_leaves(bl_at(g->outputs, 2));
    for (size_t i = forward_length(self); roles && i < g->node_count; i++)
        for (tensor_walk walk = walk_tensors(g->nodes[i]->op, g->nodes[i]->args);
             next_tensor(&walk);)
            note_read(self, roles, walk.tensor);
    for (size_t i = 0; roles && i < item_count(gradients); i++)
        note_read(self, roles, items_of(gradients)[i]);
    return roles;
}

static bl_value hash_of_forward(const joint *self) {
    signature sum = {0};
    for (size_t id = 0; id < self->boundary; id++)
        signature_add_tree(&sum, graph_of(self->graph)->values[id]->ref, OUTLINE);
    return bl_int((int64_t)sum.hash);
}

static bl_value run_part(bl_value args, void *part) {
    return graph_run(part, args);
}

static bl_value stage_part(graph *part, bl_value args) {
    return staged_new(trace_lasting(bl_fn(run_part, part), args));
}

typedef struct forward_variant {
    bl_value forward;        /* a staged function that gives (result, residuals) */
    bl_value tracked, saved; /* patterns for the result and for the arguments */
    bl_value residual_ids, forward_hash;
} forward_variant;

typedef struct cut {
    const graph *g;
    const role *roles;
} cut;

static bl_value true_if_saved(bl_value ref, void *context) {
    const cut *self = context;
    const graph_value *value = graph_value_of(self->g, ref);
    return value && self->roles[value->id] == SAVED ? bl_bool(true) : BL_NONE;
}

typedef struct request {
    joint joint;
    bl_value packed, args;
    bl_value variant, residuals, cotangents; /* for the backward part */
} request;

static bl_value trace_joint(request *asked, bl_value args) {
    bl_value like = tree_map(graph_of(asked->joint.trace)->outputs, if_differentiable, NULL);
    shim_modes saved = shim_get_modes(), modes = saved;
    modes.grad |= asked->joint.by_host; /* as it was in the forward pass */
    shim_set_modes(&modes);
    asked->joint.graph = trace_lasting(bl_fn(run_joint, &asked->joint),
                                       BL_TUPLE(args, tree_filled(tree_only(like, BL_NONE), like)));
    shim_set_modes(&saved);
    TRY(asked->joint.graph);
    const graph *g = graph_of(asked->joint.graph);
    return graph_guarded_length(g) > forward_length(&asked->joint)
               ? fail("the backward pass reads a tensor's values on the host")
               : BL_NONE;
}

static bl_value make_forward(void *context) {
    request *asked = context;
    TRY(trace_joint(asked, asked->args));
    graph part = *graph_of(asked->joint.graph);
    cut all = {graph_of(asked->joint.graph), find_roles(&asked->joint)};
    bl_value *refs = scratch(2 * part.value_count, sizeof *refs), *ids = refs + part.value_count;
    if (!all.roles || !refs)
        return OUT_OF_MEMORY;
    size_t count = 0;
    for (size_t id = 0; id < part.value_count; id++) {
        if (all.roles[id] == SAVED && part.values[id]->node) {
            part.values[id]->uses++;
            refs[count] = part.values[id]->ref;
            ids[count++] = bl_int((int64_t)id);
        }
    }
    part.node_count = forward_length(&asked->joint);
    part.inputs = bl_at(part.inputs, 0);
    part.outputs = BL_TUPLE(bl_at(part.outputs, 0), bl_tuple(count, refs));
    return PACK(forward_variant, stage_part(&part, asked->args), bl_at(all.g->outputs, 1),
                tree_map(part.inputs, true_if_saved, &all), bl_tuple(count, ids),
                hash_of_forward(&asked->joint));
}

/* The backward part takes (the saved arguments, residuals, cotangents). */
static bl_value make_backward(void *context) {
    request *asked = context;
    forward_variant variant = UNPACK(forward_variant, asked->variant);
    TRY(trace_joint(asked, asked->args));
    const graph *g = graph_of(asked->joint.graph);
    if (!bl_same(hash_of_forward(&asked->joint), variant.forward_hash))
        return fail("compile: the forward pass has changed");
    role *roles = find_roles(&asked->joint);
    size_t count = item_count(variant.residual_ids), forward_count = forward_length(&asked->joint);
    bl_value *refs = scratch(count + 1, sizeof *refs);
    graph part = *g;
    part.nodes = (graph_node **)scratch(g->node_count + 1, sizeof *part.nodes);
    if (!roles || !refs || !part.nodes)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        size_t id = (size_t)bl_as_int(items_of(variant.residual_ids)[i]);
        bool is_read = id < g->value_count && roles[id] == SAVED;
        refs[i] = is_read ? g->values[id]->ref : BL_NONE;
        if (is_read)
            roles[id] = UNUSED;
    }
    part.node_count = 0;
    for (size_t i = 0; i < g->node_count; i++) {
        const graph_node *node = g->nodes[i];
        if (i >= forward_count ||
            (node->is_view && roles[graph_value_of(g, bl_at(node->results, 0))->id] == REPEATED))
            part.nodes[part.node_count++] = g->nodes[i];
    }
    for (size_t id = 0; id < g->value_count; id++)
        if (roles[id] == SAVED && g->values[id]->node)
            return fail("compile: the backward pass needs a tensor that was not saved");
    part.inputs = BL_TUPLE(tree_only(bl_at(g->inputs, 0), variant.saved), bl_tuple(count, refs),
                           tree_only(bl_at(g->inputs, 1), asked->joint.given));
    part.outputs = bl_at(g->outputs, 2);
    return stage_part(&part, BL_TUPLE(tree_only(asked->args, variant.saved), asked->residuals,
                                      asked->cotangents));
}

/* Calls ---------------------------------------------------------------------------------------- */

typedef struct saved_call {
    bl_value packed, variant, wanted, args, residuals, by_host;
    bl_value recomputing; /* another pullback */
} saved_call;

static bl_value true_if_present(bl_value leaf, void *unused) {
    (void)unused;
    return is_none(leaf) || meta_of(leaf).zero ? BL_NONE : bl_bool(true);
}

/* Gives an empty tuple if there can be no such variant. */
static bl_value try_backward(void *context) {
    bl_scope scope = bl_enter();
    bl_value made = bl_leave(scope, make_backward(context));
    return !bl_failed(made) || failure_class(made) == SHIM_OUT_OF_MEMORY ? made : BL_EMPTY;
}

static bl_value run_backward(bl_value state, bl_value call) {
    saved_call saved = UNPACK(saved_call, state);
    bl_value trace = UNPACK(staged, saved.packed).trace;
    bl_value cotangents = tree_unflatten(graph_of(trace)->outputs, bl_at(call, 0));
    bl_value given = tree_map(cotangents, true_if_present, NULL);
    request asked = {{trace, saved.wanted, given, tree_unflatten(saved.wanted, bl_at(call, 1)),
                      bl_as_int(saved.by_host) != 0},
                     saved.packed,
                     saved.args,
                     saved.variant,
                     saved.residuals,
                     tree_only(cotangents, given)};
    forward_variant variant = UNPACK(forward_variant, saved.variant);
    bool needs_history = asked.joint.by_host && shim_get_modes().grad;
    bl_value backward =
        needs_history ? BL_EMPTY
                      : staged_variant(variant.forward, BL_TUPLE("backward", given, bl_at(call, 1)),
                                       try_backward, &asked);
    if (bl_same(backward, BL_EMPTY))
        return bl_apply(saved.recomputing, call);
    bl_scope scope = bl_enter();
    bl_value args =
        BL_TUPLE(tree_only(saved.args, variant.saved), saved.residuals, asked.cotangents);
    bl_value gradients = bl_leave(scope, bl_tree_leaves(staged_call(backward, args)));
    return bl_failed(gradients) ? bl_apply(saved.recomputing, call) : gradients;
}

typedef struct recomputation {
    bl_value trace, args, wanted;
    bl_value marks; /* where the generators stood before the forward pass */
} recomputation;

/* Runs the function again, op by op. The host's create_graph needs that, since its residuals have
 * no history. */
static bl_value run_recomputing(bl_value state, bl_value call) {
    recomputation saved = UNPACK(recomputation, state);
    bl_value now = random_marks_now(saved.marks);
    TRY(now);
    TRY(random_rewind_all(saved.marks));
    bl_value pass = partial_vjp(trace_as_function(saved.trace), saved.args, saved.wanted);
    TRY(random_rewind_all(now));
    return bl_tree_leaves(partial_pull(pass, bl_at(call, 0)));
}

/* Gives (the variant, the result, the residuals). */
static bl_value run_forward(void *context) {
    request *asked = context;
    bl_value key = BL_TUPLE("forward", asked->joint.wanted, bl_bool(asked->joint.by_host));
    bl_value variant = staged_variant(asked->packed, key, make_forward, asked);
    shim_modes saved = shim_get_modes(), modes = saved;
    modes.grad &= !asked->joint.by_host;
    shim_set_modes(&modes);
    bl_value pair = staged_call(UNPACK(forward_variant, variant).forward, asked->args);
    shim_set_modes(&saved);
    return BL_TUPLE(variant, bl_at(pair, 0), bl_at(pair, 1));
}

static bl_value or_untracked(bl_value attached, bl_value result, const tree_path *path, void *at) {
    (void)path;
    return !is_none(attached) ? attached : at ? wrap_results(at, result) : result;
}

bl_value staged_call_reverse(derivative_level *reverse, bl_value packed, bl_value args,
                             bl_value tracked) {
    bl_value trace = UNPACK(staged, packed).trace;
    bl_value marks = random_marks_now(graph_of(trace)->generators);
    request asked = {{trace, tracked, bl_bool(true), bl_bool(true), !reverse},
                     packed,
                     reverse ? unwrap(&reverse->base, args) : args};
    bl_value all = reverse ? derivative_below(reverse, run_forward, &asked) : run_forward(&asked);
    TRY(all);
    forward_variant variant = UNPACK(forward_variant, bl_at(all, 0));
    bl_value result = bl_at(all, 1);
    bl_value recomputing = function_with_state(
        run_recomputing, PACK(recomputation, trace, asked.args, tracked, marks));
    bl_value state = PACK(saved_call, packed, bl_at(all, 0), tracked, asked.args, bl_at(all, 2),
                          bl_bool(!reverse), guard_all_saved(recomputing, asked.args));
    bl_value pullback = guard_all_saved(function_with_state(run_backward, state),
                                        tree_only(asked.args, variant.saved));
    bl_value attached =
        derivative_attach_pullback(reverse, bl_tree_leaves(args),
                                   bl_tree_leaves(tree_only(result, variant.tracked)), pullback);
    TRY(attached = tree_unflatten(result, attached));
    return tree_map_prefix(attached, result, "the result", or_untracked, reverse);
}
