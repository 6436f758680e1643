/* torch.tensor([x]) reads the element of x with the dispatcher's hook turned off, so a recording
 * would take it for a constant. While some thread is in a callback, the methods by which it reads
 * tell the runtime first. */
#include "module.h"

#include "dispatch/host.h"

enum { AS_FLOAT, AS_INDEX, AS_COMPLEX, METHODS };

static PyMethodDef *methods[METHODS];
static PyCFunction own[METHODS];

static PyObject *read_by(int method, PyObject *tensor, PyObject *args) {
    bl_scope scope = bl_enter();
    bl_host_note_read_();
    bl_leave(scope, BL_NONE);
    return own[method](tensor, args);
}

static PyObject *as_float(PyObject *tensor, PyObject *args) {
    return read_by(AS_FLOAT, tensor, args);
}

static PyObject *as_index(PyObject *tensor, PyObject *args) {
    return read_by(AS_INDEX, tensor, args);
}

static PyObject *as_complex(PyObject *tensor, PyObject *args) {
    return read_by(AS_COMPLEX, tensor, args);
}

bool reading_start(PyTypeObject *tensor_base) {
    static const char *const names[METHODS] = {"__float__", "__index__", "__complex__"};
    for (int i = 0; i < METHODS; i++) {
        PyObject *found = PyDict_GetItemString(tensor_base->tp_dict, names[i]);
        if (!found || !Py_IS_TYPE(found, &PyMethodDescr_Type) ||
            ((PyMethodDescrObject *)found)->d_method->ml_flags != METH_NOARGS) {
            PyErr_Format(PyExc_ImportError, "Batchlift cannot serve this torch's Tensor.%s",
                         names[i]);
            return false;
        }
        methods[i] = ((PyMethodDescrObject *)found)->d_method;
        own[i] = methods[i]->ml_meth;
    }
    return true;
}

void reading_divert(void) {
    static const PyCFunction diverted[METHODS] = {as_float, as_index, as_complex};
    for (int i = 0; i < METHODS; i++)
        methods[i]->ml_meth = diverted[i];
}

void reading_restore(void) {
    for (int i = 0; i < METHODS; i++)
        methods[i]->ml_meth = own[i];
}
