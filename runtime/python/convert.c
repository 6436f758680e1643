/* Python objects to values and back.
 *
 * Tensors, None, numbers, strings, tuples, ragged batches and dicts with string keys have a form of
 * their own. Any other object is passed as a function that calls it, and comes back as itself.
 */
#include "module.h"

#include "aten/python.h"
#include "dispatch/host.h"

static PyTypeObject *tensor_type, *ragged_type;
static PyObject *held_objects; /* the objects that the library holds, by their handles' bits */

typedef struct handle_object {
    PyObject ob_base;
    bl_value value;
} handle_object;

static void handle_dealloc(PyObject *self) {
    bl_drop(((handle_object *)self)->value);
    PyObject_Free(self);
}

static PyObject *handle_call(PyObject *self, PyObject *args, PyObject *keywords) {
    if (keywords && PyDict_Size(keywords) > 0)
        return PyErr_Format(PyExc_TypeError, "a library function takes no keyword arguments");
    return call_library(((handle_object *)self)->value, args);
}

static PyTypeObject handle_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "batchlift._native.Handle",
    .tp_doc = "A function of the library, or another value that has no Python form.",
    .tp_basicsize = sizeof(handle_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = handle_dealloc,
    .tp_call = handle_call,
};

static bl_value raised(void) {
    return bl_error("a Python exception was raised");
}

typedef struct held_object {
    PyObject *object, *key;
} held_object;

static bl_value call_held(bl_value args, void *context) {
    return call_python(((held_object *)context)->object, args);
}

static void release_held(void *context) {
    held_object *self = context;
    if (Py_IsInitialized()) { /* a thread's last values may outlive the interpreter */
        PyGILState_STATE state = PyGILState_Ensure();
        if (self->key)
            PyDict_DelItem(held_objects, self->key);
        Py_XDECREF(self->key);
        Py_DECREF(self->object);
        PyGILState_Release(state);
    }
    PyMem_RawFree(self);
}

static bl_value held_value(PyObject *object) {
    held_object *self = PyMem_RawCalloc(1, sizeof *self);
    if (!self)
        return PyErr_NoMemory(), raised();
    self->object = Py_NewRef(object);
    bl_value value = bl_closure(call_held, self, release_held);
    if (bl_failed(value))
        return value;
    if (!PyCallable_Check(object))
        bl_host_name_object_(value, Py_TYPE(object)->tp_name);
    self->key = PyLong_FromUnsignedLongLong(value.bits);
    if (self->key && PyDict_SetItem(held_objects, self->key, object) < 0)
        Py_CLEAR(self->key);
    return self->key ? value : raised();
}

/* NULL for a string that C cannot hold. */
static const char *c_string(PyObject *object) {
    Py_ssize_t length = 0;
    const char *text = PyUnicode_Check(object) ? PyUnicode_AsUTF8AndSize(object, &length) : NULL;
    if (!text)
        PyErr_Clear();
    return text && strlen(text) == (size_t)length ? text : NULL;
}

static bl_value convert(PyObject *object, int depth);

static bl_value container_value(PyObject *object, int depth) {
    bool tuple = PyTuple_Check(object);
    Py_ssize_t count = PyObject_Size(object), position = 0;
    bl_value *items = PyMem_Calloc((size_t)count + 1, sizeof *items);
    const char **keys = tuple ? NULL : (const char **)PyMem_Calloc((size_t)count + 1, sizeof *keys);
    bl_value result = items && (tuple || keys) ? BL_NONE : (PyErr_NoMemory(), raised());
    for (Py_ssize_t i = 0; i < count && !bl_failed(result); i++) {
        PyObject *key = NULL, *item = tuple ? PyTuple_GET_ITEM(object, i) : NULL;
        if (!tuple && PyDict_Next(object, &position, &key, &item))
            keys[i] = c_string(key);
        result = items[i] = tuple || keys[i] ? convert(item, depth + 1)
                                             : bl_error("a dict's keys must be plain strings");
    }
    if (!bl_failed(result))
        result = tuple ? bl_tuple((size_t)count, items) : bl_dict((size_t)count, keys, items);
    PyMem_Free(items);
    PyMem_Free((void *)keys);
    return Py_IS_TYPE(object, ragged_type) ? bl_ragged(result) : result;
}

bool is_tensor_object(PyObject *object) {
    return PyObject_TypeCheck(object, tensor_type);
}

