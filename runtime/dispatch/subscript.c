/* NumPy's subscripts: the text is read into a list of indices, which become views and one `index`.
 */
#include "dispatch/dispatch.h"
#include "value/tensor.h"

#include <batchlift/ops.h>
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef enum index_kind { INTEGER, SLICE, NEW_AXIS, ELLIPSIS, ARRAY } index_kind;

typedef struct index_item {
    index_kind kind;
    bl_value value;     /* of an integer or an array */
    bl_value bounds[3]; /* of a slice: start, stop and step, each an integer or none */
} index_item;

typedef struct subscript {
    const char *at;
    const bl_value *values;
    size_t values_left;
    index_item items[2 * BL_MAX_RANK];
    int count;
} subscript;

/* Reading -------------------------------------------------------------------------------------- */

static bool takes_word(subscript *s, const char *word) {
    s->at += strspn(s->at, " ");
    bool found = strncmp(s->at, word, strlen(word)) == 0;
    s->at += found ? strlen(word) : 0;
    return found;
}

static bl_value fail_to_read(const subscript *s) {
    return *s->at ? fail("cannot read it from \"%.20s\" on", s->at) : fail("it ends too soon");
}

/* An integer, None, a list or the value of a ?. BL_DEFAULT if there is none of those. */
static bl_value read_term(subscript *s, bool in_list) {
    if (takes_word(s, "?")) {
        if (s->values_left == 0)
            return fail("it has more ? than there are values");
        s->values_left--;
        bl_value value = *s->values++;
        return is_none(value) ? BL_NONE : value;
    }
    if (takes_word(s, "None"))
        return BL_NONE;
    if (!in_list && takes_word(s, "[")) {
        bl_value *list = scratch(strlen(s->at) + 1, sizeof *list);
        size_t count = 0;
        while (list && !takes_word(s, "]")) {
            TRY(list[count] = read_term(s, true));
            if (is_default(list[count++]) || (!takes_word(s, ",") && *s->at != ']'))
                return fail_to_read(s);
        }
        return list ? bl_tuple(count, list) : OUT_OF_MEMORY;
    }
    if (!isdigit((unsigned char)s->at[*s->at == '-']))
        return BL_DEFAULT;
    char *end;
    errno = 0;
    int64_t number = strtoll(s->at, &end, 10);
    s->at = end;
    return errno ? fail("an integer in it is too large") : bl_int(number);
}

static bl_value as_array(bl_value value) {
    if (is_tensor(value)) {
        if (is_floating(value) || is_complex(value) ||
            (bl_same(bl_dtype_of(value), BL_BOOL) && bl_rank(value) == 0))
            return fail_kind(value, "a tensor index", "of integers, or of bools with a dim");
        return bl_same(bl_dtype_of(value), BL_BOOL) ? value : cast(value, BL_INT64);
    }
    if (!is_tuple(value))
        return fail_kind(value, "an index", "an integer, none, a tuple of integers or a tensor");
    int64_t *numbers = scratch(item_count(value), sizeof *numbers);
    for (size_t i = 0; numbers && i < item_count(value); i++) {
        if (bl_kind_of(items_of(value)[i]) != BL_KIND_INT)
            return fail_kind(items_of(value)[i], "an item of a list", "an integer");
        numbers[i] = bl_as_int(items_of(value)[i]);
    }
    return numbers ? bl_tensor(BL_INT64, BL_TUPLE(item_count(value)), numbers) : OUT_OF_MEMORY;
}

static bl_value read_item(subscript *s, index_item *item) {
    *item = (index_item){ELLIPSIS};
    if (takes_word(s, "..."))
        return BL_NONE;
    int count = 0;
    do
        TRY(item->bounds[count] = read_term(s, false));
    while (++count < 3 && takes_word(s, ":"));
    if (count > 1) {
        item->kind = SLICE;
        for (int i = 0; i < count; i++)
            if (!is_none(item->bounds[i]) && bl_kind_of(item->bounds[i]) != BL_KIND_INT)
                return fail_kind(item->bounds[i], "a slice's bound", "an integer or none");
        return BL_NONE;
    }
    bl_value term = item->bounds[0];
    if (is_default(term))
        return fail_to_read(s);
    item->kind = is_none(term) ? NEW_AXIS : bl_kind_of(term) == BL_KIND_INT ? INTEGER : ARRAY;
    return item->value = item->kind == ARRAY ? as_array(term) : term;
}

