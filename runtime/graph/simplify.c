/* Constant folding and common subexpressions, in one pass over the nodes.
 *
 * A node that need not run gets a replacement for each result, which later nodes then take instead.
 * Where the memory matters, because the caller gets it or it lies differently, the replacement is a
 * copy.
 */
#include "dispatch/dispatch.h"
#include "graph/edit.h"
#include "value/tree.h"

enum { MOST_TRIES = 8 };

typedef struct value_notes {
    bl_value replacement; /* a ref, or none */
    bl_value constant;    /* retained: its elements, if they are known */
    bool escapes;         /* the caller gets its memory */
    /* Views are equal if they show the same part of one value, by whatever steps. */
    const graph_value *root; /* NULL for the value itself */
    int64_t offset;          /* from the root's */
} value_notes;

typedef struct simplifier {
    graph *g;
    value_notes *notes;      /* by id, with room for the values that the pass adds */
    const graph_node **seen; /* by hash */
    size_t seen_room;
    graph_node *node;
} simplifier;

static value_notes *notes_on(const simplifier *s, bl_value ref) {
    return &s->notes[graph_value_of(s->g, ref)->id];
}

static const graph_value *root_of(const simplifier *s, bl_value ref) {
    return notes_on(s, ref)->root ? notes_on(s, ref)->root : graph_value_of(s->g, ref);
}

static bool lie_alike(const graph_value *a, const graph_value *b) {
    shim_meta x = value_meta(a), y = value_meta(b);
    bool same = x.dtype == y.dtype && x.conjugate == y.conjugate && x.negative == y.negative &&
                x.rank == y.rank;
    for (int d = 0; same && d < x.rank; d++)
        same = x.sizes[d] == y.sizes[d];
    return same && same_strides(&x, y.strides);
}

/* Replacing ------------------------------------------------------------------------------------ */

static bl_value replaced(bl_value leaf, void *context) {
    bl_value replacement = is_tensor(leaf) ? notes_on(context, leaf)->replacement : BL_NONE;
    return is_none(replacement) ? leaf : replacement;
}

static bl_value use_replacements(simplifier *s, bl_value *tree) {
    bl_value changed = tree_map(*tree, replaced, s);
    TRY(changed);
    value_retain(changed);
    value_release(*tree);
    *tree = changed;
    return BL_NONE;
}

static bl_value replace(simplifier *s, bl_value ref, bl_value equal) {
    TRY(equal);
    value_notes *notes = notes_on(s, ref);
    bl_value constant = notes_on(s, equal)->constant;
    if (notes->escapes || !lie_alike(graph_value_of(s->g, ref), graph_value_of(s->g, equal))) {
        TRY(equal = graph_add_call(s->g, "clone", BL_TUPLE(equal), ref));
        notes_on(s, equal)->constant = value_retain(constant);
    }
    notes->replacement = graph_value_of(s->g, equal)->ref;
    return BL_NONE;
}

/* Common subexpressions ------------------------------------------------------------------------ */

/* `source` is the view's first argument as it was recorded. */
static void note_view(simplifier *s, const graph_value *source) {
    const graph_node *node = s->node;
    const graph_value *view = graph_value_of(s->g, items_of(node->results)[0]);
    if (dtype_code(view->ref) != dtype_code(source->ref) || view->conjugate != source->conjugate ||
        view->negative != source->negative)
        return;
    s->notes[view->id].root = root_of(s, node->args[0]);
    s->notes[view->id].offset = notes_on(s, node->args[0])->offset + view->offset - source->offset;
}

static bool same_number(bl_value a, bl_value b) {
    if (dtype_code(a) != dtype_code(b) || is_complex(a))
        return false;
    return is_floating(a) ? bl_same(bl_float(bl_as_float(a)), bl_float(bl_as_float(b)))
                          : dtype_code(a) == dtype_code(BL_INT64) && bl_as_int(a) == bl_as_int(b);
}

