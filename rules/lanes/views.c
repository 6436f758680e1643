/* Ops that only move elements. In lanes they rename scalars, and need no instruction. */
#include "kinds.h"

static bool move(region *r, strided to, strided from) {
    lane_space space;
    return from.rank <= to.rank && lane_space_over(r, &space, &to, 0, 2, (strided[]){from, to}) &&
           lane_write(r, &space, to, lane_read(r, &space, from));
}

static bool has_one_dtype(const region *r) {
    for (tensor_walk walk = walk_tensors(r->node->op, r->node->args); next_tensor(&walk);)
        if (dtype_code(walk.tensor) != dtype_code(lane_result_ref(r, 0)))
            return false;
    return true;
}

/* The source is in the region, so it is row-major. */
static bool reshaping(region *r) {
    strided source = lane_result(r, 0);
    source.buffer = lane_argument(r, 0).buffer;
    return move(r, lane_result(r, 0), source);
}

static bool expansion(region *r) {
    return move(r, lane_result(r, 0), lane_argument(r, 0));
}

static bool permutation(region *r) {
    return move(r, lane_result(r, 0),
                view_permuted(lane_argument(r, 0), dims_of(r->node->args[1]).at));
}

/* These take the view from the op's lowering rule. */
static bool view(region *r) {
    return move(r, lane_result(r, 0),
                lowering_rule_of(r->node->op)->view(NULL, lane_argument(r, 0), r->node->args + 1));
}

static bool fill_with_zeros(region *r, strided whole) {
    lane_space space;
    scalar *zeros =
        lane_space_over(r, &space, &whole, 0, 1, &whole) ? new_scalars(space.count) : NULL;
    for (int64_t i = 0; zeros && i < space.count; i++)
        zeros[i] = lane_number(r, 0);
    return zeros && lane_write(r, &space, whole, zeros);
}

/* (self, src, the view's arguments), or for a gradient (src, the sizes of zeros, ...). The part
 * goes in first too, so that the whole follows its axes. */
static bool scatter(region *r) {
    bool onto_zeros = !is_tensor(r->node->args[1]);
    strided whole = lane_result(r, 0), piece = lane_argument(r, onto_zeros ? 0 : 1);
    strided part = lowering_rule_of(r->node->op)->view(NULL, whole, r->node->args + 2);
    return has_one_dtype(r) && move(r, part, piece) &&
           (onto_zeros ? fill_with_zeros(r, whole) : move(r, whole, lane_argument(r, 0))) &&
           move(r, part, piece);
}

static bool join(region *r) {
    strided whole = lane_result(r, 0);
    int dim = (int)wrap_dim(arg_int(r->node, "dim"), whole.rank);
    bool fits = has_one_dtype(r);
    for (int is_inside = 1; is_inside >= 0; is_inside--) { /* those pieces say where the axes are */
        int64_t start = 0;
        for (tensor_walk walk = walk_tensors(r->node->op, r->node->args);
             fits && next_tensor(&walk);) {
            strided piece = lane_operand(r, walk.tensor);
            piece = piece.rank < whole.rank ? view_unsqueezed(piece, dim) : piece;
            if ((r->values[piece.buffer].scalars != NULL) == is_inside)
                fits = move(r, view_sliced(whole, dim, start, piece.sizes[dim], 1), piece);
            start += piece.sizes[dim];
        }
    }
    return fits;
}

/* tril, or with the rule's text, triu. */
static bool triangle(region *r) {
    strided result = lane_result(r, 0), x = lane_argument(r, 0);
    lane_space space;
    scalar *scalars = lane_space_over(r, &space, &result, 3U << (result.rank - 2), 1, &x)
                          ? lane_read(r, &space, x)
                          : NULL;
    int64_t rows = x.sizes[x.rank - 2], columns = x.sizes[x.rank - 1],
            diagonal = arg_int(r->node, "diagonal");
    for (int64_t i = 0; scalars && i < space.count; i++) {
        int64_t distance = i % columns - i / columns % rows;
        scalars[i] = (r->rule->text ? distance < diagonal : distance > diagonal) ? lane_number(r, 0)
                                                                                 : scalars[i];
    }
    return scalars && lane_write(r, &space, result, scalars);
}

/* clang-format off */
static const lane_entry table[] = {
    {"view",              {reshaping, .moves = true}},
    {"clone",             {reshaping, .moves = true}},
    {"_unsafe_view",      {reshaping, .moves = true}},
    {"expand",            {expansion, .moves = true}},
    {"permute",           {permutation, .moves = true}},
    {"select.int",        {view, .moves = true}},
    {"slice.Tensor",      {view, .moves = true}},
    {"diagonal",          {view, .moves = true}},
    {"select_scatter",    {scatter}},
    {"slice_scatter",     {scatter}},
    {"diagonal_scatter",  {scatter}},
    {"select_backward",   {scatter}},
    {"slice_backward",    {scatter}},
    {"diagonal_backward", {scatter}},
    {"cat",               {join}},
    {"stack",             {join}},
    {"tril",              {triangle}},
    {"triu",              {triangle, "upper"}},
};
/* clang-format on */
LANE_RULES(table);
