/* The library's functions as Python sees them: each takes its arguments, options included, in
 * order. To add one, write it here, list it in the table, and call it by name from the package. */
#include "module.h"

#include "dispatch/host.h"

#define BINDING(name) static bl_value name(bl_value args, __attribute__((unused)) void *unused)
#define ARG(index) bl_at(args, index)
#define TEXT(index) bl_as_string(ARG(index))
#define INT(index) bl_as_int(ARG(index))

BINDING(vmap) {
    return bl_vmap(ARG(0), .in_dims = ARG(1), .out_dims = ARG(2), .chunk_size = INT(3),
                   .randomness = INT(4), .fallback = INT(5),
                   .axis_name = bl_kind_of(ARG(6)) == BL_KIND_NONE ? NULL : TEXT(6),
                   .memory_budget = INT(7));
}

BINDING(grad) {
    return bl_grad(ARG(0), .argnums = ARG(1), .has_aux = INT(2));
}

BINDING(grad_and_value) {
    return bl_grad_and_value(ARG(0), .argnums = ARG(1), .has_aux = INT(2));
}

BINDING(vjp) {
    return bl_vjp(ARG(0), .argnums = ARG(1), .has_aux = INT(2));
}

BINDING(jvp) {
    return bl_jvp(ARG(0), .argnums = ARG(1), .has_aux = INT(2));
}

BINDING(hvp) {
    return bl_hvp(ARG(0), .argnums = ARG(1), .has_aux = INT(2));
}

BINDING(jacrev) {
    return bl_jacrev(ARG(0), .argnums = ARG(1), .has_aux = INT(2), .chunk_size = INT(3),
                     .memory_budget = INT(4));
}

BINDING(jacfwd) {
    return bl_jacfwd(ARG(0), .argnums = ARG(1), .has_aux = INT(2), .chunk_size = INT(3),
                     .memory_budget = INT(4), .randomness = INT(5));
}

BINDING(hessian) {
    return bl_hessian(ARG(0), .argnums = ARG(1), .chunk_size = INT(2), .memory_budget = INT(3));
}

BINDING(compile) {
    return bl_host_compile_(ARG(0), INT(1), ARG(2));
}

BINDING(plan_of) {
    return bl_plan_of(ARG(0), ARG(1));
}

BINDING(is_tracing) {
    (void)args;
    return bl_bool(bl_host_is_tracing_());
}

BINDING(is_recording) {
    (void)args;
    return bl_bool(bl_host_is_recording_());
}

BINDING(warn) {
    bl_host_warn_(TEXT(0));
    return BL_NONE;
}

BINDING(varies) {
    return bl_bool(bl_host_varies_(ARG(0)));
}

BINDING(note_unseen) {
    bl_host_note_unseen_(TEXT(0));
    return BL_NONE;
}

BINDING(stop_gradient) {
    return bl_stop_gradient(ARG(0));
}

BINDING(custom) {
    return bl_custom(ARG(0), .vjp = ARG(1), .jvp = ARG(2), .vmap = ARG(3));
}

BINDING(register_batching_rule) {
    return bl_register_batching_rule(bl_as_string(ARG(0)), ARG(1));
}

BINDING(report) {
    return bl_report(ARG(0));
}

BINDING(check) {
    return bl_check(ARG(0), ARG(1), .in_dims = ARG(2), .argnums = INT(3) ? BL_DEFAULT : ARG(4),
                    .tolerance = bl_as_float(ARG(5)));
}

BINDING(cond) {
    return bl_cond(ARG(0), ARG(1), ARG(2), ARG(3));
}

BINDING(switch_on) {
    return bl_switch(ARG(0), ARG(1), ARG(2));
}

BINDING(while_loop) {
    return bl_while_loop(ARG(0), ARG(1), ARG(2));
}

BINDING(while_loop_bounded) {
    return bl_while_loop_bounded(ARG(0), ARG(1), ARG(2), INT(3));
}

BINDING(scan) {
    return bl_scan(ARG(0), ARG(1), ARG(2), .length = ARG(3), .steps = ARG(4), .reverse = INT(5));
}

BINDING(cube_root) {
    return bl_cbrt(ARG(0));
}

BINDING(reduce_precision) {
    return bl_reduce_precision(ARG(0), INT(1), INT(2));
}

BINDING(popcount) {
    return bl_popcount(ARG(0));
}

BINDING(count_leading_zeros) {
    return bl_count_leading_zeros(ARG(0));
}

BINDING(export_onnx) {
    return bl_export_onnx(bl_as_string(ARG(0)), ARG(1), ARG(2), .opset = INT(3),
                          .input_names = ARG(4), .output_names = ARG(5));
}

/* From the tuple `args`, which is an Options of _replayed.py. */
static bl_clip_options clip_options(bl_value args) {
    return (bl_clip_options){sizeof(bl_clip_options),
                             .in_dims = ARG(0),
                             .chunk_size = INT(1),
                             .randomness = INT(2),
                             .axis_name = bl_kind_of(ARG(3)) == BL_KIND_NONE ? NULL : TEXT(3),
                             .float32_sum = INT(4),
                             .record_each_call = INT(5),
                             .has_aux = INT(6),
                             .by_group = INT(7),
                             .two_batches = INT(8)};
}

