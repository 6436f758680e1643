#include "dispatch/random.h"

#include <batchlift/tensor.h>

typedef struct generator_mark {
    bl_value generator, device, state;
} generator_mark;

static bl_value named_argument(const op_record *op, const bl_value *args, const char *name) {
    int index = op_param_index(op, name);
    return index < 0 ? BL_NONE : args[index];
}

bl_value random_mark(const op_record *op, const bl_value *args) {
    bl_value generator = named_argument(op, args, "generator");
    bl_value device = named_argument(op, args, "device");
    tensor_walk first = walk_tensors(op, args);
    if (is_none(device))
        TRY(device = next_tensor(&first) ? bl_device_of(first.tensor) : bl_string("cpu"));
    shim_tensor *state =
        shim_generator_state(object_payload(generator, shim_object_free), bl_as_string(device));
    return PACK(generator_mark, generator, device, tensor_adopt(state));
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
    return shim_set_generator_state(object_payload(m.generator, shim_object_free),
                                    bl_as_string(m.device), tensor_of(m.state))
               ? BL_NONE
               : fail_from_shim();
}
