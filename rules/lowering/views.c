/* Views become strides, and ops that only move elements become copies. */
#include "compile/lower.h"
#include "dispatch/dispatch.h"

static int64_t clamped(int64_t value, int64_t low, int64_t high) {
    return value < low ? low : value > high ? high : value;
}

/* (dim, start, end, step) */
static strided slice_of(plan *p, strided x, const bl_value *args) {
    (void)p;
    int dim = (int)wrap_dim(bl_as_int(args[0]), x.rank);
    int64_t size = x.sizes[dim], pace = bl_as_int(args[3]);
    int64_t start = is_none(args[1]) ? 0 : clamped(wrap_dim(bl_as_int(args[1]), size), 0, size);
    int64_t end =
        is_none(args[2]) ? size : clamped(wrap_dim(bl_as_int(args[2]), size), start, size);
    return view_sliced(x, dim, start, end > start ? (end - start - 1) / pace + 1 : 0, pace);
}

/* (offset, dim1, dim2) */
static strided diagonal_of(plan *p, strided x, const bl_value *args) {
    (void)p;
    int64_t offset = bl_as_int(args[0]);
    int a = (int)wrap_dim(bl_as_int(args[1]), x.rank),
        b = (int)wrap_dim(bl_as_int(args[2]), x.rank);
    int shifted = offset < 0 ? a : b;
    offset = clamped(offset, -x.sizes[a], x.sizes[b]);
    offset = offset < 0 ? -offset : offset;
    x = view_sliced(x, shifted, offset, x.sizes[shifted] - offset, 1);
    strided view = view_squeezed(view_squeezed(x, a > b ? a : b), a > b ? b : a);
    view.sizes[view.rank] = x.sizes[a] < x.sizes[b] ? x.sizes[a] : x.sizes[b];
    view.strides[view.rank++] = x.strides[a] + x.strides[b];
    return view;
}

/* (dim, size, step) */
static strided windows_of(plan *p, strided x, const bl_value *args) {
    (void)p;
    int dim = (int)wrap_dim(bl_as_int(args[0]), x.rank);
    int64_t size = bl_as_int(args[1]), pace = bl_as_int(args[2]);
    x.sizes[x.rank] = size;
    x.strides[x.rank] = x.rank ? x.strides[dim] : 1;
    if (x.rank)
        x = view_sliced(x, dim, 0, (x.sizes[dim] - size) / pace + 1, pace);
    x.rank++;
    return x;
}

/* (size, stride, offset) */
static strided strides_over(plan *p, strided x, const bl_value *args) {
    int64_t count = count_of(&x);
    x = view_shaped(p, x, 1, &count);
    dims sizes = dims_of(args[0]), strides = dims_of(args[1]);
    int64_t pace = x.strides[0];
    x.offset += is_none(args[2]) ? 0 : bl_as_int(args[2]) * pace;
    x.rank = sizes.count;
    for (int d = 0; d < x.rank; d++) {
        x.sizes[d] = sizes.at[d];
        x.strides[d] = strides.at[d] * pace;
    }
    return x;
}

/* (dim, index) */
static strided selection_of(plan *p, strided x, const bl_value *args) {
    (void)p;
    int dim = (int)wrap_dim(bl_as_int(args[0]), x.rank);
    return view_squeezed(view_sliced(x, dim, wrap_dim(bl_as_int(args[1]), x.sizes[dim]), 1, 1),
                         dim);
}

static bool lower_view(lowering *l) {
    return set_result(l, 0, l->rule->view(l->plan, tensor_argument(l, 0), l->node->args + 1));
}

/* Nothing writes to a value, so a copy of one is that value. */
static bool lower_same(lowering *l) {
    return set_result(l, 0, tensor_argument(l, 0));
}

static bool lower_permute(lowering *l) {
    return set_result(l, 0, view_permuted(tensor_argument(l, 0), dims_of(l->node->args[1]).at));
}

static bool lower_expand(lowering *l) {
    strided shape = strided_shape(result_ref(l, 0));
    return set_result(l, 0, view_expanded(tensor_argument(l, 0), &shape));
}

static bool is_float_or_bool(bl_value ref) {
    return dtype_code(ref) == dtype_code(BL_FLOAT32) || dtype_code(ref) == dtype_code(BL_BOOL);
}

/* The argument that the rule names, converted and broadcast. */
static bool lower_conversion(lowering *l) {
    bl_value from = arg(l->node, l->rule->text), to = result_ref(l, 0);
    strided x = tensor_for(l, from), shape = strided_shape(to);
    bool pinned =
        takes(l->node, "pin_memory") && bl_same(arg(l->node, "pin_memory"), bl_bool(true));
    if (x.rank > shape.rank || pinned)
        return false;
    if (dtype_code(from) != dtype_code(to)) {
        if (!(is_float_or_bool(from) || is_bfloat16(from)) ||
            !(is_float_or_bool(to) || is_bfloat16(to)))
            return false;
        x = add_formula(l->plan, bl_dtype_of(to),
                        is_bfloat16(to)   ? "bfloat16(a)"
                        : is_floating(to) ? "a"
                                          : "a != 0",
                        1, &x);
    }
    return set_result(l, 0, view_expanded(x, &shape));
}

