#include "value/tree.h"

#include "value/print.h"

/* Branches up to this size are mapped without heap memory. */
enum { FEW = 16 };

static bool is_branch(bl_value value) {
    bl_kind kind = bl_kind_of(value);
    return kind == BL_KIND_TUPLE || kind == BL_KIND_DICT;
}

const char *path_text(const tree_path *path) {
    if (!path)
        return "";
    const char *above = path_text(path->parent);
    if (is_tuple(path->container))
        return bl_as_string(format_string("%s[%zu]", above, path->index));
    const char *key = bl_as_string(bl_key_at(path->container, path->index));
    const char *quote = key_is_position(path->container, path->index) ? "" : "\"";
    return bl_as_string(format_string("%s[%s%s%s]", above, quote, key, quote));
}

bl_value tree_map(bl_value tree, bl_value (*visit)(bl_value leaf, void *context), void *context) {
    if (!is_branch(tree))
        return bl_failed(tree) ? tree : visit(tree, context);
    size_t count = item_count(tree);
    bl_value few[FEW], *mapped = count <= FEW ? few : scratch(count, sizeof *mapped);
    if (!mapped)
        return OUT_OF_MEMORY;
    const bl_value *items = items_of(tree);
    bool changed = false;
    for (size_t i = 0; i < count; i++) {
        TRY(mapped[i] = tree_map(items[i], visit, context));
        changed |= mapped[i].bits != items[i].bits;
    }
    return changed ? with_items(tree, mapped) : tree;
}

/* What a branch of the same size has for the `index`th item of `tree`; NULL if it lacks the key. */
static const bl_value *counterpart(bl_value tree, size_t index, bl_value other) {
    if (is_tuple(tree) || bl_same(bl_key_at(tree, index), bl_key_at(other, index)))
        return &items_of(other)[index];
    ptrdiff_t found = key_index(other, bl_as_string(bl_key_at(tree, index)));
    return found < 0 ? NULL : &items_of(other)[found];
}

typedef struct prefix_walk {
    const char *name;
    bool whole; /* the prefix must reach every leaf */
    prefix_visitor visit;
    void *context;
    bool stops_at_ragged;
} prefix_walk;

static bool goes_into(const prefix_walk *walk, bl_value value) {
    return is_branch(value) && !(walk->stops_at_ragged && is_ragged(value));
}

static bl_value mismatch(bl_value tree, bl_value prefix, const tree_path *path, const char *name) {
    return fail("%s%s is %s, which does not match %s", name, path_text(path), describe(prefix),
                describe(tree));
}

static bl_value walk_prefix(bl_value tree, bl_value prefix, const tree_path *path,
                            const prefix_walk *walk) {
    bool descends = goes_into(walk, prefix), has_items = goes_into(walk, tree);
    size_t count = item_count(tree);
    if (descends
            ? !has_items || bl_kind_of(prefix) != bl_kind_of(tree) || item_count(prefix) != count
            : walk->whole && has_items)
        return mismatch(tree, prefix, path, walk->name);
    if (!has_items)
        return walk->visit(tree, prefix, path, walk->context);
    bl_value few[FEW], *mapped = count <= FEW ? few : scratch(count, sizeof *mapped);
    if (!mapped)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        tree_path below = {path, tree, i};
        const bl_value *entry = descends ? counterpart(tree, i, prefix) : &prefix;
        if (!entry && i == 0 && is_tagged_dict(tree))
            return mismatch(tree, prefix, path, walk->name);
        if (!entry)
            return fail("%s%s is missing", walk->name, path_text(&below));
        TRY(mapped[i] = walk_prefix(items_of(tree)[i], *entry, &below, walk));
    }
    return with_items(tree, mapped);
}

bl_value tree_map_prefix(bl_value tree, bl_value prefix, const char *name, prefix_visitor visit,
                         void *context) {
    TRY(tree);
    TRY(prefix);
    return walk_prefix(tree, prefix, NULL, &(prefix_walk){name, false, visit, context});
}

