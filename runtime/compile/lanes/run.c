/* Runs a lane program on tensors. All that changes is local to the run. */
#include "compile/lanes/code.h"

#include "aten/direct.h"
#include "graph/edit.h"

#include <batchlift/ops.h>
#include <string.h>

/* Waking the other threads takes about a tenth of this. */
enum { THREADED_NANOSECONDS = 30000, TURNS_A_THREAD = 8 };

static lane_element element_of(bl_value ref) {
    return is_floating(ref)       ? LANE_REAL
           : dtype_size(ref) == 1 ? LANE_BOOL
           : dtype_size(ref) == 4 ? LANE_INT32
                                  : LANE_INT64;
}

static bl_value new_tensor(const struct lane_tensor *like) {
    shim_meta meta = meta_of(like->ref);
    dims strides = dims_of(like->strides);
    meta.strides = strides.at;
    return tensor_adopt(shim_empty(&meta));
}

/* `given`, or a copy of it that lies as the program expects. */
static bl_value as_expected(bl_value given, const struct lane_tensor *expected) {
    shim_meta meta = meta_of(given);
    dims strides = dims_of(expected->strides);
    if (same_strides(&meta, strides.at))
        return given;
    bl_value copy = new_tensor(expected), target = copy;
    for (int d = 0; d < strides.count; d++) {
        if (strides.at[d] == 0) {
            target = bl_narrow(target, d, 0, 1);
            given = bl_narrow(given, d, 0, 1);
        }
    }
    TRY(bl_copy_(target, given));
    return copy;
}

static char *new_memory(size_t bytes) {
    int64_t size = (int64_t)bytes;
    bl_value memory =
        tensor_adopt(shim_empty(&(shim_meta){dtype_code(BL_UINT8), 1, &size, &(int64_t){1}}));
    char *data = NULL;
    return !bl_failed(memory) && shim_const_data(tensor_of(memory), (const void **)&data) ? data
                                                                                          : NULL;
}

static bool pack(lane_access *access, int64_t count, int64_t width) {
    char *packed = new_memory((size_t)(count * width));
    for (int64_t i = 0; packed && i < count; i++)
        memcpy(packed + i * width, access->data + i * access->strides[LANE_AXES - 1] * width,
               (size_t)width);
    access->data = packed;
    access->strides[LANE_AXES - 1] = 1;
    return packed;
}

typedef struct found_tensor {
    char *data;
    int64_t width;
    lane_element element;
} found_tensor;

static bool find_accesses(const lane_program *p, const found_tensor *found, lane_access *accesses) {
    for (size_t i = 0; i < p->port_count; i++) {
        const struct lane_port *port = &p->ports[i];
        const found_tensor *tensor = &found[port->tensor];
        accesses[i] = (lane_access){tensor->data + port->offset * tensor->width,
                                    {port->strides[0], port->strides[1], port->strides[2]},
                                    tensor->element};
        if (port->is_packed && !pack(&accesses[i], p->code.axes[LANE_AXES - 1], tensor->width))
            return false;
    }
    return true;
}

static bl_value run_tiles(const lane_program *p, const lane_access *accesses,
                          const lane_repeats *repeats) {
    const lane_code *code = &p->code;
    int64_t tiles = (code->axes[0] * code->axes[1] * code->axes[2] - 1) / lanes_in_tile(code) + 1;
    int64_t workers = p->nanoseconds < THREADED_NANOSECONDS && !repeats ? 1 : shim_thread_count();
    workers = workers < tiles ? workers : tiles;
    size_t uniform_bytes = code->uniform_count * UNIFORM_BYTES;
    char *memory = new_memory(uniform_bytes + (size_t)workers * (code->register_count + 1) *
                                                  (size_t)code->blocks * LANE_BLOCK_BYTES);
    if (!memory)
        return OUT_OF_MEMORY;
    lane_run run = {code,   accesses,
                    memory, memory + uniform_bytes,
                    tiles,  (tiles - 1) / (workers * TURNS_A_THREAD) + 1,
                    repeats};
    kernel work = p->kernels->run_lanes[code->is_double];
    work(-1, 0, &run);
    if (workers > 1)
        shim_parallel(workers, work, &run);
    else
        work(0, 1, &run);
    return run.failed ? fail("a factorisation has failed") : bl_bool(run.is_unfinished);
}

/* Gives the tuple of the outputs: `targets`, or if that is none, new tensors. */
static bl_value find_tensors(const lane_program *p, bl_value inputs, bl_value targets,
                             lane_access *accesses) {
    TRY(inputs);
    TRY(targets);
    bl_value *tensors = scratch(p->tensor_count, sizeof *tensors);
    found_tensor *found = scratch(p->tensor_count, sizeof *found);
    if (!tensors || !found || !accesses)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < p->tensor_count; i++) {
        TRY(tensors[i] = i < p->input_count ? as_expected(items_of(inputs)[i], &p->tensors[i])
                         : is_none(targets) ? new_tensor(&p->tensors[i])
                                            : bl_at(targets, i - p->input_count));
        found[i] = (found_tensor){NULL, (int64_t)dtype_size(tensors[i]), element_of(tensors[i])};
        if (!shim_const_data(tensor_of(tensors[i]), (const void **)&found[i].data))
            return fail_from_shim();
    }
    return find_accesses(p, found, accesses)
               ? bl_tuple(p->tensor_count - p->input_count, tensors + p->input_count)
               : OUT_OF_MEMORY;
}

static bl_value run_program(bl_value object, bl_value inputs) {
    const lane_program *p = lane_program_of(object);
    lane_access *accesses = scratch(p->port_count, sizeof *accesses);
    bl_value outputs = find_tensors(p, inputs, BL_NONE, accesses);
    TRY(outputs);
    TRY(run_tiles(p, accesses, NULL));
    return outputs;
}

bl_value lane_function(bl_value program) {
    return function_with_state(run_program, program);
}

const lane_program *lane_program_in(bl_value function) {
    return lane_program_of(function_state(function, run_program));
}

bl_value lane_repeat(const lane_program *p, bl_value inputs, bl_value targets, size_t mask,
                     int64_t count) {
    lane_access *accesses = scratch(p->port_count, sizeof *accesses);
    TRY(find_tensors(p, inputs, targets, accesses));
    lane_repeats repeats = {.count = count};
    while (p->ports[repeats.mask].tensor != p->input_count + mask)
        repeats.mask++;
    return run_tiles(p, accesses, &repeats);
}
