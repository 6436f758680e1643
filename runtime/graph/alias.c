/* Turns views and writes through them into functional nodes.
 *
 * A write to a view is carried back to its root, one inverse at a time. Other views of that root
 * are then out of date, and are made again when they are next used.
 */
#include "graph/recorder.h"

#include "aten/direct.h"

bl_value track_root(recorder *self, bl_value ref, track **made) {
    TRY(ref);
    track *fresh = *made = memory_new(1, sizeof *fresh);
    if (!fresh)
        return OUT_OF_MEMORY;
    fresh->first = graph_value_of(self->g, ref);
    fresh->ref = fresh->first->ref;
    fresh->root = fresh;
    fresh->next = self->tracks;
    self->tracks = fresh;
    return BL_NONE;
}

static bl_value as_view(graph *g, bl_value ref) {
    TRY(ref);
    graph_value_of(g, ref)->node->is_view = true;
    return ref;
}

static bl_value repeat_view(graph *g, const op_record *op, const bl_value *args, bl_value source,
                            bl_value example) {
    TRY(source);
    bl_value bound[OP_MAX_ARGS] = {source};
    for (int i = 1; i < op->param_count; i++)
        bound[i] = args[i];
    return as_view(g, bl_at(graph_add_node(g, op, bound, BL_TUPLE(example)), 0));
}

/* Tracks `ref` as a view of `source`, made by the last node unless it is the source's own ref. */
static bl_value follow(recorder *self, track *source, bl_value ref, track **made) {
    TRY(track_root(self, ref, made));
    track *view = *made;
    view->source = source;
    view->root = source->root;
    view->writes = source->root->writes;
    view->view = view->ref.bits == source->ref.bits ? NULL : view->first->node;
    return BL_NONE;
}

bl_value track_contents(recorder *self, track *tensor) {
    /* Oldest first, without recursion: a chain of views can be long. */
    while (tensor->writes != tensor->root->writes) {
        track *stale = tensor;
        while (stale->source->writes != stale->root->writes)
            stale = stale->source;
        bl_value ref = stale->source->ref;
        if (stale->view)
            TRY(ref = repeat_view(self->g, stale->view->op, stale->view->args, ref,
                                  stale->first->ref));
        stale->ref = graph_value_of(self->g, ref)->ref;
        stale->writes = stale->root->writes;
    }
    return tensor->ref;
}

static bl_value obstruct(recorder *self, const char *reason) {
    graph_obstruct(self->g, bl_string(reason));
    return BL_NONE;
}

/* as_strided counts in memory, so it becomes a view of the root with its dims in memory's order. */
static bl_value track_strided(recorder *self, track *source, bl_value result, track **made) {
    track *root = source->root;
    shim_meta whole = value_meta(root->first), part = meta_of(result);
    dims order = stride_order(&whole), sizes = order, strides = order;
    int64_t offset = part.numel ? part.offset - whole.offset : 0, last = offset;
    for (int i = 0; i < part.rank; i++)
        last += (part.sizes[i] - 1) * part.strides[i];
    if (self->building && !is_none(root->outside))
        return obstruct(self, "as_strided cannot be added on a ref");
    if (!same_strides(&whole, dense_strides(&whole).at) || whole.dtype != part.dtype ||
        whole.conjugate != part.conjugate || whole.negative != part.negative || offset < 0 ||
        (part.numel && last >= whole.numel))
        return obstruct(self, "as_strided may reach memory outside its tensor");
    self->g->uses_offsets |= !is_none(root->outside);
    for (int i = 0; i < whole.rank; i++) {
        sizes.at[i] = whole.sizes[order.at[i]];
        strides.at[i] = whole.strides[order.at[i]];
    }
    whole.sizes = sizes.at;
    whole.strides = strides.at;
    /* Only the layout of this tensor is looked at. */
    bl_value ordered = tensor_adopt(shim_view(tensor_of(result), &whole));
    TRY(follow(self, root,
               graph_add_call(self->g, "permute", BL_TUPLE(root->ref, dims_value(&order)), ordered),
               &source));
    strides = strides_of(result);
    bl_value args = BL_TUPLE(source->ref, bl_shape(result), dims_value(&strides), offset);
    return follow(self, source, graph_add_call(self->g, "as_strided", args, result), made);
}

static bl_value canonical_view(recorder *self, const view_call *view) {
    graph *g = self->g;
    const op_record *op = view->op;
    if (op_is(op, SAME_VIEW) && !(self->purpose == FOR_TRACE && op_is(op, DETACHES)))
        return view->source;
    if (op->facts.canonical_view) {
        named_call same = op->facts.canonical_view(view);
        return graph_add_call(g, same.op, same.args, view->result);
    }
    if (op->tensor_params != 1 || op->result_count != 1 || op->results[0].list || !op->builtin)
        return BL_NONE;
    return repeat_view(g, op, view->args, view->source, view->result);
}

bl_value track_view(recorder *self, const op_record *op, const bl_value *args, track *source,
                    bl_value result, size_t index, track **made) {
    bl_value from = track_contents(self, source);
    TRY(from);
    if (op_is(op, COUNTS_IN_MEMORY))
        return track_strided(self, source, result, made);
    bl_value ref = canonical_view(self, &(view_call){op, args, from, result, index});
    if (!is_none(ref))
        return follow(self, source, ref, made);
    graph_obstruct(self->g, format_string("%s gives an alias of an unknown kind", op->name));
    return BL_NONE;
}

/* `whole` with the part that `view` shows replaced by `part`; none if that cannot be said. */
static bl_value scatter(graph *g, const graph_node *view, bl_value whole, bl_value part) {
    if (!view->op->facts.inverse_view)
        return BL_NONE;
    named_call inverse =
        view->op->facts.inverse_view(&(view_call){view->op, view->args, whole, part});
    TRY(inverse.args);
    return inverse.op ? graph_add_call(g, inverse.op, inverse.args, whole) : BL_NONE;
}

bl_value track_write(recorder *self, track *tensor, bl_value ref) {
    TRY(track_contents(self, tensor));
    shim_meta meta = value_meta(tensor->first);
    for (int i = 0; i < meta.rank; i++)
        if (meta.sizes[i] > 1 && meta.strides[i] == 0 && meta.numel > 0)
            return obstruct(self, "a tensor that overlaps itself is written to");
    if (meta.conjugate || meta.negative)
        return obstruct(self, "a lazily conjugated or negated tensor is written to");
    size_t writes = ++tensor->root->writes;
    for (track *at = tensor; at; at = at->source) {
        TRY(ref);
        if (is_none(ref))
            return obstruct(self, "a view that has no inverse is written to");
        at->ref = graph_value_of(self->g, ref)->ref;
        at->writes = writes;
        if (at->view)
            ref = scatter(self->g, at->view, at->source->ref, ref);
    }
    return BL_NONE;
}
