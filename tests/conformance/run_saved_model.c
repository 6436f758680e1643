/* For saved_models.py: a model's outputs and per-example gradients, in a process without Python. */
#include <batchlift/batchlift.h>
#include <stdio.h>

static bl_value first_output(bl_value args, void *model) {
    return bl_at(bl_tree_leaves(bl_apply(*(bl_value *)model, args)), 0);
}

static bl_value loss(bl_value args, void *model) {
    return bl_mean(bl_square(first_output(args, model)));
}

static bl_value run(const char *path, bl_value inputs, bool takes_a_batch) {
    bl_value model = bl_load_exported_model(path), f = bl_at(model, 0);
    bl_value x = bl_get(inputs, "0"), args = BL_TUPLE(bl_at(model, 1), x);
    bl_value in_dims = BL_TUPLE(BL_NONE, 0);
    if (bl_len(inputs) > 1) {
        args = BL_TUPLE(bl_at(model, 1), x, bl_get(inputs, "1"));
        in_dims = BL_TUPLE(BL_NONE, 0, 0);
    }
    bl_value outputs = bl_fn(first_output, &f);
    bl_value gradients = bl_vmap(bl_grad(bl_fn(loss, &f)), .in_dims = in_dims);
    bl_value compiled = bl_compile(gradients);
    bl_scope scope = bl_enter();
    bl_leave(scope, bl_at(bl_apply(compiled, args), 0));
    return BL_DICT("batch", takes_a_batch ? bl_apply(outputs, args) : BL_NONE, "examples",
                   bl_apply(bl_vmap(outputs, .in_dims = in_dims), args), "eager",
                   bl_apply(gradients, args), "compiled", bl_apply(compiled, args), "__metadata__",
                   BL_DICT("plan", bl_plan_of(compiled, args)));
}

int main(int argc, char **argv) {
    if (argc != 5) {
        fputs("usage: run-saved-model MODEL static|dynamic INPUTS RESULTS\n", stderr);
        return 2;
    }
    bl_set_fallback(BL_FALLBACK_ERROR);
    bl_value results = run(argv[1], bl_load_safetensors(argv[3]), argv[2][0] == 'd');
    bl_value saved = bl_save_safetensors(argv[4], results);
    if (bl_failed(saved))
        fprintf(stderr, "%s\n", bl_message(saved));
    return bl_failed(saved);
}
