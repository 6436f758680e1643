#include "coverage/command/device.h"

#include "coverage/command/jobs.h"

#include "value/tensor.h"

#include <batchlift/ops.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

static const char *chosen = "cpu";

const char *device_name(void) {
    return chosen;
}

bool device_is_cpu(void) {
    return strcmp(chosen, "cpu") == 0;
}

bool device_has_kernel(const op_record *op) {
    unsigned own = strncmp(device_name(), "cuda", 4) == 0 ? SHIM_CUDA_KERNEL : SHIM_CPU_KERNEL;
    return op->traits & (SHIM_COMPOSITE | SHIM_EXPLICIT_COMPOSITE | own);
}

bl_value placed(bl_value value) {
    if (device_is_cpu() || !meta_of(value).dense)
        return value;
    return bl_to(value, chosen, bl_dtype_of(value));
}

static bl_value try_device(void) {
    bl_value one = bl_ones(1, BL_NONE, BL_NONE, chosen), read = bl_item(one);
    return bl_failed(read) ? read : one;
}

bool device_works(void) {
    if (device_is_cpu())
        return true;
    bl_scope outer = bl_enter(), scope = bl_enter();
    bool works = !bl_failed(bl_leave(scope, try_device()));
    bl_leave(outer, BL_NONE);
    return works;
}

typedef struct finding {
    bool usable;
    char text[256];
} finding;

static void look_at_device(size_t index, void *result, void *unused) {
    (void)index, (void)unused;
    finding *found = result;
    bl_value tensor = try_device();
    shim_meta meta = meta_of(tensor);
    found->usable = !bl_failed(tensor);
    if (!found->usable) {
        const char *cause = bl_message(tensor);
        snprintf(found->text, sizeof found->text, "%.*s", (int)strcspn(cause, "\n"), cause);
    } else if (meta.device_type == SHIM_CUDA &&
               !dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD)) {
        snprintf(found->text, sizeof found->text, " (stand-in)");
    }
}

static void take_finding(size_t index, const void *result, const char *crash, void *context) {
    (void)index;
    finding *found = context;
    *found = *(const finding *)result;
    if (crash)
        snprintf(found->text, sizeof found->text, "trying it %s", crash);
}

bl_value device_choose(const char *name) {
    chosen = name;
    finding found = {.usable = true};
    job_list job = {"", 1, sizeof found, look_at_device, take_finding, &found};
    if (!device_is_cpu())
        TRY(jobs_run(&job, &(job_settings){.workers = 1}));
    return found.usable ? format_string("%s%s", name, found.text)
                        : fail("cannot use the device \"%s\": %s", name, found.text);
}
