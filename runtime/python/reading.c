/* Reads on the host that no op shows. torch.tensor([x]) reads the element of x with the
 * dispatcher's hook turned off, and tolist goes to the memory. While some thread is in a callback,
 * those methods tell the runtime first. */
#include "module.h"

#include "dispatch/host.h"

enum { AS_FLOAT, AS_INDEX, AS_COMPLEX, AS_LIST, METHODS };

static PyMethodDef *methods[METHODS];
static PyCFunction own[METHODS];

static const char *const names[METHODS] = {"__float__", "__index__", "__complex__", "tolist"};

static bl_value readable(bl_value args, void *method) {
    return bl_host_read_(bl_at(args, 0), *(const char **)method, false);
}

static PyObject *read_by(int method, PyObject *tensor, PyObject *args) {
    if (!host_is_in_callback())
        return own[method](tensor, args);
    bl_scope scope = bl_enter();
    bool is_hidden = method == AS_LIST || !bl_host_sees_ops_();
    PyObject *plain = NULL, *call = PyTuple_Pack(1, tensor);
    if (call && is_hidden && bl_host_varies_(to_value(tensor))) {
        plain = call_library(bl_fn(readable, (void *)&names[method]), call);
    } else if (call) {
        if (!bl_host_sees_ops_())
            bl_host_note_unseen_("the function reads a tensor's elements on the host");
        plain = Py_NewRef(tensor);
    }
    bl_leave(scope, BL_NONE);
    PyObject *result = plain ? own[method](plain, args) : NULL;
    Py_XDECREF(plain);
    Py_XDECREF(call);
    return result;
}

static PyObject *as_list(PyObject *tensor, PyObject *args) {
    return read_by(AS_LIST, tensor, args);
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
    for (int i = 0; i < METHODS; i++) {
        methods[i] = find_method(tensor_base, names[i], METH_NOARGS);
        if (!methods[i])
            return false;
        own[i] = methods[i]->ml_meth;
    }
    return true;
}

void reading_divert(void) {
    static const PyCFunction diverted[METHODS] = {as_float, as_index, as_complex, as_list};
    for (int i = 0; i < METHODS; i++)
        methods[i]->ml_meth = diverted[i];
}

void reading_restore(void) {
    for (int i = 0; i < METHODS; i++)
        methods[i]->ml_meth = own[i];
}
