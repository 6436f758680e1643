/* The batching tracker: its rows, and that each kind of fault in a rule shows in them. */
#include "tests/coverage/support.h"

#include "coverage/command/files.h"
#include "coverage/trackers/samples.h"
#include "vmap/batching.h"

#include <fnmatch.h>
#include <math.h>
#include <signal.h>

static const tracker_settings first_order = {.jobs.workers = 1};

/* The baseline's rows, by name. They are those of one version of libtorch. */
static const json_t *baseline_rows(void) {
    static json_t *by_name;
    if (by_name)
        return by_name;
    json_t *file = NULL, *row;
    size_t i;
    assert_ok(file_read_json(tool_path("data/baseline/batching.json"), &file));
    by_name = json_object();
    json_array_foreach(json_object_get(file, "ops"), i, row) {
        json_object_set(by_name, cell_text(row, "name"), row);
    }
    json_decref(file);
    return by_name;
}

/* Whether any supported libtorch has the op. The listed ones have no row in the baseline. */
static bool is_op_somewhere(const char *name) {
    static const char *const elsewhere[] = {
        "cholesky",
        "qr",
        "shallow_copy_data_",
        "_philox_normal",
        "_philox_randint",
        "_philox_randint_",
        "_philox_uniform",
        "_philox_uniform_.Tensor",
        "_scaled_addmm",
        "_upsample_inter_area2d",
        "_upsample_inter_area2d.vec",
    };
    for (size_t i = 0; i < COUNT_OF(elsewhere); i++)
        if (strcmp(name, elsewhere[i]) == 0)
            return true;
    return op_named(name) || json_object_get(baseline_rows(), name);
}

TEST(lists_the_declared_overloads) {
    const report *r = batching_report("", NULL);
    ck_assert_uint_eq(json_object_size(baseline_rows()), 2585);
    size_t present = 0, listed = 0;
    for (size_t i = 0; i < catalog_size(); i++) {
        const op_record *op = catalog_at(i);
        present += !(op->traits & SHIM_GENERATED) && json_object_get(baseline_rows(), op->name);
    }
    for (size_t i = 0; i < json_array_size(r->rows); i++) {
        const json_t *row = json_array_get(r->rows, i);
        const char *name = cell_text(row, "name");
        const json_t *known = json_object_get(baseline_rows(), name);
        if (known) {
            ck_assert_str_eq(cell_text(row, "category"), cell_text(known, "category"));
            listed++;
        } else {
            ck_assert_msg(!(op_named(name)->traits & SHIM_GENERATED), "%s is generated", name);
        }
    }
    ck_assert_uint_eq(listed, present);
    ck_assert_uint_gt(listed, 2500);
    json_t *sizes = report_tally(r, "category");
    ck_assert_int_le(json_integer_value(json_object_get(sizes, "core unknown")), 40);
    json_decref(sizes);
    json_t *groups = report_groups(r);
    ck_assert_uint_eq(json_array_size(groups), 27);
    json_decref(groups);
}

/* As functorch's sheet has them. A star marks CompositeAD. */
TEST(categories_agree_with_functorch) {
    static const char *const expected[][2] = {
        {"private",
         "*_cast_Byte *_version _fw_primal _make_dual *_unpack_dual _assert_async "
         "_cudnn_rnn _fused_dropout *_sobol_engine_draw _conj _neg_view _add_relu.Scalar"},
        {"backward", "*_backward _cudnn_rnn_backward native_dropout_backward"},
        {"out", "*set_data *retain_grad abs.out *absolute.out angle.out add.out _add_relu.out"},
        {"inplace", "*requires_grad_ *_sobol_engine_ff_ *dropout_ abs_ *arccos_ add_.Scalar"},
        {"non_tensor", "*is_leaf *output_nr *retains_grad"},
        {"backend", "native_dropout"},
        {"pool", "*avg_pool1d *adaptive_max_pool1d"},
        {"core misc", "*data"},
        {"core composite pointwise", "*dropout *feature_dropout angle"},
        {"core reduction", "*alpha_dropout *feature_alpha_dropout"},
        {"core primitive pointwise", "abs sgn acos add.Tensor add.Scalar"},
        {"core alias", "*absolute *arccos"},
        {"core complex", "view_as_real view_as_complex *real *imag *conj *resolve_conj"},
        {"core unknown", "*resolve_neg"},
        {"core composite matmul", "addmv"},
    };
    const report *r = batching_report("", NULL);
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        for (const char *at = expected[i][1]; *at; at += strspn(at, " ")) {
            bool composite = *at == '*';
            int length = (int)strcspn(at += composite, " ");
            const json_t *row = row_named(r, bl_as_string(format_string("%.*s", length, at)));
            ck_assert_str_eq(cell_text(row, "category"), expected[i][0]);
            ck_assert(json_is_true(json_object_get(row, "composite_ad")) == composite);
            at += length;
        }
    }
}

