#include "autodiff/partial.h"

#include "autodiff/tape.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>

static bl_value zip(bl_value tree, bl_value other, prefix_visitor visit, void *context) {
    TRY(other);
    return tree_map_prefix(tree, other, "a tree", visit, context);
}

static bool is_chosen(bl_value entry) {
    return !is_none(entry) && !bl_same(entry, bl_bool(false));
}

static bl_value if_chosen(bl_value leaf, bl_value entry, const tree_path *path, void *unused) {
    (void)path, (void)unused;
    return is_chosen(entry) ? leaf : BL_NONE;
}

static bl_value unless_chosen(bl_value leaf, bl_value entry, const tree_path *path, void *unused) {
    (void)path, (void)unused;
    return is_chosen(entry) ? BL_NONE : leaf;
}

bl_value tree_only(bl_value tree, bl_value pattern) {
    return zip(tree, pattern, if_chosen, NULL);
}

static bl_value or_zeros(bl_value leaf, bl_value like, const tree_path *path, void *unused) {
    (void)path, (void)unused;
    return is_none(leaf) && is_tensor(like)
               ? bl_zeros(bl_shape(like), bl_dtype_of(like), BL_NONE, bl_device_of(like))
               : leaf;
}

bl_value tree_filled(bl_value tree, bl_value like) {
    return zip(tree, like, or_zeros, NULL);
}

size_t count_present(bl_value tree) {
    size_t count = !is_none(tree) && !is_tuple(tree) && bl_kind_of(tree) != BL_KIND_DICT;
    for (size_t i = 0; i < item_count(tree); i++)
        count += count_present(items_of(tree)[i]);
    return count;
}

static bl_value true_if_tracked(bl_value leaf, void *at) {
    return derivative_tracks(at, leaf) ? bl_bool(true) : BL_NONE;
}

bl_value tracked_at(derivative_level *at, bl_value tree) {
    return tree_map(tree, true_if_tracked, at);
}

static bl_value wrap_result(bl_value leaf, void *at) {
    if (is_tensor(leaf) && as_derivative(at))
        return wrap(at, leaf, false);
    return is_tensor(leaf) && as_single(at) ? single_adopt(at, leaf) : leaf;
}

bl_value wrap_results(level *at, bl_value tree) {
    return tree_map(tree, wrap_result, at);
}

/* vmap ----------------------------------------------------------------------------------------- */

bl_value split_at_batch(batch_level *batch, bl_value tree) {
    bl_value in_dims = batch_in_dims(batch, tree), inner = unwrap(&batch->base, tree);
    return PACK(split_tree, tree_only(inner, in_dims), zip(inner, in_dims, unless_chosen, NULL));
}

static bl_value join_argument(bl_value mapped, bl_value common, const tree_path *path,
                              void *batch) {
    (void)path;
    return is_none(mapped) ? common : wrap(batch, mapped, true);
}

static bl_value join_result(bl_value mapped, bl_value common, const tree_path *path, void *batch) {
    return is_tensor(common) ? wrap_local(batch, common)
                             : join_argument(mapped, common, path, batch);
}

bl_value join_at_batch(batch_level *batch, bl_value split) {
    split_tree parts = UNPACK(split_tree, split);
    return zip(parts.mapped, parts.common, join_result, batch);
}

static bl_value or_repeated(bl_value mapped, bl_value common, const tree_path *path, void *size) {
    (void)path;
    if (!is_tensor(common))
        return mapped;
    dims sizes = sizes_of(common);
    dims_insert(&sizes, 0, *(int64_t *)size);
    return bl_expand(common, dims_value(&sizes));
}

bl_value map_more(bl_value split, bl_value wanted, int64_t size) {
    split_tree parts = UNPACK(split_tree, split);
    return PACK(split_tree, zip(parts.mapped, tree_only(parts.common, wanted), or_repeated, &size),
                zip(parts.common, wanted, unless_chosen, NULL));
}

static bl_value run_mapped(batch_level *batch, bl_value f, bl_value splits) {
    bl_value args = BL_EMPTY, results = BL_EMPTY;
    for (size_t i = 0; i < item_count(splits); i++) {
        split_tree parts = UNPACK(split_tree, items_of(splits)[i]);
        args = tuple_append(args, zip(parts.mapped, parts.common, join_argument, batch));
    }
    bl_value given = admit(bl_apply(f, args));
    TRY(given);
    for (size_t i = 0; i < item_count(given); i++)
        results = tuple_append(results, split_at_batch(batch, items_of(given)[i]));
    return results;
}

