/* The level of a branch that only some examples take.
 *
 * The branch runs on the whole batch. In each tensor that enters it from outside, an example that
 * does not take it gets the data of one that does, its donor. So it computes nothing that no real
 * example computes, and cannot fail. Its derivatives are cut off at the same place, by `where`
 * rather than by a product, which a donor's infinite slope would turn into NaN.
 *
 * The level has no wrappers. It tells the tensors that were made inside by the age of their cells.
 */
#include "control/branch.h"

#include "autodiff/derivative.h"
#include "value/tree.h"
#include "vmap/batch_level.h"

#include <batchlift/ops.h>
#include <batchlift/transforms.h>

/* The mask at one of the levels from the branch's parent down to the floor. */
typedef struct level_mask {
    bl_value mask;  /* as the level below sees it: [B] at a vmap over which it varies, else [] */
    bl_value donor; /* [1] at such a vmap: the first taker, if there is one; else none */
} level_mask;

typedef struct entry {
    bl_value outside, inside;
    struct entry *next;
} entry;

typedef struct branch_level {
    level base;
    const takers *who;
    level_mask masks[BL_MAX_NESTING + 1]; /* by depth; unused if all examples take the branch */
    shim_modes modes;
    uint64_t first_serial;
    entry *entries;
} branch_level;

static bool is_mapped_at(const level *at, bl_value tensor) {
    return cell_at(at, tensor) && cell_of(tensor)->batched;
}

bl_value takers_of(bl_value mask, takers *found) {
    TRY(mask = admit(mask));
    *found = (takers){.mask = mask};
    for (const cell *layer = cell_of(mask); layer; layer = cell_of(layer->inner)) {
        if (layer->batched) {
            found->floor = layer->owner;
            mask = layer->inner;
        }
    }
    if (!found->floor) {
        TRY(mask = is_tensor(mask) ? bl_item(mask) : mask);
        found->any = found->all = bl_as_int(mask) != 0;
        return BL_NONE;
    }
    level *previous = level_switch(found->floor->parent);
    bl_value any = bl_item(bl_any(mask)), all = bl_item(bl_all(mask));
    level_switch(previous);
    TRY(any);
    TRY(all);
    found->any = bl_as_int(any) != 0;
    found->all = bl_as_int(all) != 0;
    return BL_NONE;
}

/* Below a vmap, what takes the branch is each group of examples in which one does. */
static bl_value find_masks(branch_level *self) {
    bl_value mask = self->who->mask;
    for (level *at = self->base.parent; at != self->who->floor->parent; at = at->parent) {
        level_mask *here = &self->masks[at->depth];
        bool varies = is_mapped_at(at, mask);
        here->mask = mask = unwrap(at, mask);
        if (varies) {
            level_switch(at->parent);
            here->donor = bl_argmax(cast(mask, BL_UINT8), 0, true);
            mask = bl_any(mask);
            level_switch(&self->base);
            TRY(here->donor);
        }
    }
    return mask;
}

/* Tensors on their way in ---------------------------------------------------------------------- */

static bl_value protect(const branch_level *self, bl_value tensor);

static bl_value protect_at_vmap(const branch_level *self, level *at, bl_value tensor) {
    const level_mask *here = &self->masks[at->depth];
    bl_value inner = unwrap(at, tensor), filled = inner;
    bool mapped = is_mapped_at(at, tensor);
    level_switch(at->parent);
    if (mapped && !is_none(here->donor)) {
        dims column = {0}; /* [B] -> [B, 1, ...] */
        for (int64_t i = 0; i < bl_rank(inner); i++)
            dims_append(&column, i == 0 ? bl_size(inner, 0) : 1);
        filled = bl_where(bl_view(on_device_of(here->mask, inner), dims_value(&column)), inner,
                          bl_index_select(bl_detach(inner), 0, on_device_of(here->donor, inner)));
    }
    filled = protect(self, filled);
    level_switch(at);
    if (filled.bits == inner.bits)
        return tensor;
    return mapped ? wrap(at, filled, true) : wrap_local(as_batch(at), filled);
}

static bl_value mask_cotangent(bl_value mask, bl_value call) {
    bl_value cotangent = bl_at(bl_at(call, 0), 0);
    return BL_TUPLE(is_none(cotangent) ? cotangent
                                       : bl_where(on_device_of(mask, cotangent), cotangent, 0));
}

typedef struct call_below {
    const branch_level *branch;
    bl_value primal, tangent;
} call_below;

static bl_value protect_below(void *context) {
    call_below *pair = context;
    pair->tangent = protect(pair->branch, pair->tangent);
    return pair->primal = protect(pair->branch, pair->primal);
}

/* A weight that all examples share stays one tensor; only its gradient is masked. */
static bl_value protect_at_derivative(const branch_level *self, derivative_level *at,
                                      bl_value tensor) {
    call_below pair = {self, unwrap(&at->base, tensor),
                       at->forward ? derivative_tangent(at, tensor) : BL_NONE};
    TRY(derivative_below(at, protect_below, &pair));
    if (!cell_at(&at->base, tensor))
        return pair.primal;
    bl_value outputs = BL_TUPLE(pair.primal);
    if (at->forward)
        return bl_at(derivative_attach_tangents(at, outputs, BL_TUPLE(pair.tangent)), 0);
    bl_value pullback = function_with_state(mask_cotangent, self->masks[at->base.depth].mask);
    return bl_at(derivative_attach_pullback(at, BL_TUPLE(tensor), outputs, pullback), 0);
}