static const void *entry_at(const rule_family *family, size_t index) {
    return (const char *)family->entries + index * family->entry_size;
}

static const char *op_name_at(const rule_family *family, size_t index) {
    return *(const char *const *)entry_at(family, index);
}

TEST(each_entry_names_an_op_and_no_op_has_two) {
    assert_ok(runtime_start());
    for (const rule_family *family = registry_families(); family; family = family->next) {
        /* A libtorch has all of these ops or none. */
        if ((strstr(family->file, "/named.c") && !op_named("rename")) ||
            family->table >= RULE_TABLES)
            continue;
        for (size_t i = 0; i < family->count; i++) {
            const char *name = op_name_at(family, i);
            const op_record *op = op_named(name);
            ck_assert_msg(is_op_somewhere(name), "%s has an entry for %s, which is no op",
                          family->file, name);
            ck_assert_msg(!op || registry_find(family->table, op) == entry_at(family, i),
                          "%s has two entries, one of them in %s", name, family->file);
        }
    }
    ck_assert(!is_op_somewhere("sofmax"));
}

static bool matches_an_op(const char *pattern) {
    const char *ending = strrchr(pattern, '.');
    if (!ending || strcmp(ending, ".*") != 0)
        return is_op_somewhere(pattern);
    const char *stem = bl_as_string(format_string("%.*s", (int)(ending - pattern), pattern));
    for (size_t i = 0; i < catalog_size(); i++)
        if (fnmatch(stem, catalog_at(i)->stem, 0) == 0)
            return true;
    return is_op_somewhere(stem);
}

TEST(each_fact_is_about_an_op) {
    assert_ok(runtime_start());
    for (const rule_family *family = registry_families(); family; family = family->next)
        for (size_t i = 0; family->table == OP_FACTS && i < family->count; i++)
            ck_assert_msg(matches_an_op(op_name_at(family, i)),
                          "%s has a fact about %s, which is no op", family->file,
                          op_name_at(family, i));
    ck_assert(!matches_an_op("sofmax.*"));
}

TEST(each_sample_names_an_op) {
    bl_value absent = samples_load(tool_path("data/samples"));
    assert_ok(absent);
    for (size_t i = 0; i < item_count(absent); i++) {
        const char *name = bl_as_string(items_of(absent)[i]);
        ck_assert_msg(is_op_somewhere(name), "there is a sample for %s, which is no op", name);
    }
}

TEST(no_row_lacks_a_sample) {
    assert_ok(samples_load(tool_path("data/samples")));
    const report *r =
        batching_report("", &(tracker_settings){.jobs.workers = 1, .no_derivatives = true});
    for (size_t i = 0; i < json_array_size(r->rows); i++) {
        const json_t *row = json_array_get(r->rows, i);
        ck_assert_msg(strcmp(cell_text(row, "batching"), "no sample") != 0, "%s has no sample",
                      cell_text(row, "name"));
    }
}

static bl_value right(batch_call *c) {
    return forward(c);
}

static bl_value mixing_examples(batch_call *c) {
    return bl_flip(forward(c), BL_TUPLE(0));
}

static bl_value slightly_off(batch_call *c) {
    return bl_mul(forward(c), 1.001);
}

static bl_value assuming_contiguity(batch_call *c) {
    bl_value x = arg(c, "self");
    return bl_tanh(bl_as_strided(x, bl_shape(x), BL_TUPLE(6, 3, 1)));
}