static bl_value make_full(void *context) {
    const graph_node *node = ((lowering *)context)->node;
    return graph_run_node(node, node->args);
}

/* Maps have no other dtypes, so for those the plan holds the tensor. */
static bool lower_full(lowering *l) {
    bl_value filler = l->node->args[1], ref = result_ref(l, 0);
    if (!is_float_or_bool(ref) || !is_number(filler) || bl_kind_of(filler) == BL_KIND_COMPLEX)
        return bl_numel(ref) <= LARGEST_CONSTANT &&
               set_result(l, 0, held_tensor(l->plan, bl_at(run_unseen(make_full, l), 0)));
    strided value = number(is_floating(ref) ? bl_as_float(filler) : bl_as_float(filler) != 0);
    strided shape = strided_shape(ref);
    return set_result(
        l, 0, view_expanded(add_formula(l->plan, bl_dtype_of(ref), "a", 1, &value), &shape));
}

static strided new_result(lowering *l, bool layered) {
    strided shape = strided_shape(result_ref(l, 0));
    strided whole = add_tensor(l->plan, dtype_code(result_ref(l, 0)), shape.rank, shape.sizes);
    l->plan->buffers[whole.buffer].layered = layered;
    return whole;
}

static bool has_one_dtype(const lowering *l) {
    for (tensor_walk walk = walk_tensors(l->node->op, l->node->args); next_tensor(&walk);)
        if (dtype_code(walk.tensor) != dtype_code(result_ref(l, 0)))
            return false;
    return true;
}

static bool lower_join(lowering *l) {
    if (!has_one_dtype(l))
        return false;
    strided whole = new_result(l, false);
    int dim = (int)wrap_dim(arg_int(l->node, "dim"), whole.rank);
    int64_t start = 0;
    for (tensor_walk walk = walk_tensors(l->node->op, l->node->args); next_tensor(&walk);) {
        strided piece = tensor_for(l, walk.tensor);
        piece = piece.rank < whole.rank ? view_unsqueezed(piece, dim) : piece;
        strided part = view_sliced(whole, dim, start, piece.sizes[dim], 1);
        add_copy(l->plan, &part, &piece);
        start += piece.sizes[dim];
    }
    return set_result(l, 0, whole);
}

/* (self, src, the view's arguments), or for a gradient (src, the sizes of zeros, ...). */
static bool lower_scatter(lowering *l) {
    bool onto_zeros = !is_tensor(l->node->args[1]);
    if (!has_one_dtype(l) || (onto_zeros && !is_float_or_bool(result_ref(l, 0))))
        return false;
    strided whole = new_result(l, true), piece = tensor_argument(l, onto_zeros ? 0 : 1);
    if (onto_zeros) {
        add_fill(l->plan, &whole, 0);
    } else {
        strided self = tensor_argument(l, 0);
        add_copy(l->plan, &whole, &self);
    }
    strided part = l->rule->view(l->plan, whole, l->node->args + 2);
    if (piece.rank > part.rank)
        return false;
    add_copy(l->plan, &part, &piece);
    return set_result(l, 0, whole);
}

/* clang-format off */
#define VIEW(function)          {lower_view, .view = (function), .any_size = true}
#define SCATTER(function)       {lower_scatter, .view = (function), .in_place = "copy_"}
#define ONTO_ZEROS(function)    {lower_scatter, .view = (function)}
#define INDEXED(writer, reader) {.in_place = (writer), .check = (reader)}

static const lowering_entry table[] = {
    {"view",              {lower_same, .any_size = true}},
    {"clone",             {lower_same, .any_size = true}},
    {"permute",           {lower_permute, .any_size = true}},
    {"expand",            {lower_expand, .any_size = true}},
    {"select.int",        VIEW(selection_of)},
    {"slice.Tensor",      VIEW(slice_of)},
    {"diagonal",          VIEW(diagonal_of)},
    {"unfold",            VIEW(windows_of)},
    {"as_strided",        VIEW(strides_over)},

    {"full",              {lower_full}},
    {"_to_copy",          {lower_conversion, "self", .moves = true}},
    {"copy",              {lower_conversion, "src", .moves = true}},
    {"fill.Tensor",       {lower_conversion, "value", .moves = true}},
    {"cat",               {lower_join, .moves = true}},
    {"stack",             {lower_join, .moves = true}},
    {"select_scatter",    SCATTER(selection_of)},
    {"slice_scatter",     SCATTER(slice_of)},
    {"diagonal_scatter",  SCATTER(diagonal_of)},
    {"select_backward",   ONTO_ZEROS(selection_of)},
    {"slice_backward",    ONTO_ZEROS(slice_of)},
    {"diagonal_backward", ONTO_ZEROS(diagonal_of)},

    {"index_put",         INDEXED("index_put_", "index.Tensor")},
    {"_index_put_impl",   INDEXED("_index_put_impl_", "index.Tensor")},
    {"index_copy",        INDEXED("index_copy_", "index_select")},
    {"index_add",         INDEXED("index_add_", "index_select")},
    {"scatter.src",       INDEXED("scatter_.src", "gather")},
    {"scatter.value",     INDEXED("scatter_.value", "gather")},
    {"scatter_add",       INDEXED("scatter_add_", "gather")},
};
/* clang-format on */
LOWERING_RULES(table);
