#include "dispatch/random.h"

#include <batchlift/tensor.h>

typedef struct generator_mark {
    bl_value generator, device, state;
} generator_mark;

static bl_value named_argument(const op_record *op, const bl_value *args, const char *name) {
    int index = op_param_index(op, name);
    return index < 0 ? BL_NONE : args[index];
}

static generator_mark generator_of(const op_record *op, const bl_value *args) {
    bl_value device = named_argument(op, args, "device");
    tensor_walk first = walk_tensors(op, args);
    if (is_none(device))
        device = next_tensor(&first) ? bl_device_of(first.tensor) : bl_string("cpu");
    return (generator_mark){named_argument(op, args, "generator"), device};
}

static const shim_object *object_of(generator_mark mark) {
    return object_payload(mark.generator, shim_object_free);
}

static bl_value mark_now(generator_mark mark) {
    TRY(mark.device);
    shim_tensor *state = shim_generator_state(object_of(mark), bl_as_string(mark.device));
    return PACK(generator_mark, mark.generator, mark.device, tensor_adopt(state));
}

bl_value random_mark(const op_record *op, const bl_value *args) {
    return mark_now(generator_of(op, args));
}

bl_value random_mark_first(bl_value *marks, const op_record *op, const bl_value *args) {
    generator_mark wanted = generator_of(op, args);
    for (size_t i = 0; i < item_count(*marks); i++) {
        generator_mark known = UNPACK(generator_mark, items_of(*marks)[i]);
        if (bl_same(known.device, wanted.device) &&
            shim_object_identity(object_of(known)) == shim_object_identity(object_of(wanted)))
            return BL_NONE;
    }
    return random_add_mark(marks, op, args);
}

bl_value random_marks_now(bl_value marks) {
    bl_value now = BL_EMPTY;
    for (size_t i = 0; i < item_count(marks); i++)
        now = tuple_append(now, mark_now(UNPACK(generator_mark, items_of(marks)[i])));
    return now;
}

bl_value random_add_mark(bl_value *marks, const op_record *op, const bl_value *args) {
    bl_value longer = tuple_append(*marks, random_mark(op, args));
    TRY(longer);
    value_release(*marks);
    *marks = value_retain(longer);
    return BL_NONE;
}

bl_value random_rewind(bl_value mark) {
    TRY(mark);
    generator_mark m = UNPACK(generator_mark, mark);
    /* No op does this, so a recording would miss it. It does notice a read of memory, and gives up.
     */
    bl_data_ptr(m.state);
    return shim_set_generator_state(object_of(m), bl_as_string(m.device), tensor_of(m.state))
               ? BL_NONE
               : fail_from_shim();
}

bl_value random_rewind_all(bl_value marks) {
    for (size_t i = item_count(marks); i-- > 0;)
        TRY(random_rewind(items_of(marks)[i]));
    return BL_NONE;
}