static bl_value spoiling_the_input(batch_call *c) {
    bl_value result = forward(c);
    bl_zero_(arg(c, "self"));
    return result;
}

static bl_value declining(batch_call *c) {
    (void)c;
    return DECLINE;
}

static bl_value failing(batch_call *c) {
    (void)c;
    return fail("not today");
}

static bl_value misspelling(batch_call *c) {
    return has_arg(c, "slef") ? DECLINE : forward(c);
}

static bl_value crashing(batch_call *c) {
    raise(SIGKILL);
    return forward(c);
}

static bl_value copying(batch_call *c) {
    return bl_clone(bl_transpose(arg(c, "self"), 1, 2));
}

static bl_value forgetting_to_write(batch_call *c) {
    return arg(c, "self");
}

static bl_value ignoring_mapped_other(batch_call *c) {
    bl_value other = arg(c, "other");
    return bl_atan2(batched(c, "self"), is_mapped(c, "self") ? other : bl_select(other, 0, 0));
}

static bl_value sharing_draws(batch_call *c) {
    return bl_clone(expand_batch(c, bl_rand_like(bl_select(batched(c, "self"), 0, 0))));
}

static const struct {
    batching_entry entry;
    const char *state, *reason;
} faults[] = {
    {{"tanh", CUSTOM(right)}, "rule", ""},
    {{"tanh", CUSTOM(mixing_examples)},
     "wrong",
     "test.json #1, mapping self: result 0 of example 0"},
    {{"tanh", CUSTOM(slightly_off)}, "wrong", "element 0 is"},
    {{"tanh", CUSTOM(assuming_contiguity)}, "wrong", "on the last axis"},
    {{"tanh", CUSTOM(spoiling_the_input)}, "wrong", "self of example 0, afterwards"},
    {{"tanh", CUSTOM(declining)}, "loop", "tanh runs in the loop"},
    {{"tanh", CUSTOM(failing)}, "error", "not today"},
    {{"tanh", CUSTOM(misspelling)}, "error", "the argument `slef`, which tanh does not have"},
    {{"tanh", CUSTOM(crashing)}, "wrong", "test.json #1, mapping self: crashed"},
    {{"tanh", REFUSED("out of the question")}, "refused", "out of the question"},
    {{"t", CUSTOM(copying)}, "wrong", "a copy, not a view of self"},
    {{"tanh_", CUSTOM(forgetting_to_write)}, "wrong", "result 0 of example 0"},
    {{"atan2", CUSTOM(ignoring_mapped_other)}, "wrong", "mapping other: result 0 of example 1"},
    {{"rand_like", CUSTOM(sharing_draws)}, "wrong", "the examples get the same draws"},
};

static const report *report_with(const batching_entry *entry, const char *pattern) {
    assert_ok(load_sample_text("[{'ops': ['tanh', 'trunc', 't', 'atan2', 'rand_like'], "
                               "'args': {'self': 'f32[2,3]', 'other': 'f32[2,3]'}}]"));
    const op_record *op = op_named(entry->op);
    const void *original = registry_set(RULES_BATCHING, op, entry);
    const report *r = batching_report(pattern, &first_order);
    registry_set(RULES_BATCHING, op, original);
    return r;
}

TEST_ROUNDS(a_broken_rule_shows_in_its_row, COUNT_OF(faults)) {
    const char *name = faults[_i].entry.op;
    const report *r =
        report_with(&faults[_i].entry, bl_as_string(format_string("^(%s|trunc)$", name)));
    const json_t *row = row_named(r, name);
    ck_assert_str_eq(cell_text(row, "batching"), faults[_i].state);
    assert_contains(cell_text(row, "reason"), faults[_i].reason);
    ck_assert_str_eq(cell_text(row, "implemented"), _i == 0 ? "TRUE" : "FALSE");
    ck_assert_uint_eq(json_array_size(r->failures), strcmp(faults[_i].state, "wrong") == 0);
    ck_assert_str_eq(cell_text(row_named(r, "trunc"), "implemented"), "TRUE");
}

