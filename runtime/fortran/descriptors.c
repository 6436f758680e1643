/* Fortran's array descriptors to and from tensors, for arrays.f90. */
#include <ISO_Fortran_binding.h>
#include <batchlift/batchlift.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bl_value dtype_of(const CFI_cdesc_t *array) {
    const struct {
        CFI_type_t type;
        bl_value dtype;
    } known[] = {{CFI_type_double, BL_FLOAT64},
                 {CFI_type_float, BL_FLOAT32},
                 {CFI_type_int8_t, BL_INT8},
                 {CFI_type_int16_t, BL_INT16},
                 {CFI_type_int32_t, BL_INT32},
                 {CFI_type_int64_t, BL_INT64},
                 {CFI_type_float_Complex, BL_COMPLEX64},
                 {CFI_type_double_Complex, BL_COMPLEX128},
                 {CFI_type_Bool, BL_BOOL}};
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (known[i].type == array->type)
            return known[i].dtype;
    return bl_error("an array must be of integers, of real or complex numbers of kind 4 or 8, or "
                    "of logical(c_bool)");
}

/* "<before><a><between><b>" */
static bl_value fail_with(const char *before, bl_value a, const char *between, bl_value b) {
    char text[600];
    snprintf(text, sizeof text, "%s%.200s%s%.200s", before, bl_as_string(bl_repr(a)), between,
             bl_as_string(bl_repr(b)));
    return bl_error(text);
}

static bl_value shape_of(const CFI_cdesc_t *array, bool reversed) {
    bl_value sizes[CFI_MAX_RANK];
    for (int i = 0; i < array->rank; i++) {
        if (array->dim[i].extent < 0)
            return bl_error("an assumed-size array has no shape; pass a section of it");
        sizes[reversed ? array->rank - 1 - i : i] = bl_int(array->dim[i].extent);
    }
    return bl_tuple(array->rank, sizes);
}

static size_t count_of(const CFI_cdesc_t *array) {
    size_t count = 1;
    for (int i = 0; i < array->rank; i++)
        count *= (size_t)array->dim[i].extent;
    return count;
}

/* With its dims in reverse, a tensor's row-major order is Fortran's array element order. */
static bl_value transposed(bl_value tensor, int rank) {
    bl_value dims[CFI_MAX_RANK];
    for (int i = 0; i < rank; i++)
        dims[i] = bl_int(rank - 1 - i);
    return rank < 2 ? tensor : bl_permute(tensor, bl_tuple((size_t)rank, dims));
}

static bool is_packed(const CFI_cdesc_t *array) {
    return array->rank == 0 || count_of(array) == 0 || CFI_is_contiguous(array);
}

/* Copies a section's elements to a packed array, or back. */
static void exchange(const CFI_cdesc_t *section, char *packed, bool to_section) {
    for (size_t i = 0, count = count_of(section); i < count; i++, packed += section->elem_len) {
        char *element = section->base_addr;
        CFI_index_t rest = (CFI_index_t)i;
        for (int dim = 0; dim < section->rank; rest /= section->dim[dim++].extent)
            element += rest % section->dim[dim].extent * section->dim[dim].sm;
        memcpy(to_section ? element : packed, to_section ? packed : element, section->elem_len);
    }
}

static bl_value copy_of(const CFI_cdesc_t *array, bl_value dtype) {
    char *packed = is_packed(array) ? NULL : malloc(count_of(array) * array->elem_len);
    if (!packed && !is_packed(array))
        return bl_error("out of memory");
    if (packed)
        exchange(array, packed, false);
    bl_value tensor = bl_tensor(dtype, shape_of(array, true), packed ? packed : array->base_addr);
    free(packed);
    return transposed(tensor, array->rank);
}

static bl_value view_of(const CFI_cdesc_t *array, bl_value dtype) {
    bl_value strides[CFI_MAX_RANK];
    CFI_index_t width = (CFI_index_t)array->elem_len;
    for (int i = 0; i < array->rank; i++) {
        CFI_index_t step = array->dim[i].extent > 1 ? array->dim[i].sm : width;
        if (step < 0 || step % width)
            return bl_error("bl_tensor_over: a tensor cannot run backward through memory, or by "
                            "parts of an element; copy the array with bl_tensor");
        strides[i] = bl_int(step / width);
    }
    return bl_tensor_over(dtype, shape_of(array, false), bl_tuple(array->rank, strides),
                          array->base_addr, NULL, NULL);
}

