/* Reads what the top graph's inputs and outputs stand for, and the conditions on their sizes. */
#include "model/expression.h"
#include "model/reader.h"
#include "value/tensor.h"

#include <string.h>

typedef struct signature_reader {
    reader *r;
    const json_t *graph;
    weight_index weights;
    json_t *paths;     /* of the caller's inputs */
    json_t *by_path;   /* from each of those to its position, or to -1 if several have it */
    json_t *symbols;   /* from a symbol's name to its position */
    json_t *positions; /* from a parameter's bits to its position, and from an input's name */
    bl_value *parameters;
    const char **parameter_names;
    size_t parameter_count, caller_count;
} signature_reader;

static bl_value enter_position(json_t *table, const char *key, int64_t position) {
    return json_object_set_new_nocheck(table, key, json_integer(position)) ? OUT_OF_MEMORY
                                                                           : bl_int(position);
}

static bl_value position_in(const json_t *table, const char *key) {
    const json_t *found = json_object_get(table, key);
    return found ? bl_int(json_integer_value(found)) : BL_NONE;
}

static const char *kept_text(model *m, const char *text) {
    return bl_as_string(model_keep(m, bl_string(text)));
}

/* Sizes ---------------------------------------------------------------------------------------- */

/* torch.export traces a dynamic size as if it were 2 or more, and lets it be 0 or 1 all the same.
 */
static bl_value find_symbol(void *context, const char *name) {
    signature_reader *s = context;
    model *m = s->r->m;
    if (!is_none(position_in(s->symbols, name)))
        return position_in(s->symbols, name);
    if (!grow_array(&m->symbols, m->symbol_count, sizeof *m->symbols))
        return OUT_OF_MEMORY;
    const json_t *range = json_object_get(member(s->r->file->program, "range_constraints"), name);
    int64_t least = json_integer_value(member(range, "min_val"));
    const json_t *most = member(range, "max_val");
    m->symbols[m->symbol_count] =
        (model_symbol){kept_text(m, name), least > 2 ? least : INT64_MIN,
                       json_is_integer(most) ? json_integer_value(most) : INT64_MAX};
    return enter_position(s->symbols, name, (int64_t)m->symbol_count++);
}

/* A guard reaches what was passed through **kwargs by one more key. */
static bl_value find_input(void *context, const char *path) {
    const signature_reader *s = context;
    bl_value position = position_in(s->by_path, path);
    if (is_none(position) && strchr(path, '_'))
        position = position_in(s->by_path, strchr(path, '_') + 1);
    return is_none(position) || bl_as_int(position) < 0 ? fail("no single input is %.100s", path)
                                                        : position;
}

static bl_value refuse_input(void *context, const char *path) {
    (void)context;
    return fail("a size names the input %.100s", path);
}

static bl_value read_size(signature_reader *s, const json_t *json) {
    if (json_is_integer(member(json, "as_int")))
        return bl_int(json_integer_value(member(json, "as_int")));
    return expression_parse(text_at(json, "as_expr/expr_str"),
                            &(expression_names){find_symbol, refuse_input, s});
}

static bl_value read_input_size(signature_reader *s, const json_t *json) {
    bl_value size = read_size(s, json);
    return bl_failed(size) ? note_lack(s->r, "the size %.200s (%s)",
                                       text_at(json, "as_expr/expr_str"), bl_message(size))
                           : size;
}

/* An output's sizes only tell where its batch is. */
static bl_value read_output_size(signature_reader *s, const json_t *json) {
    bl_value size = read_size(s, json);
    return bl_failed(size) ? BL_NONE : size;
}

static bl_value read_sizes(signature_reader *s, const json_t *meta,
                           bl_value (*read_one)(signature_reader *s, const json_t *json)) {
    const json_t *list = member(meta, "sizes");
    if (json_array_size(list) > BL_MAX_RANK)
        return fail("a tensor has at most %d dims", BL_MAX_RANK);
    bl_value sizes[BL_MAX_RANK];
    for (size_t i = 0; i < json_array_size(list); i++)
        sizes[i] = read_one(s, json_array_get(list, i));
    return model_keep(s->r->m, bl_tuple(json_array_size(list), sizes));
}

/* The dims by falling stride, as they were in the example. An expanded one counts as row-major. */
static bl_value dim_order(const json_t *meta, int rank) {
    dims strides = {0}, order = {0};
    bool is_row_major = true;
    for (int dim = 0; dim < rank; dim++) {
        const json_t *json = json_array_get(member(meta, "strides"), (size_t)dim);
        int64_t stride = json_integer_value(
            member(json, member(json, "as_int") ? "as_int" : "as_expr/hint/as_int"));
        if (stride <= 0)
            return BL_NONE;
        int place = dim;
        while (place > 0 && strides.at[place - 1] < stride)
            place--;
        dims_insert(&strides, place, stride);
        dims_insert(&order, place, dim);
        is_row_major &= place == dim;
    }
    return is_row_major ? BL_NONE : dims_value(&order);
}

