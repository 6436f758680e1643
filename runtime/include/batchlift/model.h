/* Saved PyTorch models as functions. Ownership and errors: see value.h. */
#ifndef BATCHLIFT_MODEL_H
#define BATCHLIFT_MODEL_H

#include <batchlift/value.h>

/* Each JSON file in an archive has at most this many bytes. */
#define BL_MAX_MODEL_JSON 250000000

/* Loads what torch.export.save or torch.jit.save wrote, whatever the file's name, on the CPU. Gives
 * the tuple (function, parameters). `parameters` is a dict of the floating and complex parameters,
 * named as in Python, and `function` takes (parameters, the model's inputs...). It holds the
 * buffers and constants.
 *
 * An exported model checks its inputs' shapes and dtypes. Where its first dim is a batch that may
 * be 1, it also takes one example without that dim, and then gives its outputs without it.
 *
 * One error lists all that the model needs and Batchlift lacks. A TorchScript file is code, which
 * loading runs. */
BL_API bl_value bl_load_model(const char *path);

/* The same for a file that is not trusted: it refuses TorchScript. */
BL_API bl_value bl_load_exported_model(const char *path);

#endif
