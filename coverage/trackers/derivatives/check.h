/* The checks behind the derivative tracker. */
#ifndef COVERAGE_TRACKERS_DERIVATIVES_CHECK_H
#define COVERAGE_TRACKERS_DERIVATIVES_CHECK_H

#include "coverage/trackers/checks.h"
#include "coverage/trackers/derivatives/hlo_ops.h"

enum { HLO_FORWARD, HLO_REVERSE, HLO_VMAP, HLO_CHECKS };

typedef struct hlo_verdicts {
    verdict of[HLO_CHECKS];
    bool varies; /* some finite difference is not zero */
} hlo_verdicts;

/* Compares vmap of the op's expression with the loop, and both modes under vmap with finite
 * differences, one operand at a time. */
void check_hlo_op(const hlo_op *op, hlo_verdicts *found);

#endif
