/* Values as text: in full for bl_repr, and in brief for messages. */
#include "value/print.h"

#include "value/tensor.h"
#include "value/text.h"

#include <batchlift/ops.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* A tensor with more elements shows only the first and last EDGE along each dim. */
enum { MOST_ELEMENTS = 200, EDGE = 3, BRIEF_ITEMS = 8, BRIEF_LENGTH = 400, FULL_LENGTH = 1 << 20 };

static const print_hooks *_Atomic hooks;

void print_set_hooks(const print_hooks *given) {
    hooks = given;
}

typedef struct printer {
    text out;
    size_t limit;
    bool brief;
    bl_value failure;
} printer;

static bool stopped(const printer *p) {
    return p->out.length >= p->limit || p->out.failed || bl_failed(p->failure);
}

#define put(p, ...) (stopped(p) ? (void)0 : text_add(&(p)->out, __VA_ARGS__))

static void put_element(printer *p, bl_value element) {
    double parts[2] = {0};
    int64_t integer = 0;
    bool whole = !is_floating(element) && !is_complex(element);
    p->failure =
        whole ? bl_read(element, BL_INT64, &integer, 1) : bl_read(element, BL_COMPLEX128, parts, 1);
    if (bl_same(bl_dtype_of(element), BL_BOOL))
        put(p, "%s", integer ? "true" : "false");
    else if (whole && strcmp(dtype_name(element), "uint64") == 0)
        put(p, "%" PRIu64, (uint64_t)integer);
    else if (whole)
        put(p, "%" PRId64, integer);
    else if (is_complex(element))
        put(p, "%.6g%+.6gi", parts[0], parts[1]);
    else
        put(p, "%.6g", parts[0]);
}

static void put_elements(printer *p, bl_value tensor, bool abridged, int indent) {
    if (bl_failed(tensor)) {
        p->failure = tensor;
        return;
    }
    if (bl_rank(tensor) == 0) {
        put_element(p, tensor);
        return;
    }
    int64_t size = bl_size(tensor, 0);
    put(p, "[");
    for (int64_t i = 0; i < size && !stopped(p); i++) {
        if (i > 0)
            put(p, bl_rank(tensor) > 1 ? ",\n%*s" : ", %*s", bl_rank(tensor) > 1 ? indent : 0, "");
        if (abridged && i == EDGE && size > (int64_t)2 * EDGE) {
            put(p, "...");
            i = size - EDGE - 1;
        } else {
            put_elements(p, bl_select(tensor, 0, i), abridged, indent + 1);
        }
    }
    put(p, "]");
}

typedef struct tensor_job {
    printer *printer;
    bl_value plain;
} tensor_job;

static bl_value put_plain(void *context) {
    const tensor_job *job = context;
    put(job->printer, bl_rank(job->plain) > 1 ? "\n" : " ");
    put_elements(job->printer, job->plain, bl_numel(job->plain) > MOST_ELEMENTS, 1);
    return job->printer->failure;
}

static void put_tensor(printer *p, bl_value tensor) {
    shim_meta meta = meta_of(tensor);
    put(p, "%s[", dtype_name(tensor));
    for (int i = 0; i < meta.rank; i++)
        put(p, "%s%" PRId64, i ? ", " : "", meta.sizes[i]);
    put(p, "]");
    const char *device = meta.device_type ? shim_device_name(tensor_of(tensor)) : NULL;
    if (device)
        put(p, " on %s", device);
    bl_value plain = hooks->unwrap(tensor);
    if (meta_of(plain).rank > meta.rank)
        put(p, p->brief ? " per example" : " per example; all examples:");
    if (!p->brief && meta.dense && bl_numel(plain) > 0 && !(device && !strcmp(device, "meta")) &&
        !stopped(p))
        p->failure = hooks->run_unseen(put_plain, &(tensor_job){p, plain});
}

static void put_value(printer *p, bl_value value);

bool is_tagged_dict(bl_value value) {
    return bl_kind_of(value) == BL_KIND_DICT && item_count(value) > 0 &&
           is_tuple(items_of(value)[0]) && item_count(items_of(value)[0]) == 0 &&
           fnmatch("<* [0-9]*>", bl_as_string(bl_key_at(value, 0)), 0) == 0;
}

