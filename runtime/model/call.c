/* A call of an exported model: checks the inputs, runs the graph, and shapes the outputs. */
#include "dispatch/level.h"
#include "model/expression.h"
#include "model/model.h"
#include "value/tensor.h"
#include "value/tree.h"

#include <batchlift/ops.h>
#include <inttypes.h>

typedef struct invocation {
    const model *m;
    bl_value *given;  /* for each of the graph's inputs, with the batch dim that the model has */
    bl_value *leaves; /* the same for each of the caller's */
    const bl_value *passed; /* as the caller passed them */
    bindings known;
    /* The batch dims that the caller left out: dynamic ones, and any whose size is fixed at 1. */
    bool *batch_symbols, has_batch_of_one;
} invocation;

/* Messages ------------------------------------------------------------------------------------- */

static const char *symbol_name(const void *m, size_t position) {
    return ((const model *)m)->symbols[position].name;
}

static bl_value fail_input(const invocation *c, const model_input *input, const char *remark) {
    text expected = {0};
    if (!is_none(input->dtype)) {
        text_add(&expected, "%s[", dtype_name(input->dtype));
        for (size_t i = 0; i < item_count(input->sizes); i++) {
            text_add(&expected, "%s", i ? ", " : "");
            expression_write(&expected, items_of(input->sizes)[i], symbol_name, c->m);
        }
        text_add(&expected, "]");
    } else if (!is_none(input->sizes)) {
        text_add(&expected, "an integer ");
        expression_write(&expected, input->sizes, symbol_name, c->m);
    } else {
        text_add(&expected, "%s, which it was exported with", describe(input->value));
    }
    bool is_parameter = input->source == FROM_PARAMETERS;
    return fail(
        "the %s `%s` is %s, but the model takes %s%s", is_parameter ? "parameter" : "input",
        input->name,
        describe(is_parameter ? c->given[input - c->m->inputs] : c->passed[input->position]),
        bl_as_string(text_finish(&expected)), remark);
}

/* One example ---------------------------------------------------------------------------------- */

static bool is_batch(const invocation *c, bl_value size) {
    return expression_symbol(size) >= 0 && c->batch_symbols[expression_symbol(size)];
}

/* An input that lacks a dim gets it where it has an earlier input's batch, or else in front. */
static bl_value with_batch_dim(invocation *c, const model_input *input, bl_value tensor) {
    const bl_value *sizes = items_of(input->sizes);
    if ((size_t)bl_rank(tensor) + 1 != item_count(input->sizes))
        return tensor;
    for (size_t dim = 0; dim < item_count(input->sizes); dim++)
        if (is_batch(c, sizes[dim]))
            return bl_unsqueeze(tensor, dim);
    if (expression_symbol(sizes[0]) >= 0)
        c->batch_symbols[expression_symbol(sizes[0])] = true;
    else if (bl_same(sizes[0], bl_int(1)))
        c->has_batch_of_one = true;
    else
        return tensor;
    return bl_unsqueeze(tensor, 0);
}

static bl_value without_batch_dim(const invocation *c, const model_output *output, bl_value value) {
    const bl_value *sizes = items_of(output->sizes);
    if ((size_t)meta_of(value).rank != item_count(output->sizes))
        return value;
    for (size_t dim = item_count(output->sizes); dim-- > 0;)
        if (is_batch(c, sizes[dim]) ||
            (dim == 0 && c->has_batch_of_one && bl_same(sizes[0], bl_int(1))))
            value = bl_squeeze(value, dim);
    return value;
}

/* Checks --------------------------------------------------------------------------------------- */

static bl_value checked_kind(invocation *c, const model_input *input, bl_value value) {
    if (is_none(input->dtype)) {
        bool is_equal = bl_same(value, input->value) ||
                        (bl_kind_of(value) == BL_KIND_INT && is_number(input->value) &&
                         (double)bl_as_int(value) == bl_as_float(input->value));
        if (is_none(input->sizes) ? !is_equal : bl_kind_of(value) != BL_KIND_INT)
            return fail_input(c, input, "");
        return value;
    }
    if (input->source == FROM_CALLER) {
        bl_kind kind = bl_kind_of(value);
        if (kind == BL_KIND_INT ? is_floating(input->dtype) || bl_same(input->dtype, BL_INT64)
                                : kind == BL_KIND_FLOAT && is_floating(input->dtype))
            TRY(value = bl_scalar_tensor(value, input->dtype));
        if (is_tensor(value))
            TRY(value = with_batch_dim(c, input, value));
    }
    bool fits = is_tensor(value) && dtype_code(value) == dtype_code(input->dtype) &&
                (size_t)bl_rank(value) == item_count(input->sizes);
    return fits ? value : fail_input(c, input, "");
}

