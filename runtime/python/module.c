/* batchlift._native: the library's public API for the Python package. */
#include "module.h"

static PyMethodDef methods[] = {
    {"set_hooks", host_set_hooks, METH_VARARGS, "Sets what PyTorch's functions are diverted to."},
    {"replaced", host_replaced, METH_O, "PyTorch's own function of a name that is diverted."},
    {"host_apply", host_apply, METH_VARARGS, "PyTorch's own autograd.Function.apply."},
    {"in_transform", host_in_transform, METH_NOARGS, "Whether a transform is running here."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "batchlift._native", NULL, -1, methods};

static bool add_bindings(PyObject *module) {
    PyObject *functions = PyDict_New();
    bool added = functions && PyModule_AddObjectRef(module, "functions", functions) == 0;
    bl_scope scope = bl_enter();
    for (const binding *entry = bindings; added && entry->name; entry++) {
        PyObject *function = to_object(bl_fn(entry->call, NULL));
        added = function && PyDict_SetItemString(functions, entry->name, function) == 0;
        Py_XDECREF(function);
    }
    bl_leave(scope, BL_NONE);
    Py_XDECREF(functions);
    return added;
}

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && !(call_start(module) && convert_start(module) && add_bindings(module) &&
                    PyModule_AddStringConstant(module, "version", bl_version()) == 0 &&
                    PyModule_AddIntConstant(module, "MAX_TREE_DEPTH", BL_MAX_TREE_DEPTH) == 0 &&
                    PyModule_AddIntConstant(module, "MAX_TREE_SIZE", BL_MAX_TREE_SIZE) == 0))
        Py_CLEAR(module);
    return module;
}
