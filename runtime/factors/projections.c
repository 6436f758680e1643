/* grad_projections: the tensor sketch of Pham and Pagh (2013).
 *
 * A parameter is read as a matrix with its dim 0 for rows. Each row and each column has a random
 * bin and sign. An element goes to the sum of its two bins, modulo k, times both signs. So the
 * sketch of an outer product is the circular convolution of its factors' sketches.
 */
#include "compile/cache.h"
#include "dispatch/dispatch.h"
#include "factors/statistic.h"

#include <batchlift/ops.h>
#include <batchlift/statistics.h>
#include <inttypes.h>

/* The costs of adding an element to its bin, and of a position's transforms for each bin. */
enum { SCATTER_COST = 96, TRANSFORM_COST = 320 };

enum { MOST_BINS = 1 << 24 };

typedef struct sketch_setting {
    bl_value size, seed;
} sketch_setting;

static cost projection_cost(factor_sizes s, double width) {
    return (cost){SCATTER_COST * factor_elements(s) + TRANSFORM_COST * s.positions * width,
                  6 * s.positions * width + 2 * s.lookups * s.columns, .formed = SCATTER_COST};
}

/* Bins and signs ------------------------------------------------------------------------------- */

/* SplitMix64's output for a state. Users store projections, so this may never change. */
static uint64_t mixed(uint64_t state) {
    state += 0x9e3779b97f4a7c15U;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9U;
    state = (state ^ state >> 27) * 0x94d049bb133111ebU;
    return state ^ state >> 31;
}

static int64_t row_count(bl_value param) {
    return bl_rank(param) > 0 ? bl_size(param, 0) : 1;
}

static int64_t column_count(bl_value param) {
    return bl_numel(param) ? bl_numel(param) / row_count(param) * (1 + is_complex(param)) : 0;
}

/* A *code* for each row and then each column: its bin, plus 2k if its sign is negative. Two codes
 * add up to less than 6k, and the third of that range in which they land gives their signs'
 * product. So one scatter applies both bins and signs. */
static bl_value codes_for(bl_value param, uint64_t stream, int64_t bins) {
    int64_t count = row_count(param) + column_count(param);
    int64_t *codes = scratch((size_t)count, sizeof *codes);
    if (!codes)
        return OUT_OF_MEMORY;
    for (int64_t i = 0; i < count; i++) {
        uint64_t bits = mixed(stream + (uint64_t)i);
        codes[i] = (int64_t)((bits >> 1) % (uint64_t)bins) + (int64_t)(bits & 1) * 2 * bins;
    }
    return on_device_of(bl_tensor(BL_INT64, BL_TUPLE(count), codes), param);
}

static bl_value all_codes(void *context) {
    const batch *b = context;
    sketch_setting setting = UNPACK(sketch_setting, request_of(b->request)->setting);
    uint64_t seed = mixed((uint64_t)bl_as_int(setting.seed));
    bl_value *codes = scratch(item_count(b->params), sizeof *codes);
    for (size_t i = 0; codes && i < item_count(b->params); i++)
        codes[i] = codes_for(items_of(b->params)[i], mixed(seed + i), bl_as_int(setting.size));
    return codes ? with_items(b->params, codes) : OUT_OF_MEMORY;
}

static void add_parameters(signature *key, bl_value params) {
    signature_add_text(key, "codes");
    signature_add_tree(key, params, OUTLINE);
}

static bl_value read_projections(batch *b, bl_value args) {
    TRY(read_batch(b, args));
    b->width = (double)bl_as_int(UNPACK(sketch_setting, request_of(b->request)->setting).size);
    signature key = {0};
    TRY(signature_read(&key, add_parameters, b->params));
    if (is_none(b->operands = cache_find(b->cache, &key))) {
        TRY(b->operands = run_unseen(all_codes, b));
        cache_add(b->cache, &key, b->operands);
    }
    return b->operands;
}

/* One chunk ------------------------------------------------------------------------------------ */

typedef struct sketching {
    int64_t bins;
    bl_value coded;    /* [B, 6k]: what has been added by codes */
    bl_value spectrum; /* none, or the Fourier transform of the rest */
} sketching;

