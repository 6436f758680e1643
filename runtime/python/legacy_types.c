/* x.new_tensor, x.new and isinstance(x, torch.FloatTensor) go by the first of a tensor's dispatch
 * keys, which for a wrapper is the hook's. While some thread is in a callback, they are shown the
 * tensor underneath. */
#include "module.h"

#include "dispatch/host.h"

enum { NEW_TENSOR, NEW, INSTANCE_CHECK, METHODS };

static PyMethodDef *methods[METHODS];
static PyCFunction own[METHODS];

static PyObject *unwrapped(PyObject *object) {
    if (!is_tensor_object(object))
        return Py_NewRef(object);
    bl_scope scope = bl_enter();
    PyObject *plain = to_object(bl_host_unwrapped_(to_value(object)));
    bl_leave(scope, BL_NONE);
    return plain;
}

static PyObject *make_by(int method, PyObject *tensor, PyObject *args, PyObject *keywords) {
    PyObject *plain = unwrapped(tensor);
    PyObject *result =
        plain ? ((PyCFunctionWithKeywords)(void (*)(void))own[method])(plain, args, keywords)
              : NULL;
    Py_XDECREF(plain);
    return result;
}

static PyObject *new_tensor(PyObject *tensor, PyObject *args, PyObject *keywords) {
    return make_by(NEW_TENSOR, tensor, args, keywords);
}

static PyObject *new_like(PyObject *tensor, PyObject *args, PyObject *keywords) {
    return make_by(NEW, tensor, args, keywords);
}

static PyObject *instance_check(PyObject *type, PyObject *object) {
    PyObject *plain = unwrapped(object);
    PyObject *result = plain ? own[INSTANCE_CHECK](type, plain) : NULL;
    Py_XDECREF(plain);
    return result;
}

bool legacy_types_start(PyTypeObject *tensor_base, PyTypeObject *type_of_types) {
    methods[NEW_TENSOR] = find_method(tensor_base, "new_tensor", METH_VARARGS | METH_KEYWORDS);
    methods[NEW] = find_method(tensor_base, "new", METH_VARARGS | METH_KEYWORDS);
    methods[INSTANCE_CHECK] = find_method(type_of_types, "__instancecheck__", METH_O);
    for (int i = 0; i < METHODS; i++) {
        if (!methods[i])
            return false;
        own[i] = methods[i]->ml_meth;
    }
    return true;
}

void legacy_types_divert(void) {
    methods[NEW_TENSOR]->ml_meth = (PyCFunction)(void (*)(void))new_tensor;
    methods[NEW]->ml_meth = (PyCFunction)(void (*)(void))new_like;
    methods[INSTANCE_CHECK]->ml_meth = instance_check;
}

void legacy_types_restore(void) {
    for (int i = 0; i < METHODS; i++)
        methods[i]->ml_meth = own[i];
}
