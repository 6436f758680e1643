/* The level for a group of one example. It has no wrappers: the function gets the example's own
 * tensors, and may do with them whatever the loop may. The level only watches draws and writes. */
#include "value/op_id.h"
#include "value/tree.h"
#include "vmap/batch_level.h"

typedef struct single_level {
    batch_level batch;
    const void **made; /* a hash set of the memory that the function's ops have made */
    size_t made_count, room;
} single_level;

static const void **place_of(const single_level *self, const void *memory) {
    size_t i = hash_word(0, (uintptr_t)memory) & (self->room - 1);
    while (self->made[i] && self->made[i] != memory)
        i = (i + 1) & (self->room - 1);
    return &self->made[i];
}

static bool make_room(single_level *self) {
    const void **old = self->made;
    size_t old_room = self->room, room = old_room ? 2 * old_room : 64;
    const void **larger = (const void **)memory_new(room, sizeof *larger);
    if (!larger)
        return false;
    self->made = larger;
    self->room = room;
    for (size_t i = 0; i < old_room; i++)
        if (old[i])
            *place_of(self, old[i]) = old[i];
    memory_free((void *)old);
    return true;
}

bl_value single_adopt(batch_level *batch, bl_value tensor) {
    single_level *self = (single_level *)batch;
    const void *memory = memory_identity(tensor);
    if (!memory)
        return tensor;
    if (2 * self->made_count >= self->room && !make_room(self))
        return OUT_OF_MEMORY;
    const void **place = place_of(self, memory);
    self->made_count += !*place;
    *place = memory;
    return tensor;
}

static bool made_here(const level *base, bl_value tensor) {
    const single_level *self = (const single_level *)base;
    const void *memory = memory_identity(tensor);
    return !memory || (self->room && *place_of(self, memory));
}

typedef struct single_call {
    batch_level *level;
    const op_record *op;
    const bl_value *args;
} single_call;

static bl_value note_result(bl_value leaf, void *context) {
    const single_call *call = context;
    return aliases_argument(call->op, call->args, leaf) ? leaf : single_adopt(call->level, leaf);
}

static bl_value pass_on(level *base, const op_record *op, const bl_value *args) {
    /* A write can give a tensor other memory, and a vmap outside does so for a shared one. */
    bool writes_own = op->written_params & 1 && is_tensor(args[0]) && made_here(base, args[0]) &&
                      !op_is(op, REBINDS);
    single_call call = {(batch_level *)base, op, args};
    bl_value results = tree_map(dispatch_below(base, op, args), note_result, &call);
    if (writes_own)
        TRY(single_adopt(call.level, args[0]));
    return results;
}

static bl_value run_op(level *base, const op_record *op, const bl_value *args) {
    batch_level *self = (batch_level *)base;
    self->op_count++;
    if (!op_draws(op, args))
        return pass_on(base, op, args);
    if (op_is_composite(op))
        return call_composite(op, args);
    TRY(batch_permit_draw(self, op, args));
    return draw_logged(self, op, args, pass_on);
}

static void free_set(level *base) {
    memory_free((void *)((single_level *)base)->made);
}

static const level_type single_type = {
    .name = "vmap", .run = run_op, .made_here = made_here, .destroy = free_set};

batch_level *as_single(level *any) {
    return any && any->type == &single_type ? (batch_level *)any : NULL;
}

bl_value single_open(batch_level **opened) {
    level *base;
    TRY(level_open(&single_type, sizeof(single_level), &base));
    *opened = (batch_level *)base;
    (*opened)->is_single = true;
    return BL_NONE;
}
