/* A list of calls of kernels on plain tensors, which can be run again. It holds the tensors that
 * they take from outside, and none that they make. */
#ifndef DISPATCH_KERNEL_LIST_H
#define DISPATCH_KERNEL_LIST_H

#include "ops/catalog.h"

/* Zero at first. */
typedef struct kernel_list {
    struct listed_buffer *buffers;
    bl_value *calls; /* retained */
    size_t buffer_count, call_count;
    const char *obstacle; /* NULL, or why the list is incomplete */
} kernel_list;

/* Runs a kernel, and lists the call. */
bl_value kernel_list_add(kernel_list *self, const op_record *op, const bl_value *args);

/* Where a tensor's elements lie in what the calls made; none if they lie elsewhere. */
bl_value kernel_list_place(const kernel_list *self, bl_value tensor);

/* Runs the calls again, with the same random numbers, and gives the tensors at a tuple of places.
 */
bl_value kernel_list_run(const kernel_list *self, bl_value places);

void kernel_list_free(kernel_list *self);

#endif
