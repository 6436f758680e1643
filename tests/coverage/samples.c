/* The language of the sample files. */
#include "tests/coverage/support.h"

#include "coverage/trackers/samples.h"

/* The arguments of `op` in an example of a sample with these members. */
static bl_value drawn(const char *op, const char *members, int example) {
    TRY(load_sample_text(bl_as_string(format_string("[{'ops': ['%s'], %s}]", op, members))));
    sample s;
    ck_assert(sample_at(op_named(op), 0, &s));
    return sample_draw(&s, example);
}

static bl_value value_of(const char *text, int example) {
    const char *members = bl_as_string(format_string("'args': {'self': %s}", text));
    return bl_at(drawn("clone", members, example), 0);
}

static bool all(bl_value mask) {
    return bl_as_int(bl_all(mask));
}

TEST(examples_repeat_and_differ) {
    const char *const forms[] = {"'f32[2,3]'", "'c64[2]'", "'bool[]'", "'i64[] in 3..5'"};
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        assert_close_within(value_of(forms[i], 1), value_of(forms[i], 1), 0);
        ck_assert(difference(value_of(forms[i], 0), value_of(forms[i], 1), 1e-3));
    }
}

TEST_ROUNDS(tensors_have_the_stated_form, 4) {
    bl_value x = value_of("'f64[4,5] in -3..-1.5 sorted'", _i);
    ck_assert(all(bl_ge(x, -3)) && all(bl_lt(x, -1.5)) && all(bl_ge(bl_diff(x), 0)));
    assert_close(bl_at(bl_sort(value_of("'i64[2,4] in 1..5 distinct'", _i)), 0),
                 i64("[[1, 2, 3, 4], [1, 2, 3, 4]]"));
    x = value_of("'c128[2,3,3] spd'", _i);
    assert_close_within(x, bl_resolve_conj(bl_mH(x)), 0);
    ck_assert(all(bl_ge(bl_linalg_eigvalsh(x), 1)));
}

TEST(values_refer_to_one_another) {
    bl_value args = drawn("add.Tensor",
                          "'let': {'s': {'op': 'sort', 'args': {'self': '$self'}}}, "
                          "'args': {'self': 'f32[4]', 'other': '$s.0', 'unused': 'f32['}",
                          0);
    assert_close(bl_at(args, 1), bl_at(bl_sort(bl_at(args, 0)), 0));
    ck_assert_int_eq(bl_as_int(bl_at(args, 2)), 1);
    assert_close(value_of("{'tensor': [[0, 2], [3, 1]], 'dtype': 'i64'}", 2),
                 i64("[[0, 2], [3, 1]]"));
}

TEST(sources_give_the_same_example_in_double_precision) {
    bl_value single = drawn(
        "add.Tensor", "'args': {'self': 'f32[2]', 'other': 'f32[2]'}, 'constant': ['other']", 1);
    sample s;
    sample_at(op_named("add.Tensor"), 0, &s);
    uint64_t constant;
    bl_value sources = sample_sources(&s, 1, &constant);
    ck_assert_uint_eq(constant, 2);
    assert_close(bl_at(sample_from_sources(&s, sources), 1), cast(bl_at(single, 1), BL_FLOAT64));
}

TEST(bad_values_are_named) {
    const char *const cases[][2] = {
        {"'f32[2,'", "expected sizes"},
        {"'f32[-1]'", "expected sizes"},
        {"'f33[2]'", "no known dtype"},
        {"'f32[2] in 3'", "expected a range"},
        {"'f32[2] sortd'", "at \"sortd\""},
        {"'f32[100000,100000]'", "the limits are"},
        {"'i64[5] in 0..3 distinct'", "fewer than 5 distinct"},
        {"'$self'", "refer to themselves"},
        {"'$nobody'", "$nobody is no argument"},
        {"{'op': 'no_such_op'}", "no_such_op"},
        {"{'what': 1}", "an object must give"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_fails(value_of(cases[i][0], 0), cases[i][1]);
    assert_fails(drawn("clone", "'args': {}", 0), "no value for self");
}

TEST(bad_files_are_named) {
    assert_fails(load_sample_text("[{'ops': []},\n oops]"), "test.json, line 2");
    assert_fails(load_sample_text("{}"), "must hold a list");
    assert_fails(load_sample_text("[3]"), "test.json #1: a sample must be an object");
    assert_fails(load_sample_text("[{'ops': [], 'shard': []}]"), "unknown key \"shard\"");
    assert_fails(load_sample_text("[{'ops': 'exp'}]"), "\"ops\" must be a list");
    assert_close(load_sample_text("[{'ops': ['exp', 'exq']}]"), BL_TUPLE("exq"));
}
