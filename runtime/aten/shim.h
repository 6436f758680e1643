/* The C face of libtorch: mechanism only, no rule and no policy.
 *
 * Nothing here throws. A function that fails returns false or NULL, and shim_last_error says why.
 * Tensors are borrowed when passed in, and new references when returned.
 */
#ifndef ATEN_SHIM_H
#define ATEN_SHIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct shim_tensor shim_tensor; /* a c10::TensorImpl */
typedef struct shim_op shim_op;         /* a c10::OperatorHandle */
typedef struct shim_stack shim_stack;   /* a boxed call's arguments, then its results */
typedef struct shim_object shim_object; /* a c10::IValue */
typedef struct shim_graph shim_graph;   /* the two ends of an autograd graph */
struct AtenTensorOpaque;

/* Errors ------------------------------------------------------------------------------------- */

/* The class of a C++ exception, kept so that a host sees the one it would without Batchlift. */
typedef enum shim_failure {
    SHIM_RUNTIME_ERROR,
    SHIM_INDEX_ERROR,
    SHIM_VALUE_ERROR,
    SHIM_TYPE_ERROR,
    SHIM_NOT_IMPLEMENTED,
    SHIM_LINALG_ERROR,
    SHIM_OUT_OF_MEMORY,
    SHIM_GUARD_FAILED,   /* a recording does not fit these elements; a host sees a runtime error */
    SHIM_NEEDS_AUTOGRAD, /* a recording has met a tensor that the host tracks; the same */
    /* An exception without a text: how one of Python's passes through libtorch, while the
     * interpreter keeps the real one. */
    SHIM_HOST_EXCEPTION
} shim_failure;

const char *shim_last_error(shim_failure *failure);

/* Sets what is thrown when the running callback returns false. */
void shim_set_error(const char *message, shim_failure failure);

/* Fails if the loaded libtorch is not of the minor version that the shim was built against. Nothing
 * else here may be called then, but for the two above. */
bool shim_check_version(void);

/* Ops ---------------------------------------------------------------------------------------- */

typedef enum shim_type {
    SHIM_NONE,
    SHIM_TENSOR,
    SHIM_BOOL,
    SHIM_INT,
    SHIM_FLOAT,
    SHIM_COMPLEX,
    SHIM_SCALAR,
    SHIM_STRING,
    SHIM_DTYPE,
    SHIM_LAYOUT,
    SHIM_MEMORY_FORMAT,
    SHIM_DEVICE,
    SHIM_OBJECT,
    SHIM_LIST
} shim_type;

typedef enum shim_trait {
    SHIM_COMPOSITE = 1 << 0,          /* has a CompositeImplicitAutograd kernel */
    SHIM_EXPLICIT_COMPOSITE = 1 << 1, /* has a CompositeExplicitAutograd one */
    SHIM_CPU_KERNEL = 1 << 2,
    SHIM_AUTOGRAD_KERNEL = 1 << 3,
    SHIM_GENERATED = 1 << 4, /* this and the rest are libtorch's tags */
    SHIM_RANDOM = 1 << 5,
    SHIM_IN_PLACE_VIEW = 1 << 6,
    SHIM_VIEW_COPY = 1 << 7,
    SHIM_DYNAMIC_SHAPE = 1 << 8,
    SHIM_CUDA_KERNEL = 1 << 9
} shim_trait;

/* The strings last until this thread's next shim_op_describe. */
typedef struct shim_op_info {
    const char *name, *overload, *schema;
    int param_count, result_count;
} shim_op_info;

typedef struct shim_param {
    const char *name;
    shim_type type;
    bool list, optional, optional_items, written, aliased, keyword_only, has_default;
    int fixed_length;
} shim_param;

/* Calls `visit` on each op whose name starts with `prefix`, until it returns false. The handle is
 * borrowed; shim_op_copy makes one that lasts for good. */
bool shim_each_op(const char *prefix, bool (*visit)(const shim_op *op, void *context),
                  void *context);
shim_op *shim_op_copy(const shim_op *op);
const void *shim_op_identity(const shim_op *op);
bool shim_op_describe(const shim_op *op, shim_op_info *info);
void shim_op_param(const shim_op *op, int index, bool result, shim_param *param);
unsigned shim_op_traits(const shim_op *op);

/* Boxed calls -------------------------------------------------------------------------------- */

typedef struct shim_value {
    shim_type type;
    union {
        shim_tensor *tensor; /* NULL is an undefined tensor */
        shim_object *object;
        int64_t integer; /* a bool or an enum too; for a list, its length */
        double number[2];
        const char *text; /* a string or a device */
    };
} shim_value;

