/* The tangent d(stress)/d(strain) of export.py's material law, at each point. */
#include <batchlift/batchlift.h>
#include <stdio.h>

enum { POINTS = 10000 };
static double strain[POINTS][6], tangent[POINTS][6][6];

int main(void) {
    FILE *in = fopen("strains.bin", "rb"), *out = fopen("tangents.bin", "wb");
    if (!in || !out || fread(strain, sizeof strain, 1, in) != 1)
        return fputs("cannot read strains.bin, or write tangents.bin\n", stderr), 1;

    bl_value model = bl_load_model("material.pt2");
    bl_value law = bl_at(model, 0), parameters = bl_at(model, 1);
    bl_value at_one_point = bl_jacfwd(law, .argnums = bl_int(1));
    bl_value each = bl_vmap(at_one_point, .in_dims = BL_TUPLE(BL_NONE, 0));
    bl_value found = BL_CALL(each, parameters, bl_tensor(BL_FLOAT64, BL_TUPLE(POINTS, 6), strain));
    bl_value status = bl_read(found, BL_FLOAT64, tangent, POINTS * 6 * 6);
    if (bl_failed(status))
        return fprintf(stderr, "%s\n", bl_message(status)), 1;

    return fwrite(tangent, sizeof tangent, 1, out) != 1 || fclose(out) != 0;
}
