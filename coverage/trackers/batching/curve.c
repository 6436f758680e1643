#include "coverage/trackers/batching/curve.h"

#include "coverage/trackers/compare.h"

#include "autodiff/derivative.h"
#include "value/tensor.h"

#include <batchlift/ops.h>
#include <string.h>

enum { SEED = 7 };

bool is_continuous(bl_value tensor) {
    return (is_floating(tensor) || is_complex(tensor)) && meta_of(tensor).dense;
}

/* Takes a tensor or a dtype, and leaves anything else as it is. */
static bl_value in_single_precision(bl_value leaf, void *unused) {
    (void)unused;
    if (!is_floating(leaf) && !is_complex(leaf))
        return leaf;
    bl_value dtype = is_complex(leaf) ? BL_COMPLEX64 : BL_FLOAT32;
    return is_tensor(leaf) ? cast(leaf, dtype) : dtype;
}

static bl_value results_at(const sample *s, bl_value sources, bool single) {
    const op_record *op = s->op;
    bl_value args = with_written_copied(op, sample_from_sources(s, sources));
    TRY(args = single ? tree_map(args, in_single_precision, NULL) : args);
    TRY(bl_seed(SEED));
    bl_value all[OP_MAX_ARGS + 1] = {bl_apply(op_function(op), args)};
    size_t count = 1;
    for (int i = 0; i < op->param_count && op->result_count == 0; i++) {
        if (op->params[i].written)
            all[count++] = items_of(args)[i];
    }
    return tensors_of(bl_tuple(count, all));
}

bl_value curve_results(const curve *c, bl_value args, bool single) {
    bl_value t = bl_at(args, 0), sources[MAX_SAMPLE_TENSORS], tracked[MAX_RESULTS];
    for (size_t k = 0; k < c->count; k++) {
        sources[k] = bl_at(bl_at(args, 1), k);
        if (c->varied >> k & 1)
            sources[k] = bl_add(sources[k], bl_mul(bl_at(bl_at(args, 2), k), t));
    }
    bl_value results = results_at(c->sample, bl_tuple(c->count, sources), single);
    TRY(results);
    size_t count = 0;
    for (size_t i = 0; i < item_count(results) && i < MAX_RESULTS; i++) {
        bl_value y = items_of(results)[i];
        if (c->tracked >> i & 1)
            tracked[count++] = is_complex(y) ? bl_view_as_real(bl_resolve_conj(y)) : y;
    }
    return bl_tuple(count, tracked);
}

typedef struct probe {
    const curve *curve;
    size_t source;
    uint64_t tracked;
} probe;

static bl_value note_tracked(bl_value args, void *context) {
    probe *p = context;
    bl_value sources[MAX_SAMPLE_TENSORS];
    for (size_t k = 0; k < p->curve->count; k++)
        sources[k] = k == p->source ? bl_at(args, 0) : items_of(p->curve->sources[0])[k];
    bl_value results = results_at(p->curve->sample, bl_tuple(p->curve->count, sources), false);
    TRY(results);
    for (size_t i = 0; i < item_count(results) && i < MAX_RESULTS; i++) {
        bl_value y = items_of(results)[i];
        if (meta_of(y).dense && derivative_tracks(as_derivative(level_current()), y))
            p->tracked |= (uint64_t)1 << i;
    }
    return bl_at(args, 0);
}

/* Asks autograd which results depend on which sources. It declares some to have no derivative, such
 * as a norm's saved mean or a loss's class weights, though they do vary. */
bl_value curve_find_dependence(curve *c, uint64_t constant) {
    for (size_t k = 0; k < c->count; k++) {
        bl_value source = items_of(c->sources[0])[k];
        if (constant >> k & 1 || !is_continuous(source))
            continue;
        probe p = {c, k, 0};
        bl_scope scope = bl_enter();
        bl_value ran = bl_leave(scope, BL_CALL(bl_vjp(bl_fn(note_tracked, &p)), source));
        if (bl_failed(ran) && !strstr(bl_message(ran), "not differentiable with respect to"))
            return ran;
        c->varied |= (uint64_t)(p.tracked != 0) << k;
        c->tracked |= p.tracked;
    }
    return BL_NONE;
}

bl_value curve_draw(curve *c, uint64_t *constant) {
    for (int e = 0; e < EXAMPLES; e++) {
        c->sources[e] = sample_sources(c->sample, e, constant);
        TRY(c->sources[e]);
    }
    c->count = item_count(c->sources[0]);
    for (int e = 0; e < EXAMPLES; e++) {
        bl_value directions[MAX_SAMPLE_TENSORS];
        for (size_t k = 0; k < c->count; k++) {
            bl_value from = bl_at(c->sources[e], k), to = bl_at(c->sources[(e + 1) % EXAMPLES], k);
            directions[k] = is_continuous(from) ? bl_sub(to, from) : from;
        }
        c->directions[e] = bl_tuple(c->count, directions);
    }
    bl_scope scope = bl_enter();
    return bl_leave(scope, results_at(c->sample, c->sources[0], false));
}

static bl_value slope_by_jvp(bl_value f, bl_value args) {
    return bl_at(BL_CALL(bl_jvp(f), args, bl_scalar_tensor(1.0, BL_FLOAT64)), 1);
}

static bl_value derivative(bl_value f, bool forward) {
    return forward ? function_with_state(slope_by_jvp, f) : bl_grad(f);
}

bl_value derivative_in(derivative_mode mode, bl_value f) {
    if (mode < FIRST_ORDER_MODES)
        return derivative(f, mode == MODE_FORWARD);
    bl_value inner = derivative(f, mode == MODE_FORWARD_FORWARD || mode == MODE_REVERSE_FORWARD);
    return derivative(inner, mode == MODE_FORWARD_FORWARD || mode == MODE_FORWARD_REVERSE);
}