typedef enum shim_entry {
    SHIM_ENTER_PLAIN,
    SHIM_ENTER_COMPOSITE,
    SHIM_ENTER_EXPLICIT_COMPOSITE,
    SHIM_ENTER_AUTOGRAD, /* which passes the op on to the back hook */
    SHIM_ENTER_AUTOCAST  /* which casts the arguments and calls the op again, with autocast off */
} shim_entry;

/* Whether autocast is on for the tensor's device, and casts the arguments of this op. */
bool shim_autocasts(const shim_op *op, const shim_tensor *tensor);

shim_stack *shim_stack_open(void);
void shim_stack_close(shim_stack *stack);
size_t shim_stack_size(const shim_stack *stack);
void shim_stack_drop(shim_stack *stack, size_t count);
bool shim_push(shim_stack *stack, const shim_value *value);
bool shim_push_list(shim_stack *stack, shim_type type, bool optional_items, size_t count,
                    const shim_value *items);
bool shim_push_default(shim_stack *stack, const shim_op *op, int index);

/* Reads an entry, or with `item` >= 0 one item of a list. A tensor or an object is a new reference;
 * text lasts until the next read. */
enum { SHIM_WHOLE = -1, SHIM_AS_OBJECT = -2 };
bool shim_read(const shim_stack *stack, size_t index, ptrdiff_t item, shim_value *value);
bool shim_call(const shim_op *op, shim_stack *stack, shim_entry entry);
void shim_object_free(void *object);
const void *shim_object_identity(const shim_object *object); /* NULL for NULL */

/* Tensors ------------------------------------------------------------------------------------ */

/* The kinds of device that are told apart, as c10::DeviceType numbers them. */
enum { SHIM_CPU = 0, SHIM_CUDA = 1, SHIM_META = 9 };

typedef struct shim_meta {
    int dtype, rank;
    const int64_t *sizes, *strides; /* no strides unless `dense` */
    int64_t offset, numel;
    int device_type, device_index;
    bool dense; /* strided: neither sparse, nested nor quantised */
    bool contiguous, conjugate, negative, zero, wrapped_number;
} shim_meta;

shim_tensor *shim_retain(shim_tensor *tensor);
void shim_release(shim_tensor *tensor);
void shim_describe(const shim_tensor *tensor, shim_meta *meta);
const char *shim_device_name(const shim_tensor *tensor); /* until the next shim_read */
const void *shim_storage_identity(const shim_tensor *tensor);
bool shim_data(shim_tensor *tensor, void **data);
shim_tensor *shim_from_blob(void *data, int dtype, int rank, const int64_t *sizes,
                            const int64_t *strides, void (*release)(void *), void *context);
shim_tensor *shim_wrapped_number(const shim_value *number);
shim_tensor *shim_from_aten(struct AtenTensorOpaque *handle);
struct AtenTensorOpaque *shim_to_aten(shim_tensor *tensor);

/* A weak reference to a tensor's memory, which must exist, and the size of that. */
typedef struct shim_watch shim_watch;
shim_watch *shim_watch_memory(const shim_tensor *tensor, int64_t *bytes);
bool shim_watch_has_ended(const shim_watch *watch);
void shim_watch_free(shim_watch *watch);

/* NULL, and 0, for a code that is no dtype. */
const char *shim_dtype_name(int dtype);
size_t shim_dtype_size(int dtype);
bool shim_dtype_is_floating(int dtype);
bool shim_dtype_is_complex(int dtype);
int shim_default_dtype(void);
bool shim_seed(uint64_t seed);

/* The state of `generator`, or if that is NULL of the default generator of `device`. */
shim_tensor *shim_generator_state(const shim_object *generator, const char *device);
bool shim_set_generator_state(const shim_object *generator, const char *device, shim_tensor *state);

/* Wrappers and hooks ------------------------------------------------------------------------- */

typedef struct shim_hooks {
    /* Replace the op's arguments, at the top of the stack, with its results. The front hook is
     * above autograd, the back hook below it. */
    bool (*front)(const shim_op *op, shim_stack *stack);
    bool (*back)(const shim_op *op, shim_stack *stack);
    void (*op_removed)(const shim_op *op);
    /* Whether C++ code may use libtorch's autograd on a wrapper, in the way that `what` names. */
    bool (*plain_autograd)(const char *what, const void *payload, bool adds_hook);
    /* While autograd runs inside a transform: the tensors from outside that have a stand-in in its
     * graph, with NULL past the last; and that stand-in, or NULL on failure. Both are borrowed. */
    shim_tensor *(*outside_tensor)(size_t index);
    shim_tensor *(*stand_in)(shim_tensor *outside, bool is_input);
    void (*retain)(void *payload);
    void (*release)(void *payload);
    shim_tensor *(*inner)(const void *payload); /* borrowed */
    bool (*readable)(const void *payload);
    const char *unreadable_message;
    /* `allocate` gives NULL, and `free` false, to leave a CPU buffer to libtorch's allocator. */
    void *(*allocate)(size_t bytes);
    void (*allocated)(const void *buffer); /* is told of every buffer, from either source */
    bool (*free)(void *buffer);
    size_t (*free_idle)(void); /* when that allocator fails, before it is tried again */
} shim_hooks;

