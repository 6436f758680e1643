#include "dispatch/kernel_list.h"

#include "dispatch/dispatch.h"
#include "dispatch/random.h"
#include "ops/boxed.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>

/* Memory, as tensors of one dtype see it. A tensor is a place in that, so views need no calls. */
typedef struct listed_buffer {
    const void *memory;
    shim_watch *watch; /* keeps other memory from taking that identity */
    int type;
    /* For memory from outside, retained: a tensor over it and its count of writes, or, once the
     * calls write to it, a copy of all that it held before. */
    bl_value outside;
    int64_t version;
    bool is_copy;
} listed_buffer;

typedef struct place {
    bl_value buffer, sizes, strides, offset;
} place;

/* `args` has a dict that holds a place for each tensor, and `results` a buffer's number or none for
 * each. */
typedef struct listed_call {
    bl_value op, args, results, mark;
} listed_call;

static int type_of(bl_value tensor) {
    shim_meta meta = meta_of(tensor);
    return meta.dtype << 2 | meta.conjugate << 1 | meta.negative;
}

/* With `type` negative, of any type. */
static listed_buffer *find_buffer(const kernel_list *self, const void *memory, int type) {
    for (size_t i = self->buffer_count; i-- > 0;)
        if (self->buffers[i].memory == memory && (type < 0 || self->buffers[i].type == type))
            return &self->buffers[i];
    return NULL;
}

static listed_buffer *add_buffer(kernel_list *self, bl_value tensor, bool is_outside) {
    int64_t bytes;
    shim_watch *watch = grow_array(&self->buffers, self->buffer_count, sizeof *self->buffers)
                            ? shim_watch_memory(tensor_of(tensor), &bytes)
                            : NULL;
    if (!watch)
        return NULL;
    self->buffers[self->buffer_count] = (listed_buffer){
        memory_identity(tensor), watch, type_of(tensor),
        is_outside ? value_retain(tensor) : BL_NONE, shim_version(tensor_of(tensor))};
    return &self->buffers[self->buffer_count++];
}

static bl_value place_in(const kernel_list *self, const listed_buffer *buffer, bl_value tensor) {
    dims strides = strides_of(tensor);
    return PACK(place, bl_int(buffer - self->buffers), bl_shape(tensor), dims_value(&strides),
                bl_int(meta_of(tensor).offset));
}

bl_value kernel_list_place(const kernel_list *self, bl_value tensor) {
    const listed_buffer *buffer = find_buffer(self, memory_identity(tensor), type_of(tensor));
    return buffer && is_none(buffer->outside) ? place_in(self, buffer, tensor) : BL_NONE;
}

/* Listing -------------------------------------------------------------------------------------- */

static bool has_elements(bl_value value) {
    shim_meta meta = meta_of(value);
    return is_tensor(value) && meta.dense && !meta.zero && !meta.wrapped_number && meta.numel > 0;
}

static bl_value as_place(bl_value leaf, void *context) {
    kernel_list *self = context;
    if (!has_elements(leaf))
        return leaf;
    const listed_buffer *buffer = find_buffer(self, memory_identity(leaf), type_of(leaf));
    const listed_buffer *alias = buffer ? NULL : find_buffer(self, memory_identity(leaf), -1);
    if (alias && (is_none(alias->outside) || alias->is_copy))
        self->obstacle = "a tensor is seen as another dtype, without an op";
    buffer = buffer ? buffer : add_buffer(self, leaf, true);
    return buffer ? BL_DICT("place", place_in(self, buffer, leaf)) : OUT_OF_MEMORY;
}

static bl_value copy_of_memory(void *tensor) {
    bl_value any = *(bl_value *)tensor;
    int64_t bytes = 0;
    shim_watch_free(shim_watch_memory(tensor_of(any), &bytes));
    return bl_clone(bl_as_strided(any, BL_TUPLE(bytes / (int64_t)dtype_size(any)), BL_TUPLE(1), 0));
}

static bl_value prepare_write(kernel_list *self, const op_record *op, bl_value target) {
    listed_buffer *buffer =
        has_elements(target) ? find_buffer(self, memory_identity(target), type_of(target)) : NULL;
    if (!buffer || op_is(op, REBINDS) || op->traits & SHIM_IN_PLACE_VIEW) {
        self->obstacle = buffer || op->form != FORM_IN_PLACE ? "an op gives a tensor other memory"
                                                             : self->obstacle;
        return BL_NONE;
    }
    if (is_none(buffer->outside) || buffer->is_copy)
        return BL_NONE;
    for (size_t i = 0; i < self->buffer_count; i++)
        if (self->buffers[i].memory == buffer->memory && self->buffers[i].type != buffer->type)
            self->obstacle = "a tensor from outside is written to as another dtype";
    bl_value copy = run_unseen(copy_of_memory, &target);
    TRY(copy);
    value_release(buffer->outside);
    buffer->outside = value_retain(copy);
    buffer->is_copy = true;
    return BL_NONE;
}

typedef struct results_walk {
    kernel_list *list;
    bool is_outside, has_new;
} results_walk;

