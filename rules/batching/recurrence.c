#include "recurrence.h"

#include <batchlift/ops.h>
#include <string.h>

lstm_gates activate_lstm(bl_value gates) {
    bl_value parts = bl_chunk(gates, 4, -1);
    return (lstm_gates){bl_sigmoid(bl_at(parts, 0)), bl_sigmoid(bl_at(parts, 1)),
                        bl_tanh(bl_at(parts, 2)), bl_sigmoid(bl_at(parts, 3))};
}

bl_value step_gru(bl_value input_gates, bl_value hidden_gates, bl_value hidden) {
    bl_value x = bl_chunk(input_gates, 3, -1), h = bl_chunk(hidden_gates, 3, -1);
    bl_value reset = bl_sigmoid(bl_add(bl_at(x, 0), bl_at(h, 0)));
    bl_value update = bl_sigmoid(bl_add(bl_at(x, 1), bl_at(h, 1)));
    bl_value candidate = bl_tanh(bl_addcmul(bl_at(x, 2), reset, bl_at(h, 2)));
    return BL_TUPLE(bl_addcmul(candidate, update, bl_sub(hidden, candidate)), reset, update,
                    candidate, bl_at(h, 2));
}

/* One layer in one direction. */
typedef struct pass {
    cell_kind kind;
    bl_value hidden_weight, hidden_bias, projection;
} pass;

/* A state is (hidden, memory). */
static bl_value step(const pass *p, bl_value input_gates, bl_value state) {
    bl_value hidden = bl_at(state, 0);
    bl_value hidden_gates = bl_linear(hidden, p->hidden_weight, p->hidden_bias);
    if (p->kind == CELL_GRU)
        return BL_TUPLE(bl_at(step_gru(input_gates, hidden_gates, hidden), 0), BL_NONE);
    bl_value gates = bl_add(input_gates, hidden_gates);
    if (p->kind != CELL_LSTM)
        return BL_TUPLE(p->kind == CELL_TANH ? bl_tanh(gates) : bl_relu(gates), BL_NONE);
    lstm_gates gate = activate_lstm(gates);
    bl_value memory = bl_addcmul(bl_mul(gate.forget, bl_at(state, 1)), gate.in, gate.cell);
    hidden = bl_mul(gate.out, bl_tanh(memory));
    return BL_TUPLE(is_none(p->projection) ? hidden : bl_linear(hidden, p->projection), memory);
}

static bl_value rows_of(bl_value x, int64_t begin, int64_t end) {
    return is_none(x) ? x : bl_slice(x, 0, begin, end);
}

/* Packed sequences are sorted by length, so those that a step has are the first. The others keep
 * their state. Gives the next state, and sets `*output`. */
static bl_value step_some(const pass *p, bl_value input_gates, bl_value state, bl_value *output) {
    TRY(state);
    int64_t rows = bl_size(input_gates, 0), all = bl_size(bl_at(state, 0), 0);
    bl_value parts[] = {bl_at(state, 0), bl_at(state, 1)};
    bl_value next = step(
        p, input_gates,
        rows == all ? state : BL_TUPLE(rows_of(parts[0], 0, rows), rows_of(parts[1], 0, rows)));
    *output = bl_at(next, 0);
    if (rows == all)
        return next;
    for (size_t i = 0; i < COUNT_OF(parts) && !is_none(parts[i]); i++)
        parts[i] = bl_cat(BL_TUPLE(bl_at(next, i), rows_of(parts[i], rows, all)));
    return bl_tuple(COUNT_OF(parts), parts);
}

