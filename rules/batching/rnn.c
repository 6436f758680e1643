/* Recurrent layers. With shared weights, the batch joins the layer's own N. With mapped ones,
 * libtorch's composite runs step by step on the whole batch. */
#include "kinds.h"
#include "recurrence.h"

/* [B, m, N, ...] -> [m, N*B, ...] for dim 1. Examples alternate, so that sequences sorted by
 * length stay sorted. */
static bl_value interleave(bl_value x, int64_t dim) {
    return bl_flatten(bl_movedim(x, 0, dim + 1), dim, dim + 1);
}

static bl_value separate(const batch_call *c, bl_value x, int64_t dim) {
    return bl_contiguous(bl_movedim(bl_unflatten(x, dim, BL_TUPLE(-1, c->size)), dim + 1, 0));
}

static bl_value layers(batch_call *c) {
    bool packed = takes(c, "data");
    const char *input = packed ? "data" : "input";
    bool same_dropout =
        arg_int(c, "train") && arg_float(c, "dropout") != 0 && c->randomness == BL_RANDOMNESS_SAME;
    if (is_mapped(c, "params") || (packed && is_mapped(c, "batch_sizes")) || same_dropout ||
        c->size == 0 || example_rank(c, input) != (packed ? 2 : 3) ||
        bl_numel(example(c, input)) == 0) {
        return DECLINE;
    }
    int64_t dim = packed || arg_int(c, "batch_first") ? 0 : 1;
    set_arg(c, input, interleave(batched(c, input), dim));
    bl_value state = batched(c, "hx");
    if (is_tuple(state)) {
        set_arg(c, "hx", BL_TUPLE(interleave(bl_at(state, 0), 1), interleave(bl_at(state, 1), 1)));
    } else {
        set_arg(c, "hx", interleave(state, 1));
    }
    if (packed) {
        set_arg(c, "batch_sizes", bl_mul(arg(c, "batch_sizes"), c->size));
    }
    bl_value results = forward(c);
    TRY(results);
    bl_value items[3];
    for (size_t i = 0; i < item_count(results); i++) {
        items[i] = separate(c, items_of(results)[i], i == 0 ? dim : 1);
    }
    return with_items(results, items);
}

/* Packing leaves trailing dims alone, so the batch goes there. The entry names the sequences, and
 * gives the rank before their trailing dims in the argument and in the result. */
static bl_value repack(batch_call *c) {
    const char *sequences = c->rule->names[0];
    if (c->mapped != UINT64_C(1) << op_param_index(c->op, sequences)) {
        return fail("the sequences' lengths must be the same in all examples: share them, or pad "
                    "the sequences and mask the outputs");
    }
    set_arg(c, sequences, bl_movedim(arg(c, sequences), 0, c->rule->numbers[0]));
    bl_value results = forward(c);
    share_result(c, 1);
    return BL_TUPLE(bl_movedim(bl_at(results, 0), c->rule->numbers[1], 0), bl_at(results, 1));
}

/* oneDNN's LSTM layer, on [T, N, I] whatever `batch_first` says. Its backward kernel sums the
 * weights' gradients over N and reads an opaque workspace, so both are written out here. */

/* [T, N, H] or [T, N, I] in the order in which the layer visits the steps, and back. */
static bl_value in_step_order(const batch_call *c, bl_value sequence) {
    return arg_int(c, "reverse") ? bl_flip(sequence, BL_TUPLE(0)) : sequence;
}

/* The input's share of the gates at all steps. */
static bl_value input_gates(const batch_call *c, bl_value input, const char *weight,
                            const char *bias, const char *hidden_bias) {
    bool biased = arg_int(c, "has_biases");
    return bl_linear(input, arg(c, weight),
                     biased ? bl_add(arg(c, bias), arg(c, hidden_bias)) : BL_NONE);
}

static bl_value lstm_layer(batch_call *c) {
    bl_value input = in_step_order(c, arg(c, "input"));
    bl_value steps = bl_unbind(input_gates(c, input, "weight0", "weight2", "weight3"));
    TRY(steps);
    bl_value *outputs = scratch(item_count(steps), sizeof *outputs);
    if (!outputs) {
        return OUT_OF_MEMORY;
    }
    bl_value recurrent = bl_t(arg(c, "weight1"));
    bl_value hidden = arg(c, "hx_");
    bl_value memory = arg(c, "cx_");
    for (size_t t = 0; t < item_count(steps); t++) {
        lstm_gates gate = activate_lstm(bl_addmm(items_of(steps)[t], hidden, recurrent));
        memory = bl_addcmul(bl_mul(gate.forget, memory), gate.in, gate.cell);
        outputs[t] = hidden = bl_mul(gate.out, bl_tanh(memory));
    }
    bl_value output = in_step_order(c, bl_stack(bl_tuple(item_count(steps), outputs)));
    bl_value workspace = expected_shape(c, 3); /* there is one when autograd is on */
    if (!is_none(workspace)) {
        workspace = bl_expand(bl_zeros(BL_EMPTY, expected_dtype(c, 3)), workspace);
    }
    return BL_TUPLE(output, hidden, memory, workspace);
}

