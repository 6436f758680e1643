/* Wrappers, and the cells that they point to. */
#include "dispatch/level.h"
#include "value/lock.h"
#include "value/tensor.h"
#include "value/tree.h"

static _Thread_local uint64_t next_serial;

uint64_t cell_next_serial(void) {
    return next_serial;
}

cell *cell_retain(cell *wrapped) {
    atomic_fetch_add_explicit(&wrapped->references, 1, memory_order_relaxed);
    return wrapped;
}

void cell_release(cell *wrapped) {
    while (wrapped &&
           atomic_fetch_sub_explicit(&wrapped->references, 1, memory_order_acq_rel) == 1) {
        cell *source = wrapped->source;
        if (source) { /* any thread may let go of a view */
            lock(LOCK_VIEWS);
            wrapped->previous_view->next_view = wrapped->next_view;
            wrapped->next_view->previous_view = wrapped->previous_view;
            unlock(LOCK_VIEWS);
        }
        value_release(wrapped->view_args);
        value_release(wrapped->inner);
        level_release(wrapped->owner);
        memory_free(wrapped);
        wrapped = source;
    }
}

void cell_link_view(cell *view) {
    cell *root = view->root = view->source->root;
    lock(LOCK_VIEWS);
    view->next_view = root;
    view->previous_view = root->previous_view;
    view->previous_view->next_view = root->previous_view = view;
    unlock(LOCK_VIEWS);
}

/* Fails for a cell that another thread is in the middle of freeing. */
static bool retain_if_alive(cell *view) {
    int references = atomic_load(&view->references);
    while (references > 0 &&
           !atomic_compare_exchange_weak(&view->references, &references, references + 1))
        continue;
    return references > 0;
}

cell *cell_next_view(cell *root, cell *last) {
    lock(LOCK_VIEWS);
    cell *view = last->next_view;
    while (view != root && !retain_if_alive(view))
        view = view->next_view;
    unlock(LOCK_VIEWS);
    return view == root ? NULL : view;
}

bool cell_readable(const cell *wrapped) {
    for (; wrapped; wrapped = cell_of(wrapped->inner)) {
        const level_type *type = wrapped->owner->type;
        if (wrapped->batched || (type->readable && !type->readable(wrapped)))
            return false;
    }
    return true;
}

/* A wrapper on which autograd does not run shows the state of its inner tensor, as the loop's
 * would. That also makes a torch::autograd::Function leave a trace on it, which the dispatcher
 * looks for. */
static bl_value mirror_autograd(bl_value wrapper, const cell *wrapped) {
    if (wrapped->owner->type->own_versions || !is_tensor(wrapper))
        return wrapper;
    shim_share_version(tensor_of(wrapper), tensor_of(wrapped->inner));
    if (!shim_requires_grad(tensor_of(wrapped->inner)))
        return wrapper;
    wrapped->owner->hid_from_autograd = true;
    return shim_set_requires_grad(tensor_of(wrapper)) ? wrapper : fail_from_shim();
}

bl_value wrap_cell(cell *wrapped) {
    return mirror_autograd(
        tensor_adopt(shim_wrap(wrapped, tensor_of(wrapped->inner), wrapped->batched)), wrapped);
}

bl_value rewrap(bl_value wrapper, cell *wrapped) {
    if (!shim_rewrap(tensor_of(wrapper), wrapped, tensor_of(wrapped->inner), wrapped->batched))
        return fail_from_shim();
    return mirror_autograd(wrapper, wrapped);
}

bl_value show_written_shapes(const level *owner, const op_record *op, const bl_value *args) {
    for (tensor_walk walk = walk_tensors(op, args); op->written_params && next_tensor(&walk);)
        if (op->params[walk.param].written && cell_at(owner, walk.tensor))
            TRY(rewrap(walk.tensor, cell_of(walk.tensor)));
    return BL_NONE;
}