#define OPTIONS ((const bl_clip_options[]){clip_options(ARG(1))})

BINDING(clipped_grad) {
    return bl_clipped_grad_tree_with(ARG(0), ARG(2), OPTIONS);
}

BINDING(grad_norms) {
    return bl_grad_norms_with(ARG(0), OPTIONS);
}

BINDING(grad_gram) {
    return bl_grad_gram_with(ARG(0), OPTIONS);
}

BINDING(grad_dots) {
    return bl_grad_dots_with(ARG(0), OPTIONS);
}

BINDING(grad_projections) {
    return bl_grad_projections_with(ARG(0), INT(2), INT(3), OPTIONS);
}

BINDING(grad_squares) {
    return bl_grad_squares_with(ARG(0), OPTIONS);
}

BINDING(axis_size) {
    return bl_axis_size(TEXT(0));
}

BINDING(axis_index) {
    return bl_axis_index(TEXT(0));
}

BINDING(axis_sum) {
    return bl_axis_sum(ARG(0), TEXT(1));
}

BINDING(axis_mean) {
    return bl_axis_mean(ARG(0), TEXT(1));
}

BINDING(axis_max) {
    return bl_axis_max(ARG(0), TEXT(1));
}

BINDING(all_gather) {
    return bl_all_gather(ARG(0), TEXT(1));
}

BINDING(all_to_all) {
    return bl_all_to_all(ARG(0), TEXT(1));
}

BINDING(reduce_scatter) {
    return bl_reduce_scatter(ARG(0), TEXT(1));
}

BINDING(axis_permute) {
    return bl_axis_permute(ARG(0), TEXT(1), ARG(2));
}

BINDING(axis_broadcast) {
    return bl_axis_broadcast(ARG(0), TEXT(1), INT(2));
}

BINDING(check_autograd) {
    return bl_host_check_autograd_(TEXT(0), ARG(1), ARG(2));
}

BINDING(autograd_inputs) {
    return bl_host_autograd_inputs_(ARG(0));
}

BINDING(checkpoint_begin) {
    (void)args;
    return bl_host_checkpoint_begin_();
}

BINDING(checkpoint_pack) {
    return bl_host_checkpoint_pack_(ARG(0), ARG(1));
}

BINDING(checkpoint_end) {
    return bl_host_checkpoint_end_(ARG(0));
}

BINDING(checkpoint_unpack) {
    return bl_host_checkpoint_unpack_(ARG(0));
}

BINDING(repr) {
    return bl_repr(ARG(0));
}

BINDING(set_fallback) {
    return bl_int(bl_set_fallback(INT(0)));
}

BINDING(set_use_blas) {
    return bl_bool(bl_set_use_blas(INT(0)));
}

BINDING(set_pool_limit) {
    return bl_int((int64_t)bl_set_pool_limit((size_t)INT(0)));
}

BINDING(empty_pool) {
    (void)args;
    return bl_int((int64_t)bl_empty_pool());
}

const binding bindings[] = {
    {"vmap", vmap},
    {"grad", grad},
    {"grad_and_value", grad_and_value},
    {"vjp", vjp},
    {"jvp", jvp},
    {"hvp", hvp},
    {"jacrev", jacrev},
    {"jacfwd", jacfwd},
    {"hessian", hessian},
    {"compile", compile},
    {"plan_of", plan_of},
    {"is_recording", is_recording},
    {"is_tracing", is_tracing},
    {"warn", warn},
    {"varies", varies},
    {"note_unseen", note_unseen},
    {"stop_gradient", stop_gradient},
    {"custom", custom},
    {"register_batching_rule", register_batching_rule},
    {"report", report},
    {"check", check},
    {"cond", cond},
    {"switch", switch_on},
    {"while_loop", while_loop},
    {"while_loop_bounded", while_loop_bounded},
    {"scan", scan},
    {"cbrt", cube_root},
    {"reduce_precision", reduce_precision},
    {"popcount", popcount},
    {"count_leading_zeros", count_leading_zeros},
    {"export_onnx", export_onnx},
    {"clipped_grad", clipped_grad},
    {"grad_norms", grad_norms},
    {"grad_gram", grad_gram},
    {"grad_dots", grad_dots},
    {"grad_projections", grad_projections},
    {"grad_squares", grad_squares},
    {"axis_size", axis_size},
    {"axis_index", axis_index},
    {"axis_sum", axis_sum},
    {"axis_mean", axis_mean},
    {"axis_max", axis_max},
    {"all_gather", all_gather},
    {"all_to_all", all_to_all},
    {"reduce_scatter", reduce_scatter},
    {"axis_permute", axis_permute},
    {"axis_broadcast", axis_broadcast},
    {"check_autograd", check_autograd},
    {"autograd_inputs", autograd_inputs},
    {"checkpoint_begin", checkpoint_begin},
    {"checkpoint_pack", checkpoint_pack},
    {"checkpoint_end", checkpoint_end},
    {"checkpoint_unpack", checkpoint_unpack},
    {"repr", repr},
    {"set_fallback", set_fallback},
    {"set_use_blas", set_use_blas},
    {"set_pool_limit", set_pool_limit},
    {"empty_pool", empty_pool},
    {NULL},
};
