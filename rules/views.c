/* The kinds of view, and their inverses. A graph has each kind in one form (graph/graph.h). */
#include "ops/call.h"
#include "ops/registry.h"
#include "value/tensor.h"

static named_call reshaping(const view_call *v) {
    return (named_call){"view", BL_TUPLE(v->source, bl_shape(v->result))};
}

static named_call expanding(const view_call *v) {
    return (named_call){"expand", BL_TUPLE(v->source, bl_shape(v->result))};
}

static named_call permuting(const view_call *v) {
    dims order = dims_of(arg(v, "dims"));
    for (int i = 0; i < order.count; i++)
        order.at[i] = wrap_dim(order.at[i], order.count);
    return (named_call){"permute", BL_TUPLE(v->source, dims_value(&order))};
}

static named_call transposing(const view_call *v) {
    dims order = {.count = (int)bl_rank(v->source)};
    for (int i = 0; i < order.count; i++)
        order.at[i] = i;
    if (order.count > 1) {
        int64_t a = takes(v, "dim0") ? wrap_dim(arg_int(v, "dim0"), order.count) : 0;
        int64_t b = takes(v, "dim1") ? wrap_dim(arg_int(v, "dim1"), order.count) : 1;
        order.at[a] = b;
        order.at[b] = a;
    }
    return (named_call){"permute", BL_TUPLE(v->source, dims_value(&order))};
}

static int64_t dim_of(const view_call *v) {
    return wrap_dim(arg_int(v, "dim"), bl_rank(v->source));
}

static named_call selecting(const view_call *v) {
    int64_t at = takes(v, "index") ? arg_int(v, "index") : (int64_t)v->index;
    at = wrap_dim(at, bl_size(v->source, dim_of(v)));
    return (named_call){"select.int", BL_TUPLE(v->source, dim_of(v), at)};
}

static named_call slice_from(const view_call *v, int64_t start, int64_t step) {
    int64_t dim = dim_of(v), size = bl_size(v->source, dim);
    start = start < size ? start : size;
    int64_t end = start + bl_size(v->result, dim) * step;
    return (named_call){"slice.Tensor",
                        BL_TUPLE(v->source, dim, start, end < size ? end : size, step)};
}

static named_call slicing(const view_call *v) {
    int64_t size = bl_size(v->source, dim_of(v)), start = arg_int(v, "start");
    start = start >= 0 ? start : start < -size ? 0 : start + size;
    return slice_from(v, start, bl_size(v->result, dim_of(v)) > 1 ? arg_int(v, "step") : 1);
}

static named_call splitting(const view_call *v) {
    bl_value sizes = v->args[1];
    int64_t start = is_tuple(sizes) ? 0 : (int64_t)v->index * bl_as_int(sizes);
    for (size_t i = 0; is_tuple(sizes) && i < v->index; i++)
        start += bl_as_int(items_of(sizes)[i]);
    return slice_from(v, start, 1);
}

/* Inverses ------------------------------------------------------------------------------------- */

static named_call reshaping_back(const view_call *v) {
    if (bl_numel(v->source) != bl_numel(v->result))
        return (named_call){NULL};
    return (named_call){"view", BL_TUPLE(v->result, bl_shape(v->source))};
}

static named_call permuting_back(const view_call *v) {
    dims order = dims_of(arg(v, "dims")), inverse = order;
    for (int i = 0; i < order.count; i++)
        inverse.at[order.at[i]] = i;
    return (named_call){"permute", BL_TUPLE(v->result, dims_value(&inverse))};
}

/* select_scatter and its kin take the whole, the part, and then the view's own arguments. */
static named_call scattering(const view_call *v) {
    bl_value own = bl_tuple((size_t)v->op->param_count - 1, v->args + 1);
    return (named_call){bl_as_string(format_string("%s_scatter", v->op->stem)),
                        tuple_prepend(v->source, tuple_prepend(v->result, own))};
}

/* clang-format off */
static const fact_entry table[] = {
    {"alias",                     {SAME_VIEW}},
    {"detach",                    {SAME_VIEW}},
    {"lift",                      {SAME_VIEW}},
    {"_fw_primal",                {SAME_VIEW}},
    {"view",                      {RESHAPES, .canonical_view = reshaping, .inverse_view = reshaping_back}},
    {"_unsafe_view",              {.canonical_view = reshaping}},
    {"squeeze.*",                 {.canonical_view = reshaping}},
    {"unsqueeze",                 {.canonical_view = reshaping}},
    {"expand",                    {.canonical_view = expanding, .inverse_view = reshaping_back}},
    {"permute",                   {.canonical_view = permuting, .inverse_view = permuting_back}},
    {"t",                         {.canonical_view = transposing}},
    {"transpose.int",             {.canonical_view = transposing}},
    {"select.int",                {.canonical_view = selecting, .inverse_view = scattering}},
    {"unbind.int",                {.canonical_view = selecting}},
    {"slice.Tensor",              {.canonical_view = slicing, .inverse_view = scattering}},
    {"split.*",                   {.canonical_view = splitting}},
    {"split_with_sizes",          {.canonical_view = splitting}},
    {"unsafe_split.*",            {.canonical_view = splitting}},
    {"unsafe_split_with_sizes.*", {.canonical_view = splitting}},
    {"diagonal",                  {.inverse_view = scattering}},
    {"as_strided",                {COUNTS_IN_MEMORY, .inverse_view = scattering}},
    {"as_strided_copy.*",         {COUNTS_IN_MEMORY}},
    {"as_strided_scatter.*",      {COUNTS_IN_MEMORY}},
    {"_reshape_alias",            {COUNTS_IN_MEMORY}},
    {"_reshape_alias_copy.*",     {COUNTS_IN_MEMORY}},
};
/* clang-format on */
REGISTER_RULES(OP_FACTS, table);