/* Inputs --------------------------------------------------------------------------------------- */

static const json_t *tensor_meta(const signature_reader *s, const char *name) {
    return json_object_get(member(s->graph, "tensor_values"), name);
}

static bl_value describe_tensor(signature_reader *s, const char *name, model_input *input) {
    const json_t *meta = tensor_meta(s, name);
    if (!meta)
        return fail_damaged("it does not describe the input \"%.100s\"", name);
    TRY(input->dtype = read_dtype(s->r, member(meta, "dtype")));
    TRY(input->sizes = read_sizes(s, meta, read_input_size));
    return input->order = model_keep(s->r->m, dim_order(meta, (int)item_count(input->sizes)));
}

static bl_value read_caller_input(signature_reader *s, const char *role, const json_t *spec,
                                  model_input *input) {
    input->source = FROM_CALLER;
    input->position = s->caller_count++;
    if (input->position >= json_array_size(s->paths))
        return fail_damaged("its graph has more inputs than its signature");
    input->name = kept_text(s->r->m, json_string_value(json_array_get(s->paths, input->position)));
    json_t *content;
    const char *kind =
        variant_of(member(spec, strcmp(role, "user_input") ? "value" : "arg"), &content);
    if (strcmp(kind, "as_tensor") == 0)
        return describe_tensor(s, text_at(content, "name"), input);
    if (strcmp(kind, "as_sym_int") == 0) {
        const json_t *all = member(s->graph, "sym_int_values");
        bl_value size = read_input_size(s, json_object_get(all, text_at(content, "as_name")));
        return input->sizes = model_keep(s->r->m, size);
    }
    input->value = model_keep(s->r->m, read_constant(s->r, kind, content));
    return is_default(input->value) ? note_lack(s->r, "inputs of the kind %.100s", kind)
                                    : input->value;
}

/* What cannot be differentiated by stays with the model, as a buffer does. */
static bl_value read_weight_input(signature_reader *s, const char *name, const json_t *spec,
                                  bool is_parameter, model_input *input) {
    bl_value tensor = read_weight(s->r, &s->weights, name);
    if (!is_tensor(tensor))
        return tensor;
    TRY(describe_tensor(s, text_at(spec, "arg/name"), input));
    input->name = kept_text(s->r->m, name);
    if (dtype_code(tensor) != dtype_code(input->dtype) || !bl_same(bl_shape(tensor), input->sizes))
        return fail_damaged("the tensor %.200s is %s, and not what the graph takes", name,
                            describe(tensor));
    if (!is_parameter || !(is_floating(tensor) || is_complex(tensor))) {
        *input =
            (model_input){FROM_MODEL, .name = input->name, .value = model_keep(s->r->m, tensor)};
        return input->value;
    }
    const char *key = bl_as_string(format_string("%p", (void *)tensor_of(tensor)));
    if (is_none(position_in(s->positions, key))) {
        s->parameters[s->parameter_count] = tensor;
        s->parameter_names[s->parameter_count] = name;
        TRY(enter_position(s->positions, key, (int64_t)s->parameter_count++));
    }
    input->source = FROM_PARAMETERS;
    input->position = (size_t)bl_as_int(position_in(s->positions, key));
    return BL_NONE;
}

/* How an output names the input that it is written to. */
static const char *input_key(const char *role, const char *name) {
    return bl_as_string(format_string("%s %s", strcmp(role, "user_input") ? "own" : role, name));
}

static bl_value read_input(signature_reader *s, const json_t *json, size_t index) {
    model_input *input = &s->r->m->inputs[index];
    json_t *spec;
    const char *role = variant_of(json, &spec), *name;
    if (strcmp(role, "user_input") == 0 || strcmp(role, "constant_input") == 0) {
        name = text_at(spec, "arg/as_tensor/name");
        TRY(read_caller_input(s, role, spec, input));
    } else if (strcmp(role, "parameter") == 0 || strcmp(role, "buffer") == 0 ||
               strcmp(role, "tensor_constant") == 0) {
        name = text_at(spec, bl_as_string(format_string("%s_name", role)));
        TRY(read_weight_input(s, name, spec, strcmp(role, "parameter") == 0, input));
    } else {
        input->source = FROM_MODEL; /* a token, which stays none */
        return strcmp(role, "token") == 0 ? BL_NONE
                                          : note_lack(s->r, "inputs of the kind %.100s", role);
    }
    return enter_position(s->positions, input_key(role, name), (int64_t)index);
}