/* The memory before the first step and after each: [T + 1, N, H]. */
static bl_value memories(lstm_gates gate, bl_value first) {
    bl_value kept = bl_unbind(gate.forget);
    bl_value added = bl_unbind(bl_mul(gate.in, gate.cell));
    size_t count = item_count(kept);
    bl_value *items = scratch(count + 1, sizeof *items);
    if (!items) {
        return OUT_OF_MEMORY;
    }
    items[0] = first;
    for (size_t t = 0; t < count; t++) {
        items[t + 1] = bl_addcmul(bl_at(added, t), bl_at(kept, t), items[t]);
    }
    return bl_stack(bl_tuple(count + 1, items));
}

static bl_value gradient_or_zero(const batch_call *c, const char *name, const char *like) {
    return has_arg(c, name) ? arg(c, name) : bl_zeros_like(arg(c, like));
}

/* Back through the steps. Gives the gradients of (gates [T, N, 4H], first hidden, first memory). */
static bl_value through_time(const batch_call *c, lstm_gates gate) {
    bl_value memory = memories(gate, arg(c, "cx_tmp"));
    bl_value squashed = bl_tanh(bl_slice(memory, 0, 1));
    /* Each gate's slope: of the memory for the first three, of the hidden state for the last. */
    bl_value slopes = bl_unbind(bl_cat(
        BL_TUPLE(bl_sigmoid_backward(gate.cell, gate.in),
                 bl_sigmoid_backward(bl_slice(memory, 0, 0, -1), gate.forget),
                 bl_tanh_backward(gate.in, gate.cell), bl_sigmoid_backward(squashed, gate.out)),
        -1));
    bl_value hidden_slopes = bl_unbind(bl_tanh_backward(gate.out, squashed));
    bl_value kept = bl_unbind(gate.forget);
    bl_value d_output = bl_unbind(in_step_order(c, gradient_or_zero(c, "grad_output", "output")));
    TRY(slopes);
    bl_value *d_gates = scratch(item_count(slopes), sizeof *d_gates);
    if (!d_gates) {
        return OUT_OF_MEMORY;
    }
    bl_value d_hidden = gradient_or_zero(c, "grad_hy", "hx_");
    bl_value d_memory = gradient_or_zero(c, "grad_cy", "cx_tmp");
    for (size_t t = item_count(slopes); t-- > 0;) {
        d_hidden = bl_add(d_hidden, bl_at(d_output, t));
        d_memory = bl_addcmul(d_memory, d_hidden, bl_at(hidden_slopes, t));
        d_gates[t] =
            bl_mul(bl_cat(BL_TUPLE(d_memory, d_memory, d_memory, d_hidden), -1), bl_at(slopes, t));
        d_hidden = bl_mm(d_gates[t], arg(c, "weight2"));
        d_memory = bl_mul(d_memory, bl_at(kept, t));
    }
    return BL_TUPLE(bl_stack(bl_tuple(item_count(slopes), d_gates)), d_hidden, d_memory);
}

/* The outputs give all steps' gates at once, and each weight's gradient is one product. */
static bl_value lstm_layer_backward(batch_call *c) {
    bl_value input = in_step_order(c, arg(c, "input"));
    bl_value earlier = bl_slice(in_step_order(c, arg(c, "output")), 0, 0, -1);
    bl_value hidden = bl_cat(BL_TUPLE(bl_unsqueeze(arg(c, "hx_"), 0), earlier));
    bl_value gates = bl_add(input_gates(c, input, "weight1", "weight3", "weight4"),
                            bl_linear(hidden, arg(c, "weight2")));
    bl_value gradients = through_time(c, activate_lstm(gates));
    bl_value d_gates = bl_at(gradients, 0);
    bl_value by_gate = bl_t(bl_flatten(d_gates, 0, 1));
    bl_value d_bias = bl_sum(by_gate, BL_TUPLE(1));
    return BL_TUPLE(in_step_order(c, bl_matmul(d_gates, arg(c, "weight1"))),
                    bl_mm(by_gate, bl_flatten(input, 0, 1)),
                    bl_mm(by_gate, bl_flatten(hidden, 0, 1)), d_bias, bl_clone(d_bias),
                    bl_at(gradients, 1), bl_at(gradients, 2));
}

/* clang-format off */
#define CELL FOLDED_EXCEPT(2, "w_ih", "w_hh", "b_ih", "b_hh")
#define REPACK(sequences, from, to) {.run = repack, .names = {sequences}, .numbers = {from, to}}
/* clang-format on */

static const batching_entry table[] = {
    {"rnn_tanh.input", CUSTOM(layers)},
    {"rnn_tanh.data", CUSTOM(layers)},
    {"rnn_relu.input", CUSTOM(layers)},
    {"rnn_relu.data", CUSTOM(layers)},
    {"gru.input", CUSTOM(layers)},
    {"gru.data", CUSTOM(layers)},
    {"lstm.input", CUSTOM(layers)},
    {"lstm.data", CUSTOM(layers)},
    {"rnn_tanh_cell", CELL},
    {"rnn_relu_cell", CELL},
    {"gru_cell", CELL},
    {"lstm_cell", CELL},
    {"_pack_padded_sequence", REPACK("input", 2, 1)},
    {"_pad_packed_sequence", REPACK("data", 1, 2)},
    {"mkldnn_rnn_layer", DEFINED_AS(lstm_layer)},
    {"mkldnn_rnn_layer_backward", DEFINED_AS(lstm_layer_backward)},
};
BATCHING_RULES(table);
