/* What the files of the Python extension share. All of it needs the GIL. */
#ifndef PYTHON_MODULE_H
#define PYTHON_MODULE_H

#include <Python.h>
#include <batchlift/batchlift.h>

/* A library function under the name that Python calls it by. The table ends in a NULL name. */
typedef struct binding {
    const char *name;
    bl_callback call;
} binding;

extern const binding bindings[];

/* convert.c: Python objects and values. On failure these set a Python exception, and give an error
 * value or NULL. */
bool convert_start(PyObject *module);
bool is_tensor_object(PyObject *object);
bl_value to_value(PyObject *object);
PyObject *to_object(bl_value value);

/* call.c: calls in both directions. */
bool call_start(PyObject *module);

/* Raises batchlift.Error, or the Python exception that `error` stands for. Returns NULL. */
PyObject *raise_error(bl_value error);

/* Calls `f` on a Python tuple, without the GIL. */
PyObject *call_library(bl_value f, PyObject *args);

/* Calls a Python object on a tuple of values. It takes the GIL by itself. */
bl_value call_python(PyObject *callable, bl_value args);

/* host.c: PyTorch's own functions that are diverted while a callback runs. */
PyObject *host_set_hooks(PyObject *module, PyObject *args);
PyObject *host_replaced(PyObject *module, PyObject *name);
PyObject *host_apply(PyObject *module, PyObject *args);
PyObject *host_in_transform(PyObject *module, PyObject *unused);
bool host_is_in_callback(void);                                            /* needs no GIL */
PyMethodDef *find_method(PyTypeObject *type, const char *name, int flags); /* NULL on failure */
bool host_enter(void);
void host_leave(void);
bool indexing_divert(void);
void indexing_restore(void);
bool legacy_types_start(PyTypeObject *tensor_base, PyTypeObject *type_of_types);
void legacy_types_divert(void);
void legacy_types_restore(void);
bool reading_start(PyTypeObject *tensor_base);
void reading_divert(void);
void reading_restore(void);

#endif
