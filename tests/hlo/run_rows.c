/* For rows.py: runs rows of the derivative tracker on the operands in a safetensors file.
 *
 * The metadata maps each case to "<dialect>.<row>", and its operands are "<case>.0" and so on. The
 * output has the results under such names, or an error in its metadata. A complex tensor is stored
 * as its real part, with the other under "<its name>.imag". A collective's dim 0 is the replica.
 * With --vmap, the other rows run on a batch of two copies, and give the second one's results. */
#include "coverage/trackers/derivatives/hlo_ops.h"

#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/batchlift.h>
#include <stdio.h>
#include <string.h>

enum { MAX_TENSORS = 20000 };

typedef struct dict_items {
    size_t count;
    const char *keys[MAX_TENSORS];
    bl_value values[MAX_TENSORS];
} dict_items;

static void add_item(dict_items *items, bl_value key, bl_value value) {
    if (items->count == MAX_TENSORS) {
        note_failure(fail("there are more than %d results", MAX_TENSORS));
        return;
    }
    items->keys[items->count] = bl_as_string(key);
    items->values[items->count++] = value;
}

static bl_value stored(bl_value tensors, const char *id, size_t index, const char *suffix) {
    ptrdiff_t at = key_index(tensors, bl_as_string(format_string("%s.%zu%s", id, index, suffix)));
    return at < 0 ? BL_NONE : bl_at(tensors, (size_t)at);
}

static bl_value second_example(bl_value result, void *unused) {
    (void)unused;
    return bl_select(result, 0, 1);
}

static bl_value run_batched(const hlo_op *op, size_t count, const bl_value *operands) {
    bl_value args[HLO_MAX_OPERANDS + 1], in_dims[HLO_MAX_OPERANDS + 1];
    const char *kind = op->operands;
    for (size_t k = 0; k < count; k++) {
        in_dims[k] = *kind == '=' ? BL_NONE : bl_int(0);
        args[k] = *kind == '=' ? operands[k] : bl_stack(BL_TUPLE(operands[k], operands[k]));
        kind += strcspn(kind, " ");
        kind += *kind == ' ';
    }
    /* Some rows have no operand to map, so one more gives the batch its size. */
    args[count] = bl_zeros(2);
    in_dims[count++] = bl_int(0);
    bl_value f = bl_vmap(bl_fn(op->run, NULL), .in_dims = bl_tuple(count, in_dims),
                         .randomness = BL_RANDOMNESS_SAME, .fallback = BL_FALLBACK_ERROR);
    return tree_map(bl_call(f, count, args), second_example, NULL);
}

static bl_value run_case(bl_value tensors, const char *id, const char *row, bool batched) {
    int dot = (int)strcspn(row, ".");
    const char *dialect = bl_as_string(format_string("%.*s", dot, row));
    const hlo_op *op = row[dot] ? hlo_op_named(dialect, row + dot + 1) : NULL;
    if (!op || !op->run)
        return fail("%s is no row with an expression", row);
    bl_value operands[HLO_MAX_OPERANDS];
    size_t count = 0;
    for (; count < HLO_MAX_OPERANDS && !is_none(stored(tensors, id, count, "")); count++) {
        bl_value real = stored(tensors, id, count, ""), imag = stored(tensors, id, count, ".imag");
        operands[count] = is_none(imag) ? real : bl_complex(real, imag);
    }
    if (batched && !op->on_batch)
        return bl_tree_leaves(run_batched(op, count, operands));
    bl_value f = bl_fn(op->run, NULL);
    f = op->on_batch ? bl_vmap(f, .axis_name = HLO_AXIS) : f;
    return bl_tree_leaves(bl_call(f, count, operands));
}

static bl_value run_cases(const char *from, const char *to, bool batched) {
    static dict_items results, errors;
    bl_value tensors = bl_load_safetensors(from), cases = bl_load_safetensors_metadata(from);
    TRY(tensors);
    for (size_t i = 0; i < bl_len(cases); i++) {
        const char *id = bl_as_string(bl_key_at(cases, i));
        bl_scope scope = bl_enter();
        bl_value leaves =
            bl_leave(scope, run_case(tensors, id, bl_as_string(bl_at(cases, i)), batched));
        if (bl_failed(leaves))
            add_item(&errors, bl_key_at(cases, i), bl_string(bl_message(leaves)));
        for (size_t k = 0; k < item_count(leaves); k++) {
            bl_value leaf = bl_at(leaves, k);
            add_item(&results, format_string("%s.%zu", id, k), bl_real(leaf));
            if (is_complex(leaf))
                add_item(&results, format_string("%s.%zu.imag", id, k), bl_imag(leaf));
        }
    }
    add_item(&results, bl_string("__metadata__"),
             bl_dict(errors.count, errors.keys, errors.values));
    return bl_save_safetensors(to, bl_dict(results.count, results.keys, results.values));
}

int main(int argc, char **argv) {
    bl_scope scope = bl_enter();
    bool batched = argc == 4 && strcmp(argv[3], "--vmap") == 0;
    bl_value result = argc == 3 + batched ? run_cases(argv[1], argv[2], batched)
                                          : fail("usage: run-hlo-rows FROM TO [--vmap]");
    result = bl_leave(scope, result);
    fputs(bl_message(result), stderr);
    return bl_failed(result);
}
