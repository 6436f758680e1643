#include "coverage/trackers/draw.h"

#include "coverage/command/device.h"

#include "value/tensor.h"

#include <batchlift/ops.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What a text such as "i64[3,2] in 0..4 sorted" asks for. */
typedef struct tensor_form {
    bl_value dtype;
    dims shape;
    size_t count;
    double low, high;
    bool integral, spd, sorted, distinct;
} tensor_form;

bool has_name(const json_t *names, const char *name) {
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *listed = json_string_value(json_array_get(names, i));
        if (listed && strcmp(listed, name) == 0)
            return true;
    }
    return false;
}

/* None for a name that is no dtype. */
static bl_value dtype_named(const drawing *d, const char *name, size_t length) {
    static const char *const names[][2] = {
        {"bool", "bool"},   {"u8", "uint8"},    {"i8", "int8"},       {"i16", "int16"},
        {"i32", "int32"},   {"i64", "int64"},   {"f16", "float16"},   {"bf16", "bfloat16"},
        {"f32", "float32"}, {"f64", "float64"}, {"c64", "complex64"}, {"c128", "complex128"},
    };
    char full[32];
    snprintf(full, sizeof full, "%.*s", (int)(length < sizeof full ? length : sizeof full), name);
    const char *chosen = full;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (strcmp(names[i][0], full) == 0)
            chosen = names[i][1];
    }
    bl_value dtype = bl_dtype(chosen);
    if (bl_failed(dtype))
        return BL_NONE;
    if (d->for_derivatives && is_complex(dtype))
        return BL_COMPLEX128;
    return d->for_derivatives && is_floating(dtype) ? BL_FLOAT64 : dtype;
}

/* Steps over spaces and then `word`, if that is what comes. */
static bool take(const char **text, const char *word) {
    *text += strspn(*text, " ");
    bool found = strncmp(*text, word, strlen(word)) == 0;
    *text += found ? strlen(word) : 0;
    return found;
}

static bool take_number(const char **text, double *number) {
    char *end;
    *number = strtod(*text, &end);
    bool found = end != *text && fabs(*number) < 1e15;
    *text = found && end[-1] == '.' && end[0] == '.' ? end - 1 : end; /* "1..3" is not "1." */
    return found;
}

/* `text` starts after the opening bracket. */
static bl_value parse_form(const char *text, tensor_form *form) {
    double room = 1;
    while (!take(&text, "]")) {
        double size;
        if ((form->shape.count > 0 && !take(&text, ",")) || !take_number(&text, &size) ||
            size < 0 || size != floor(size))
            return fail("expected sizes, as in f32[2,3]");
        room *= fmax(size, 1);
        if (room > MAX_SAMPLE_ELEMENTS || form->shape.count == BL_MAX_RANK)
            return fail("the limits are %d elements and %d dims", MAX_SAMPLE_ELEMENTS, BL_MAX_RANK);
        dims_append(&form->shape, (int64_t)size);
    }
    form->count = (size_t)dims_product(&form->shape, 0, form->shape.count);
    form->integral = !is_floating(form->dtype) && !is_complex(form->dtype);
    form->low = form->integral ? 0 : -1;
    form->high = !form->integral ? 1 : bl_same(form->dtype, BL_BOOL) ? 2 : 4;
    while (text[strspn(text, " ")] != '\0') {
        if (take(&text, "in ")) {
            if (!take_number(&text, &form->low) || !take(&text, "..") ||
                !take_number(&text, &form->high) || form->high < form->low)
                return fail("expected a range, as in 0..4");
        } else if (take(&text, "spd")) {
            form->spd = true;
        } else if (take(&text, "sorted")) {
            form->sorted = true;
        } else if (take(&text, "distinct")) {
            form->distinct = true;
        } else {
            return fail("expected in, spd, sorted or distinct at \"%s\"", text);
        }
    }
    return BL_NONE;
}

