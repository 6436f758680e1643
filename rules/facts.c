/* What is true of particular ops beyond their schemas. ops/facts.h says what each fact means, and
 * views.c has those about views. */
#include "ops/call.h"
#include "ops/registry.h"
#include "value/tensor.h"

static uint64_t statistics(const op_record *op, const bl_value *args) {
    uint64_t written = 0;
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);)
        if (walk.param == op_param_index(op, "running_mean") ||
            walk.param == op_param_index(op, "running_var"))
            written |= (uint64_t)1 << walk.param;
    return written;
}

static uint64_t statistics_in_training(const op_record *op, const bl_value *args) {
    return bl_as_int(op_argument(op, args, "training")) ? statistics(op, args) : 0;
}

static uint64_t statistics_from_input(const op_record *op, const bl_value *args) {
    return bl_as_int(op_argument(op, args, "use_input_stats")) ? statistics(op, args) : 0;
}

static bool takes_a_mask(const op_record *op, const bl_value *args) {
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);)
        if (walk.param == op_param_index(op, "indices") && dtype_size(walk.tensor) == 1)
            return true;
    return false;
}

static bool counts_classes(const op_record *op, const bl_value *args) {
    return bl_as_int(op_argument(op, args, "num_classes")) < 0;
}

static bl_value zero(const op_record *op, const bl_value *args) {
    (void)op, (void)args;
    return bl_int(0);
}

static bl_value one(const op_record *op, const bl_value *args) {
    (void)op, (void)args;
    return bl_int(1);
}

static bl_value only_scalar(const op_record *op, const bl_value *args) {
    int i = 0;
    while (op->params[i].type != SHIM_SCALAR)
        i++;
    return args[i];
}

/* clang-format off */
static const fact_entry by_op[] = {
    {"batch_norm.*",                          {.hidden_writes = statistics_in_training}},
    {"_batch_norm_impl_index.*",              {.hidden_writes = statistics_in_training}},
    {"native_batch_norm.*",                   {.hidden_writes = statistics_in_training}},
    {"cudnn_batch_norm.*",                    {.hidden_writes = statistics_in_training}},
    {"miopen_batch_norm.*",                   {.hidden_writes = statistics_in_training}},
    {"instance_norm.*",                       {.hidden_writes = statistics_from_input}},
    {"batch_norm_update_stats.*",             {.hidden_writes = statistics}},
    {"batch_norm_gather_stats.*",             {.hidden_writes = statistics}},
    {"batch_norm_gather_stats_with_counts.*", {.hidden_writes = statistics}},

    {"index.*", {.shape_varies = takes_a_mask}},
    {"one_hot", {STAYS_WHOLE, .shape_varies = counts_classes}},

    {"*empty*.*",                         {UNINITIALISED}},
    {"*_like.*",                          {IGNORES_VALUES}},
    {"new_*.*",                           {IGNORES_VALUES}},
    {"empty.memory_format",               {.filler = zero}},
    {"empty_like",                        {.filler = zero}},
    {"empty_permuted",                    {.filler = zero}},
    {"empty_strided",                     {.filler = zero}},
    {"new_empty",                         {.filler = zero}},
    {"new_empty_strided",                 {.filler = zero}},
    {"zeros",                             {.filler = zero}},
    {"zeros_like",                        {.filler = zero}},
    {"new_zeros",                         {.filler = zero}},
    {"_new_zeros_with_same_feature_meta", {.filler = zero}},
    {"zero",                              {.filler = zero}},
    {"ones",                              {.filler = one}},
    {"ones_like",                         {.filler = one}},
    {"new_ones",                          {.filler = one}},
    {"full",                              {.filler = only_scalar}},
    {"full_like",                         {.filler = only_scalar}},
    {"new_full",                          {.filler = only_scalar}},
    {"fill.Scalar",                       {.filler = only_scalar}},
    {"scalar_tensor",                     {.filler = only_scalar}},

    {"_has_same_storage_numel", {READS_METADATA}},
    {"is_same_size",            {READS_METADATA}},
    {"is_pinned",               {READS_METADATA}},
    {"_fused_sdp_choice",       {READS_METADATA}},

    {"detach",               {DETACHES}},
    {"_has_compatible_shallow_copy_type", {REBINDS}}, /* it comes before x.data = y */
    {"clone",                {COPIES}},
    {"lift_fresh",           {ADOPTS_FRESH}},
    {"*attention*.*",        {GIVES_SIZES}},
    {"convolution_backward", {SKIPS_UNWANTED}},

    {"index.*",                          {CHECKS_INDICES}},
    {"index_select.*",                   {CHECKS_INDICES}},
    {"gather.*",                         {CHECKS_INDICES}},
    {"take.*",                           {CHECKS_INDICES}},
    {"embedding.*",                      {CHECKS_INDICES}},
    {"one_hot",                          {CHECKS_INDICES}},
    {"nll_loss_forward.*",               {CHECKS_INDICES}},
    {"nll_loss2d_forward.*",             {CHECKS_INDICES}},
    {"multi_margin_loss.*",              {CHECKS_INDICES}},
    {"multilabel_margin_loss_forward.*", {CHECKS_INDICES}},

    {"copy.*",            {KEEPS_OUTLINE}},
    {"fill.*",            {KEEPS_OUTLINE}},
    {"zero.*",            {KEEPS_OUTLINE}},
    {"index_put.*",       {KEEPS_OUTLINE}},
    {"_index_put_impl.*", {KEEPS_OUTLINE}},
    {"index_add.*",       {KEEPS_OUTLINE}},
    {"index_copy.*",      {KEEPS_OUTLINE}},
    {"index_fill.*",      {KEEPS_OUTLINE}},
    {"scatter.*",         {KEEPS_OUTLINE}},
    {"scatter_add.*",     {KEEPS_OUTLINE}},
    {"masked_fill.*",     {KEEPS_OUTLINE}},

    {"sum.*",                         {TAKES_OUT_DTYPE}},
    {"nansum.*",                      {TAKES_OUT_DTYPE}},
    {"mean.*",                        {TAKES_OUT_DTYPE}},
    {"prod.*",                        {TAKES_OUT_DTYPE}},
    {"norm.*",                        {TAKES_OUT_DTYPE}},
    {"linalg_vector_norm.*",          {TAKES_OUT_DTYPE}},
    {"linalg__powsum.*",              {TAKES_OUT_DTYPE}},
    {"cumsum.*",                      {TAKES_OUT_DTYPE}},
    {"cumprod.*",                     {TAKES_OUT_DTYPE}},
    {"_compute_linear_combination.*", {ADDS_TO_OUT}},

    {"set_.*",       {REBINDS}},
    {"set_data",     {REBINDS}},
    {"resize_.*",    {REBINDS | RESIZES}},
    {"resize_as_.*", {REBINDS | RESIZES}},

    {"_print", {TOUCHES_FILES}},
};

static const parameter_entry by_parameter[] = {
    {"train",       .switches_draws = true},
    {"training",    .switches_draws = true},
    {"dropout",     .switches_draws = true},
    {"dropout_p",   .switches_draws = true},
    {"philox_seed", REPEATS_DRAWS},
    {"filename",    TOUCHES_FILES},
};
/* clang-format on */
REGISTER_RULES(OP_FACTS, by_op);
REGISTER_RULES(PARAMETER_FACTS, by_parameter);
