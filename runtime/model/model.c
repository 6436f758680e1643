#include "model/model.h"

void model_free(void *given) {
    model *m = given;
    for (size_t i = 0; i < m->kept_count; i++)
        value_release(m->kept[i]);
    memory_free(m->kept);
    memory_free(m->symbols);
    memory_free(m);
}

bl_value model_keep(model *m, bl_value value) {
    TRY(value);
    if (!grow_array(&m->kept, m->kept_count, sizeof *m->kept))
        return OUT_OF_MEMORY;
    return m->kept[m->kept_count++] = value_retain(value);
}

void *model_memory(model *m, size_t count, size_t size) {
    void *memory = memory_new(count + 1, size);
    return memory && !bl_failed(model_keep(m, object_new(memory, memory_free))) ? memory : NULL;
}
