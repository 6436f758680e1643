/* Says which way a batch's examples take, and how each parameter's gradient is used. */
#include "factors/chunks.h"

#include "value/text.h"
#include "value/tree.h"

#include <inttypes.h>

typedef struct listing {
    text *out;
    const batch *b;
    const gradient_recipe *next;
} listing;

static void add_terms(text *out, factor_sizes s) {
    text_add(out, "%.0f x %.0f from ", s.rows, s.columns);
    if (s.positions > 0)
        text_add(out, "products at %.0f position%s%s", s.positions, s.positions == 1 ? "" : "s",
                 s.lookups > 0 ? " and " : "");
    if (s.lookups > 0)
        text_add(out, "%.0f looked-up row%s", s.lookups, s.lookups == 1 ? "" : "s");
}

static bl_value add_parameter(bl_value param, bl_value entry, const tree_path *path,
                              void *context) {
    (void)entry;
    listing *list = context;
    const gradient_recipe *how = list->next++;
    const factor_costs *costs = &request_of(list->b->request)->kind->costs;
    factor_sizes sizes = sizes_of_terms(how);
    text *out = list->out;
    text_add(out, "  params%s, %s: ", path_text(path), describe(param));
    if (how->method == FACTORED && how->term_count == 0) {
        text_add(out, "zero, since the loss does not depend on it");
    } else if (how->term_count == 0) {
        text_add(out, "formed, since %s gives no factors", how->obstacle ? how->obstacle : "it");
    } else if (sizes.rows == 0) {
        text_add(out, "formed, since it is used as matrices of different shapes");
    } else {
        bool is_factored = how->method == FACTORED && prefers_factors(costs, sizes, list->b->width);
        text_add(out, is_factored ? "factors, " : "formed, which costs less than factors for ");
        add_terms(out, sizes);
    }
    text_add(out, "\n");
    return BL_NONE;
}

static void add_way(text *out, const batch *b, deferred d) {
    int64_t size = bl_as_int(d.size);
    text_add(out, "%" PRId64 " %s%s", size, is_none(b->group_ids) ? "example" : "group",
             size == 1 ? "" : "s");
    if (is_none(d.way)) {
        text_add(out, "\n");
        return;
    }
    text_add(out, ", at most %" PRId64 " at a time:", bl_as_int(d.chunk_size));
    const recipe *how = recipe_of_way(d.way);
    if (!how) {
        text_add(out, " all gradients are formed, since %s\n",
                 bl_as_string(UNPACK(chunk_way, d.way).recipe));
        return;
    }
    text_add(out, "\n");
    tree_map_prefix(items_of(b->args)[0], BL_NONE, "params", add_parameter,
                    &(listing){out, b, how->gradients});
}

bl_value explain(const batch *b) {
    text out = {0};
    for (; b; b = b->next) {
        bl_value portions = UNPACK(tally, tally_batch(b)).each;
        if (bl_failed(portions)) {
            text_free(&out);
            return portions;
        }
        for (size_t i = 0; i < item_count(portions); i++)
            add_way(&out, b, UNPACK(deferred, UNPACK(portion, items_of(portions)[i]).rows));
    }
    return text_finish(&out);
}