/* The `index`th pass over the time-major `input`. Gives (output, the last state). */
static bl_value run_pass(const recurrence *r, bl_value input, int64_t index) {
    size_t stride = item_count(r->weights) / (size_t)(r->layers * (1 + r->bidirectional));
    const bl_value *weights = items_of(r->weights) + (size_t)index * stride;
    bool biased = stride >= 4, packed = !is_none(r->step_sizes);
    pass p = {r->kind, weights[1], biased ? weights[3] : BL_NONE,
              stride % 2 ? weights[stride - 1] : BL_NONE};
    bl_value gates = bl_linear(input, weights[0], biased ? weights[2] : BL_NONE);
    bl_value steps = packed ? bl_split_with_sizes(gates, r->step_sizes) : bl_unbind(gates);
    TRY(steps);
    size_t count = item_count(steps);
    bl_value *outputs = scratch(count + 1, sizeof *outputs);
    if (!outputs)
        return OUT_OF_MEMORY;
    bl_value state = BL_TUPLE(bl_select(r->hidden, 0, index),
                              r->kind == CELL_LSTM ? bl_select(r->memory, 0, index) : BL_NONE);
    for (size_t i = 0; i < count; i++) {
        size_t t = r->bidirectional && index % 2 ? count - 1 - i : i;
        TRY(state = step_some(&p, items_of(steps)[t], state, &outputs[t]));
    }
    bl_value all = bl_tuple(count, outputs);
    return BL_TUPLE(packed ? bl_cat(all) : bl_stack(all), state);
}

bl_value run_recurrence(const recurrence *r) {
    TRY(r->step_sizes);
    int64_t directions = 1 + r->bidirectional;
    size_t passes = (size_t)(r->layers * directions);
    if (r->layers < 1 || item_count(r->weights) < 2 * passes)
        return fail("the layers have too few weights");
    bl_value *hiddens = scratch(2 * passes, sizeof *hiddens);
    if (!hiddens)
        return OUT_OF_MEMORY;
    bl_value *memories = hiddens + passes;
    bool transposed = r->batch_first && is_none(r->step_sizes);
    bl_value x = transposed ? bl_transpose(r->input, 0, 1) : r->input;
    for (int64_t layer = 0; layer < r->layers; layer++) {
        x = layer > 0 && r->dropout != 0 ? bl_dropout(x, r->dropout, bl_bool(true)) : x;
        bl_value outputs[2];
        for (int64_t way = 0, index = layer * directions; way < directions; way++, index++) {
            bl_value found = run_pass(r, x, index);
            outputs[way] = bl_at(found, 0);
            hiddens[index] = bl_at(bl_at(found, 1), 0);
            memories[index] = bl_at(bl_at(found, 1), 1);
        }
        TRY(x = r->bidirectional ? bl_cat(bl_tuple(2, outputs), -1) : outputs[0]);
    }
    return BL_TUPLE(transposed ? bl_transpose(x, 0, 1) : x, bl_stack(bl_tuple(passes, hiddens)),
                    r->kind == CELL_LSTM ? bl_stack(bl_tuple(passes, memories)) : BL_NONE);
}

/* One by one, so that a recording can guard each. */
static bl_value read_sizes(bl_value sizes) {
    size_t count = (size_t)bl_numel(sizes);
    bl_value *items = scratch(count + 1, sizeof *items);
    for (size_t i = 0; items && i < count; i++)
        items[i] = bl_item(bl_select(sizes, 0, i));
    return items ? bl_tuple(count, items) : OUT_OF_MEMORY;
}

recurrence recurrence_of_layers(const op_call *c) {
    static const char *const stems[] = {"rnn_relu", "rnn_tanh", "lstm", "gru"};
    cell_kind kind = CELL_RELU;
    while (kind < CELL_GRU && strcmp(c->op->stem, stems[kind]) != 0)
        kind++;
    bool packed = takes(c, "data");
    bl_value state = arg(c, "hx");
    return (recurrence){.kind = kind,
                        .input = arg(c, packed ? "data" : "input"),
                        .step_sizes = packed ? read_sizes(arg(c, "batch_sizes")) : BL_NONE,
                        .hidden = item_count(state) ? items_of(state)[0] : state,
                        .memory = item_count(state) > 1 ? items_of(state)[1] : BL_NONE,
                        .weights = arg(c, "params"),
                        .layers = arg_int(c, "num_layers"),
                        .bidirectional = arg_int(c, "bidirectional"),
                        .batch_first = !packed && arg_int(c, "batch_first"),
                        .dropout = arg_int(c, "train") ? arg_float(c, "dropout") : 0};
}
