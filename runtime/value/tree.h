/* Trees of tuples and dicts. */
#ifndef VALUE_TREE_H
#define VALUE_TREE_H

#include "value/value.h"

/* Where a leaf stands in its tree, for messages. */
typedef struct tree_path {
    const struct tree_path *parent;
    bl_value container;
    size_t index;
} tree_path;

/* Such as `[0]["weight"]`, valid until the scope closes. */
const char *path_text(const tree_path *path);

/* `tree` with each leaf replaced by `visit(leaf, context)`. Stops at the first error. */
bl_value tree_map(bl_value tree, bl_value (*visit)(bl_value leaf, void *context), void *context);

/* The same, also passing what `prefix` has at the leaf or above it. `name` names the prefix in the
 * error for a structure that does not fit. Dicts match by key, in any order. */
typedef bl_value (*prefix_visitor)(bl_value leaf, bl_value entry, const tree_path *path,
                                   void *context);
bl_value tree_map_prefix(bl_value tree, bl_value prefix, const char *name, prefix_visitor visit,
                         void *context);

/* The same, but a ragged batch counts as one leaf. */
bl_value map_examples(bl_value tree, bl_value prefix, const char *name, prefix_visitor visit,
                      void *context);

/* The leaves of `tree` in the order of those of `like`, whose structure it must have. */
bl_value tree_leaves_like(bl_value like, bl_value tree, const char *name);

/* The same, but a ragged batch counts as one leaf. */
bl_value examples_like(bl_value like, bl_value tree, const char *name);

/* The structure of `like`, holding the items of the tuple `leaves`. */
bl_value tree_unflatten(bl_value like, bl_value leaves);

#endif
