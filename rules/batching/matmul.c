/* Matrix products. A shared operand takes part in one product, with the batch folded into the rows
 * or columns of the other. */
#include "kinds.h"

/* A matrix or a stack of matrices, with the batch in front if it is mapped. */
typedef struct operand {
    bl_value tensor;
    bool mapped;
} operand;

static operand matrix(const batch_call *c, const char *name) {
    return (operand){arg(c, name), is_mapped(c, name)};
}

/* A vector as a matrix with one row (`dim` -2) or one column (-1). */
static operand vector(const batch_call *c, const char *name, int64_t dim) {
    return (operand){bl_unsqueeze(arg(c, name), dim), is_mapped(c, name)};
}

/* [B*M, N] -> [B, M, N], for a new tensor: autograd need not know that it is a view. */
static bl_value unfold_rows(const batch_call *c, bl_value product, int64_t rows) {
    dims shape = sizes_of(product);
    shape.at[0] = rows;
    dims_insert(&shape, 0, c->size);
    return bl__unsafe_view(product, dims_value(&shape));
}

/* a @ b, with the batch in front unless both are shared. */
static bl_value product(const batch_call *c, operand a, operand b) {
    if (a.mapped && b.mapped && bl_rank(a.tensor) == 3) {
        return batch_product(c, bl_size(a.tensor, -1) == 1 ? "mul" : "bmm", a.tensor, b.tensor,
                             BL_TUPLE(c->size, bl_size(a.tensor, 1), bl_size(b.tensor, 2)));
    }
    if (bl_size(a.tensor, -1) == 1) {
        /* Outer products, such as a dense layer's per-example weight gradients. */
        return bl_mul(a.tensor, b.tensor);
    }
    int64_t rank = bl_rank(a.tensor) - a.mapped;
    if (a.mapped && b.mapped && rank == 3) {
        bl_value folded = bl_bmm(fold_batch(a.tensor, 0), fold_batch(b.tensor, 0));
        return unfold_rows(c, folded, bl_size(a.tensor, 1));
    }
    if (a.mapped == b.mapped) {
        return rank + a.mapped == 3 ? bl_bmm(a.tensor, b.tensor) : bl_mm(a.tensor, b.tensor);
    }
    if (a.mapped && rank == 2) {
        return unfold_rows(c, bl_mm(fold_batch(a.tensor, 0), b.tensor), bl_size(a.tensor, 1));
    }
    int64_t dim = a.mapped ? rank - 2 : rank - 1;
    bl_value left = a.mapped ? fold_batch(a.tensor, dim) : a.tensor;
    bl_value right = b.mapped ? fold_batch(b.tensor, dim) : b.tensor;
    bl_value folded = rank == 3 ? bl_bmm(left, right) : bl_mm(left, right);
    return split_batch(c, folded, dim);
}

/* The factor `name`, which libtorch converts to the result's dtype first. */
static bl_value factor(const batch_call *c, const char *name) {
    bl_value dtype = expected_dtype(c, 0);
    if (is_floating(dtype) || is_complex(dtype)) {
        return arg(c, name);
    }
    if (dtype_code(dtype) == dtype_code(BL_BOOL)) {
        return bl_bool(arg_float(c, name) != 0);
    }
    return bl_kind_of(arg(c, name)) == BL_KIND_FLOAT ? bl_int((int64_t)arg_float(c, name))
                                                     : arg(c, name);
}

static bool equals(bl_value number, double real) {
    return bl_kind_of(number) != BL_KIND_COMPLEX && bl_as_float(number) == real;
}

/* `self`, ready to broadcast against results of `rank` dims and the batch. */
static bl_value addend(const batch_call *c, int64_t rank) {
    return is_mapped(c, "self") ? pad_rank(arg(c, "self"), rank) : arg(c, "self");
}

/* beta * self + alpha * term. A beta of 0 ignores `self`, NaNs included. */
static bl_value accumulate(const batch_call *c, bl_value term, int64_t rank) {
    bl_value alpha = factor(c, "alpha");
    bl_value beta = factor(c, "beta");
    if (!equals(alpha, 1)) {
        term = bl_mul(term, alpha);
    }
    if (equals(beta, 0)) {
        return bl_rank(term) == rank ? expand_batch(c, term) : term;
    }
    return bl_add(term, cast(addend(c, rank), term), beta);
}

static bl_value mm(batch_call *c) {
    return product(c, matrix(c, "self"), matrix(c, "mat2"));
}

static bl_value mv(batch_call *c) {
    return bl_squeeze(product(c, matrix(c, "self"), vector(c, "vec", -1)), -1);
}

/* The entry names the second vector, and says whether the first is conjugated. */
static bl_value dot(batch_call *c) {
    operand row = vector(c, "self", -2);
    operand column = vector(c, c->rule->names[0], -1);
    if (c->rule->numbers[0]) {
        row.tensor = bl_conj(row.tensor);
    }
    if (row.mapped && column.mapped && is_floating(row.tensor) && dtype_size(row.tensor) >= 4) {
        /* A product of its own for each pair would cost more than the arithmetic. */
        return bl_sum(bl_mul(arg(c, "self"), arg(c, c->rule->names[0])), BL_TUPLE(-1));
    }
    return fit(c, product(c, row, column));
}

