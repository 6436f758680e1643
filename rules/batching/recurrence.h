/* Recurrent layers written out step by step, for one example, in place of CUDA's fused kernels. */
#ifndef RULES_BATCHING_RECURRENCE_H
#define RULES_BATCHING_RECURRENCE_H

#include "dispatch/dispatch.h"
#include "value/tensor.h"

/* As cuDNN numbers them. */
typedef enum cell_kind { CELL_RELU, CELL_TANH, CELL_LSTM, CELL_GRU } cell_kind;

typedef struct recurrence {
    cell_kind kind;
    bl_value input;          /* [T, N, I] or [N, T, I]; if it is packed, [the steps' rows, I] */
    bl_value step_sizes;     /* if it is packed, a tuple with the N of each step; else none */
    bl_value hidden, memory; /* [layers * directions, N, size]; only an LSTM has a memory */
    /* For each layer and direction: those of the input and of the hidden state, then their biases
     * if there are any, then a projection if there is one. */
    bl_value weights;
    int64_t layers;
    bool bidirectional, batch_first;
    double dropout; /* between layers */
} recurrence;

/* From a call of lstm, gru, rnn_tanh or rnn_relu. */
recurrence recurrence_of_layers(const op_call *c);

/* Gives (output, hidden, memory). */
bl_value run_recurrence(const recurrence *r);

typedef struct lstm_gates {
    bl_value in, forget, cell, out;
} lstm_gates;

/* From the four gates' inputs, side by side in the last dim. */
lstm_gates activate_lstm(bl_value gates);

/* Gives (the next hidden state, the reset gate, the update gate, the candidate, the hidden state's
 * share of the candidate). */
bl_value step_gru(bl_value input_gates, bl_value hidden_gates, bl_value hidden);

#endif
