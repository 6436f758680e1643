/* Tensors to and from safetensors files, and functions to ONNX. Ownership and errors: see value.h.
 *
 * A safetensors file holds tensors by name. A tensor in a tree is named by the keys and positions
 * that lead to it, joined with dots, as in PyTorch's state dicts: "layers.0.weight".
 *
 * All dtypes that both libtorch and the format have are supported, which leaves out complex128,
 * complex32, the quantised dtypes and the format's 6-bit floats. A C string cannot hold U+0000,
 * so in names and metadata it is loaded as U+FFFD, the replacement character.
 *
 * To load a sharded checkpoint, give the path of its index, such as "model.safetensors.index.json".
 * Its "weight_map" lists the tensors, and may name only files in the index's own folder; symbolic
 * links there are followed. A shard is opened only if one of its tensors is loaded.
 */
#ifndef BATCHLIFT_IO_H
#define BATCHLIFT_IO_H

#include <batchlift/value.h>

/* A file's header, which lists its tensors and metadata, has at most this many bytes. */
#define BL_MAX_SAFETENSORS_HEADER 100000000

/* A dict of all the file's tensors, on the CPU and in the header's order. A file that is truncated,
 * or whose tensors do not cover its data exactly, is an error. */
BL_API bl_value bl_load_safetensors(const char *path);

/* `like`, a tree as bl_save_safetensors takes, with each tensor replaced by the file's tensor of
 * that name. The file must have each of them, in any shape and dtype. The rest are not read. */
BL_API bl_value bl_load_safetensors_like(const char *path, bl_value like);

/* The file's metadata: a dict of strings, empty if it has none. An index may hold other values,
 * such as its "total_size", which come as JSON text. */
BL_API bl_value bl_load_safetensors_metadata(const char *path);

/* Saves a dict or tuple whose leaves are dense tensors, on any device, or none, which is skipped.
 * A dict of strings under the top-level key "__metadata__" becomes the file's metadata.
 * Returns none. On failure, which is also noted in the scope, `path` is left as it was. */
BL_API bl_value bl_save_safetensors(const char *path, bl_value tree);

#define BL_MIN_ONNX_OPSET 13
#define BL_MAX_ONNX_OPSET 28

typedef struct bl_export_options {
    size_t size;
    int64_t opset; /* Default: 18. */
    /* A tuple with a string for each argument. Default: "input0", "input1", ... */
    bl_value input_names;
    /* A tuple with a string for each item of a tuple result, or one for the whole result.
     * Default: "output". */
    bl_value output_names;
} bl_export_options;

/* Calls `f` on the tuple `args`, and saves what it does as an ONNX model for tensors of those
 * shapes and dtypes. Other arguments are fixed, and tensors that `f` captured are stored in the
 * model. A tensor in a tree is named as above, after its argument or result: "input0.dense.weight".
 * An argument that `f` writes to is left as it was, and gives an extra output, "updated.<its
 * name>".
 *
 * Returns none, or an error, which is also noted in the scope, with `path` left as it was. One
 * error lists all the ops that have no translation or need a higher opset. A model has at most 2
 * GiB. Options: see transforms.h. */
BL_API bl_value bl_export_onnx_with(const char *path, bl_value f, bl_value args,
                                    const bl_export_options *options);

#ifndef __cplusplus
#define bl_export_onnx(...) BL_EXPORT_ONNX_(__VA_ARGS__, )
#define BL_EXPORT_ONNX_(path, f, args, ...)                                                        \
    bl_export_onnx_with(                                                                           \
        path, f, args, &(const bl_export_options){.size = sizeof(bl_export_options), __VA_ARGS__})
#endif

#endif