static bl_value addmm(batch_call *c) {
    operand a = matrix(c, "mat1");
    operand b = matrix(c, "mat2");
    bl_value alpha = arg(c, "alpha");
    bl_value beta = arg(c, "beta");
    if (a.mapped && !b.mapped && !is_mapped(c, "self") && example_rank(c, "self") < 2) {
        bl_value rows = bl_addmm(arg(c, "self"), fold_batch(a.tensor, 0), b.tensor, beta, alpha);
        return unfold_rows(c, rows, bl_size(a.tensor, 1));
    }
    if (a.mapped && b.mapped && bl_size(a.tensor, -1) > 1) {
        return bl_baddbmm(addend(c, 2), a.tensor, b.tensor, beta, alpha);
    }
    return accumulate(c, product(c, a, b), 2);
}

static bl_value addmm_activation(batch_call *c) {
    return arg_int(c, "use_gelu") ? bl_gelu(addmm(c)) : bl_relu(addmm(c));
}

static bl_value addmv(batch_call *c) {
    return accumulate(c, bl_squeeze(product(c, matrix(c, "mat"), vector(c, "vec", -1)), -1), 1);
}

static bl_value addr(batch_call *c) {
    operand column = vector(c, "vec1", -1);
    operand row = vector(c, "vec2", -2);
    column.tensor = cast(column.tensor, expected_dtype(c, 0));
    row.tensor = cast(row.tensor, expected_dtype(c, 0));
    return accumulate(c, product(c, column, row), 2);
}

static bl_value baddbmm(batch_call *c) {
    return accumulate(c, product(c, matrix(c, "batch1"), matrix(c, "batch2")), 3);
}

/* The sum of n products is one product: [M, n*K] @ [n*K, N]. */
static bl_value addbmm(batch_call *c) {
    operand a = matrix(c, "batch1");
    operand b = matrix(c, "batch2");
    a.tensor = bl_flatten(bl_transpose(a.tensor, -3, -2), -2, -1);
    b.tensor = bl_flatten(b.tensor, -3, -2);
    return accumulate(c, product(c, a, b), 2);
}

static bl_value linear(batch_call *c) {
    if (is_mapped(c, "weight") || is_mapped(c, "bias") || example_rank(c, "weight") != 2 ||
        (has_arg(c, "bias") && example_rank(c, "bias") != 1)) {
        return DECLINE;
    }
    /* libtorch makes one product of leading dims only if they are contiguous. */
    set_arg(c, "input", bl_contiguous(arg(c, "input")));
    return forward(c);
}

static bl_value outer(batch_call *c) {
    return product(c, vector(c, "self", -1), vector(c, "vec2", -2));
}

/* The rows of `self` against weights in the op's own format, if those are shared. */
static bl_value rows_against_shared(batch_call *c) {
    int64_t rows = bl_size(example(c, "self"), 0);
    set_arg(c, "self", bl_contiguous(fold_batch(arg(c, "self"), 0)));
    return unfold_rows(c, forward(c), rows);
}

static bl_value int_mm(batch_call *c) {
    if (!is_mapped(c, "mat2")) {
        return rows_against_shared(c);
    }
    set_arg(c, "self", cast(arg(c, "self"), expected_dtype(c, 0)));
    set_arg(c, "mat2", cast(arg(c, "mat2"), expected_dtype(c, 0)));
    return mm(c);
}

static bl_value int8_weight_mm(batch_call *c) {
    if (!is_mapped(c, "mat2") && !is_mapped(c, "scales")) {
        return rows_against_shared(c);
    }
    operand rows = matrix(c, "self");
    operand weight = matrix(c, "mat2");
    rows.tensor = cast(rows.tensor, BL_FLOAT32);
    weight.tensor = cast(bl_mT(weight.tensor), BL_FLOAT32);
    return fit(c, bl_mul(product(c, rows, weight), vector(c, "scales", -2).tensor));
}

/* `name` with a dim of size 1 at each of the positions in `expand`. */
static bl_value with_unit_dims(const batch_call *c, const char *name, const char *expand) {
    dims positions = dims_of(arg(c, expand));
    bl_value x = arg(c, name);
    int64_t rank = bl_rank(x) + positions.count;
    for (int64_t dim = 0; dim < rank; dim++) {
        for (int i = 0; i < positions.count; i++) {
            if (wrap_dim(positions.at[i], rank) == dim) {
                x = bl_unsqueeze(x, dim);
            }
        }
    }
    return x;
}

