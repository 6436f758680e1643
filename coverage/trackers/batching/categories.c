#include "coverage/trackers/batching/categories.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

/* clang-format off */
const char *const categories[] = {
    "backend", "backward", "batch_norm", "conv", "core alias", "core complex",
    "core composite matmul", "core composite pointwise", "core reduction", "core factory",
    "core fbgemm", "core fft", "core linalg", "core misc", "core named", "core primitive pointwise",
    "core quantize", "core rnn", "core scatter/gather", "core sparse", "core unknown",
    "core view/reshape", "non_tensor", "pool", "private", "inplace", "out", NULL,
};
/* clang-format on */

/* The `core` categories, model-labelled: patterns for the name before the dot, where the first that
 * fits wins. Where functorch's sheet labels an op, that label stands, even an odd one. */
static const struct {
    const char *category, *stems;
} labels[] = {
    {"core unknown", "resolve_neg"},
    {"core alias",
     "absolute arc* clip concat concatenate det divide fix ger greater* less* inverse moveaxis "
     "multiply negative not_equal subtract true_divide row_stack swapaxes swapdims trapz orgqr "
     "matrix_exp matrix_power slogdet linalg_matmul linalg_diagonal special_digamma special_psi "
     "special_erf special_erfc special_erfinv special_exp2 special_expit special_expm1 "
     "special_gammainc* special_gammaln special_i0 special_log1p special_log_softmax special_logit "
     "special_logsumexp special_multigammaln special_polygamma special_round special_sinc "
     "special_softmax special_xlogy"},
    {"core complex", "complex polar real imag conj conj_physical resolve_conj view_as_real* "
                     "view_as_complex* chalf"},
    {"core fbgemm", "fbgemm_*"},
    {"core fft", "fft_* stft istft"},
    {"core rnn", "rnn_* gru* lstm* quantized_*_cell pad_sequence"},
    {"core quantize", "*quantize* q_* int_repr choose_qparams_optimized"},
    {"core sparse", "*sparse* to_dense coalesce indices* values* c*_indices* "
                    "row_indices* hspmm smm sspaddmm *to_padded_tensor"},
    {"core composite matmul",
     "addbmm addmm addmv addr baddbmm bilinear bmm chain_matmul dot einsum inner kron linear "
     "matmul mm mv outer tensordot vdot scaled_dot_product_attention"},
    {"core linalg", "linalg_* cholesky* lu_* geqrf ormqr logdet pinverse qr svd triangular_solve "
                    "cross vander"},
    {"core factory", "arange range *_window empty* eye from_file full* linspace logspace new_* "
                     "ones* zeros* rand* scalar_tensor tri[lu]_indices"},
    {"core scatter/gather",
     "gather scatter* *_scatter index index_* take* put masked_select embedding* one_hot "
     "searchsorted bucketize grid_sampler* repeat_interleave nonzero* argwhere slice_inverse"},
    {"core reduction",
     "alpha_dropout feature_alpha_dropout all any amax amin aminmax argmax argmin max min *mean "
     "*median mode kthvalue sum nansum prod std var cum* logcumsumexp logsumexp *softmax *norm "
     "norm_except_dim *dist *distance *_loss* binary_cross* kl_div cosine_similarity count_nonzero "
     "*quantile "
     "trace trapezoid cov corrcoef hist* bincount segment_reduce hash_tensor sum_to_size"},
    {"core view/reshape",
     "alias* adjoint as_strided* atleast_* block_diag broadcast_* cat *chunk *stack *split* "
     "contiguous detach* diag* expand* *flatten* flip* mH mT matrix_H numpy_T meshgrid movedim "
     "narrow* permute* *shuffle ravel repeat reshape* roll rot90 select* slice* *squeeze* t t_copy "
     "tile transpose* unbind* unfold* view* im2col col2im pad *_pad_nd *_pad[123]d tril triu"},
    {"core composite pointwise",
     "angle dropout feature_dropout addcdiv addcmul *elu relu6 glu* hard* mish silu soft* "
     "threshold log_sigmoid* logit logaddexp* lerp clamp* deg2rad rad2deg float_power ldexp frexp "
     "frac heaviside hypot isclose isfinite isreal masked_fill mvlgamma nan_to_num positive rsub "
     "sinc square where xlogy special_entr special_ndtr special_xlog1py"},
    {"core primitive pointwise",
     "abs add sub mul div pow neg reciprocal remainder fmod floor* ceil round trunc sgn sign* "
     "sigmoid sqrt rsqrt exp* log* sin* cos* tan* asin* acos* atan* erf* *gamma igammac i0 eq ne "
     "[gl][et] bitwise_* maximum minimum fmax fmin gcd lcm copysign nextafter isnan is*inf "
     "special_*"},
    {"core misc",
     "data clone copy fill to type_as lift* pin_memory *sort topk unique* isin diff gradient "
     "cartesian_prod combinations upsample_* affine_grid_generator bernoulli binomial multinomial "
     "normal* poisson"},
};

/* Whether `stem` fits one of the patterns, which spaces separate. */
static bool fits(const char *stem, const char *patterns) {
    while (*patterns) {
        char pattern[64];
        int length = (int)strcspn(patterns, " ");
        snprintf(pattern, sizeof pattern, "%.*s", length, patterns);
        if (fnmatch(pattern, stem, 0) == 0)
            return true;
        patterns += length + (patterns[length] == ' ');
    }
    return false;
}

bool is_declared(const op_record *op) {
    return op->builtin && !(op->traits & SHIM_GENERATED) &&
           !fits(op->stem, "quantized_lstm quantized_gru get_gradients shallow_copy_data_");
}

static bool returns_tensor(const op_record *op) {
    for (int i = 0; i < op->result_count; i++) {
        if (op->results[i].type == SHIM_TENSOR)
            return true;
    }
    return false;
}

const char *category_of(const op_record *op) {
    const char *stem = op->stem;
    if (fits(stem, "*_"))
        return "inplace";
    if (op->written_params)
        return "out";
    static const char *const contained[] = {"conv", "pool", "backward"};
    for (size_t i = 0; i < COUNT_OF(contained); i++) {
        if (strstr(stem, contained[i]))
            return contained[i];
    }
    if (fits(stem, "_[!_]*"))
        return "private";
    if (strstr(stem, "batch_norm"))
        return "batch_norm";
    if (!returns_tensor(op))
        return "non_tensor";
    if (fits(stem, "align_* rename refine_names") || fits(op->name, "*.*[Nn]ame*"))
        return "core named";
    if (fits(stem, "*cudnn* *mkldnn* *miopen* *native* *thnn* *slow*"))
        return "backend";
    for (size_t i = 0; i < COUNT_OF(labels); i++) {
        if (fits(stem, labels[i].stems))
            return labels[i].category;
    }
    return "core unknown";
}