BL_API bl_value bl_fortran_from_array_(const CFI_cdesc_t *array, bool shares) {
    bl_scope scope = bl_enter();
    bl_value checked = BL_TUPLE(dtype_of(array), shape_of(array, false));
    return bl_leave(
        scope, bl_failed(checked) ? checked : (shares ? view_of : copy_of)(array, dtype_of(array)));
}

static bl_value read_into(bl_value tensor, const CFI_cdesc_t *array) {
    bool is_number = bl_kind_of(tensor) >= BL_KIND_BOOL && bl_kind_of(tensor) <= BL_KIND_COMPLEX;
    bl_value shape = is_number ? BL_EMPTY : bl_shape(tensor), wanted = shape_of(array, false);
    bl_value checked = BL_TUPLE(shape, wanted, dtype_of(array));
    if (bl_failed(checked))
        return checked;
    if (!bl_same(shape, wanted))
        return fail_with("bl_read: the tensor has the shape ", shape, ", and the array ", wanted);
    char *packed = is_packed(array) ? NULL : malloc(count_of(array) * array->elem_len);
    if (!packed && !is_packed(array))
        return bl_error("out of memory");
    bl_value outcome = bl_read(transposed(tensor, array->rank), dtype_of(array),
                               packed ? packed : array->base_addr, count_of(array));
    if (packed && !bl_failed(outcome))
        exchange(array, packed, true);
    free(packed);
    return outcome;
}

BL_API bl_value bl_fortran_to_array_(bl_value tensor, const CFI_cdesc_t *array) {
    bl_scope scope = bl_enter();
    return bl_leave(scope, read_into(tensor, array));
}

static bl_value point_at(bl_value tensor, CFI_cdesc_t *pointer) {
    bl_value dtype = bl_dtype_of(tensor), shape = bl_shape(tensor);
    if (bl_failed(dtype))
        return dtype;
    if (!bl_same(dtype, dtype_of(pointer)) || bl_rank(tensor) != pointer->rank)
        return fail_with("bl_point_at: the tensor's dtype and shape are ", BL_TUPLE(dtype, shape),
                         ", and the pointer's dtype and rank ",
                         BL_TUPLE(dtype_of(pointer), pointer->rank));
    static max_align_t nowhere; /* for a tensor without elements */
    void *first =
        bl_numel(tensor) ? bl_data_ptr(bl_as_strided(tensor, BL_EMPTY, BL_EMPTY)) : &nowhere;
    if (!first)
        return BL_NONE; /* the scope has the failure */
    CFI_index_t extents[CFI_MAX_RANK], ones[CFI_MAX_RANK];
    for (int i = 0; i < pointer->rank; i++)
        extents[i] = bl_size(tensor, i), ones[i] = 1;
    CFI_CDESC_T(CFI_MAX_RANK) room;
    CFI_cdesc_t *target = (CFI_cdesc_t *)&room;
    CFI_establish(target, first, CFI_attribute_pointer, pointer->type, 0, pointer->rank, extents);
    for (int i = 0; i < pointer->rank && bl_numel(tensor); i++) {
        int64_t stride = extents[i] > 1 ? bl_as_int(bl_stride_int(tensor, i)) : 1;
        if (stride == 0)
            return bl_error("bl_point_at: the tensor repeats its elements; copy it with bl_read");
        target->dim[i].sm = stride * (CFI_index_t)target->elem_len;
    }
    return CFI_setpointer(pointer, target, ones) == CFI_SUCCESS
               ? BL_NONE
               : bl_error("bl_point_at: Fortran's runtime refused the pointer");
}

static bl_value point_or_nullify(bl_value tensor, CFI_cdesc_t *pointer) {
    CFI_setpointer(pointer, NULL, NULL);
    bl_scope scope = bl_enter();
    return bl_leave(scope, point_at(tensor, pointer));
}

/* Fortran wants a name for each type of pointer. */
#define POINTER_FUNCTION(type)                                                                     \
    BL_API bl_value bl_fortran_point_##type##_(bl_value tensor, CFI_cdesc_t *pointer) {            \
        return point_or_nullify(tensor, pointer);                                                  \
    }
POINTER_FUNCTION(real32)
POINTER_FUNCTION(real64)
POINTER_FUNCTION(int32)
POINTER_FUNCTION(int64)