/* Whether a value is a tensor that belongs to the floor or to a level inside it. */
static bool may_vary(const branch_level *self, bl_value tensor) {
    return cell_of(tensor) && cell_of(tensor)->owner->depth >= self->who->floor->depth;
}

/* Gives the examples that are left out their donors' data, from the current level down. */
static bl_value protect(const branch_level *self, bl_value tensor) {
    level *at = level_current();
    if (!may_vary(self, tensor))
        return tensor;
    if (as_batch(at))
        return protect_at_vmap(self, at, tensor);
    if (as_derivative(at))
        return protect_at_derivative(self, as_derivative(at), tensor);
    level_switch(at->parent);
    bl_value filled = protect(self, unwrap(at, tensor));
    level_switch(at);
    return cell_at(at, tensor) ? bl_where(self->masks[at->depth].mask, tensor, bl_detach(filled))
                               : filled;
}

static bool was_made_inside(const branch_level *self, bl_value tensor) {
    return may_vary(self, tensor) && cell_of(tensor)->serial >= self->first_serial;
}

static bl_value add_entry(branch_level *self, bl_value tensor) {
    bl_value inside = self->who->all ? tensor : protect(self, tensor);
    TRY(inside);
    entry *added = memory_new(1, sizeof *added);
    if (!added)
        return OUT_OF_MEMORY;
    *added = (entry){value_retain(tensor), value_retain(inside), self->entries};
    self->entries = added;
    return inside;
}

static bl_value enter_from_below(branch_level *self, bl_value tensor) {
    tensor = admit(tensor);
    if (!may_vary(self, tensor))
        return tensor;
    for (const entry *known = self->entries; known; known = known->next)
        if (tensor_of(known->outside) == tensor_of(tensor))
            return value_hold(known->inside);
    return add_entry(self, tensor);
}

/* An entry serves the whole branch, so it is made in the branch's modes, not in its first use's. */
static bl_value enter(level *base, bl_value tensor) {
    branch_level *self = (branch_level *)base;
    if (!is_tensor(tensor) || was_made_inside(self, tensor))
        return tensor;
    shim_modes saved = shim_get_modes();
    shim_set_modes(&self->modes);
    level *previous = level_switch(base->parent);
    bl_value inside = enter_from_below(self, tensor);
    level_switch(previous);
    shim_set_modes(&saved);
    return inside;
}

static bl_value enter_leaf(bl_value leaf, void *base) {
    return enter(base, leaf);
}

/* Ops ------------------------------------------------------------------------------------------ */

static bool is_writable(const branch_level *self, bl_value tensor) {
    for (const entry *known = self->entries; known; known = known->next)
        if (share_memory(tensor, known->inside))
            return false;
    return was_made_inside(self, tensor);
}

static bl_value run_op(level *base, const op_record *op, const bl_value *given) {
    /* The dispatcher has entered most, but not what a closed level's wrapper stood for. */
    bl_value args[OP_MAX_ARGS] = {0};
    for (int i = 0; i < op->param_count; i++)
        TRY(args[i] = op->tensor_params >> i & 1 ? tree_map(given[i], enter_leaf, base) : given[i]);
    uint64_t written = op_writes(op, args);
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);)
        if (written >> walk.param & 1 && !is_writable((branch_level *)base, walk.tensor))
            return fail("cannot write into `%s` (%s), which was made outside a branch or a loop "
                        "body that runs for only some examples. Clone it there and return it",
                        op->params[walk.param].name, describe(walk.tensor));
    return dispatch_below(base, op, args);
}

static const level_type branch_type = {.name = "branch", .run = run_op, .substitute = enter};

bool branch_divides(const level *any, bl_value axis) {
    bl_value mask = any->type == &branch_type ? ((const branch_level *)any)->who->mask : BL_NONE;
    for (const cell *layer = cell_of(mask); layer; layer = cell_of(layer->inner))
        if (layer->batched && as_batch(layer->owner)->axis.bits == axis.bits)
            return true;
    return false;
}

static bl_value run_branch(branch_level *self, bl_value f, bl_value args) {
    self->modes = shim_get_modes();
    self->modes.grad = !self->modes.inference;
    if (!self->who->all)
        TRY(find_masks(self));
    self->first_serial = cell_next_serial();
    return admit(bl_apply(f, args));
}

bl_value branch_call(const takers *who, bl_value f, bl_value args) {
    if (!who->floor)
        return admit(bl_apply(f, args));
    level *base;
    TRY(level_open(&branch_type, sizeof(branch_level), &base));
    branch_level *self = (branch_level *)base;
    self->who = who;
    bl_scope scope = bl_enter();
    bl_value result = bl_leave(scope, run_branch(self, f, args));
    for (entry *next; self->entries; self->entries = next) {
        next = self->entries->next;
        value_release(self->entries->outside);
        value_release(self->entries->inside);
        memory_free(self->entries);
    }
    level_close(base);
    return result;
}