static bool same_argument(const simplifier *s, bl_value a, bl_value b) {
    if (meta_of(a).wrapped_number && meta_of(b).wrapped_number)
        return same_number(a, b);
    if (is_tensor(a) && is_tensor(b))
        return root_of(s, a) == root_of(s, b) && notes_on(s, a)->offset == notes_on(s, b)->offset &&
               lie_alike(graph_value_of(s->g, a), graph_value_of(s->g, b));
    if (!is_tuple(a) || !is_tuple(b) || item_count(a) != item_count(b))
        return bl_same(a, b);
    for (size_t i = 0; i < item_count(a); i++)
        if (!same_argument(s, items_of(a)[i], items_of(b)[i]))
            return false;
    return true;
}

/* An earlier node that equals the one at hand. If there is none, later ones may find this one. */
static const graph_node *find_equal(simplifier *s) {
    const graph_node *node = s->node;
    uint64_t hash = node->op->id;
    for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);)
        if (!meta_of(walk.tensor).wrapped_number)
            hash = (hash + root_of(s, walk.tensor)->id +
                    ((uint64_t)notes_on(s, walk.tensor)->offset << 20)) *
                   0x9e3779b97f4a7c15U;
    for (size_t tries = 0; tries < MOST_TRIES; tries++) {
        const graph_node **known = &s->seen[((hash >> 32) + tries) % s->seen_room];
        if (!*known) {
            *known = node;
            return NULL;
        }
        bool same = (*known)->op == node->op && (*known)->effect >= node->effect;
        for (int i = 0; same && i < node->op->param_count; i++)
            same = same_argument(s, node->args[i], (*known)->args[i]);
        if (same)
            return *known;
    }
    return NULL;
}

static bl_value merge_into(simplifier *s, const graph_node *equal) {
    for (size_t i = 0; i < item_count(equal->results); i++)
        if (is_tensor(items_of(equal->results)[i]))
            TRY(replace(s, items_of(s->node->results)[i],
                        replaced(items_of(equal->results)[i], s)));
    s->node->effect = false;
    return BL_NONE;
}

/* Constants ------------------------------------------------------------------------------------ */

static bl_value constant_for(bl_value leaf, void *context) {
    return is_tensor(leaf) ? notes_on(context, leaf)->constant : leaf;
}

static bool can_fold(simplifier *s) {
    const graph_node *node = s->node;
    for (tensor_walk walk = walk_tensors(node->op, node->args); next_tensor(&walk);)
        if (is_none(constant_for(walk.tensor, s)))
            return false;
    for (size_t i = 0; i < item_count(node->results); i++) {
        bl_value ref = items_of(node->results)[i];
        /* Copying a constant for the caller would cost about as much as computing it. */
        if (is_tensor(ref) && (bl_numel(ref) > LARGEST_CONSTANT || notes_on(s, ref)->escapes))
            return false;
    }
    return true;
}

/* Gives the node's results, or none if it fails: it is then left to fail when the graph runs. */
static bl_value evaluate(void *context) {
    const simplifier *s = context;
    const graph_node *node = s->node;
    bl_value args[OP_MAX_ARGS] = {0};
    for (int i = 0; i < node->op->param_count; i++)
        TRY(args[i] = tree_map(node->args[i], constant_for, context));
    bl_scope scope = bl_enter();
    bl_value results = bl_leave(scope, graph_run_node(node, args));
    if (bl_failed(results) || !guard_holds(node, results))
        return failure_class(results) == SHIM_OUT_OF_MEMORY ? results : BL_NONE;
    bl_value *items = scratch(item_count(results), sizeof *items);
    for (size_t i = 0; items && i < item_count(results); i++) {
        const graph_value *value = graph_value_of(s->g, items_of(node->results)[i]);
        items[i] = value ? laid_out_like(items_of(results)[i], value) : BL_NONE;
    }
    return items ? with_items(results, items) : OUT_OF_MEMORY;
}

/* Views and fills stay nodes, since backends make them for less than it takes to read a tensor. */
static bl_value fold(simplifier *s) {
    graph_node *node = s->node;
    bl_value results = run_unseen(evaluate, s);
    TRY(results);
    bool stays = is_none(results) || node->is_view || node->op->facts.filler;
    for (size_t i = 0; i < item_count(results); i++) {
        bl_value ref = items_of(node->results)[i], tensor = items_of(results)[i];
        if (!is_tensor(ref))
            continue;
        bl_value constant = stays ? ref : graph_add_value(s->g, FROM_CONSTANT, tensor);
        TRY(constant);
        notes_on(s, constant)->constant = value_retain(tensor);
        if (!stays) {
            graph_value_of(s->g, constant)->tensor = value_retain(tensor);
            TRY(replace(s, ref, constant));
        }
    }
    node->effect &= stays;
    return BL_NONE;
}

