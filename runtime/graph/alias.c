/* Turns views and writes through them into functional nodes.
 *
 * A write to a view is carried back to its root, one inverse at a time. Other views of that root
 * are then out of date, and are made again when they are next used.
 */
#include "graph/recorder.h"

#include "aten/direct.h"

#include <string.h>

bool is_among(const char *name, const char *names) {
    size_t length = strlen(name);
    for (const char *at = names; (at = strstr(at + 1, name));)
        if (at[-1] == ' ' && at[length] == ' ')
            return true;
    return false;
}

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

static bl_value add_view(graph *g, const char *name, bl_value args, bl_value example) {
    return as_view(g, graph_add_call(g, name, args, example));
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
               add_view(self->g, "permute", BL_TUPLE(root->ref, dims_value(&order)), ordered),
               &source));
    strides = strides_of(result);
    bl_value args = BL_TUPLE(source->ref, bl_shape(result), dims_value(&strides), offset);
    return follow(self, source, add_view(self->g, "as_strided", args, result), made);
}

static bl_value permutation(const op_record *op, const bl_value *args, int64_t rank) {
    bool listed = strcmp(op->stem, "permute") == 0;
    dims order = listed ? dims_of(args[1]) : (dims){.count = (int)rank};
    for (int i = 0; i < order.count; i++)
        order.at[i] = listed ? wrap_dim(order.at[i], rank) : i;
    if (!listed && rank > 1) {
        int64_t a = op->param_count > 1 ? wrap_dim(bl_as_int(args[1]), rank) : 0;
        int64_t b = op->param_count > 1 ? wrap_dim(bl_as_int(args[2]), rank) : 1;
        order.at[a] = b;
        order.at[b] = a;
    }
    return dims_value(&order);
}

/* (self, dim, start, end, step) for a slice, or for piece `index` of a split. */
static bl_value slice_arguments(const op_record *op, const bl_value *args, bl_value from,
                                bl_value result, size_t index) {
    int64_t dim = wrap_dim(bl_as_int(args[op_param_index(op, "dim")]), bl_rank(from));
    int64_t size = bl_size(from, dim), start = 0, step = 1;
    if (strcmp(op->stem, "slice") == 0) {
        start = is_none(args[2]) ? 0 : bl_as_int(args[2]);
        start = start >= 0 ? start : start < -size ? 0 : start + size;
        step = bl_size(result, dim) > 1 ? bl_as_int(args[4]) : 1;
    } else if (is_tuple(args[1])) {
        for (size_t i = 0; i < index; i++)
            start += bl_as_int(items_of(args[1])[i]);
    } else {
        start = (int64_t)index * bl_as_int(args[1]);
    }
    start = start < size ? start : size;
    int64_t end = start + bl_size(result, dim) * step;
    return BL_TUPLE(from, dim, start, end < size ? end : size, step);
}

static bl_value canonical_view(graph *g, const op_record *op, const bl_value *args, bl_value from,
                               bl_value result, size_t index) {
    const char *stem = op->stem;
    if (is_among(stem, " alias detach lift _fw_primal "))
        return from;
    if (is_among(stem, " view _unsafe_view squeeze unsqueeze ") &&
        strcmp(op->name, "view.dtype") != 0)
        return add_view(g, "view", BL_TUPLE(from, bl_shape(result)), result);
    if (is_among(stem, " t transpose permute "))
        return add_view(g, "permute", BL_TUPLE(from, permutation(op, args, bl_rank(from))), result);
    if (strcmp(stem, "expand") == 0)
        return add_view(g, "expand", BL_TUPLE(from, bl_shape(result)), result);
    if (is_among(stem, " select unbind ")) {
        int64_t dim = wrap_dim(bl_as_int(args[1]), bl_rank(from));
        int64_t at = op->param_count > 2 ? bl_as_int(args[2]) : (int64_t)index;
        return add_view(g, "select.int", BL_TUPLE(from, dim, wrap_dim(at, bl_size(from, dim))),
                        result);
    }
    if (is_among(stem, " slice split unsafe_split split_with_sizes unsafe_split_with_sizes "))
        return add_view(g, "slice.Tensor", slice_arguments(op, args, from, result, index), result);
    if (op->tensor_params != 1 || op->result_count != 1 || op->results[0].list || !op->builtin)
        return BL_NONE;
    return repeat_view(g, op, args, from, result);
}

bl_value track_view(recorder *self, const op_record *op, const bl_value *args, track *source,
                    bl_value result, size_t index, track **made) {
    bl_value from = track_contents(self, source);
    TRY(from);
    if (is_among(op->stem, " as_strided _reshape_alias "))
        return track_strided(self, source, result, made);
    bl_value ref = canonical_view(self->g, op, args, from, result, index);
    if (!is_none(ref))
        return follow(self, source, ref, made);
    graph_obstruct(self->g, format_string("%s gives an alias of an unknown kind", op->name));
    return BL_NONE;
}

/* `whole` with the part that `view` shows replaced by `part`; none if that cannot be said. */
static bl_value scatter(graph *g, const graph_node *view, bl_value whole, bl_value part) {
    static const char *const inverses[][2] = {{"select", "select_scatter"},
                                              {"slice", "slice_scatter"},
                                              {"diagonal", "diagonal_scatter"},
                                              {"as_strided", "as_strided_scatter"}};
    const char *stem = view->op->stem;
    if (is_among(view->op->name, " view expand ") && bl_numel(whole) == bl_numel(part))
        return add_view(g, "view", BL_TUPLE(part, bl_shape(whole)), whole);
    if (strcmp(stem, "permute") == 0) {
        dims order = dims_of(view->args[1]), inverse = order;
        for (int i = 0; i < order.count; i++)
            inverse.at[order.at[i]] = i;
        return add_view(g, "permute", BL_TUPLE(part, dims_value(&inverse)), whole);
    }
    for (size_t i = 0; i < COUNT_OF(inverses); i++) {
        if (strcmp(stem, inverses[i][0]) != 0)
            continue;
        bl_value args[OP_MAX_ARGS] = {whole, part};
        for (int p = 1; p < view->op->param_count; p++)
            args[p + 1] = view->args[p];
        return graph_add_call(g, inverses[i][1], bl_tuple((size_t)view->op->param_count + 1, args),
                              whole);
    }
    return BL_NONE;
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
