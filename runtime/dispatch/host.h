/* What a host with an interpreter of its own, such as Python, does for the runtime and tells it.
 *
 * The functions that end in an underscore are exported for the language modules, which are built
 * together with the library. They are no part of the public API.
 */
#ifndef DISPATCH_HOST_H
#define DISPATCH_HOST_H

#include <batchlift/function.h>

typedef struct host_hooks {
    /* None, or the error with which the thread's call must end, as after Ctrl-C. */
    bl_value (*check_interrupt)(void);
    /* Frees unreachable objects, and looks further as `effort` rises from 0. False if it cannot. */
    bool (*collect_garbage)(int effort);
    /* Whether the thread is in a function of the host's, which an op's error would leave. */
    bool (*is_in_callback)(void);
} host_hooks;

/* `hooks` must last until they are replaced. NULL removes them. */
BL_API void bl_host_set_hooks_(const host_hooks *hooks);

/* None if libtorch's own autograd can differentiate the tree `outputs` by the tree `inputs` here,
 * or else an error that names `what`. `inputs` is none for a pass to all leaves, and empty for a
 * hook on `outputs`. */
BL_API bl_value bl_host_check_autograd_(const char *what, bl_value outputs, bl_value inputs);

/* Whether a transform is running on this thread, and whether its ops are being recorded. */
BL_API bool bl_host_is_transforming_(void);
BL_API bool bl_host_is_recording_(void);

/* Whether that recording's tensors stand in for those of any example or step. */
BL_API bool bl_host_is_tracing_(void);

/* bl_compile. `vmap_dims` is none, or (in_dims, out_dims) if `f` does nothing but call such a vmap
 * without a named axis. Arguments past the end of a tuple `in_dims` are shared. */
BL_API bl_value bl_host_compile_(bl_value f, int64_t cache_size, bl_value vmap_dims);

/* Tells this thread's recording, if any, that the function depends on more than it can see. */
BL_API void bl_host_note_unseen_(const char *reason);

/* Whether an enclosing vmap has a value of this tensor for each example. */
BL_API bool bl_host_varies_(bl_value tensor);

/* A plain tensor without history that holds what the host reads from `tensor`: see read_agreed. */
BL_API bl_value bl_host_read_(bl_value tensor, const char *read, bool in_place);

/* What stands in the graph, inside a transform, for the tuple of a backward pass's inputs. */
BL_API bl_value bl_host_autograd_inputs_(bl_value inputs);

/* Begins a checkpointed region (checkpoint.h) on this thread, and gives an object for it. Gives
 * none inside another region or a recording, where the host need do nothing more. */
BL_API bl_value bl_host_checkpoint_begin_(void);

/* For each tensor that autograd saves meanwhile: gives an object that stands for it. */
BL_API bl_value bl_host_checkpoint_pack_(bl_value region, bl_value tensor);

/* Ends the region, and lets go of the saved tensors that it can compute again. Gives none, or a
 * string that says why it keeps them. */
BL_API bl_value bl_host_checkpoint_end_(bl_value region);

BL_API bl_value bl_host_checkpoint_unpack_(bl_value packed);

/* Gives a warning, if the process's fallback is to warn. */
BL_API void bl_host_warn_(const char *message);

BL_API bool bl_host_is_ragged_(bl_value value);

/* Makes messages call a fresh closure an object of that class. The name must last as long. */
BL_API void bl_host_name_object_(bl_value closure, const char *class_name);

/* False while libtorch keeps a transform's ops from the dispatcher, as in torch.tensor([x]). */
BL_API bool bl_host_sees_ops_(void);

/* The plain tensor under all wrappers, for its dtype and device. */
BL_API bl_value bl_host_unwrapped_(bl_value tensor);

/* An error may stand for an exception of the host's that libtorch threw, which only libtorch's
 * binding can give back. This then calls `run_any_op`, whose op throws it again, and gives that
 * call's result. Any other value is returned as it is. */
BL_API bl_value bl_host_rethrow_(bl_value outcome, bl_callback run_any_op);

/* Long work calls this between its steps. It is cheap. Returns none or an error. */
bl_value check_interrupt(void);

bool collect_garbage(int effort);
bool host_has_exceptions(void);

#endif