TEST(derived_forms_use_the_sample_and_rule_of_their_base) {
    const report *r = report_with(&faults[0].entry, "^(_foreach_)?tanh_?($|\\.)");
    const char *const forms[] = {"tanh.out", "tanh_", "_foreach_tanh", "_foreach_tanh_"};
    for (size_t i = 0; i < COUNT_OF(forms); i++)
        ck_assert_str_eq(cell_text(row_named(r, forms[i]), "batching"), "derived");
    r = report_with(&faults[1].entry, "^(_foreach_)?tanh_?($|\\.)");
    for (size_t i = 0; i < COUNT_OF(forms); i++)
        ck_assert_str_eq(cell_text(row_named(r, forms[i]), "batching"), "wrong");
}

/* In vmap(grad(f)) the rule of the backward op is at work, and that of the op only gives values. */
TEST(a_wrong_backward_rule_shows_in_the_derivative_columns) {
    static const batching_entry wrong = {"tanh_backward", CUSTOM(slightly_off)};
    const report *r = report_with(&wrong, "^tanh$");
    ck_assert_str_eq(cell_text(row_named(r, "tanh"), "batching"), "rule");
    ck_assert_str_eq(cell_text(row_named(r, "tanh"), "forward"), "wrong");
    ck_assert_str_eq(cell_text(row_named(r, "tanh"), "reverse"), "wrong");
    ck_assert_uint_eq(json_array_size(r->failures), 2);
}

TEST(derivatives_answer_to_finite_differences) {
    assert_ok(load_sample_text(
        "[{'ops': ['tanh', 'argmax', 'detach', 'ones_like'], 'args': {'self': 'f32[3]'}},"
        " {'ops': ['fake_quantize_per_tensor_affine'], 'args': {'self': 'f32[3]', 'scale': 0.1,"
        "  'zero_point': 0, 'quant_min': -99, 'quant_max': 99}}]"));
    const report *r =
        batching_report("^(tanh|tanh.out|argmax|detach|ones_like|fake_quantize_per_tensor_affine)$",
                        &(tracker_settings){.second_order = true});
    const char *const modes[] = {"forward",         "reverse",         "forward_forward",
                                 "forward_reverse", "reverse_forward", "reverse_reverse"};
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        ck_assert_str_eq(cell_text(row_named(r, "tanh"), modes[i]), "checked");
        ck_assert_str_eq(cell_text(row_named(r, "tanh.out"), modes[i]), "none");
        ck_assert_str_eq(cell_text(row_named(r, "argmax"), modes[i]), "none");
        ck_assert_str_eq(cell_text(row_named(r, "ones_like"), modes[i]), "none");
        ck_assert_str_eq(cell_text(row_named(r, "detach"), modes[i]), "differs");
    }
    ck_assert_str_eq(cell_text(row_named(r, "tanh"), "special_points"), "checked");
    ck_assert_str_eq(cell_text(row_named(r, "argmax"), "special_points"), "none");
    /* Its gradient passes straight through the rounding, on purpose. */
    ck_assert_str_eq(cell_text(row_named(r, "fake_quantize_per_tensor_affine"), "reverse"),
                     "differs");
    ck_assert_uint_eq(json_array_size(r->failures), 0);
}

TEST(special_points_can_be_left_out) {
    assert_ok(load_sample_text("[{'ops': ['tanh'], 'args': {'self': 'f32[3]'}}]"));
    const report *r = batching_report(
        "^tanh$", &(tracker_settings){.second_order = true, .no_special_points = true});
    ck_assert_str_eq(cell_text(row_named(r, "tanh"), "reverse_reverse"), "checked");
    ck_assert_str_eq(cell_text(row_named(r, "tanh"), "special_points"), "");
}

static bl_value undefined_at_zero(batch_call *c) {
    return bl_where(bl_eq(arg(c, "output"), 0), NAN, forward(c));
}

/* Scales the slope by y / y, where one y has lost its last digits. */
static bl_value cancelling_near_zero(batch_call *c) {
    bl_value y = arg(c, "output"), rough = bl_sub(bl_add(y, 100), 100);
    return bl_mul(forward(c), bl_where(bl_eq(y, 0), 1, bl_div(rough, bl_where(bl_eq(y, 0), 1, y))));
}

