/* What the ONNX translation of attention shares with its derivative. */
#ifndef RULES_DERIVATIVES_SEQUENCES_H
#define RULES_DERIVATIVES_SEQUENCES_H

#include "autodiff/derivative_rule.h"

/* Scaled and masked, as [N, heads, queries, keys]. */
bl_value attention_scores(const op_call *c);

#endif