/* Fails if another library has taken one of the two dispatch keys. */
bool shim_install(const shim_hooks *hooks);

/* A tensor that holds a reference to `payload` and looks like `inner`, less dim 0 if `batched`. */
shim_tensor *shim_wrap(void *payload, shim_tensor *inner, bool batched);
bool shim_rewrap(shim_tensor *wrapper, void *payload, shim_tensor *inner, bool batched);
void *shim_payload(const shim_tensor *tensor); /* NULL if it is no wrapper */

/* Makes writes to `tensor` count as writes to `other`, for autograd's checks. */
void shim_share_version(shim_tensor *tensor, const shim_tensor *other);
int64_t shim_version(const shim_tensor *tensor);

/* libtorch's state for this thread. */
typedef struct shim_modes {
    uint64_t included, excluded;
    bool grad, forward_grad, inference;
    bool device_threads; /* whether a backward pass may go to a thread for each GPU */
} shim_modes;

shim_modes shim_get_modes(void);
void shim_set_modes(const shim_modes *modes);

/* Changes `modes` to send all ops, those of backward passes too, to the front hook on this thread;
 * to let autograd run. */
void shim_modes_intercept(shim_modes *modes);
void shim_modes_allow_autograd(shim_modes *modes);

/* Turns autocast off in `modes`, and says whether it was on. */
bool shim_modes_stop_autocast(shim_modes *modes);

/* A number for the devices on which autocast is on, and its dtypes there. */
uint64_t shim_autocast_state(void);

/* Autograd ----------------------------------------------------------------------------------- */

bool shim_requires_grad(const shim_tensor *tensor);
bool shim_set_requires_grad(shim_tensor *tensor);

/* Whether autograd would treat the tensor as anything but a constant that it can save. */
bool shim_concerns_autograd(const shim_tensor *tensor);

/* Whether a tensor's derivative was attached by an op, or from outside the dispatcher. */
typedef enum shim_maker { SHIM_BY_OP, SHIM_BY_FUNCTION, SHIM_BY_SCRIPT } shim_maker;
shim_maker shim_maker_of(const shim_tensor *tensor);

/* Whether autograd saw another thread make `tensor`; whether it stems from one of `sources`. */
bool shim_made_on_other_thread(const shim_tensor *tensor);
bool shim_stems_from(shim_tensor *tensor, size_t count, shim_tensor *const *sources, bool *stems);

/* Which of the `candidates`, of which some may be NULL, the node that made `tensor` took; whether
 * those are all its inputs that require grad; and whether it has others. */
bool shim_find_inputs(const shim_tensor *tensor, size_t count, shim_tensor *const *candidates,
                      bool *is_input, bool *all_found, bool *has_constant);

/* Whether this thread has hooks for the tensors that autograd saves. Pausing them gives whether
 * they were paused before. */
bool shim_has_saved_tensor_hooks(void);
bool shim_pause_saved_tensor_hooks(bool paused);

/* The graph from `inputs` to `outputs`, as it is now. */
shim_graph *shim_graph_new(size_t input_count, shim_tensor *const *inputs, size_t output_count,
                           shim_tensor *const *outputs);
void shim_graph_free(void *graph);

/* Runs the graph backward on this thread. A NULL cotangent or gradient is zero. */
bool shim_graph_pull(shim_graph *graph, shim_tensor *const *cotangents, bool keep,
                     shim_tensor **gradients);

/* Makes `pull` the derivative of `outputs` by `inputs`; NULL entries of either are skipped. It gets
 * NULL for a zero cotangent, and sets the gradients that are `needed` to new references.
 * `release(context)` runs once, even on failure. */
typedef bool (*shim_pullback)(void *context, shim_tensor *const *cotangents, const bool *needed,
                              shim_tensor **gradients);
bool shim_attach_pullback(size_t input_count, shim_tensor *const *inputs, size_t output_count,
                          shim_tensor *const *outputs, shim_pullback pull, void *context,
                          void (*release)(void *context));

/* libtorch has one forward-mode level per process, which these share. shim_forward_end is false if
 * the host owned the level and closed it meanwhile. */
bool shim_forward_begin(void);
bool shim_forward_end(void);
bool shim_set_tangent(shim_tensor *tensor, shim_tensor *tangent);
bool shim_tangent(shim_tensor *tensor, shim_tensor **tangent); /* NULL if it has none */

#ifdef __cplusplus
}
#endif

#endif
