/* Named axes, as the level of a vmap holds them. */
#ifndef VMAP_AXIS_H
#define VMAP_AXIS_H

#include "vmap/batch_level.h"

/* A level's axis is none, or one of these, packed, that no other level has. */
typedef struct named_axis {
    bl_value name;
    bl_value refusal; /* none, or a string that says why there can be no collectives over it */
    bl_value device;
} named_axis;

/* bl_vmap_with, whose levels take the name and the refusal of `axis`, a tuple or none. */
bl_value vmap_along(bl_value axis, bl_value f, bl_value in_dims, bl_randomness randomness,
                    bl_fallback fallback);

/* (in_dims, out_dims) if `f` is a vmap without a named axis; else none. */
bl_value unnamed_vmap_dims(bl_value f);

#endif