static bl_value note_result(bl_value leaf, void *context) {
    results_walk *walk = context;
    if (!has_elements(leaf) || find_buffer(walk->list, memory_identity(leaf), type_of(leaf)))
        return BL_NONE;
    const listed_buffer *alias = find_buffer(walk->list, memory_identity(leaf), -1);
    bool is_outside = alias ? !is_none(alias->outside) && !alias->is_copy : walk->is_outside;
    walk->has_new |= !is_outside;
    if (!add_buffer(walk->list, leaf, is_outside))
        return OUT_OF_MEMORY;
    return is_outside ? BL_NONE : bl_int((int64_t)walk->list->buffer_count - 1);
}

bl_value kernel_list_add(kernel_list *self, const op_record *op, const bl_value *args) {
    bl_value places = tree_map(bl_tuple((size_t)op->param_count, args), as_place, self);
    TRY(places);
    bool reshapes = op->form == FORM_IN_PLACE_VIEW && op->base->is_view;
    uint64_t written = reshapes ? 0 : op_writes(op, args);
    for (tensor_walk walk = walk_tensors(op, args); written && next_tensor(&walk);)
        if (written >> walk.param & 1)
            TRY(prepare_write(self, op, walk.tensor));
    bl_value mark = op_draws(op, args) ? random_mark(op, args) : BL_NONE;
    /* Autocast is off when the calls run again, so what it acts on is kept. */
    results_walk walk = {self, !written && op_autocasts(op, args)};
    bl_value results = call_libtorch(op, args, SHIM_ENTER_PLAIN);
    bl_value call = PACK(listed_call, (bl_value){op->id}, places,
                         tree_map(bl_tree_leaves(results), note_result, &walk), mark);
    TRY(call);
    if (!walk.has_new && !written)
        return results;
    if (!grow_array(&self->calls, self->call_count, sizeof *self->calls))
        return OUT_OF_MEMORY;
    self->calls[self->call_count++] = value_retain(call);
    return results;
}

/* Running again -------------------------------------------------------------------------------- */

static bl_value tensor_at(const bl_value *buffers, bl_value packed) {
    place at = UNPACK(place, packed);
    return bl_as_strided(buffers[bl_as_int(at.buffer)], at.sizes, at.strides, at.offset);
}

static bl_value with_tensors(const bl_value *buffers, bl_value argument) {
    if (bl_kind_of(argument) == BL_KIND_DICT)
        return tensor_at(buffers, items_of(argument)[0]);
    if (!is_tuple(argument))
        return argument;
    bl_value *items = scratch(item_count(argument), sizeof *items);
    for (size_t i = 0; items && i < item_count(argument); i++)
        items[i] = with_tensors(buffers, items_of(argument)[i]);
    return items ? with_items(argument, items) : OUT_OF_MEMORY;
}

static bl_value run_call(listed_call call, bl_value *buffers) {
    bool exact;
    const op_record *op = op_of_function(call.op, &exact);
    bl_value args = op ? with_tensors(buffers, call.args) : fail("an op has been unloaded");
    TRY(args);
    bl_value now = is_none(call.mark) ? BL_EMPTY : random_marks_now(BL_TUPLE(call.mark));
    TRY(now);
    TRY(is_none(call.mark) ? BL_NONE : random_rewind(call.mark));
    bl_value results = bl_tree_leaves(dispatch(op, items_of(args)));
    TRY(random_rewind_all(now));
    TRY(results);
    for (size_t i = 0; i < item_count(call.results); i++)
        if (!is_none(items_of(call.results)[i]))
            TRY(buffers[bl_as_int(items_of(call.results)[i])] = bl_at(results, i));
    return BL_NONE;
}

bl_value kernel_list_run(const kernel_list *self, bl_value places) {
    bl_value *buffers = scratch(self->buffer_count, sizeof *buffers);
    bl_value *found = scratch(item_count(places), sizeof *found);
    if (!buffers || !found)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < self->buffer_count; i++) {
        const listed_buffer *buffer = &self->buffers[i];
        if (is_tensor(buffer->outside) && !buffer->is_copy &&
            shim_version(tensor_of(buffer->outside)) != buffer->version)
            return fail(
                "a checkpoint needs %s, which has since been modified by an inplace operation",
                describe(buffer->outside));
        TRY(buffers[i] = buffer->is_copy ? bl_clone(buffer->outside) : buffer->outside);
    }
    for (size_t i = 0; i < self->call_count; i++)
        TRY(run_call(UNPACK(listed_call, self->calls[i]), buffers));
    for (size_t i = 0; i < item_count(places); i++)
        found[i] = tensor_at(buffers, items_of(places)[i]);
    return bl_tuple(item_count(places), found);
}

void kernel_list_free(kernel_list *self) {
    for (size_t i = 0; i < self->buffer_count; i++) {
        shim_watch_free(self->buffers[i].watch);
        value_release(self->buffers[i].outside);
    }
    for (size_t i = 0; i < self->call_count; i++)
        value_release(self->calls[i]);
    memory_free(self->buffers);
    memory_free(self->calls);
    *self = (kernel_list){0};
}
