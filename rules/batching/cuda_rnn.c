/* CUDA's fused cells and cuDNN's layers, by their definitions. Their kernels add up the gradients
 * of biases and weights over the batch. */
#include "kinds.h"
#include "recurrence.h"

/* Cells ---------------------------------------------------------------------------------------- */

static bl_value biased(const batch_call *c, const char *gates, const char *bias) {
    return has_arg(c, bias) ? bl_add(arg(c, gates), arg(c, bias)) : arg(c, gates);
}

static bl_value bias_gradient(const batch_call *c, bl_value d_gates) {
    return arg_int(c, "has_bias") ? bl_sum(d_gates, BL_TUPLE(0)) : BL_NONE;
}

/* The workspace has the four gates side by side. */
static bl_value lstm_cell(batch_call *c) {
    lstm_gates gate = activate_lstm(
        bl_add(biased(c, "input_gates", "input_bias"), biased(c, "hidden_gates", "hidden_bias")));
    bl_value memory = bl_addcmul(bl_mul(gate.forget, arg(c, "cx")), gate.in, gate.cell);
    return BL_TUPLE(bl_mul(gate.out, bl_tanh(memory)), memory,
                    bl_cat(BL_TUPLE(gate.in, gate.forget, gate.cell, gate.out), 1));
}

static bl_value lstm_cell_backward(batch_call *c) {
    if (!has_arg(c, "grad_hy") && !has_arg(c, "grad_cy"))
        return BL_TUPLE(BL_NONE, BL_NONE, BL_NONE);
    bl_value parts = bl_chunk(arg(c, "workspace"), 4, 1), squashed = bl_tanh(arg(c, "cy"));
    lstm_gates gate = {bl_at(parts, 0), bl_at(parts, 1), bl_at(parts, 2), bl_at(parts, 3)};
    bl_value d_hidden = has_arg(c, "grad_hy") ? arg(c, "grad_hy") : bl_zeros_like(squashed);
    bl_value d_memory = bl_tanh_backward(bl_mul(d_hidden, gate.out), squashed);
    d_memory = has_arg(c, "grad_cy") ? bl_add(d_memory, arg(c, "grad_cy")) : d_memory;
    bl_value d_gates =
        bl_cat(BL_TUPLE(bl_sigmoid_backward(bl_mul(d_memory, gate.cell), gate.in),
                        bl_sigmoid_backward(bl_mul(d_memory, arg(c, "cx")), gate.forget),
                        bl_tanh_backward(bl_mul(d_memory, gate.in), gate.cell),
                        bl_sigmoid_backward(bl_mul(d_hidden, squashed), gate.out)),
               1);
    return BL_TUPLE(d_gates, bl_mul(d_memory, gate.forget), bias_gradient(c, d_gates));
}

/* The workspace has the reset and update gates, the candidate, the last hidden state, and that
 * state's share of the candidate. */
static bl_value gru_cell(batch_call *c) {
    bl_value found = step_gru(biased(c, "input_gates", "input_bias"),
                              biased(c, "hidden_gates", "hidden_bias"), arg(c, "hx"));
    bl_value saved =
        BL_TUPLE(bl_at(found, 1), bl_at(found, 2), bl_at(found, 3), arg(c, "hx"), bl_at(found, 4));
    return BL_TUPLE(bl_at(found, 0), bl_cat(saved, 1));
}

static bl_value gru_cell_backward(batch_call *c) {
    bl_value parts = bl_chunk(arg(c, "workspace"), 5, 1), grad = arg(c, "grad_hy");
    bl_value reset = bl_at(parts, 0), update = bl_at(parts, 1), candidate = bl_at(parts, 2);
    bl_value d_hidden = bl_mul(grad, update);
    bl_value d_candidate = bl_tanh_backward(bl_sub(grad, d_hidden), candidate);
    bl_value d_reset = bl_sigmoid_backward(bl_mul(d_candidate, bl_at(parts, 4)), reset);
    bl_value d_update =
        bl_sigmoid_backward(bl_mul(grad, bl_sub(bl_at(parts, 3), candidate)), update);
    bl_value by_input = bl_cat(BL_TUPLE(d_reset, d_update, d_candidate), 1);
    bl_value by_hidden = bl_cat(BL_TUPLE(d_reset, d_update, bl_mul(d_candidate, reset)), 1);
    return BL_TUPLE(by_input, by_hidden, d_hidden, bias_gradient(c, by_input),
                    bias_gradient(c, by_hidden));
}

