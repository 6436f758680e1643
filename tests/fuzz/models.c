/* A damaged archive must be refused with a message, or give a model that runs or fails cleanly. */
#include "tests/coverage/support.h"
#include "tests/fuzz/fuzz.h"

#include "dispatch/host.h"
#include "model/archive.h"

#include <zip.h>

#define SOURCE TEST_MODELS "/torch-2.16.pt2"

/* Every value in a document, with the container that holds it. */
typedef struct place {
    json_t *container, *value;
    const char *key; /* NULL in an array */
    size_t index;
} place;

typedef struct places {
    place at[8192];
    unsigned count;
} places;

static void list_places(json_t *json, places *all) {
    void *member = json_object_iter(json);
    for (size_t i = 0; (member || i < json_array_size(json)) && all->count < COUNT_OF(all->at);
         i++) {
        place here = {json, member ? json_object_iter_value(member) : json_array_get(json, i),
                      json_object_iter_key(member), i};
        all->at[all->count++] = here;
        list_places(here.value, all);
        member = json_object_iter_next(json, member);
    }
}

static json_t *replacement(uint64_t *state, const places *all, const place *old) {
    static const char *const words[] = {
        "(",   ")",   "Symbol('s",    "Mul(",        "Pow(", "L['x']", ".size()[", ".stride()[0]",
        " - ", " % ", " ** ",         " if 1 else ", " or ", "[",      "{",        "\\",
        "'",   ",",   "higher_order", "scan",        "view", "null",   "_",        NULL};
    static const json_int_t numbers[] = {0, 1, 2, 3, 7, 12, -1, 65, 1 << 30, INT64_MAX, INT64_MIN};
    unsigned choice = random_below(state, 8);
    if (choice < 3 && json_is_string(old->value)) {
        fuzz_input text = mutated(state, json_string_value(old->value), words);
        for (size_t i = 0; !strchr(json_string_value(old->value), '"') && i < text.size; i++)
            text.bytes[i] = text.bytes[i] == '"' ? '\'' : text.bytes[i];
        json_t *string = json_stringn(text.bytes, text.size);
        return string ? string : json_null();
    }
    if (choice < 4 && !json_is_string(old->value))
        return json_integer(ONE_OF(state, numbers));
    /* Mostly what stands under the same key elsewhere, which keeps the document plausible. */
    const place *other = old;
    for (int tries = choice == 7 ? 1 : 500; tries > 0; tries--) {
        other = &all->at[random_below(state, all->count)];
        if (old->key ? other->key && strcmp(old->key, other->key) == 0
                     : other->container == old->container)
            break;
    }
    return json_deep_copy(other->value);
}

static void edit(uint64_t *state, json_t *document) {
    static places all;
    all.count = 0;
    list_places(document, &all);
    if (all.count == 0)
        return;
    const place *chosen = &all.at[random_below(state, all.count)];
    /* Few values are sizes, guards or trees, but each has a parser. */
    for (int tries = random_below(state, 4) ? 0 : 500; tries > 0; tries--)
        if (json_string_length((chosen = &all.at[random_below(state, all.count)])->value) > 45)
            break;
    if (random_below(state, 8) == 0)
        chosen->key ? json_object_del(chosen->container, chosen->key)
                    : json_array_remove(chosen->container, chosen->index);
    else if (chosen->key)
        json_object_set_new(chosen->container, chosen->key, replacement(state, &all, chosen));
    else
        json_array_set_new(chosen->container, chosen->index, replacement(state, &all, chosen));
}

static void edit_entry(uint64_t *state, const char *path) {
    static const char *const entries[] = {"models/model.json",
                                          "models/model.json",
                                          "models/model.json",
                                          "models/model.json",
                                          "data/weights/model_weights_config.json",
                                          "data/constants/model_constants_config.json"};
    const char *entry = ONE_OF(state, entries);
    archive source;
    json_t *document = NULL;
    assert_ok(archive_open(SOURCE, &source));
    assert_ok(archive_read_json(&source, entry, &document));
    do
        edit(state, document);
    while (random_below(state, 3) == 0);
    char *text = json_dumps(document, JSON_COMPACT);
    zip_t *zip = zip_open(path, 0, NULL);
    const char *name = bl_as_string(format_string("%s%s", source.folder, entry));
    zip_int64_t index =
        zip_file_add(zip, name, zip_source_buffer(zip, text, strlen(text), 1), ZIP_FL_OVERWRITE);
    ck_assert(zip_set_file_compression(zip, (zip_uint64_t)index, ZIP_CM_STORE, 0) == 0);
    ck_assert(zip_close(zip) == 0);
}

static const char *write_damaged(uint64_t *state) {
    static unsigned char bytes[1 << 14];
    const char *path = temporary_path("fuzzed.pt2");
    FILE *source = fopen(SOURCE, "rb"), *copy = fopen(path, "wb");
    ck_assert(source && copy);
    unsigned size = (unsigned)fread(bytes, 1, sizeof bytes, source);
    bool edits_bytes = random_below(state, 6) == 0;
    for (unsigned i = edits_bytes ? 1 + random_below(state, 3) : 0; i > 0; i--)
        bytes[random_below(state, size)] = (unsigned char)random_below(state, 256);
    ck_assert(feof(source) && fwrite(bytes, 1, size, copy) == size);
    ck_assert(fclose(source) == 0 && fclose(copy) == 0);
    if (!edits_bytes)
        edit_entry(state, path);
    return path;
}

static int steps_left;

/* A damaged loop may never end. */
static bl_value count_step(void) {
    return steps_left-- > 0 ? BL_NONE : bl_error("too many steps");
}

static bool load_and_run(uint64_t *state) {
    const char *path = write_damaged(state);
    bl_value model = bl_load_model(path);
    if (bl_failed(model)) {
        assert_contains(bl_message(model), path);
        return false;
    }
    steps_left = 20;
    bl_value f = bl_at(model, 0), p = bl_at(model, 1);
    bl_value batch = BL_CALL(f, p, bl_ones(BL_TUPLE(2, 3)), BL_DICT("rows", bl_ones(5)), 2);
    BL_CALL(f, p, bl_ones(3), BL_DICT("rows", bl_ones(3)), 2);
    return !bl_failed(batch);
}

TEST(archives) {
    enum { COUNT = 600 };
    static const host_hooks hooks = {.check_interrupt = count_step};
    bl_host_set_hooks_(&hooks);
    size_t ran = fuzz(COUNT, load_and_run);
    bl_host_set_hooks_(NULL);
    ck_assert_msg(fuzzing_at_length() || (ran > COUNT / 10 && ran < COUNT * 9 / 10),
                  "%zu cases ran", ran);
}
