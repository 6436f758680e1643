#include "compile/lanes/region.h"

#include "compile/expression.h"
#include "graph/edit.h"

#include <string.h>

/* A dim this long can be an axis, and a region needs this many lanes. */
enum { SHORTEST_AXIS = 16, FEWEST_LANES = 32 };

/* The most scalars in a space that starts a region or is loaded for each lane, and in any space. */
enum { SMALL_SPACE = 512, LARGEST_SPACE = 1 << 16, MOST_LOADS = 64 };

/* What all lanes agree on is computed one scalar at a time, so a call is quicker for more than
 * this. */
enum { MOST_UNIFORM_SCALARS = 2048 };

static const graph_value *value_of(const region *r, const strided *x) {
    return r->g->values[x->buffer];
}

/* The number that fills a tensor, or none. */
static bl_value filler_of(const region *r, const graph_value *value) {
    if (meta_of(value->ref).wrapped_number)
        return value->ref;
    while (value->node && value->node->is_view &&
           dtype_code(value->node->args[0]) == dtype_code(value->ref))
        value = graph_value_of(r->g, value->node->args[0]);
    const graph_node *node = value->node;
    bl_value filler =
        node && node->op->facts.filler ? node->op->facts.filler(node->op, node->args) : BL_NONE;
    return is_floating(value->ref) && is_number(filler) && bl_kind_of(filler) != BL_KIND_COMPLEX
               ? filler
               : BL_NONE;
}

static strided row_major(const region *r, bl_value ref) {
    strided x = strided_shape(ref);
    x.buffer = (int)graph_value_of(r->g, ref)->id;
    int64_t stride = 1;
    for (int d = x.rank; d-- > 0; stride *= x.sizes[d])
        x.strides[d] = stride;
    return x;
}

strided lane_operand(const region *r, bl_value ref) {
    strided x = row_major(r, ref);
    if (!r->values[x.buffer].scalars)
        memcpy(x.strides, value_of(r, &x)->strides, (size_t)x.rank * sizeof *x.strides);
    return x;
}

strided lane_argument(const region *r, int index) {
    return lane_operand(r, r->node->args[index]);
}

strided lane_result(const region *r, size_t index) {
    return row_major(r, items_of(r->node->results)[index]);
}

bool lane_result_is_used(const region *r, size_t index) {
    const graph_value *value = graph_value_of(r->g, items_of(r->node->results)[index]);
    return value && value->uses > 0;
}

bool lane_has_real(const region *r, bl_value ref) {
    return dtype_code(ref) == dtype_code(r->code.is_double ? BL_FLOAT64 : BL_FLOAT32);
}

static int64_t lane_count(const region *r) {
    return r->code.axes[0] * r->code.axes[1] * r->code.axes[2];
}

/* Spaces --------------------------------------------------------------------------------------- */

/* The axes in a dim, outermost first: the batches of the recorded vmaps, or else the whole dim. */
static int axes_in(const graph *g, int64_t size, int64_t *found) {
    const int64_t *batches = g->batch_sizes;
    for (int i = 0; i < MOST_BATCH_SIZES; i++) {
        found[0] = batches[i];
        if (batches[i] >= SHORTEST_AXIS && size % batches[i] == 0 &&
            size / batches[i] < SHORTEST_AXIS)
            return 1;
        for (int k = i; k < MOST_BATCH_SIZES; k++) {
            found[1] = batches[k];
            if (batches[i] >= SHORTEST_AXIS && batches[k] >= SHORTEST_AXIS &&
                size == batches[i] * batches[k])
                return 2;
        }
    }
    found[0] = size;
    return size >= SHORTEST_AXIS;
}

static bool choose_axes(region *r, const strided *shape, unsigned whole) {
    int64_t found[LANE_AXES + 2];
    int count = 0;
    for (int d = 0; d < shape->rank && count <= LANE_AXES; d++)
        count += whole >> d & 1 ? 0 : axes_in(r->g, shape->sizes[d], found + count);
    for (int a = 0; count <= LANE_AXES && a < LANE_AXES; a++)
        r->code.axes[a] = a < LANE_AXES - count ? 1 : found[a - (LANE_AXES - count)];
    return count <= LANE_AXES && lane_count(r) >= FEWEST_LANES &&
           count_of(shape) <= SMALL_SPACE * lane_count(r);
}

/* Whether an axis fits there beside those that the space has. */
static bool put_axis(const region *r, lane_space *space, int axis, int dim, int64_t stride) {
    int64_t size = r->code.axes[axis];
    bool fits = space->shape.sizes[dim] % (size * stride) == 0;
    for (int other = 0; other < LANE_AXES; other++) {
        int64_t theirs = space->axes[other].stride;
        if (space->axes[other].dim == dim)
            fits &= theirs % (size * stride) == 0 || stride % (r->code.axes[other] * theirs) == 0;
    }
    if (fits) {
        space->axes[axis].dim = dim;
        space->axes[axis].stride = stride;
        space->sizes[dim] /= size;
    }
    return fits;
}