/* Uniform in 0..1, by SplitMix64. */
static double next_uniform(uint64_t *state) {
    uint64_t z = *state += 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return ldexp((double)((z ^ z >> 31) >> 11), -53);
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* Takes one value from each of `count` equal parts of the range, then shuffles them. */
static void fill_distinct(const tensor_form *form, double *row, size_t count, uint64_t *state) {
    double step = (form->high - form->low) / (double)count;
    for (size_t i = 0; i < count; i++) {
        double begin = form->low + step * (double)i, end = form->low + step * (double)(i + 1);
        double value = begin + (end - begin) * (0.1 + 0.8 * next_uniform(state));
        if (form->integral) {
            begin = floor(begin + 1e-9);
            value = begin + floor((floor(end + 1e-9) - begin) * next_uniform(state));
        }
        size_t place = (size_t)(next_uniform(state) * (double)(i + 1));
        row[i] = row[place];
        row[place] = value;
    }
}

static bl_value random_tensor(const tensor_form *form, size_t ordinal, int example) {
    size_t parts = is_complex(form->dtype) ? 2 : 1, count = form->count * parts;
    size_t row = form->shape.count ? (size_t)form->shape.at[form->shape.count - 1] * parts : parts;
    double width = form->high - form->low;
    if (form->distinct && form->integral && width < (double)row)
        return fail("the range has fewer than %zu distinct values", row);
    double *values = scratch(count + 1, sizeof *values);
    if (!values)
        return OUT_OF_MEMORY;
    uint64_t state = (uint64_t)ordinal << 32 | (uint32_t)example;
    for (size_t i = 0; i < count; i++) {
        double offset = width * next_uniform(&state);
        /* Even a single flag or index must differ between examples. */
        if (form->integral && i == 0 && width >= 1)
            offset = fmod((double)ordinal + example, width);
        values[i] = form->low + (form->integral ? floor(offset) : offset);
    }
    for (size_t i = 0; i < count; i += row) {
        if (form->distinct)
            fill_distinct(form, values + i, row, &state);
        if (form->sorted)
            qsort(values + i, row, sizeof *values, ascending);
    }
    bl_value x =
        bl_tensor(parts == 2 ? BL_COMPLEX128 : BL_FLOAT64, dims_value(&form->shape), values);
    if (form->spd) {
        bl_value gram = bl_matmul(x, bl_mH(x));
        int64_t side = (int64_t)(row / parts);
        x = bl_add(bl_div(bl_add(gram, bl_mH(gram)), 2 * side), bl_eye(side));
    }
    return cast(x, form->dtype);
}

static bl_value draw_tensor(drawing *d, bl_value dtype, const char *text) {
    size_t ordinal = d->tensors_drawn++;
    bool fixed = d->for_derivatives && (d->in_shared || d->source_count == MAX_SAMPLE_TENSORS);
    if (!fixed && !is_none(d->given))
        return bl_at(d->given, d->source_count++);
    tensor_form form = {.dtype = dtype};
    bl_value x = parse_form(strchr(text, '[') + 1, &form);
    if (!bl_failed(x))
        x = placed(random_tensor(&form, ordinal, fixed ? 0 : d->example));
    if (bl_failed(x))
        return fail_within(x, "\"%s\"", text);
    if (d->for_derivatives && !fixed) {
        d->constant_sources |= (uint64_t)d->in_constant << d->source_count;
        d->sources[d->source_count++] = x;
    }
    return x;
}

/* "name" or "name.1" */
static bl_value draw_reference(drawing *d, const char *text) {
    size_t length = strcspn(text, ".");
    bl_value value = draw_named(d, bl_as_string(format_string("%.*s", (int)length, text)));
    for (const char *rest = text + length; *rest && !bl_failed(value);) {
        char *end;
        unsigned long index = strtoul(rest + 1, &end, 10);
        if (*rest != '.' || end == rest + 1 || index >= item_count(value))
            return fail("$%s is no item of %s", text, describe(value));
        value = items_of(value)[index];
        rest = end;
    }
    return value;
}

static bl_value draw_text(drawing *d, const char *text) {
    if (text[0] == '$')
        return draw_reference(d, text + 1);
    const char *bracket = strchr(text, '[');
    if (!bracket)
        return bl_string(text);
    bl_value dtype = dtype_named(d, text, (size_t)(bracket - text));
    return is_none(dtype) ? fail("\"%s\" has no known dtype", text) : draw_tensor(d, dtype, text);
}

static bl_value draw_value(drawing *d, const json_t *value);

/* A number, or nested tuples of numbers, as a tensor. */
static bl_value literal_tensor(bl_value elements, bl_value dtype) {
    if (!is_tuple(elements))
        return bl_scalar_tensor(elements, dtype);
    size_t count = item_count(elements);
    if (count == 0)
        return bl_zeros(BL_TUPLE(0), dtype);
    bl_value *rows = scratch(count, sizeof *rows);
    if (!rows)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++)
        rows[i] = literal_tensor(items_of(elements)[i], dtype);
    return bl_stack(bl_tuple(count, rows));
}

