/* What the derivative transforms share in reading their arguments and results. */
#ifndef AUTODIFF_ARGUMENTS_H
#define AUTODIFF_ARGUMENTS_H

#include "dispatch/options.h"

/* A function that runs `run` with a derivative_spec for its state. */
bl_value derivative_function(const char *transform, bl_value (*run)(bl_value, bl_value), bl_value f,
                             const bl_grad_options *options);

typedef struct derivative_spec {
    const char *name;
    bl_value f, argnums;
    bool has_aux;
} derivative_spec;

/* A spec as a value, and back. */
bl_value write_spec(const char *transform, bl_value f, bl_value argnums, bool has_aux);
derivative_spec read_spec(bl_value state);

/* The argument, or the tuple of them, that argnums names. Each leaf is a floating or complex
 * tensor. */
bl_value select_arguments(const derivative_spec *spec, bl_value args);

/* Calls f with `selected` in the place of those arguments. Gives (result, aux or none), admitted.
 */
bl_value call_with_selected(const derivative_spec *spec, bl_value args, bl_value selected);

/* `result`, or an error if it is not (a result, aux). */
bl_value check_pair_with_aux(const char *transform, bl_value result);

/* `result`, or an error if one of its leaves is no tensor. */
bl_value tensors_only(const derivative_spec *spec, bl_value result);

/* The leaves of `tree`, which must be tensors with the shapes and dtypes of those of `like`. */
bl_value matching_leaves(bl_value like, bl_value tree, const char *name);

#endif
