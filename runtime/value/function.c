/* Function values. */
#include "value/slot.h"

bl_value bl_closure(bl_callback callback, void *context, void (*release)(void *context)) {
    bl_value f;
    slot *fresh = callback ? slot_new(BL_KIND_FUNCTION, &f) : NULL;
    if (!fresh) {
        if (release)
            release(context);
        return callback ? OUT_OF_MEMORY : fail("a function's callback is NULL");
    }
    fresh->owner.callback = callback;
    fresh->owner.payload = context;
    fresh->owner.release = release;
    return f;
}

bl_value bl_fn(bl_callback callback, void *context) {
    return bl_closure(callback, context, NULL);
}

bl_value function_with_state(bl_value (*run)(bl_value state, bl_value args), bl_value state) {
    TRY(state);
    bl_value f;
    slot *fresh = slot_new(BL_KIND_FUNCTION, &f);
    if (fresh) {
        fresh->owner.run = run;
        fresh->owner.state = value_retain(state);
    }
    return f;
}

bl_value function_state(bl_value f, bl_value (*run)(bl_value state, bl_value args)) {
    const slot *held = slot_if(f, BL_KIND_FUNCTION);
    return held && held->owner.run == run ? held->owner.state : BL_NONE;
}

void function_set_class_name(bl_value closure, const char *name) {
    slot_of(closure)->owner.class_name = name;
}

const char *function_class_name(bl_value f) {
    const slot *held = slot_if(f, BL_KIND_FUNCTION);
    return held ? held->owner.class_name : NULL;
}

bool function_is_ours(bl_value f) {
    return slot_of(f)->owner.run != NULL;
}

bl_value function_run(bl_value f, bl_value args) {
    const slot *function = slot_of(f);
    if (function->owner.run)
        return function->owner.run(function->owner.state, args);
    /* The transforms around a callback keep their work in the scopes that are open. */
    size_t sealed = scope_seal();
    bl_value result = function->owner.callback(args, function->owner.payload);
    scope_unseal(sealed);
    return result;
}