bl_value partial_vmap(const batch_level *like, bl_value f, bl_value splits) {
    TRY(splits);
    batch_level *batch;
    TRY(batch_open(&batch));
    batch->size = like->size;
    note_batch_size(batch->size);
    batch->fallback = like->fallback;
    bl_scope scope = bl_enter();
    bl_value results = bl_leave(scope, run_mapped(batch, f, splits));
    batch_split_free(&batch->split);
    level_close(&batch->base);
    return results;
}

/* jvp ------------------------------------------------------------------------------------------ */

static bl_value tangent_of(bl_value leaf, void *forward) {
    bl_value tangent = derivative_tangent(forward, leaf);
    return meta_of(tangent).zero ? BL_NONE : tangent;
}

bl_value tangents_at(derivative_level *forward, bl_value tree) {
    return tree_map(tree, tangent_of, forward);
}

bl_value with_tangents(derivative_level *forward, bl_value tree, bl_value tangents) {
    return tree_unflatten(
        tree, derivative_attach_tangents(forward, bl_tree_leaves(tree), bl_tree_leaves(tangents)));
}

static bl_value cast_like(bl_value tangent, bl_value primal, const tree_path *path, void *unused) {
    (void)path, (void)unused;
    return cast(tangent, primal);
}

bl_value partial_jvp(bl_value f, bl_value args, bl_value tangents) {
    derivative_level *forward;
    TRY(derivative_open(true, &forward));
    bl_scope scope = bl_enter();
    bl_value result = admit(bl_apply(f, with_tangents(forward, args, tangents)));
    bl_value pair =
        bl_leave(scope, BL_TUPLE(unwrap(&forward->base, result), tangents_at(forward, result)));
    TRY(derivative_close(forward));
    return BL_TUPLE(bl_at(pair, 0), zip(bl_at(pair, 1), bl_at(pair, 0), cast_like, NULL));
}

/* vjp ------------------------------------------------------------------------------------------ */

typedef struct tracking {
    derivative_level *reverse;
    bl_value *inputs;
    size_t count;
} tracking;

static bl_value track(bl_value leaf, bl_value wanted, const tree_path *path, void *context) {
    (void)path;
    tracking *self = context;
    if (!is_chosen(wanted))
        return leaf;
    bl_value wrapper = self->inputs[self->count++] = wrap(&self->reverse->base, leaf, false);
    TRY(wrapper);
    return shim_set_requires_grad(tensor_of(wrapper)) ? wrapper : fail_from_shim();
}

static bl_value true_if_differentiable(bl_value leaf, void *unused) {
    (void)unused;
    return is_differentiable(leaf) ? bl_bool(true) : BL_NONE;
}

static bl_value run_tracked(derivative_level *reverse, bl_value f, bl_value args, bl_value wanted) {
    TRY(wanted = tree_only(tree_map(args, true_if_differentiable, NULL), wanted));
    tracking self = {reverse, scratch(count_present(wanted) + 1, sizeof(bl_value))};
    if (!self.inputs)
        return OUT_OF_MEMORY;
    bl_value result = admit(bl_apply(f, zip(args, wanted, track, &self)));
    return PACK(partial_pass, unwrap(&reverse->base, result), tracked_at(reverse, result), wanted,
                tape_new(&reverse->base, bl_tuple(self.count, self.inputs), result));
}

bl_value partial_vjp(bl_value f, bl_value args, bl_value wanted) {
    derivative_level *reverse;
    TRY(derivative_open(false, &reverse));
    bl_scope scope = bl_enter();
    bl_value pass = bl_leave(scope, run_tracked(reverse, f, args, wanted));
    TRY(derivative_close(reverse));
    return pass;
}

typedef struct gradients_left {
    bl_value all;
    size_t next;
} gradients_left;

static bl_value take_gradient(bl_value wanted, void *context) {
    gradients_left *left = context;
    bl_value gradient = is_none(wanted) ? wanted : bl_at(left->all, left->next++);
    return meta_of(gradient).zero ? BL_NONE : gradient;
}

bl_value partial_pull(bl_value pass, bl_value cotangents) {
    TRY(pass);
    partial_pass done = UNPACK(partial_pass, pass);
    gradients_left left = {tape_pull(done.tape, bl_tree_leaves(cotangents), false)};
    TRY(left.all);
    return tree_map(done.wanted, take_gradient, &left);
}