static bl_value read_items(subscript *s) {
    do {
        if (s->count == COUNT_OF(s->items))
            return fail("it has more than %zu indices", COUNT_OF(s->items));
        TRY(read_item(s, &s->items[s->count++]));
    } while (takes_word(s, ",") && s->at[strspn(s->at, " ")]);
    if (s->at[strspn(s->at, " ")])
        return fail_to_read(s);
    return s->values_left ? fail("it has fewer ? than there are values") : BL_NONE;
}

/* Applying ------------------------------------------------------------------------------------- */

static int64_t dims_taken(const index_item *item) {
    if (item->kind == ARRAY && bl_same(bl_dtype_of(item->value), BL_BOOL))
        return bl_rank(item->value);
    return item->kind != NEW_AXIS && item->kind != ELLIPSIS;
}

/* libtorch has no negative steps: position p of a dim is position -1 - p of the flipped one. */
static bl_value sliced(bl_value tensor, int64_t dim, const bl_value *bounds) {
    int64_t step = is_none(bounds[2]) ? 1 : bl_as_int(bounds[2]), most = bl_size(tensor, dim) + 1;
    if (step == 0)
        return fail("a slice's step cannot be 0");
    step = step > most ? most : step < -most ? -most : step;
    bl_value ends[2];
    for (int i = 0; i < 2; i++)
        ends[i] = step > 0 || is_none(bounds[i]) ? bounds[i] : bl_int(-1 - bl_as_int(bounds[i]));
    return bl_slice(step > 0 ? tensor : bl_flip(tensor, dim), dim, ends[0], ends[1], llabs(step));
}

static bl_value apply_items(bl_value tensor, const subscript *s) {
    int64_t skipped = bl_rank(tensor), ellipses = 0, arrays = 0;
    for (const index_item *item = s->items; item < s->items + s->count; item++) {
        skipped -= dims_taken(item);
        ellipses += item->kind == ELLIPSIS;
        arrays += item->kind == ARRAY;
    }
    if (ellipses > 1)
        return fail("it has more than one ...");
    if (skipped < 0)
        return fail("it indexes more dims than %s has", describe(tensor));

    /* Beside an array, an integer counts as one too. Arrays that do not stand together put their
     * dims first, even if an empty ... is all that parts them. */
    bl_value indices[COUNT_OF(s->items) + BL_MAX_RANK];
    size_t count = 0;
    int64_t dim = 0, gap = -1, plain_dims = 0;
    bool met_array = false;
    for (const index_item *item = s->items; item < s->items + s->count; item++) {
        if (item->kind == ARRAY || (item->kind == INTEGER && arrays)) {
            bl_value array = item->kind == ARRAY ? item->value : as_array(BL_TUPLE(item->value));
            TRY(indices[count++] = item->kind == ARRAY ? array : bl_squeeze(array));
            dim += dims_taken(item);
            met_array = true;
            continue;
        }
        if (item->kind == INTEGER) {
            TRY(tensor = bl_select(tensor, dim, item->value));
            continue;
        }
        bool is_gap = item->kind == ELLIPSIS && skipped == 0 && met_array;
        if (item->kind == NEW_AXIS || is_gap)
            tensor = bl_unsqueeze(tensor, dim);
        else if (item->kind == SLICE)
            tensor = sliced(tensor, dim, item->bounds);
        TRY(tensor);
        gap = is_gap ? plain_dims : gap;
        for (int64_t i = item->kind == ELLIPSIS && !is_gap ? skipped : 1; i > 0; i--) {
            if (count + COUNT_OF(s->items) >= COUNT_OF(indices))
                return fail("a tensor has at most %d dims", BL_MAX_RANK);
            indices[count++] = BL_NONE;
            dim++, plain_dims++;
        }
    }
    if (!arrays)
        return tensor;
    while (is_none(indices[count - 1]))
        count--;
    bl_value result = bl_index(tensor, bl_tuple(count, indices));
    /* The plain dims from the gap on are the result's last. */
    return gap < 0 ? result : bl_squeeze(result, gap - plain_dims);
}

static bl_value read_and_apply(bl_value tensor, subscript *s) {
    TRY(read_items(s));
    return apply_items(tensor, s);
}

bl_value bl_subscript(bl_value tensor, const char *text, size_t count, const bl_value *values) {
    if (!is_tensor(tensor))
        return fail_kind(tensor, "the first argument of bl_subscript", "a tensor");
    if (!text || (count && !values))
        return fail("bl_subscript: the subscript or its values are NULL");
    for (size_t i = 0; i < count; i++)
        TRY(values[i]);
    bl_scope scope = bl_enter();
    bl_value result = read_and_apply(tensor, &(subscript){text, values, count});
    if (bl_failed(result))
        result = fail_within(result, "the subscript [%.200s]", text);
    return bl_leave(scope, result);
}
