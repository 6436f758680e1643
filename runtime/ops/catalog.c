#include "ops/catalog.h"

#include "ops/boxed.h"
#include "ops/nearest.h"
#include "ops/registry.h"
#include "value/op_id.h"

#include <pthread.h>
#include <string.h>

/* Each op takes up to three entries of the index, which is never more than half full. */
enum { MOST_OPS = 10000, INDEX_SIZE = 1 << 16, LONGEST_NAME = 255 };

/* From an overload's id, a stem's id or a libtorch handle's identity to the record. Their low bits
 * tell ids from addresses. Entries are only added or repointed, so reading needs no lock. */
static struct index_entry {
    _Atomic uint64_t key;
    op_record *_Atomic op;
} op_index[INDEX_SIZE];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static op_record *records[MOST_OPS];
static size_t record_count, builtin_count;

static struct index_entry *entry_for(uint64_t key) {
    size_t position = (key * 0x9e3779b97f4a7c15U) >> 48;
    for (;; position = (position + 1) % INDEX_SIZE) {
        uint64_t found = atomic_load_explicit(&op_index[position].key, memory_order_acquire);
        if (found == key || found == 0)
            return &op_index[position];
    }
}

static op_record *look_up(uint64_t key) {
    struct index_entry *entry = entry_for(key);
    return entry->key == key ? entry->op : NULL;
}

static void enter(uint64_t key, op_record *op) {
    struct index_entry *entry = entry_for(key);
    entry->op = op;
    entry->key = key;
}

static const char *without_aten(const char *name) {
    return strncmp(name, "aten::", strlen("aten::")) == 0 ? name + strlen("aten::") : name;
}

/* A copy of a string's text that lasts for good. */
static bl_value keep_text(bl_value string, const char **text) {
    TRY(string);
    size_t size = strlen(bl_as_string(string)) + 1;
    char *copy = memory_new(size, 1);
    *text = copy ? memcpy(copy, bl_as_string(string), size) : NULL;
    return copy ? BL_NONE : OUT_OF_MEMORY;
}

static bl_value read_param(const op_record *op, int index, bool result, op_param *param) {
    shim_param given;
    shim_op_param(op->handle, index, result, &given);
    bool opaque = given.type == SHIM_OBJECT;
    *param = (op_param){.type = given.type,
                        .list = given.list && !opaque,
                        .optional = given.optional,
                        .optional_items = given.optional_items,
                        .written = given.written,
                        .aliased = given.aliased,
                        .keyword_only = given.keyword_only,
                        .fixed_length = given.fixed_length};
    TRY(keep_text(bl_string(given.name), &param->name));
    if (given.has_default) {
        bl_value value = read_default(op, index, param);
        TRY(value);
        param->default_value = value_retain(value);
    }
    return BL_NONE;
}

static bl_value read_record(const shim_op *handle, op_record *op) {
    shim_op_info info;
    if (!shim_op_describe(handle, &info))
        return fail_from_shim();
    if (info.param_count > OP_MAX_ARGS || info.result_count > OP_MAX_ARGS)
        return fail("%s has more than %d arguments or results", info.name, OP_MAX_ARGS);
    const char *stem = without_aten(info.name);
    TRY(keep_text(bl_string(stem), &op->stem));
    TRY(keep_text(format_string("%s%s%s", stem, *info.overload ? "." : "", info.overload),
                  &op->name));
    TRY(keep_text(bl_string(info.schema), &op->schema));
    op->builtin = stem != info.name;
    op->id = op_id(stem, info.overload);
    op->stem_id = op_id(stem, NULL);
    op->traits = shim_op_traits(handle);
    op->param_count = info.param_count;
    op->result_count = info.result_count;
    op->params = memory_new((size_t)op->param_count + (size_t)op->result_count, sizeof(op_param));
    if (!op->params)
        return OUT_OF_MEMORY;
    op->results = op->params + op->param_count;
    op->handle = shim_op_copy(handle);
    if (!op->handle)
        return fail_from_shim();
    for (int i = 0; i < op->param_count; i++) {
        TRY(read_param(op, i, false, &op->params[i]));
        uint64_t bit = op->params[i].type == SHIM_TENSOR ? (uint64_t)1 << i : 0;
        op->tensor_params |= bit;
        op->written_params |= op->params[i].written ? bit : 0;
    }
    for (int i = 0; i < op->result_count; i++) {
        TRY(read_param(op, i, true, &op->results[i]));
        op->is_view |= op->results[i].aliased && !op->results[i].written;
    }
    registry_link_parameters(op);
    return BL_NONE;
}

