/* bl_export_onnx: records a function, and names its inputs and outputs. */
#include "dispatch/options.h"
#include "graph/trust.h"
#include "io/file.h"
#include "onnx/translate.h"

#include <batchlift/io.h>
#include <batchlift/ops.h>
#include <jansson.h>

enum { DEFAULT_OPSET = 18 };

typedef bl_value (*leaf_visitor)(translation *t, const char *name, bl_value leaf);

static bl_value visit_named(translation *t, bl_value name, bl_value tree, leaf_visitor visit) {
    TRY(name);
    if (!is_tuple(tree) && bl_kind_of(tree) != BL_KIND_DICT)
        return visit(t, bl_as_string(name), tree);
    for (size_t i = 0; i < item_count(tree); i++) {
        bl_value key = is_tuple(tree) ? format_string("%zu", i) : bl_key_at(tree, i);
        TRY(key);
        TRY(visit_named(t, format_string("%s.%s", bl_as_string(name), bl_as_string(key)),
                        items_of(tree)[i], visit));
    }
    return BL_NONE;
}

static bl_value check_names(bl_value names, const char *option) {
    bool valid = is_none(names) || is_tuple(names);
    for (size_t i = 0; i < item_count(names); i++)
        valid &= bl_kind_of(items_of(names)[i]) == BL_KIND_STRING;
    return valid ? BL_NONE : fail_kind(names, option, "a tuple of strings");
}

static bl_value add_input(translation *t, const char *name, bl_value leaf) {
    return is_tensor(leaf) ? translate_input(t, name, leaf) : BL_NONE;
}

static bl_value add_output(translation *t, const char *name, bl_value leaf) {
    bl_kind kind = bl_kind_of(leaf);
    if (is_number(leaf))
        TRY(leaf = bl_scalar_tensor(leaf, kind == BL_KIND_BOOL    ? BL_BOOL
                                          : kind == BL_KIND_INT   ? BL_INT64
                                          : kind == BL_KIND_FLOAT ? BL_FLOAT64
                                                                  : BL_COMPLEX128));
    if (is_tensor(leaf) || is_none(leaf))
        return is_none(leaf) ? BL_NONE : translate_output(t, name, leaf);
    return fail("\"%s\" must be a tensor, a number or none, not %s", name, describe(leaf));
}

static bl_value add_outputs(translation *t, bl_value names) {
    bl_value result = t->g->outputs;
    size_t count = item_count(names);
    if (is_none(names) || (count == 1 && !(is_tuple(result) && item_count(result) == 1)))
        return visit_named(t, count ? bl_at(names, 0) : bl_string("output"), result, add_output);
    if (!is_tuple(result) || count != item_count(result))
        return fail("output_names has %zu names, but the result has %zu items", count,
                    is_tuple(result) ? item_count(result) : 1);
    for (size_t i = 0; i < count; i++)
        TRY(visit_named(t, items_of(names)[i], items_of(result)[i], add_output));
    return BL_NONE;
}

static bl_value add_updates(translation *t) {
    for (const graph_write *w = t->g->writes; w < t->g->writes + t->g->write_count; w++) {
        if (w->target->origin != FROM_INPUT)
            return fail("the function writes to a captured %s, but a model keeps no state; pass "
                        "that tensor as an argument",
                        describe(w->target->ref));
        bl_value name = format_string("updated.%s", wire_of(t->wires[w->target->id])->name);
        TRY(name);
        TRY(translate_output(t, bl_as_string(name), w->source->ref));
    }
    return BL_NONE;
}

typedef struct request {
    bl_value f, args;
    bl_export_options options;
} request;

/* A model has its captures as they are now, so what is unseen may also be taken as it is now, if
 * it stays the same. */
static bl_value record_until_settled(const request *r) {
    enum { MOST_RECORDINGS = 3 };
    graph_trust trust = {0};
    for (int count = 0; count < MOST_RECORDINGS; count++) {
        bl_value recorded = graph_record(FOR_EXPORT, r->f, r->args, NULL);
        TRY(recorded);
        graph weighed = *graph_of(recorded);
        weighed.doubts.has_host_data |= !is_none(weighed.doubts.unseen);
        weighed.doubts.unseen = BL_NONE;
        TRY(graph_judge(&weighed, true, &trust));
        if (!trust.is_provisional)
            return recorded;
    }
    return fail("the function does something else on each call");
}

static bl_value build_model(onnx_model *m, const request *r) {
    bl_value recorded = record_until_settled(r), names = r->options.input_names;
    TRY(recorded);
    translation t = {m, graph_of(recorded)};
    TRY(graph_simplify(t.g));
    for (size_t i = 0; i < item_count(r->args); i++) {
        bl_value name = is_none(names) ? format_string("input%zu", i) : bl_at(names, i);
        TRY(visit_named(&t, name, items_of(t.g->inputs)[i], add_input));
    }
    bl_value outcome = translate_nodes(&t);
    if (bl_failed(outcome) && !is_none(t.g->why_unrolled))
        return fail("%s Control flow was unrolled: %s", bl_message(outcome),
                    bl_as_string(t.g->why_unrolled));
    TRY(outcome);
    TRY(add_outputs(&t, r->options.output_names));
    TRY(add_updates(&t));
    bool gives = m->last_wire && m->last_wire->is_output;
    return gives ? BL_NONE : fail("the function gives no tensor");
}

/* The whole work happens with the file open, so that any failure, noted ones too, abandons it. */
static bl_value fill_file(FILE *file, void *context) {
    const request *r = context;
    onnx_model m = {.opset = r->options.opset ? (int)r->options.opset : DEFAULT_OPSET,
                    .known = json_object()};
    if (!m.known)
        return OUT_OF_MEMORY;
    /* Nothing here is for the host's autograd, so a model's parameters may require grad. */
    shim_modes saved = shim_get_modes(), modes = saved;
    modes.grad = false;
    shim_set_modes(&modes);
    bl_scope scope = bl_enter();
    bl_value result = build_model(&m, r);
    result = bl_leave(scope, bl_failed(result) ? result : onnx_write(&m, file));
    shim_set_modes(&saved);
    json_decref(m.known);
    return bl_failed(result) ? fail_within(result, "export_onnx") : result;
}

static bl_value check_request(const request *r) {
    const bl_export_options *o = &r->options;
    if (!is_tuple(r->args))
        return fail_kind(r->args, "the arguments", "a tuple");
    if (o->opset && (o->opset < BL_MIN_ONNX_OPSET || o->opset > BL_MAX_ONNX_OPSET))
        return fail("the opset must be from %d to %d, not %lld", BL_MIN_ONNX_OPSET,
                    BL_MAX_ONNX_OPSET, (long long)o->opset);
    TRY(check_names(o->input_names, "input_names"));
    TRY(check_names(o->output_names, "output_names"));
    if (!is_none(o->input_names) && item_count(o->input_names) != item_count(r->args))
        return fail("input_names has %zu names, but there are %zu arguments",
                    item_count(o->input_names), item_count(r->args));
    return BL_NONE;
}

static bl_value export_model(const char *path, request r, const bl_export_options *options) {
    TRY(read_options("export_onnx", r.f, options, &r.options, sizeof r.options));
    TRY(r.args);
    bl_value checked = path ? check_request(&r) : fail("the path is NULL");
    return bl_failed(checked) ? fail_within(checked, "export_onnx")
                              : write_file(path, fill_file, &r);
}

bl_value bl_export_onnx_with(const char *path, bl_value f, bl_value args,
                             const bl_export_options *options) {
    return note_failure(export_model(path, (request){f, args}, options));
}