static void follow_axes(const region *r, lane_space *space, strided x) {
    const lane_value *value = &r->values[x.buffer];
    x = view_expanded(x, &space->shape);
    for (int a = 0; value->scalars && a < LANE_AXES; a++)
        for (int d = 0; value->strides[a] && space->axes[a].dim < 0 && d < x.rank; d++)
            if (x.strides[d] && value->strides[a] % x.strides[d] == 0)
                put_axis(r, space, a, d, value->strides[a] / x.strides[d]);
}

/* Any guess is right, since tensors from outside are read at whatever strides follow from it. */
static void guess_axes(const region *r, lane_space *space, unsigned whole) {
    for (int is_exact = 1; is_exact >= 0; is_exact--)
        for (int a = 0; a < LANE_AXES; a++)
            for (int d = 0; r->code.axes[a] > 1 && space->axes[a].dim < 0 && d < space->shape.rank;
                 d++)
                if (!(whole >> d & 1) && (is_exact ? space->sizes[d] == r->code.axes[a]
                                                   : space->sizes[d] % r->code.axes[a] == 0))
                    put_axis(r, space, a, d, space->sizes[d] / r->code.axes[a]);
}

bool lane_space_over(region *r, lane_space *space, const strided *shape, unsigned whole, int count,
                     const strided *operands) {
    if (!r->has_axes && !(r->has_axes = choose_axes(r, shape, whole)))
        return false;
    *space = (lane_space){*shape, .axes = {{-1}, {-1}, {-1}}};
    memcpy(space->sizes, shape->sizes, sizeof space->sizes);
    for (int i = 0; i < count; i++)
        follow_axes(r, space, operands[i]);
    guess_axes(r, space, whole);
    int64_t lanes = 1;
    for (int a = 0; a < LANE_AXES; a++) {
        if (space->axes[a].dim >= 0 && whole >> space->axes[a].dim & 1)
            return false;
        lanes *= space->axes[a].dim >= 0 ? r->code.axes[a] : 1;
    }
    space->count = count_of(shape) / lanes;
    if (lanes == 1 && !r->rule->moves)
        return space->count <= MOST_UNIFORM_SCALARS;
    return space->count <= LARGEST_SPACE && (lanes == lane_count(r) || r->rule->moves);
}

/* Reading and writing -------------------------------------------------------------------------- */

/* The offset in `x` of a space's `index`th point, where all axes are at 0. */
static int64_t offset_at(const region *r, const lane_space *space, const strided *x,
                         int64_t index) {
    int64_t offset = x->offset;
    for (int d = x->rank; d-- > 0 && index > 0; index /= space->sizes[d]) {
        int64_t position = index % space->sizes[d];
        for (int64_t done = 0;;) { /* makes room for the dim's axes, the innermost first */
            int next = -1;
            for (int a = 0; a < LANE_AXES; a++)
                if (space->axes[a].dim == d && space->axes[a].stride > done &&
                    (next < 0 || space->axes[a].stride < space->axes[next].stride))
                    next = a;
            if (next < 0)
                break;
            done = space->axes[next].stride;
            position = position / done * done * r->code.axes[next] + position % done;
        }
        offset += position * x->strides[d];
    }
    return offset;
}

/* Where a value keeps the scalar for a row-major offset; -1 if that is not at 0 on all axes. */
static int64_t scalar_index(const region *r, const lane_value *value, int64_t offset) {
    for (int64_t done = INT64_MAX;;) { /* takes the axes out, the outermost first */
        int next = -1;
        for (int a = 0; a < LANE_AXES; a++)
            if (value->strides[a] && value->strides[a] < done &&
                (next < 0 || value->strides[a] > value->strides[next]))
                next = a;
        if (next < 0)
            return offset;
        done = value->strides[next];
        if (offset / done % r->code.axes[next] != 0)
            return -1;
        offset = offset / (done * r->code.axes[next]) * done + offset % done;
    }
}

/* Loads go past views, so that equal ones are found and a program has few inputs. */
static const graph_value *behind_views(const region *r, const graph_value *value, int64_t *offset) {
    while (value->node && value->node->is_view) {
        const graph_node *node = value->node;
        const lowering_rule *rule = lowering_rule_of(node->op);
        if (!rule || !rule->any_size || op_is(node->op, COUNTS_IN_MEMORY) ||
            bl_rank(node->args[0]) >= STEP_RANK - 2)
            break;
        if (rule->view)
            *offset += rule->view(NULL, lane_operand(r, node->args[0]), node->args + 1).offset;
        value = graph_value_of(r->g, node->args[0]);
    }
    return value;
}

static lane_place place_of(const region *r, const lane_space *space, const strided *x) {
    lane_place place = {value_of(r, x)};
    for (int a = 0; a < LANE_AXES; a++)
        place.strides[a] =
            space->axes[a].dim < 0 ? 0 : x->strides[space->axes[a].dim] * space->axes[a].stride;
    return place;
}

