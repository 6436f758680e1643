#include "dispatch/reading.h"

#include "dispatch/dispatch.h"
#include "value/tensor.h"

#include <batchlift/ops.h>

static bl_value first_example(void *context) {
    bl_value all = *(bl_value *)context;
    if (bl_size(all, 0) > 0)
        return bl_select_int(all, 0, 0);
    dims sizes = sizes_of(all);
    dims_remove(&sizes, 0);
    return bl_new_zeros(all, dims_value(&sizes));
}

bl_value read_agreed(bl_value tensor, const char *read, bool in_place) {
    const cell *wrapped = cell_of(tensor);
    if (!wrapped)
        return tensor;
    bl_value all = read_agreed(wrapped->inner, read, in_place);
    if (!wrapped->batched || bl_failed(all))
        return all;
    TRY(wrapped->owner->type->agree(wrapped->owner, in_place ? BL_NONE : all, read));
    return run_unseen(first_example, &all);
}

void note_unseen(const char *reason) {
    recording_level *recording = current_recording();
    if (recording && is_none(recording->unseen))
        recording->unseen = value_retain(bl_string(reason));
}