bl_value map_examples(bl_value tree, bl_value prefix, const char *name, prefix_visitor visit,
                      void *context) {
    TRY(tree);
    TRY(prefix);
    return walk_prefix(tree, prefix, NULL, &(prefix_walk){name, false, visit, context, true});
}

static void gather_leaves(bl_value tree, bl_value *leaves, size_t *count) {
    if (!is_branch(tree)) {
        if (leaves)
            leaves[*count] = tree;
        ++*count;
    }
    for (size_t i = 0, items = item_count(tree); i < items; i++)
        gather_leaves(items_of(tree)[i], leaves, count);
}

bl_value bl_tree_leaves(bl_value tree) {
    size_t count = 0;
    gather_leaves(tree, NULL, &count);
    bl_value few[FEW], *leaves = count <= FEW ? few : memory_new(count, sizeof *leaves);
    if (!leaves)
        return OUT_OF_MEMORY;
    count = 0;
    gather_leaves(tree, leaves, &count);
    bl_value tuple = bl_tuple(count, leaves);
    if (leaves != few)
        memory_free(leaves);
    return tuple;
}

static bl_value take_entry(bl_value leaf, bl_value entry, const tree_path *path, void *unused) {
    (void)leaf, (void)path, (void)unused;
    return entry;
}

bl_value tree_leaves_like(bl_value like, bl_value tree, const char *name) {
    TRY(like);
    TRY(tree);
    return bl_tree_leaves(walk_prefix(like, tree, NULL, &(prefix_walk){name, true, take_entry}));
}

typedef struct leaf_list {
    bl_value *leaves;
    size_t count;
} leaf_list;

static bl_value list_entry(bl_value leaf, bl_value entry, const tree_path *path, void *context) {
    (void)leaf, (void)path;
    leaf_list *list = context;
    if (!grow_array(&list->leaves, list->count, sizeof *list->leaves))
        return OUT_OF_MEMORY;
    list->leaves[list->count++] = entry;
    return BL_NONE;
}

bl_value examples_like(bl_value like, bl_value tree, const char *name) {
    TRY(like);
    TRY(tree);
    leaf_list list = {0};
    bl_value walked =
        walk_prefix(like, tree, NULL, &(prefix_walk){name, true, list_entry, &list, true});
    bl_value leaves = bl_failed(walked) ? walked : bl_tuple(list.count, list.leaves);
    memory_free(list.leaves);
    return leaves;
}

typedef struct leaf_source {
    bl_value leaves;
    size_t next;
} leaf_source;

static bl_value take_next(bl_value leaf, void *context) {
    (void)leaf;
    leaf_source *source = context;
    return bl_at(source->leaves, source->next++);
}

bl_value tree_unflatten(bl_value like, bl_value leaves) {
    TRY(leaves);
    return tree_map(like, take_next, &(leaf_source){leaves, 0});
}

static bl_value map_together(bl_value f, bl_value trees) {
    TRY(f);
    if (!is_tuple(trees) || item_count(trees) == 0)
        return fail_kind(trees, "the second argument of bl_tree_map", "a tuple of trees");
    size_t count = item_count(trees);
    bl_value first = items_of(trees)[0];
    bl_value *flat = scratch(count, sizeof *flat), *args = scratch(count, sizeof *args);
    if (!flat || !args)
        return OUT_OF_MEMORY;
    for (size_t t = 0; t < count; t++)
        TRY(flat[t] = tree_leaves_like(first, items_of(trees)[t], "bl_tree_map: a later tree"));
    bl_value *results = scratch(item_count(flat[0]), sizeof *results);
    if (!results)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < item_count(flat[0]); i++) {
        for (size_t t = 0; t < count; t++)
            args[t] = items_of(flat[t])[i];
        TRY(results[i] = bl_call(f, count, args));
    }
    return tree_unflatten(first, bl_tuple(item_count(flat[0]), results));
}

bl_value bl_tree_map(bl_value f, bl_value trees) {
    bl_scope scope = bl_enter();
    return bl_leave(scope, map_together(f, trees));
}
