/* A backward pass that the host starts on the GPU must exchange its cotangents with the other
 * ranks. This program links the C library alone, so it also shows that CUDA's kernels come with
 * that. */
#include <batchlift/batchlift.h>
#include <stdio.h>
#include <string.h>

static const char *gather_alone(void *exchanges, const void *own, void *all, const size_t *sizes) {
    ++*(int *)exchanges;
    memcpy(all, own, sizes[0]);
    return NULL;
}

static bl_value run_backward(bl_value args, void *exchanges) {
    bl_value x = bl_requires_grad_(bl_at(args, 0), true);
    bl_value total = bl_sum(bl_axis_sum(bl_square(x), "ranks"));
    int before = *(int *)exchanges;
    bl_value outcome = bl__backward(total, BL_TUPLE(x));
    if (bl_failed(outcome) || *(int *)exchanges > before)
        return outcome;
    return bl_error("the backward pass has exchanged nothing");
}

int main(void) {
    int exchanges = 0;
    bl_transport alone = {sizeof alone, 0, 1, &exchanges, gather_alone};
    bl_scope scope = bl_enter();
    bl_value args = BL_TUPLE(bl_ones(3, BL_FLOAT32, BL_NONE, "cuda"));
    bl_value outcome =
        bl_leave(scope, bl_apply_across(&alone, "ranks", bl_fn(run_backward, &exchanges), args));
    puts(bl_message(outcome));
    return bl_failed(outcome);
}