bl_value wrap(level *owner, bl_value inner, bool batched) {
    if (!is_tensor(inner))
        return fail_kind(inner, "what a transform wraps", "a tensor");
    shim_meta meta = meta_of(inner);
    if (!meta.dense)
        return fail("%s works on dense tensors only, not on sparse, nested or quantised ones",
                    owner->type->name);
    if (meta.rank > BL_MAX_RANK || meta.rank < batched)
        return fail("a tensor has at most %d dims, and one for each vmap", BL_MAX_RANK);
    cell *fresh = memory_new(1, sizeof *fresh);
    if (!fresh)
        return OUT_OF_MEMORY;
    level_retain(owner);
    atomic_init(&fresh->references, 1);
    fresh->owner = owner;
    fresh->serial = next_serial++;
    fresh->inner = value_retain(inner);
    fresh->batched = batched;
    fresh->root = fresh->next_view = fresh->previous_view = fresh;
    bl_value wrapper = wrap_cell(fresh);
    cell_release(fresh);
    return wrapper;
}

cell *cell_of(bl_value value) {
    const shim_tensor *tensor = tensor_of(value);
    return tensor ? shim_payload(tensor) : NULL;
}

cell *cell_at(const level *owner, bl_value value) {
    cell *wrapped = cell_of(value);
    return wrapped && wrapped->owner == owner ? wrapped : NULL;
}

/* The inner value is held, because a write can put another in its place. */
static bl_value unwrap_leaf(bl_value leaf, void *owner) {
    const cell *wrapped = cell_at(owner, leaf);
    return wrapped ? value_hold(wrapped->inner) : leaf;
}

bl_value unwrap(const level *owner, bl_value value) {
    return tree_map(value, unwrap_leaf, (void *)owner);
}

bool varies_by_example(bl_value tensor) {
    for (const cell *wrapped = cell_of(tensor); wrapped; wrapped = cell_of(wrapped->inner))
        if (wrapped->batched)
            return true;
    return false;
}

bl_value unwrap_fully(bl_value tensor) {
    for (const cell *wrapped; (wrapped = cell_of(tensor));)
        tensor = wrapped->inner;
    return tensor;
}

static bl_value plain_leaf(bl_value leaf, void *unused) {
    (void)unused;
    return unwrap_fully(leaf);
}

bl_value plain_tensors(bl_value tree) {
    return tree_map(tree, plain_leaf, NULL);
}

const void *memory_identity(bl_value tensor) {
    const shim_tensor *plain = tensor_of(unwrap_fully(tensor));
    return plain ? shim_storage_identity(plain) : NULL;
}

bool share_memory(bl_value a, bl_value b) {
    const void *memory = memory_identity(a);
    return memory && memory == memory_identity(b);
}

bool same_elements(bl_value a, bl_value b) {
    shim_meta left = meta_of(unwrap_fully(a)), right = meta_of(unwrap_fully(b));
    bool same = share_memory(a, b) && left.dense && right.dense && left.dtype == right.dtype &&
                left.offset == right.offset && left.rank == right.rank;
    for (int i = 0; same && i < left.rank; i++)
        same = left.sizes[i] == right.sizes[i] && left.strides[i] == right.strides[i];
    return same || bl_same(a, b);
}

bool aliases_argument(const op_record *op, const bl_value *args, bl_value tensor) {
    const void *memory = op_is(op, ADOPTS_FRESH) ? NULL : memory_identity(tensor);
    for (tensor_walk walk = walk_tensors(op, args); memory && next_tensor(&walk);)
        if (memory_identity(walk.tensor) == memory)
            return true;
    return false;
}

bool requires_grad_anywhere(bl_value tensor) {
    for (; is_tensor(tensor); tensor = cell_of(tensor) ? cell_of(tensor)->inner : BL_NONE)
        if (shim_requires_grad(tensor_of(tensor)))
            return true;
    return false;
}

bool records_gradients(const op_record *op, const bl_value *args) {
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);)
        if (requires_grad_anywhere(walk.tensor))
            return shim_get_modes().grad;
    return false;
}