static bl_value read_inputs(signature_reader *s, const json_t *specs) {
    model *m = s->r->m;
    size_t count = m->graph.input_count;
    if (json_array_size(specs) != count)
        return fail_damaged("its graph and its signature have different inputs");
    m->inputs = model_memory(m, count, sizeof *m->inputs);
    s->parameters = scratch(count, sizeof *s->parameters);
    s->parameter_names = (const char **)scratch(count, sizeof *s->parameter_names);
    if (!m->inputs || !s->parameters || !s->parameter_names)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++)
        TRY(read_input(s, json_array_get(specs, i), i));
    if (s->caller_count != json_array_size(s->paths) && json_object_size(s->r->lacking) == 0)
        return fail_damaged("its graph has fewer inputs than its signature");
    return m->parameters =
               model_keep(m, bl_dict(s->parameter_count, s->parameter_names, s->parameters));
}

/* Outputs and guards --------------------------------------------------------------------------- */

static bl_value read_output(signature_reader *s, const json_t *json, model_output *output) {
    static const char *const writes[][3] = {
        {"buffer_mutation", "buffer", "buffer_name"},
        {"parameter_mutation", "parameter", "parameter_name"},
        {"user_input_mutation", "user_input", "user_input_name"}};
    json_t *spec;
    const char *role = variant_of(json, &spec);
    if (strcmp(role, "token") == 0)
        return BL_NONE;
    if ((output->is_returned = strcmp(role, "user_output") == 0))
        return output->sizes = read_sizes(s, tensor_meta(s, text_at(spec, "arg/as_tensor/name")),
                                          read_output_size);
    for (size_t i = 0; i < COUNT_OF(writes); i++) {
        if (strcmp(role, writes[i][0]) != 0)
            continue;
        const char *name = text_at(spec, writes[i][2]);
        bl_value position = position_in(s->positions, input_key(writes[i][1], name));
        if (is_none(position))
            return fail_damaged("it writes to %.200s, which it does not have", name);
        output->written = &s->r->m->inputs[bl_as_int(position)];
        return BL_NONE;
    }
    return note_lack(s->r, "outputs of the kind %.100s", role);
}

static bl_value read_outputs(signature_reader *s, const json_t *specs) {
    model *m = s->r->m;
    size_t count = m->graph.outputs.number, returned = 0;
    if (json_array_size(specs) != count)
        return fail_damaged("its graph and its signature have different outputs");
    if (!(m->outputs = model_memory(m, count, sizeof *m->outputs)))
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        TRY(read_output(s, json_array_get(specs, i), &m->outputs[i]));
        returned += m->outputs[i].is_returned;
    }
    if (returned != bl_len(bl_tree_leaves(m->output_tree)) && json_object_size(s->r->lacking) == 0)
        return fail_damaged("its outputs do not fill their structure");
    return BL_NONE;
}

static bl_value read_guards(signature_reader *s, const json_t *sources) {
    model *m = s->r->m;
    for (size_t i = 0; i < json_array_size(s->paths); i++) {
        const char *path = json_string_value(json_array_get(s->paths, i));
        TRY(enter_position(s->by_path, path, json_object_get(s->by_path, path) ? -1 : (int64_t)i));
    }
    if (!(m->guards = model_memory(m, json_array_size(sources), sizeof *m->guards)))
        return OUT_OF_MEMORY;
    for (; m->guard_count < json_array_size(sources); m->guard_count++) {
        const char *source = json_string_value(json_array_get(sources, m->guard_count));
        if (!source)
            return fail_damaged("a guard is no text");
        bl_value condition =
            expression_parse(source, &(expression_names){find_symbol, find_input, s});
        if (bl_failed(condition))
            condition = note_lack(s->r, "the guard %.200s (%s)", source, bl_message(condition));
        TRY(m->guards[m->guard_count].condition = model_keep(m, condition));
        TRY(m->guards[m->guard_count].source = model_keep(m, bl_string(source)));
    }
    return BL_NONE;
}

static bl_value read_all(signature_reader *s) {
    reader *r = s->r;
    const json_t *module = member(r->file->program, "graph_module");
    const json_t *call =
        member(json_array_get(member(module, "module_call_graph"), 0), "signature");
    TRY(read_weight_index(r, &s->weights));
    TRY(r->m->input_tree = model_keep(r->m, read_input_tree(r, call, s->paths)));
    TRY(r->m->output_tree = model_keep(r->m, read_output_tree(r, call)));
    TRY(read_inputs(s, member(module, "signature/input_specs")));
    TRY(read_outputs(s, member(module, "signature/output_specs")));
    return read_guards(s, member(r->file->program, "guards_code"));
}

bl_value read_signature(reader *r) {
    signature_reader s = {r,
                          member(r->file->program, "graph_module/graph"),
                          .paths = until_scope_closes(json_array()),
                          .by_path = until_scope_closes(json_object()),
                          .symbols = until_scope_closes(json_object()),
                          .positions = until_scope_closes(json_object())};
    return s.paths && s.by_path && s.symbols && s.positions ? read_all(&s) : OUT_OF_MEMORY;
}
