/* Activation checkpointing inside transforms.
 *
 * A host checkpoints a region by running its code again in the backward pass. By then the
 * transforms around it have ended, and a module has its own parameters back. So what is run again
 * here is the list of kernels that the region called, on the plain tensors under all wrappers. The
 * host's side of it is in host.h.
 */
#ifndef DISPATCH_CHECKPOINT_H
#define DISPATCH_CHECKPOINT_H

#include "ops/catalog.h"

/* Calls one of libtorch's kernels, and lists the call in this thread's region, if any. */
bl_value checkpoint_run(const op_record *op, const bl_value *args);

bool checkpoint_is_open(void);

/* Says that this thread's region, if any, does more than its list shows. */
void checkpoint_give_up(const char *reason);

#endif
