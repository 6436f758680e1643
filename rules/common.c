#include "common.h"

#include "dispatch/host.h"
#include "dispatch/level.h"

#include <batchlift/ops.h>

bl_value require_all(bl_value condition, const char *message) {
    bl_value holds = bl_all_default(condition);
    int device = meta_of(holds).device_type;
    /* An assertion that fails on a GPU takes the process's CUDA context with it. */
    if (device != SHIM_CPU && device != SHIM_META)
        holds = bl_to(holds, "cpu", BL_BOOL);
    return bl__assert_async_msg(holds, message);
}

bl_value require_as_recorded(bl_value condition, const char *message) {
    const recording_level *recording = current_recording();
    if (recording && recording->replays_draws)
        bl_host_note_unseen_(
            "an op reads values after random numbers were drawn or a custom op ran");
    return require_all(condition, message);
}

bool leaves_check_to_kernel(bl_value index) {
    return meta_of(index).device_type != SHIM_CPU && current_recording();
}

bl_value require_in_range(bl_value index, int64_t size, const char *what) {
    bl_value message = format_string("%s is out of range for size %lld", what, (long long)size);
    return require_all(bl_logical_and(bl_ge(index, 0), bl_lt(index, size)), bl_as_string(message));
}

bl_value wrap_indices(bl_value index, int64_t size) {
    return bl_add(index, bl_lt(index, 0), size);
}

bl_value multiples(int64_t count, int64_t step, bl_value like) {
    bl_value device = bl_device_of(like);
    if (step == 0)
        return bl_zeros(BL_TUPLE(count), BL_INT64, BL_DEFAULT, device);
    return bl_arange_start_step(0, count * step, step, BL_INT64, BL_DEFAULT, device);
}

bl_value segments_of(bl_value offsets, int64_t count) {
    dims sizes = sizes_of(offsets);
    sizes.at[sizes.count > 0 ? sizes.count - 1 : 0] = count;
    bl_value positions = bl_contiguous(bl_expand(multiples(count, 1, offsets), dims_value(&sizes)));
    bl_value next =
        bl_searchsorted(bl_contiguous(offsets), positions, bl_bool(false), bl_bool(true));
    return bl_sub(next, 1);
}
