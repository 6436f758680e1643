/* What the rules for lanes share. */
#ifndef RULES_LANES_KINDS_H
#define RULES_LANES_KINDS_H

#include "compile/lanes/region.h"

/* These compute the formula of an op's lowering rule, for a real result and for a bool one. */
extern const lane_rule arithmetic_in_lanes, logic_in_lanes;

static inline bl_value lane_result_ref(const region *r, size_t index) {
    return items_of(r->node->results)[index];
}

static inline bool is_bool(bl_value ref) {
    return dtype_code(ref) == dtype_code(BL_BOOL);
}

static inline scalar lane_number(region *r, double value) {
    return draft_constant(&r->code, value);
}

static inline scalar *new_scalars(int64_t count) {
    return scratch((size_t)count, sizeof(scalar));
}

/* Whether the first result and every tensor argument are of the region's type. */
bool is_all_real(const region *r);

#endif
