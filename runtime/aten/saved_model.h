/* What running a saved model needs of libtorch: TorchScript's modules, and autocast's switches.
 * Conventions: see shim.h. */
#ifndef ATEN_SAVED_MODEL_H
#define ATEN_SAVED_MODEL_H

#include "aten/shim.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Loads a TorchScript file onto the CPU. Pushes the module, and a dict of its parameters. */
bool shim_script_load(const char *path, shim_stack *stack);

/* Replaces a module and the arguments after it with the result of its `forward`. A tuple may stand
 * for a list. */
bool shim_script_forward(shim_stack *stack);

/* Replaces the top `count` entries with a tuple of them, or a dict of which they are the keys and
 * values in turn. */
bool shim_pack(shim_stack *stack, size_t count, bool is_dict);

/* The reverse, for a list too. `*count` is -1 if the top entry is no container. */
bool shim_unpack(shim_stack *stack, ptrdiff_t *count, bool *is_dict);

typedef struct shim_autocast {
    bool enabled, caches;
    int dtype; /* -1 leaves it as it is */
} shim_autocast;

/* Exchanges this thread's settings for a kind of device, such as "cpu", with `*settings`. */
bool shim_swap_autocast(const char *device, shim_autocast *settings);

#ifdef __cplusplus
}
#endif

#endif