/* The pass ------------------------------------------------------------------------------------- */

static bool is_needless_copy(const simplifier *s) {
    bl_value copy = op_is(s->node->op, COPIES) ? items_of(s->node->results)[0] : BL_NONE;
    return !is_none(copy) && !notes_on(s, copy)->escapes &&
           !meta_of(s->node->args[0]).wrapped_number &&
           lie_alike(graph_value_of(s->g, copy), graph_value_of(s->g, s->node->args[0]));
}

static bl_value simplify_node(simplifier *s) {
    graph_node *node = s->node;
    const graph_value *source = node->is_view ? graph_value_of(s->g, node->args[0]) : NULL;
    for (int i = 0; i < node->op->param_count; i++)
        if (node->op->tensor_params >> i & 1)
            TRY(use_replacements(s, &node->args[i]));
    if (source)
        note_view(s, source);
    if (node->draws)
        return BL_NONE;
    if (is_needless_copy(s))
        return replace(s, items_of(node->results)[0], node->args[0]);
    const graph_node *equal = node->is_view || !node->op->tensor_params ? NULL : find_equal(s);
    return equal ? merge_into(s, equal) : can_fold(s) ? fold(s) : BL_NONE;
}

static bl_value note_escape(bl_value leaf, void *context) {
    const simplifier *s = context;
    for (const graph_value *at = graph_value_of(s->g, leaf); at && !s->notes[at->id].escapes;) {
        s->notes[at->id].escapes = true;
        at = at->node && at->node->is_view ? graph_value_of(s->g, at->node->args[0]) : NULL;
    }
    return leaf;
}

/* The list of nodes is made anew, so that a copy comes right after the node that it replaces. */
static bl_value simplify_nodes(simplifier *s) {
    graph *g = s->g;
    graph_node **nodes = g->nodes;
    size_t count = g->node_count;
    g->nodes = NULL;
    g->node_count = 0;
    bl_value outcome = BL_NONE;
    for (size_t i = 0; i < count; i++) {
        if (!bl_failed(outcome) && !grow_array(&g->nodes, g->node_count, sizeof *g->nodes))
            outcome = OUT_OF_MEMORY;
        if (bl_failed(outcome)) {
            free_node(nodes[i]);
            continue;
        }
        s->node = g->nodes[g->node_count++] = nodes[i];
        bl_scope scope = bl_enter();
        outcome = bl_leave(scope, simplify_node(s));
    }
    memory_free((void *)nodes);
    return outcome;
}

static bl_value simplify(simplifier *s) {
    graph *g = s->g;
    for (size_t id = 0; id < g->value_count; id++)
        if (g->values[id]->origin == FROM_CONSTANT)
            s->notes[id].constant = value_retain(g->values[id]->tensor);
    TRY(tree_map(g->outputs, note_escape, s));
    for (size_t i = 0; i < g->write_count; i++)
        note_escape(g->writes[i].source->ref, s);
    TRY(simplify_nodes(s));
    TRY(use_replacements(s, &g->outputs));
    for (size_t i = 0; i < g->write_count; i++)
        g->writes[i].source = graph_value_of(g, replaced(g->writes[i].source->ref, s));
    graph_prune(g);
    return BL_NONE;
}

bl_value graph_simplify(graph *g) {
    bl_scope scope = bl_enter();
    size_t recorded = g->value_count;
    simplifier s = {g, scratch(3 * recorded, sizeof *s.notes), .seen_room = 4 * g->node_count + 1};
    s.seen = (const graph_node **)scratch(s.seen_room, sizeof *s.seen);
    if (!s.notes || !s.seen)
        return bl_leave(scope, OUT_OF_MEMORY);
    bl_value outcome = simplify(&s);
    for (size_t id = 0; id < g->value_count; id++) {
        value_release(s.notes[id].constant);
        if (id >= recorded &&
            g->values[id]->uses == 0) { /* a step on the way to another constant */
            value_release(g->values[id]->tensor);
            g->values[id]->tensor = BL_NONE;
        }
    }
    return bl_leave(scope, outcome);
}