/* Layers --------------------------------------------------------------------------------------- */

static recurrence cudnn_recurrence(const batch_call *c) {
    bl_value sizes = arg(c, "batch_sizes");
    return (recurrence){.kind = (cell_kind)arg_int(c, "mode"),
                        .input = arg(c, "input"),
                        .step_sizes = item_count(sizes) ? sizes : BL_NONE,
                        .hidden = arg(c, "hx"),
                        .memory = arg(c, "cx"),
                        .weights = arg(c, "weight"),
                        .layers = arg_int(c, "num_layers"),
                        .bidirectional = arg_int(c, "bidirectional"),
                        .batch_first = arg_int(c, "batch_first"),
                        .dropout = arg_int(c, "train") ? arg_float(c, "dropout") : 0};
}

/* The last two results are for cuDNN's backward kernel, which the rule for that does not run. */
static bl_value cudnn_layers(batch_call *c) {
    recurrence layers = cudnn_recurrence(c);
    bl_value found = run_recurrence(&layers);
    bl_value memory =
        layers.kind == CELL_LSTM ? bl_at(found, 2) : unused_result(c, 2, bl_dtype_of(layers.input));
    return BL_TUPLE(bl_at(found, 0), bl_at(found, 1), memory, unused_result(c, 3, BL_UINT8),
                    unused_result(c, 4, bl_dtype_of(layers.input)));
}

/* The layers as a function of (input, (hidden, memory if any), weights). */
static bl_value of_tensors(bl_value args, void *settings) {
    recurrence layers = *(const recurrence *)settings;
    bl_value tensors = bl_at(args, 0), state = bl_at(tensors, 1);
    layers.input = bl_at(tensors, 0);
    layers.hidden = bl_at(state, 0);
    layers.memory = bl_at(state, item_count(state) - 1);
    layers.weights = bl_at(tensors, 2);
    bl_value found = run_recurrence(&layers);
    return layers.kind == CELL_LSTM ? found : BL_TUPLE(bl_at(found, 0), bl_at(found, 1));
}

static bl_value cudnn_layers_backward(batch_call *c) {
    static const char *const names[] = {"grad_output", "grad_hy", "grad_cy"};
    recurrence layers = cudnn_recurrence(c);
    if (layers.dropout != 0)
        return fail("cuDNN has not kept its dropout masks in a form that can be read. Run the "
                    "layers inside the transform too, not only their backward pass");
    bool has_memory = layers.kind == CELL_LSTM;
    bl_value state = has_memory ? BL_TUPLE(layers.hidden, layers.memory) : BL_TUPLE(layers.hidden);
    bl_value both =
        BL_CALL(bl_vjp(bl_fn(of_tensors, &layers)), BL_TUPLE(layers.input, state, layers.weights));
    bl_value cotangents[COUNT_OF(names)];
    for (size_t i = 0; i < 2u + has_memory; i++)
        cotangents[i] =
            has_arg(c, names[i]) ? arg(c, names[i]) : bl_zeros_like(bl_at(bl_at(both, 0), i));
    bl_value found = BL_CALL(bl_at(both, 1), bl_tuple(2u + has_memory, cotangents));
    bool by_weights = bl_as_int(bl_at(arg(c, "output_mask"), 3));
    return fit(c, BL_TUPLE(bl_at(found, 0), bl_at(bl_at(found, 1), 0),
                           has_memory ? bl_at(bl_at(found, 1), 1) : BL_NONE,
                           by_weights ? bl_at(found, 2) : BL_EMPTY));
}

static const batching_entry table[] = {
    {"_thnn_fused_lstm_cell", DEFINED_AS(lstm_cell)},
    {"_thnn_fused_lstm_cell_backward_impl", DEFINED_AS(lstm_cell_backward)},
    {"_thnn_fused_gru_cell", DEFINED_AS(gru_cell)},
    {"_thnn_fused_gru_cell_backward", DEFINED_AS(gru_cell_backward)},
    {"_cudnn_rnn", DEFINED_AS(cudnn_layers)},
    {"_cudnn_rnn_backward", DEFINED_AS(cudnn_layers_backward)},
};
BATCHING_RULES(table);