static bl_value draw_call(drawing *d, const char *name, json_t *args) {
    const char *keys[OP_MAX_ARGS], *key;
    bl_value values[OP_MAX_ARGS];
    size_t count = 0;
    json_t *value;
    json_object_foreach(args, key, value) {
        if (count == OP_MAX_ARGS)
            return fail("%s is given more than %d arguments", name, OP_MAX_ARGS);
        keys[count] = key;
        values[count] = draw_value(d, value);
        TRY(values[count++]);
    }
    return bl_apply_keywords(bl_op(name), BL_EMPTY, bl_dict(count, keys, values));
}

static bl_value draw_object(drawing *d, const json_t *object) {
    const char *op = json_string_value(json_object_get(object, "op"));
    if (op)
        return placed(draw_call(d, op, json_object_get(object, "args")));
    const char *special = json_string_value(json_object_get(object, "float"));
    if (special && (!strcmp(special, "inf") || !strcmp(special, "-inf") || !strcmp(special, "nan")))
        return bl_float(strtod(special, NULL));
    double real, imaginary;
    if (json_unpack(json_object_get(object, "complex"), "[FF!]", &real, &imaginary) == 0)
        return bl_complex_number(real, imaginary);
    const char *name = json_string_value(json_object_get(object, "dtype"));
    if (!name)
        return fail("an object must give an op, a float, a complex number or a dtype");
    bl_value dtype = dtype_named(d, name, strlen(name));
    if (is_none(dtype))
        return fail("\"%s\" is no dtype", name);
    const json_t *elements = json_object_get(object, "tensor");
    return elements ? placed(literal_tensor(draw_value(d, elements), dtype)) : dtype;
}

static bl_value draw_list(drawing *d, const json_t *list) {
    size_t count = json_array_size(list);
    bl_value *items = scratch(count + 1, sizeof *items);
    if (!items)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        items[i] = draw_value(d, json_array_get(list, i));
        TRY(items[i]);
    }
    return bl_tuple(count, items);
}

static bl_value draw_value(drawing *d, const json_t *value) {
    if (json_is_null(value))
        return BL_NONE;
    if (json_is_boolean(value))
        return bl_bool(json_is_true(value));
    if (json_is_integer(value))
        return bl_int(json_integer_value(value));
    if (json_is_real(value))
        return bl_float(json_real_value(value));
    if (d->depth == MAX_SAMPLE_DEPTH)
        return fail("values refer to themselves, or nest more than %d deep", MAX_SAMPLE_DEPTH);
    d->depth++;
    bl_value result = json_is_string(value)  ? draw_text(d, json_string_value(value))
                      : json_is_array(value) ? draw_list(d, value)
                                             : draw_object(d, value);
    d->depth--;
    return result;
}

/* libtorch reads these on the host, whatever the device. */
static bool belongs_on_host(const drawing *d, const char *name) {
    static const char *const names[] = {"batch_sizes", "high", "scalars",
                                        "tensor_indices_or_sections"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(name, names[i]) == 0)
            return true;
    return d->in_shared && strcmp(name, "lengths") == 0; /* those of packed sequences */
}

bl_value draw_named(drawing *d, const char *name) {
    for (size_t i = 0; i < d->known_count; i++) {
        if (strcmp(d->known[i].name, name) == 0)
            return d->known[i].value;
    }
    const json_t *argument = json_object_get(json_object_get(d->spec, "args"), name);
    const json_t *spec =
        argument ? argument : json_object_get(json_object_get(d->spec, "let"), name);
    if (!spec)
        return fail("$%s is no argument and no let", name);
    /* A let counts as part of the argument that it is first needed for. */
    bool was_shared = d->in_shared, was_constant = d->in_constant;
    d->in_shared = (was_shared && !argument) || has_name(json_object_get(d->spec, "shared"), name);
    d->in_constant =
        (was_constant && !argument) || has_name(json_object_get(d->spec, "constant"), name);
    bl_value value = draw_value(d, spec);
    if (is_tensor(value) && belongs_on_host(d, name))
        value = bl_to(value, "cpu", bl_dtype_of(value));
    d->in_shared = was_shared;
    d->in_constant = was_constant;
    if (d->known_count == MAX_SAMPLE_NAMES)
        return fail("a sample has at most %d names", MAX_SAMPLE_NAMES);
    d->known[d->known_count].name = name;
    d->known[d->known_count++].value = value;
    return value;
}
