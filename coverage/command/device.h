/* The device that the checks run on: the CPU, unless another is chosen. */
#ifndef COVERAGE_COMMAND_DEVICE_H
#define COVERAGE_COMMAND_DEVICE_H

#include "ops/catalog.h"
#include "value/value.h"

/* Gives a string that names it in reports, such as "cuda (NVIDIA H100)", or why it cannot be used.
 * Only workers touch the device, since a process that has done so cannot fork any more. */
bl_value device_choose(const char *name);

const char *device_name(void);
bool device_is_cpu(void);
bool device_has_kernel(const op_record *op);

/* A dense tensor on the device. Any other value stays as it is. */
bl_value placed(bl_value value);

/* False once a kernel's assertion has left the device unusable for this process. */
bool device_works(void);

#endif