static bl_value trilinear(batch_call *c) {
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    bl_value first = with_unit_dims(c, "i1", "expand1");
    int rank = (int)bl_rank(first);
    if (rank >= (int)sizeof letters) {
        return DECLINE;
    }
    dims summed = dims_of(arg(c, "sumdim"));
    uint64_t is_summed = 0;
    for (int i = 0; i < summed.count; i++) {
        is_summed |= UINT64_C(1) << wrap_dim(summed.at[i], rank);
    }
    char kept[sizeof letters] = {0};
    for (int dim = 0, count = 0; dim < rank; dim++) {
        if (!(is_summed >> dim & 1)) {
            kept[count++] = letters[dim];
        }
    }
    bl_value equation =
        format_string("%.*s,%.*s,%.*s->%s", rank, letters, rank, letters, rank, letters, kept);
    return bl_contiguous(bl_einsum(equation, BL_TUPLE(first, with_unit_dims(c, "i2", "expand2"),
                                                      with_unit_dims(c, "i3", "expand3"))));
}

static bl_value linear_combination(batch_call *c) {
    bl_value input = arg(c, "input");
    return bl_tensordot(cast(arg(c, "coefficients"), input), input, BL_TUPLE(1), BL_TUPLE(0));
}

/* Unlike other out= forms, this one adds to what is there. */
static bl_value add_linear_combination(batch_call *c) {
    return bl_add_(arg(c, "out"), linear_combination(c));
}

/* The scales are one number each, or one for each row of `self` and each column of `mat2`. */
static bl_value scaled_mm(batch_call *c) {
    if (has_arg(c, "scale_result")) {
        return DECLINE;
    }
    bl_value sums = bl_mm(cast(arg(c, "self"), BL_FLOAT32), cast(arg(c, "mat2"), BL_FLOAT32));
    sums = bl_mul(sums, bl_mul(arg(c, "scale_a"), arg(c, "scale_b")));
    return fit(c, has_arg(c, "bias") ? bl_add(sums, arg(c, "bias")) : sums);
}

/* [groups, length]: whether each position lies outside each group. */
static bl_value outside_groups(const batch_call *c, int64_t length) {
    bl_value ends = bl_unsqueeze(arg(c, "offs"), 1);
    bl_value starts = bl_constant_pad_nd(bl_slice(ends, 0, 0, -1), BL_TUPLE(0, 0, 1, 0));
    bl_value positions = bl_arange_default(length, BL_INT64, BL_DEFAULT, bl_device_of(ends));
    return bl_logical_or(bl_lt(positions, starts), bl_ge(positions, ends));
}

/* `offs` cuts a lone matrix into one part for each of the other's matrices, or two lone matrices
 * along their inner dim. The cuts may differ between examples, so every group takes the whole
 * matrix, under a mask. */
static bl_value grouped_mm(batch_call *c) {
    bl_value a = arg(c, "self");
    bl_value b = arg(c, "mat2");
    if (!has_arg(c, "offs")) {
        return fit(c, bl_bmm(a, b));
    }
    if (bl_rank(a) == bl_rank(b)) {
        bl_value outside = outside_groups(c, bl_size(a, 1));
        return fit(c, bl_bmm(bl_masked_fill(a, bl_unsqueeze(outside, 1), 0),
                             bl_masked_fill(b, bl_unsqueeze(outside, 2), 0)));
    }
    bool by_rows = bl_rank(a) == 2;
    bl_value outside = outside_groups(c, by_rows ? bl_size(a, 0) : bl_size(b, 1));
    bl_value parts = bl_masked_fill(bl_matmul(a, b), bl_unsqueeze(outside, by_rows ? 2 : 1), 0);
    return fit(c, bl_sum(parts, BL_TUPLE(0)));
}

static const batching_entry table[] = {
    {"mm", CUSTOM(mm)},
    {"bmm", CUSTOM(mm)},
    {"mv", CUSTOM(mv)},
    {"dot", {.run = dot, .names = {"tensor"}}},
    {"vdot", {.run = dot, .names = {"other"}, .numbers = {true}}},
    {"addmm", CUSTOM(addmm)},
    {"_addmm_activation", CUSTOM(addmm_activation)},
    {"addmv", CUSTOM(addmv)},
    {"addr", CUSTOM(addr)},
    {"baddbmm", CUSTOM(baddbmm)},
    {"addbmm", CUSTOM(addbmm)},
    {"linear", CUSTOM(linear)},
    {"outer", CUSTOM(outer)},
    {"_int_mm", CUSTOM(int_mm)},
    {"_weight_int8pack_mm", CUSTOM(int8_weight_mm)},
    {"_weight_int4pack_mm_for_cpu", FOLDED_EXCEPT(2, "mat2", "qScaleAndZeros")},
    {"_dyn_quant_matmul_4bit", FOLDED_EXCEPT(2, "packed_weights")},
    {"_scaled_mm", DEFINED_AS(scaled_mm)},
    {"_grouped_mm", DEFINED_AS(grouped_mm)},
    {"_trilinear", DEFINED_AS(trilinear)},
    {"_compute_linear_combination", DEFINED_AS(linear_combination)},
    {"_compute_linear_combination.out", DEFINED_AS(add_linear_combination)},
};
BATCHING_RULES(table);
