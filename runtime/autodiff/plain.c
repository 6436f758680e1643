/* The level at which a function's own use of autograd works: see dispatch/restart.h.
 *
 * It is a reverse level that nobody but the function runs backward. A tensor from outside that
 * requires grad has a *mirror* here, a leaf that ops get in its place.
 */
#include "autodiff/derivative.h"
#include "dispatch/restart.h"
#include "value/tensor.h"
#include "value/tree.h"

typedef struct mirror {
    bl_value source, wrapper; /* retained */
    bool is_argument;         /* the function has the wrapper itself */
} mirror;

typedef struct plain_level {
    derivative_level derivative;
    mirror *mirrors;
    size_t count;
} plain_level;

/* Code that asks requires_grad detaches a tensor without it, and would so lose a tangent too. */
static bool is_differentiated(bl_value tensor) {
    for (bl_value layer = tensor; cell_of(layer); layer = cell_of(layer)->inner) {
        derivative_level *owner = as_derivative(cell_of(layer)->owner);
        if (owner && owner->forward && derivative_tracks(owner, layer))
            return true;
    }
    return requires_grad_anywhere(tensor);
}

static const mirror *find_mirror(const plain_level *self, bl_value source) {
    const shim_tensor *wanted = tensor_of(source);
    for (size_t i = 0; i < self->count; i++)
        if (tensor_of(self->mirrors[i].source) == wanted)
            return &self->mirrors[i];
    return NULL;
}

static bl_value add_mirror(plain_level *self, bl_value source, bool is_argument) {
    level *base = &self->derivative.base;
    cell *below = cell_of(source);
    /* A level without a graph has no use for a requires_grad that the function has set. */
    bl_value wrapper =
        wrap(base, below && !below->owner->type->own_versions ? wrap_cell(below) : source, false);
    TRY(wrapper);
    shim_share_version(tensor_of(wrapper), tensor_of(source));
    if (is_differentiated(source) && !shim_set_requires_grad(tensor_of(wrapper)))
        return fail_from_shim();
    if (!grow_array(&self->mirrors, self->count, sizeof *self->mirrors))
        return OUT_OF_MEMORY;
    self->mirrors[self->count++] =
        (mirror){value_retain(source), value_retain(wrapper), is_argument};
    return wrapper;
}

static bool is_from_outside(const level *base, bl_value value) {
    return is_tensor(value) && meta_of(value).dense &&
           (!cell_of(value) || level_is_visible(cell_of(value)->owner, base->parent));
}

static bl_value substitute(level *base, bl_value tensor) {
    plain_level *self = (plain_level *)base;
    if (!is_from_outside(base, tensor))
        return tensor;
    bool is_tracked = is_differentiated(tensor);
    const mirror *known = is_tracked || cell_of(tensor) ? find_mirror(self, tensor) : NULL;
    if (known && (is_tracked || known->is_argument))
        return value_hold(known->wrapper);
    return is_tracked ? add_mirror(self, tensor, false) : tensor;
}

/* A plain tensor stays the caller's very object. */
static bl_value mirror_argument(bl_value leaf, void *context) {
    plain_level *self = context;
    if (!cell_of(leaf) || !is_from_outside(&self->derivative.base, leaf) ||
        !is_differentiable(leaf))
        return leaf;
    const mirror *known = find_mirror(self, leaf);
    return known ? value_hold(known->wrapper) : add_mirror(self, leaf, true);
}

/* The layer of a tensor that belongs to `owner`, or with NULL the plain one; none if it has none.
 */
static bl_value layer_at(const level *owner, bl_value tensor) {
    while (cell_of(tensor) && cell_of(tensor)->owner != owner)
        tensor = cell_of(tensor)->inner;
    return owner && !cell_of(tensor) ? BL_NONE : tensor;
}

/* Mirrors are leaves, so the graph here misses what one of them owes to another outside. */
static bl_value check_unrelated(const plain_level *self, const level *owner, bl_value inputs) {
    shim_tensor **sources = (shim_tensor **)scratch(item_count(inputs), sizeof *sources);
    if (!sources)
        return OUT_OF_MEMORY;
    size_t count = 0;
    for (size_t i = 0; i < self->count; i++)
        for (size_t k = 0; k < item_count(inputs) && count < item_count(inputs); k++)
            if (tensor_of(items_of(inputs)[k]) == tensor_of(self->mirrors[i].wrapper))
                sources[count++] = tensor_of(layer_at(owner, self->mirrors[i].source));
    for (size_t i = 0; count > 0 && i < self->count; i++) {
        shim_tensor *other = tensor_of(layer_at(owner, self->mirrors[i].source));
        bool stems = false;
        if (other && !shim_stems_from(other, count, sources, &stems))
            return fail_from_shim();
        if (stems)
            return fail("torch.autograd.grad cannot follow %s back to an input, since it was "
                        "computed from that outside the transform. Compute it inside the function",
                        describe(self->mirrors[i].source));
    }
    return BL_NONE;
}

static bl_value find_inputs(level *base, bl_value inputs) {
    TRY(inputs = admit(inputs));
    for (const level *owner = base->parent; owner; owner = owner->parent)
        if (owner->type->keeps_graph)
            TRY(check_unrelated((plain_level *)base, owner, inputs));
    TRY(check_unrelated((plain_level *)base, NULL, inputs));
    return inputs;
}

static bl_value source_at(const level *base, size_t index) {
    const plain_level *self = (const plain_level *)base;
    for (size_t i = 0; i < self->count; i++)
        if (is_differentiated(self->mirrors[i].source) && index-- == 0)
            return self->mirrors[i].source;
    return BL_NONE;
}

static const level_type plain_type = {.name = "autograd",
                                      .run = derivative_run,
                                      .substitute = substitute,
                                      .find_inputs = find_inputs,
                                      .follow_function = derivative_follow_function,
                                      .source_at = source_at,
                                      .own_versions = true,
                                      .keeps_graph = true,
                                      .serves_host = true};

static bl_value run_with_autograd(bl_value f, bl_value args) {
    derivative_level *opened;
    TRY(args = admit(args));
    TRY(derivative_open_as(&plain_type, sizeof(plain_level), &opened));
    plain_level *self = (plain_level *)opened;
    args = tree_map(args, mirror_argument, self);
    bl_value result = bl_failed(args) ? args : unwrap(&opened->base, admit(function_run(f, args)));
    for (size_t i = 0; i < self->count; i++) {
        value_release(self->mirrors[i].source);
        value_release(self->mirrors[i].wrapper);
    }
    memory_free(self->mirrors);
    opened->base.transparent++; /* a function that is returned may hold wrappers */
    TRY(derivative_close(opened));
    return result;
}

__attribute__((constructor)) static void offer_runner(void) {
    restart_set_runner(run_with_autograd);
}
