/* In x[i], PyTorch reads a 0-dim integer tensor `i` on the host, which would split a batch by its
 * values. While some thread is in a callback, such a subscript is offered to batchlift._indexing.
 */
#include "module.h"

static const char *const type_names[][2] = {{"torch", "Tensor"}, {"torch.nn", "Parameter"}};
enum { TYPES = sizeof type_names / sizeof type_names[0] };

static PyMappingMethods *slots[TYPES];
static PyMappingMethods own; /* what both types inherit from their C base */

static bool is_0_dim_tensor(PyObject *item) {
    if (!is_tensor_object(item))
        return false;
    bl_scope scope = bl_enter();
    bl_value tensor = to_value(item);
    bool found = !bl_failed(tensor) && bl_rank(tensor) == 0;
    bl_leave(scope, BL_NONE);
    PyErr_Clear();
    return found;
}

/* Gives NotImplemented to leave the subscript to PyTorch. */
static PyObject *offer(const char *hook, PyObject *tensor, PyObject *index, PyObject *value) {
    bool found = is_0_dim_tensor(index);
    for (Py_ssize_t i = 0; PyTuple_Check(index) && i < PyTuple_GET_SIZE(index); i++)
        found = found || is_0_dim_tensor(PyTuple_GET_ITEM(index, i));
    if (!found || !host_is_in_callback())
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *module = PyImport_ImportModule("batchlift._indexing");
    PyObject *result =
        module ? PyObject_CallMethod(module, hook, value ? "OOO" : "OO", tensor, index, value)
               : NULL;
    Py_XDECREF(module);
    return result;
}

static PyObject *get_item(PyObject *tensor, PyObject *index) {
    PyObject *result = offer("get_item", tensor, index, NULL);
    if (result == Py_NotImplemented)
        Py_SETREF(result, own.mp_subscript(tensor, index));
    return result;
}

static int set_item(PyObject *tensor, PyObject *index, PyObject *value) {
    PyObject *result =
        value ? offer("set_item", tensor, index, value) : Py_NewRef(Py_NotImplemented);
    int status = result == Py_NotImplemented ? own.mp_ass_subscript(tensor, index, value)
                 : result                    ? 0
                                             : -1;
    Py_XDECREF(result);
    return status;
}

static bool find_slots(void) {
    for (int i = 0; i < TYPES; i++) {
        PyObject *module = PyImport_ImportModule(type_names[i][0]);
        PyObject *type = module ? PyObject_GetAttrString(module, type_names[i][1]) : NULL;
        Py_XDECREF(module);
        if (!type)
            return false;
        if (!PyType_Check(type)) {
            Py_DECREF(type);
            PyErr_Format(PyExc_TypeError, "torch's %s is not a class", type_names[i][1]);
            return false;
        }
        slots[i] = ((PyTypeObject *)type)->tp_as_mapping; /* the reference is kept for good */
        if (i == 0)
            own = *((PyTypeObject *)type)->tp_base->tp_as_mapping;
    }
    return true;
}

/* A slot that the host has replaced is left alone. */
static void swap_slots(const PyMappingMethods *from, const PyMappingMethods *to) {
    for (int i = 0; i < TYPES; i++) {
        if (slots[i]->mp_subscript == from->mp_subscript)
            slots[i]->mp_subscript = to->mp_subscript;
        if (slots[i]->mp_ass_subscript == from->mp_ass_subscript)
            slots[i]->mp_ass_subscript = to->mp_ass_subscript;
    }
}

static const PyMappingMethods diverted = {.mp_subscript = get_item, .mp_ass_subscript = set_item};

bool indexing_divert(void) {
    if (!slots[TYPES - 1] && !find_slots())
        return false;
    swap_slots(&own, &diverted);
    return true;
}

void indexing_restore(void) {
    swap_slots(&diverted, &own);
}