/* Overloads are chained by name, so that the default one is tried first. */
static void publish(op_record *op) {
    records[record_count++] = op;
    op_record *before = look_up(op->stem_id);
    if (!before || strcmp(op->name, before->name) <= 0) {
        op->next_overload = before;
        enter(op->stem_id, op);
    } else {
        while (before->next_overload && strcmp(before->next_overload->name, op->name) < 0)
            before = before->next_overload;
        op->next_overload = before->next_overload;
        before->next_overload = op;
    }
    enter(op->id, op);
    enter((uintptr_t)shim_op_identity(op->handle), op);
}

static bl_value add_op(const shim_op *handle) {
    if (look_up((uintptr_t)shim_op_identity(handle)))
        return BL_NONE;
    if (record_count == MOST_OPS)
        return fail("Batchlift keeps track of at most %d ops", MOST_OPS);
    op_record *op = memory_new(1, sizeof *op);
    if (!op)
        return OUT_OF_MEMORY;
    bl_scope scope = bl_enter();
    bl_value outcome = bl_leave(scope, read_record(handle, op));
    if (bl_failed(outcome)) {
        for (int i = 0; op->params && i < op->param_count + op->result_count; i++)
            memory_free((void *)op->params[i].name);
        memory_free((void *)op->stem);
        memory_free((void *)op->name);
        memory_free((void *)op->schema);
        memory_free(op->params);
        memory_free(op);
    } else {
        publish(op);
    }
    return outcome;
}

static bool visit_op(const shim_op *handle, void *outcome) {
    pthread_mutex_lock(&lock);
    *(bl_value *)outcome = add_op(handle);
    pthread_mutex_unlock(&lock);
    return !bl_failed(*(bl_value *)outcome);
}

static bl_value add_ops(const char *prefix) {
    bl_value outcome = BL_NONE;
    return shim_each_op(prefix, visit_op, &outcome) ? outcome : fail_from_shim();
}

bl_value catalog_load(void) {
    TRY(add_ops("aten::"));
    builtin_count = record_count;
    for (size_t i = 0; i < builtin_count; i++)
        find_form(records[i]);
    return BL_NONE;
}

size_t catalog_size(void) {
    return builtin_count;
}

const op_record *catalog_at(size_t index) {
    return records[index];
}

/* Custom ops can come and go, so they are looked for again each time. */
const op_record *op_overloads(const char *stem) {
    stem = without_aten(stem);
    if (strstr(stem, "::"))
        add_ops(stem);
    const op_record *op = look_up(op_id(stem, NULL));
    while (op && !op->handle)
        op = op->next_overload;
    return op;
}

const op_record *op_named(const char *name) {
    name = without_aten(name);
    size_t length = strcspn(name, ".");
    if (length > LONGEST_NAME)
        return NULL;
    char stem[LONGEST_NAME + 1];
    memcpy(stem, name, length);
    stem[length] = '\0';
    const char *overload = name[length] ? name + length + 1 : "";
    if (strstr(stem, "::"))
        add_ops(stem);
    const op_record *op = look_up(op_id(stem, overload));
    if (!op && strcmp(overload, "default") == 0)
        op = look_up(op_id(stem, ""));
    return op && op->handle ? op : NULL;
}

const op_record *op_of_function(bl_value f, bool *exact) {
    const op_record *op = is_op_id(f.bits) ? look_up(f.bits) : NULL;
    *exact = op && op->id == f.bits;
    return op;
}

const op_record *op_of_handle(const shim_op *handle) {
    uint64_t key = (uintptr_t)shim_op_identity(handle);
    const op_record *op = look_up(key);
    bl_value outcome = BL_NONE;
    if (!op && !visit_op(handle, &outcome))
        note_failure(outcome);
    return op ? op : look_up(key);
}

void op_forget(const shim_op *handle) {
    pthread_mutex_lock(&lock);
    uint64_t key = (uintptr_t)shim_op_identity(handle);
    op_record *op = look_up(key);
    if (op) {
        op->retired_handle = op->handle;
        op->handle = NULL;
        enter(key, NULL);
    }
    pthread_mutex_unlock(&lock);
}

int op_param_index(const op_record *op, const char *name) {
    for (int i = 0; i < op->param_count; i++)
        if (op->params[i].name[0] == name[0] && strcmp(op->params[i].name, name) == 0)
            return i;
    return -1;
}

int op_required_param(const op_record *op, const char *name) {
    int index = op_param_index(op, name);
    if (index < 0)
        note_failure(
            fail("a rule asked for the argument `%s`, which %s does not have", name, op->name));
    return index;
}

bool op_is_composite(const op_record *op) {
    /* A custom op may get its kernels after its schema. */
    return (op->builtin || !op->handle ? op->traits : shim_op_traits(op->handle)) & SHIM_COMPOSITE;
}

const char *op_nearest_name(const char *name) {
    nearest_name nearest = {.wanted = without_aten(name)};
    for (size_t i = 0; i < builtin_count; i++)
        nearest_consider(&nearest, strchr(name, '.') ? records[i]->name : records[i]->stem);
    return nearest.found ? nearest.found : "";
}
