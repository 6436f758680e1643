/* Activation checkpointing inside transforms.
 *
 * A host checkpoints a region by running its code again in the backward pass. By then the
 * transforms around it have ended, and a module has its own parameters back. So what is run again
 * here is the list of kernels that the region called, on the plain tensors under all wrappers.
 */
#ifndef DISPATCH_CHECKPOINT_H
#define DISPATCH_CHECKPOINT_H

#include "ops/catalog.h"

/* Begins a region on this thread, and gives an object for it. Gives none inside another region or a
 * recording, where the host need do nothing more. */
BL_API bl_value bl_host_checkpoint_begin_(void);

/* For each tensor that autograd saves meanwhile: gives an object that stands for it. */
BL_API bl_value bl_host_checkpoint_pack_(bl_value region, bl_value tensor);

/* Ends the region, and lets go of the saved tensors that it can compute again. Gives none, or a
 * string that says why it keeps them. */
BL_API bl_value bl_host_checkpoint_end_(bl_value region);

BL_API bl_value bl_host_checkpoint_unpack_(bl_value packed);

/* Calls one of libtorch's kernels, and lists the call in this thread's region, if any. */
bl_value checkpoint_run(const op_record *op, const bl_value *args);

/* Says that this thread's region, if any, does more than its list shows. */
void checkpoint_give_up(const char *reason);

#endif