/* Finds the symbol in a size such as 2*s0 + 1, taking that to be linear. The caller checks it. */
static void solve(bl_value size, int64_t found, const bindings *known) {
    ptrdiff_t unknown = expression_unknown(size, known);
    if (unknown < 0)
        return;
    double at[3];
    for (int i = 0; i < 3; i++) {
        known->symbols[unknown] = bl_int(i);
        bl_value value = expression_evaluate(size, known);
        at[i] = bl_kind_of(value) == BL_KIND_INT ? bl_as_float(value) : __builtin_nan("");
    }
    double slope = at[1] - at[0], root = ((double)found - at[0]) / slope;
    bool is_linear = at[2] - at[1] == slope && slope != 0 && root > -0x1p62 && root < 0x1p62;
    known->symbols[unknown] = is_linear ? bl_int((int64_t)root) : BL_NONE;
}

static const char *describe_symbol(const invocation *c, ptrdiff_t position) {
    return bl_as_string(format_string(", where %.40s is %s", c->m->symbols[position].name,
                                      describe(c->known.symbols[position])));
}

/* Sizes that are a symbol come first, and then the others, which follow from them. One that cannot
 * be told from those is left to the guards. */
static bl_value check_size(invocation *c, const model_input *input, bl_value size, int64_t found,
                           bool takes_symbols) {
    ptrdiff_t symbol = expression_symbol(size), unknown = expression_unknown(size, &c->known);
    if ((symbol >= 0) != takes_symbols)
        return BL_NONE;
    if (symbol >= 0 && unknown >= 0)
        c->known.symbols[symbol] = bl_int(found);
    solve(size, found, &c->known);
    bl_value expected = expression_evaluate(size, &c->known);
    TRY(expected);
    if (!is_none(expected) && bl_as_float(expected) != (double)found)
        return fail_input(
            c, input,
            symbol >= 0 ? describe_symbol(c, symbol)
            : is_tuple(size) && unknown < 0
                ? bl_as_string(format_string(", which is %s here", describe(expected)))
                : "");
    if (unknown < 0 || is_none(c->known.symbols[unknown]))
        return BL_NONE;
    const model_symbol *range = &c->m->symbols[unknown];
    int64_t value = bl_as_int(c->known.symbols[unknown]);
    if (value >= range->least && value <= range->most)
        return BL_NONE;
    bool is_low = value < range->least;
    return fail_input(c, input,
                      bl_as_string(format_string(", where %.40s is at %s %" PRId64, range->name,
                                                 is_low ? "least" : "most",
                                                 is_low ? range->least : range->most)));
}

static bl_value check_sizes(invocation *c, bool takes_symbols) {
    for (size_t i = 0; i < c->m->graph.input_count; i++) {
        const model_input *input = &c->m->inputs[i];
        if (is_none(input->dtype) && !is_none(input->sizes))
            TRY(check_size(c, input, input->sizes, bl_as_int(c->given[i]), takes_symbols));
        for (size_t dim = 0; !is_none(input->dtype) && dim < item_count(input->sizes); dim++)
            TRY(check_size(c, input, items_of(input->sizes)[dim],
                           bl_size(c->given[i], (int64_t)dim), takes_symbols));
    }
    return BL_NONE;
}

static bl_value check_guards(const invocation *c) {
    for (const model_guard *g = c->m->guards; g < c->m->guards + c->m->guard_count; g++) {
        bl_value holds = expression_evaluate(g->condition, &c->known);
        if (bl_failed(holds))
            return fail_within(holds, "the model's guard %.300s", bl_as_string(g->source));
        if (!is_number(holds) || bl_as_float(holds) == 0)
            return fail(
                "the model was exported for inputs with %.300s, but they are %s",
                bl_as_string(g->source),
                describe(bl_tuple(item_count(bl_tree_leaves(c->m->input_tree)), c->leaves)));
    }
    return BL_NONE;
}