/* [B, T, n] -> the transforms of its sketches, [B, T, k/2 + 1] */
static bl_value spectra(bl_value factor, bl_value codes, int64_t bins) {
    bl_value signed_factor = bl_where(bl_lt(codes, bins), factor, bl_neg(factor));
    bl_value empty = bl_new_zeros(factor, BL_TUPLE(bl_size(factor, 0), bl_size(factor, 1), bins));
    bl_value places = bl_expand(bl_remainder(codes, bins), bl_shape(factor));
    return bl_fft_rfft(bl_scatter_add(empty, 2, places, signed_factor));
}

static bl_value add_coded(const sketching *s, bl_value codes, bl_value values) {
    return bl_scatter_add_(s->coded, 1, bl_expand(codes, bl_shape(values)), cast(values, s->coded));
}

static bl_value add_sketch(const chunk *c, sketching *s, size_t index) {
    bl_value pieces = items_of(c->pieces)[index], param = items_of(c->params)[index];
    int64_t rows = row_count(param), columns = column_count(param);
    bl_value of_rows = bl_narrow(items_of(c->operands)[index], 0, 0, rows);
    bl_value of_columns = bl_narrow(items_of(c->operands)[index], 0, rows, columns);
    factored f = UNPACK(factored, is_tuple(pieces) ? pieces : BL_NONE);
    if (!suits_factors(&c->asked->kind->costs, pieces, param, (double)s->bins) ||
        columns_of(f) != columns) {
        TRY(add_coded(s, bl_flatten(bl_add(bl_unsqueeze(of_rows, 1), of_columns)),
                      formed_rows(pieces, param)));
        return s->spectrum;
    }
    if (!is_none(f.rows)) {
        bl_value codes = bl_index_select(of_rows, 0, bl_flatten(f.rows));
        codes = bl_reshape(bl_add(bl_unsqueeze(codes, 1), of_columns), BL_TUPLE(c->size, -1));
        TRY(add_coded(s, codes, bl_flatten(f.values, 1)));
    }
    if (is_none(f.left))
        return s->spectrum;
    bl_value own =
        bl_sum(bl_mul(spectra(f.left, of_rows, s->bins), spectra(f.right, of_columns, s->bins)), 1);
    return is_none(s->spectrum) ? own : bl_add(s->spectrum, own);
}

static bl_value project(const chunk *c) {
    int64_t bins = bl_as_int(UNPACK(sketch_setting, c->asked->setting).size);
    sketching s = {
        bins,
        bl_new_zeros(items_of(c->params)[0], BL_TUPLE(c->size, 6 * bins), norm_dtype(c->params)),
        BL_NONE};
    for (size_t i = 0; i < item_count(c->params); i++) {
        if (is_none(items_of(c->pieces)[i]))
            continue;
        bl_scope scope = bl_enter();
        TRY(s.spectrum = bl_leave(scope, add_sketch(c, &s, i)));
    }
    bl_value thirds = bl_sum(bl_reshape(s.coded, BL_TUPLE(c->size, 3, 2, bins)), 2);
    bl_value sketch =
        bl_add(bl_sub(bl_select(thirds, 1, 0), bl_select(thirds, 1, 1)), bl_select(thirds, 1, 2));
    return PACK(chunk_result,
                is_none(s.spectrum) ? sketch : bl_add(sketch, bl_fft_irfft(s.spectrum, bins)));
}

static const statistic projections = {"grad_projections",
                                      {projection_cost, .forms_in_turn = true},
                                      .read = read_projections,
                                      .reduce = project,
                                      .finish = finish_rows};

bl_value bl_grad_projections_with(bl_value loss, int64_t size, int64_t seed,
                                  const bl_clip_options *options) {
    TRY(loss);
    if (size < 1 || size > MOST_BINS)
        return fail("grad_projections: the size must be from 1 to %d, not %" PRId64, MOST_BINS,
                    size);
    return statistic_function(&projections, loss, PACK(sketch_setting, bl_int(size), bl_int(seed)),
                              options);
}