static bl_value convert(PyObject *object, int depth) {
    if (is_tensor_object(object))
        return shim_from_python(object, sizeof(PyObject));
    if (PyTuple_CheckExact(object) || PyDict_CheckExact(object) || Py_IS_TYPE(object, ragged_type))
        return depth > BL_MAX_TREE_DEPTH ? bl_error("the containers are nested too deep")
                                         : container_value(object, depth);
    if (object == Py_None)
        return BL_NONE;
    if (PyBool_Check(object))
        return bl_bool(object == Py_True);
    if (PyLong_CheckExact(object)) {
        int overflow = 0;
        long long number = PyLong_AsLongLongAndOverflow(object, &overflow);
        return overflow ? held_value(object) : bl_int(number);
    }
    if (PyFloat_CheckExact(object))
        return bl_float(PyFloat_AS_DOUBLE(object));
    if (PyComplex_CheckExact(object))
        return bl_complex_number(PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object));
    if (PyUnicode_CheckExact(object) && c_string(object))
        return bl_string(c_string(object));
    if (Py_IS_TYPE(object, &handle_type))
        return ((handle_object *)object)->value;
    return held_value(object);
}

bl_value to_value(PyObject *object) {
    bl_value value = convert(object, 0);
    if (bl_failed(value) && !PyErr_Occurred())
        raise_error(value);
    return value;
}

static PyObject *tensor_object(bl_value tensor) {
    PyObject *object = shim_to_python(tensor);
    return object ? object : raise_error(bl_error("libtorch cannot hand the tensor to Python"));
}

static PyObject *container_object(bl_value container) {
    bool tuple = bl_kind_of(container) == BL_KIND_TUPLE;
    size_t count = bl_len(container);
    PyObject *object = tuple ? PyTuple_New((Py_ssize_t)count) : PyDict_New();
    for (size_t i = 0; object && i < count; i++) {
        PyObject *item = to_object(bl_at(container, i));
        if (item && tuple) {
            PyTuple_SET_ITEM(object, i, item);
            continue;
        }
        if (!item || PyDict_SetItemString(object, bl_as_string(bl_key_at(container, i)), item) < 0)
            Py_CLEAR(object);
        Py_XDECREF(item);
    }
    if (object && bl_host_is_ragged_(container))
        Py_SETREF(object, PyObject_CallOneArg((PyObject *)ragged_type, object));
    return object;
}

static PyObject *held_object_or_handle(bl_value value) {
    PyObject *key = PyLong_FromUnsignedLongLong(value.bits);
    PyObject *known = key ? PyDict_GetItemWithError(held_objects, key) : NULL;
    Py_XDECREF(key);
    if (known || PyErr_Occurred())
        return Py_XNewRef(known);
    handle_object *handle = PyObject_New(handle_object, &handle_type);
    if (handle)
        handle->value = bl_keep(value);
    return (PyObject *)handle;
}

PyObject *to_object(bl_value value) {
    Py_complex number = {0};
    switch (bl_kind_of(value)) {
    case BL_KIND_ERROR:
        return raise_error(value);
    case BL_KIND_NONE:
        Py_RETURN_NONE;
    case BL_KIND_BOOL:
        return PyBool_FromLong(bl_as_int(value));
    case BL_KIND_INT:
        return PyLong_FromLongLong(bl_as_int(value));
    case BL_KIND_FLOAT:
        return PyFloat_FromDouble(bl_as_float(value));
    case BL_KIND_COMPLEX:
        value = bl_read(value, BL_COMPLEX128, &number, 1);
        return bl_failed(value) ? raise_error(value) : PyComplex_FromCComplex(number);
    case BL_KIND_STRING:
        return PyUnicode_DecodeUTF8(bl_as_string(value), (Py_ssize_t)strlen(bl_as_string(value)),
                                    "replace");
    case BL_KIND_TENSOR:
        return tensor_object(value);
    case BL_KIND_TUPLE:
    case BL_KIND_DICT:
        return container_object(value);
    default:
        return held_object_or_handle(value);
    }
}

bool convert_start(PyObject *module) {
    PyObject *torch = PyImport_ImportModule("torch");
    tensor_type = torch ? (PyTypeObject *)PyObject_GetAttrString(torch, "Tensor") : NULL;
    Py_XDECREF(torch);
    held_objects = tensor_type ? PyDict_New() : NULL;
    if (!held_objects)
        return false;
    ragged_type = (PyTypeObject *)PyObject_CallFunction(
        (PyObject *)&PyType_Type, "s(O){sssss()}", "Ragged", &PyTuple_Type, "__module__",
        "batchlift", "__doc__", "The examples of a batch, which may differ in shape: see ragged.",
        "__slots__");
    return ragged_type && PyModule_AddType(module, ragged_type) == 0 &&
           PyModule_AddType(module, &handle_type) == 0;
}