/* Running -------------------------------------------------------------------------------------- */

/* The graph's views, and the copies that it left out, are for the layout that it was traced with.
 */
static bl_value in_traced_layout(const model_input *input, bl_value value) {
    if (is_none(input->dtype) || !meta_of(value).dense)
        return value;
    bl_value ordered = is_none(input->order) ? value : bl_permute(value, input->order);
    if (meta_of(ordered).contiguous)
        return value;
    bl_value copy = bl_contiguous(ordered);
    dims order = dims_of(input->order), inverse = order;
    for (int i = 0; i < order.count; i++)
        inverse.at[order.at[i]] = i;
    return is_none(input->order) ? copy : bl_permute(copy, dims_value(&inverse));
}

static int64_t write_count(bl_value tensor) {
    return is_tensor(tensor) ? shim_version(tensor_of(unwrap_fully(tensor))) : 0;
}

static bl_value run_graph(invocation *c) {
    const model *m = c->m;
    size_t count = m->graph.input_count;
    bl_value *inputs = scratch(count, sizeof *inputs);
    int64_t *writes = scratch(count, sizeof *writes);
    if (!inputs || !writes)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        TRY(inputs[i] = in_traced_layout(&m->inputs[i], c->given[i]));
        writes[i] = write_count(inputs[i]);
        if (m->inputs[i].source == FROM_CALLER)
            c->leaves[m->inputs[i].position] = inputs[i];
    }
    TRY(check_guards(c));
    bl_value outputs = graph_call(bl_tuple(count, inputs), (void *)&m->graph);
    TRY(outputs);
    for (size_t i = 0; i < count; i++)
        if (inputs[i].bits != c->given[i].bits && write_count(inputs[i]) != writes[i])
            TRY(bl_copy_(c->given[i], inputs[i]));
    return outputs;
}

static bl_value deliver(const invocation *c, bl_value outputs) {
    TRY(outputs);
    bl_value *leaves = scratch(item_count(outputs), sizeof *leaves);
    size_t count = 0;
    for (size_t i = 0; leaves && i < item_count(outputs); i++) {
        const model_output *output = &c->m->outputs[i];
        if (output->written)
            TRY(bl_copy_(c->given[output->written - c->m->inputs], items_of(outputs)[i]));
        else if (output->is_returned)
            leaves[count++] = without_batch_dim(c, output, items_of(outputs)[i]);
    }
    return leaves ? tree_unflatten(c->m->output_tree, bl_tuple(count, leaves)) : OUT_OF_MEMORY;
}

bl_value model_call(bl_value args, void *context) {
    const model *m = context;
    size_t count = item_count(m->input_tree);
    if (item_count(args) != count + 1)
        return fail("the model takes its parameters and %zu input%s, not %s", count,
                    count == 1 ? "" : "s", describe(args));
    bl_value parameters = tree_leaves_like(m->parameters, items_of(args)[0], "the parameters");
    bl_value leaves =
        tree_leaves_like(m->input_tree, bl_tuple(count, items_of(args) + 1), "the model's inputs");
    TRY(parameters);
    TRY(leaves);
    invocation c = {m, scratch(m->graph.input_count, sizeof(bl_value)),
                    scratch(item_count(leaves), sizeof(bl_value)), items_of(leaves)};
    c.known = (bindings){scratch(m->symbol_count, sizeof(bl_value)), c.leaves};
    c.batch_symbols = scratch(m->symbol_count, sizeof(bool));
    if (!c.given || !c.leaves || !c.known.symbols || !c.batch_symbols)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < m->graph.input_count; i++) {
        const model_input *input = &m->inputs[i];
        c.given[i] =
            input->source == FROM_MODEL
                ? input->value
                : items_of(input->source == FROM_CALLER ? leaves : parameters)[input->position];
        if (input->source != FROM_MODEL)
            TRY(c.given[i] = checked_kind(&c, input, c.given[i]));
    }
    TRY(check_sizes(&c, true));
    TRY(check_sizes(&c, false));
    return deliver(&c, run_graph(&c));
}