bool key_is_position(bl_value dict, size_t index) {
    const char *key = is_tagged_dict(dict) ? bl_as_string(bl_key_at(dict, index)) : "";
    return *key && !key[strspn(key, "0123456789")];
}

static void put_container(printer *p, bl_value container) {
    bool tuple = is_tuple(container), tagged = p->brief && is_tagged_dict(container);
    size_t count = item_count(container), first = tagged;
    const char *class_name = tagged ? bl_as_string(bl_key_at(container, 0)) + 1 : "";
    class_name = is_ragged(container) ? "ragged" : class_name;
    put(p, "%.*s%s", (int)strcspn(class_name, " "), class_name, tuple || tagged ? "(" : "{");
    for (size_t i = first; i < count && !stopped(p); i++) {
        put(p, "%s", i > first ? ", " : "");
        if (p->brief && i == BRIEF_ITEMS) {
            put(p, "and %zu more", count - i);
            break;
        }
        if (!tuple && !(tagged && key_is_position(container, i)))
            put(p, "\"%s\": ", bl_as_string(bl_key_at(container, i)));
        put_value(p, items_of(container)[i]);
    }
    put(p, "%s", tagged ? ")" : !tuple ? "}" : count == 1 ? ",)" : ")");
}

static void put_number(printer *p, bl_value value) {
    shim_value number = number_for_shim(value);
    char digits[32];
    if (number.type == SHIM_BOOL) {
        put(p, "%s", number.integer ? "true" : "false");
    } else if (number.type == SHIM_INT) {
        put(p, "%" PRId64, number.integer);
    } else if (number.type == SHIM_COMPLEX) {
        put(p, "%.15g%+.15gi", number.number[0], number.number[1]);
    } else {
        snprintf(digits, sizeof digits, "%.15g", number.number[0]);
        put(p, "%s%s", digits, strpbrk(digits, ".,en") ? "" : ".0");
    }
}

static void put_value(printer *p, bl_value value) {
    const char *op = hooks ? hooks->op_name(value) : NULL;
    switch (bl_kind_of(value)) {
    case BL_KIND_ERROR:
        put(p, "error: %s", bl_message(value));
        break;
    case BL_KIND_NONE:
        put(p, "none");
        break;
    case BL_KIND_STRING:
        put(p, "\"%s\"", bl_as_string(value));
        break;
    case BL_KIND_DTYPE:
        put(p, "%s", dtype_name(value));
        break;
    case BL_KIND_TENSOR:
        put_tensor(p, value);
        break;
    case BL_KIND_TUPLE:
    case BL_KIND_DICT:
        put_container(p, value);
        break;
    case BL_KIND_FUNCTION:
        if (function_class_name(value))
            put(p, "an object of the class %s", function_class_name(value));
        else
            put(p, "%s%s", op ? "the op " : "a function", op ? op : "");
        break;
    case BL_KIND_OPAQUE:
        put(p, "an opaque object");
        break;
    default:
        put_number(p, value);
    }
}

static bl_value printed(bl_value value, bool brief) {
    bl_scope scope = bl_enter();
    printer p = {.limit = brief ? BRIEF_LENGTH : FULL_LENGTH, .brief = brief};
    put_value(&p, value);
    if (p.out.length >= p.limit) {
        p.out.length = p.limit;
        text_add(&p.out, "...");
    }
    bl_value string = text_finish(&p.out);
    return bl_leave(scope, bl_failed(p.failure) ? p.failure : string);
}

const char *describe(bl_value value) {
    bl_value text = printed(value, true);
    return bl_failed(text) ? "a value" : bl_as_string(text);
}

bl_value bl_repr(bl_value value) {
    return printed(value, false);
}

void bl_print(bl_value value) {
    bl_scope scope = bl_enter();
    bl_value text = bl_repr(value);
    puts(bl_failed(text) ? bl_message(text) : bl_as_string(text));
    bl_leave(scope, BL_NONE);
}