static bool can_load(const region *r, const lane_space *space, const strided *x,
                     const lane_place *place) {
    int64_t loads = 1;
    for (int d = 0; d < x->rank; d++)
        loads *= x->strides[d] ? space->sizes[d] : 1;
    bl_value ref = place->value->ref;
    bool is_uniform = !place->strides[0] && !place->strides[1] && !place->strides[2];
    return (lane_has_real(r, ref) || dtype_code(ref) == dtype_code(BL_BOOL)) &&
           (loads <= MOST_LOADS || (is_uniform && loads == space->count));
}

scalar *lane_read(region *r, const lane_space *space, strided x) {
    x = view_expanded(x, &space->shape);
    const lane_value *value = &r->values[x.buffer];
    lane_place place = place_of(r, space, &x);
    bl_value filler = value->scalars ? BL_NONE : filler_of(r, place.value);
    scalar *scalars = scratch((size_t)space->count, sizeof *scalars);
    if (!scalars || is_complex(place.value->ref))
        return NULL;
    if (!is_none(filler) &&
        (lane_has_real(r, place.value->ref) || meta_of(place.value->ref).wrapped_number)) {
        for (int64_t i = 0, constant = draft_constant(&r->code, bl_as_float(filler));
             i < space->count; i++)
            scalars[i] = (scalar)constant;
        return scalars;
    }
    if (value->scalars ? memcmp(place.strides, value->strides, sizeof place.strides) != 0
                       : !can_load(r, space, &x, &place))
        return NULL;
    int64_t start = 0;
    if (!value->scalars)
        place.value = behind_views(r, place.value, &start);
    for (int64_t i = 0; i < space->count; i++) {
        place.offset = start + offset_at(r, space, &x, i);
        int64_t index = value->scalars ? scalar_index(r, value, place.offset) : 0;
        if (index < 0)
            return NULL;
        scalars[i] = value->scalars ? value->scalars[index] : draft_load(&r->code, &place);
    }
    return scalars;
}

/* Gives a result its scalars, if axes at those strides divide it evenly. */
static bool define(region *r, lane_value *value, const lane_place *place) {
    int64_t total = bl_numel(place->value->ref), count = total;
    for (int a = 0; a < LANE_AXES; a++) {
        int64_t span = place->strides[a] * r->code.axes[a];
        for (int other = 0; span && other < LANE_AXES; other++)
            if (other != a && place->strides[other] >= place->strides[a] &&
                place->strides[other] % span != 0)
                return false;
        if (span && total % span != 0)
            return false;
        count /= span ? r->code.axes[a] : 1;
    }
    if (count > LARGEST_SPACE ||
        (count != total && count * lane_count(r) != total && !r->node->is_view))
        return false;
    value->scalars = memory_new((size_t)count, sizeof *value->scalars);
    memcpy(value->strides, place->strides, sizeof value->strides);
    return value->scalars;
}

bool lane_write(region *r, const lane_space *space, strided result, const scalar *scalars) {
    result = view_expanded(result, &space->shape);
    lane_value *value = &r->values[result.buffer];
    lane_place place = place_of(r, space, &result);
    if (!scalars ||
        (value->scalars ? memcmp(place.strides, value->strides, sizeof place.strides) != 0
                        : !define(r, value, &place)))
        return false;
    for (int64_t i = 0; i < space->count; i++) {
        int64_t index = scalar_index(r, value, offset_at(r, space, &result, i));
        if (index < 0)
            return false;
        value->scalars[index] = scalars[i];
    }
    return true;
}

bool lane_store(region *r, const graph_value *stored) {
    strided x = row_major(r, stored->ref), target = x;
    shim_meta meta = value_meta(stored);
    memcpy(target.strides, dense_strides(&meta).at, (size_t)x.rank * sizeof *x.strides);
    lane_space space = {x, .count = 1, .axes = {{-1}, {-1}, {-1}}};
    memcpy(space.sizes, x.sizes, sizeof space.sizes);
    follow_axes(r, &space, x);
    for (int d = 0; d < x.rank; d++)
        space.count *= space.sizes[d];
    const scalar *scalars = lane_read(r, &space, x);
    lane_place place = place_of(r, &space, &target);
    for (int64_t i = 0; scalars && i < space.count; i++) {
        place.offset = offset_at(r, &space, &target, i);
        draft_store(&r->code, &place, scalars[i]);
    }
    return scalars;
}

/* Formulas ------------------------------------------------------------------------------------- */

typedef struct scalar_builder {
    expression_builder base;
    draft *code;
    const scalar *terms;
} scalar_builder;

static int constant(expression_builder *base, double value) {
    return draft_constant(((scalar_builder *)base)->code, value);
}

static int term(expression_builder *base, int index) {
    return ((scalar_builder *)base)->terms[index];
}

static int apply(expression_builder *base, int op, int a, int b, int c) {
    return draft_apply(((scalar_builder *)base)->code, op, a, b, c);
}

scalar lane_formula(region *r, const char *text, const scalar *terms) {
    scalar_builder builder = {{constant, term, apply}, &r->code, terms};
    return build_expression(&builder.base, text);
}