TEST_ROUNDS(a_slope_that_fails_only_at_special_points_shows_in_its_column, 2) {
    static const batching_entry entries[] = {{"tanh_backward", CUSTOM(undefined_at_zero)},
                                             {"tanh_backward", CUSTOM(cancelling_near_zero)}};
    assert_ok(load_sample_text("[{'ops': ['tanh'], 'args': {'self': 'f32[3]'}}]"));
    const op_record *op = op_named("tanh_backward");
    const void *original = registry_set(RULES_BATCHING, op, &entries[_i]);
    const report *r = batching_report("^tanh$", &(tracker_settings){.second_order = true});
    registry_set(RULES_BATCHING, op, original);
    const json_t *row = row_named(r, "tanh");
    ck_assert_str_eq(cell_text(row, "reverse"), "checked");
    ck_assert_str_eq(cell_text(row, "special_points"), "differs");
    assert_contains(cell_text(row, "derivative_reason"), _i == 0 ? "at zeros" : "at 1e-");
}

/* The first line has ops with kinks, which must not count against them. */
TEST(derivatives_hold_at_special_points) {
    assert_ok(samples_load(tool_path("data/samples")));
    const report *r = batching_report(
        "^(abs|max|median|floor|elu|std|"
        "logaddexp2?|logsumexp|logcumsumexp|prod|cumprod|pow.Tensor_Tensor|sinc|asinh|acosh|atan2|"
        "angle|polar|hypot|xlogy.Tensor|softplus|log_sigmoid|mish|silu|log_softmax.int|renorm|"
        "linalg_vector_norm|cosine_similarity|poisson_nll_loss|mse_loss_backward|group_norm|"
        "_linalg_det|special_(erfcx|log_ndtr|i0e|i1|i1e|bessel_j1|scaled_modified_bessel_k.))$",
        &(tracker_settings){.jobs.workers = 1, .second_order = true});
    ck_assert_uint_eq(json_array_size(r->rows), 41);
    for (size_t i = 0; i < json_array_size(r->rows); i++) {
        const json_t *row = json_array_get(r->rows, i);
        ck_assert_msg(strcmp(cell_text(row, "special_points"), "checked") == 0, "%s: %s",
                      cell_text(row, "name"), cell_text(row, "derivative_reason"));
    }
}

TEST(results_need_not_be_tensors) {
    assert_ok(
        load_sample_text("[{'ops': ['is_complex', 'is_nonzero'], 'args': {'self': 'bool[1]'}}]"));
    const report *r = batching_report("^(is_complex|is_nonzero)$", &first_order);
    ck_assert_str_eq(cell_text(row_named(r, "is_complex"), "implemented"), "TRUE");
    ck_assert_str_eq(cell_text(row_named(r, "is_nonzero"), "implemented"), "FALSE");
}

TEST(rows_that_cannot_be_checked_say_why) {
    assert_ok(load_sample_text("[{'ops': ['dot'], 'args': {'self': 'f32[2]', 'tensor': 'f32[3]'}},"
                               " {'ops': ['sqrt'], 'args': {'self': 'i64[2]'}},"
                               " {'ops': ['cos'], 'args': {'self': 'f32[2]'}, 'shared': ['self']},"
                               " {'ops': ['tan'], 'args': {'self': 'float8_e5m2[2]'}, "
                               "'unavailable': 'not implemented'}]"));
    const report *r = batching_report("^(dot|sqrt_|cos|sin|tan|cudnn_convolution)$", &first_order);
    const char *const expected[][3] = {
        {"dot", "bad sample", "test.json #1: dot("},
        {"sqrt_", "no sample", "test.json #2"},
        {"cos", "no sample", "none of its tensors can be mapped"},
        {"sin", "no sample", ""},
        {"tan", "no kernel", "not implemented"},
        {"cudnn_convolution", "no kernel", "no kernel for dense CPU tensors"},
    };
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        ck_assert_str_eq(cell_text(row_named(r, expected[i][0]), "batching"), expected[i][1]);
        assert_contains(cell_text(row_named(r, expected[i][0]), "reason"), expected[i][2]);
    }
    ck_assert_uint_eq(json_array_size(r->failures), 1);
}
