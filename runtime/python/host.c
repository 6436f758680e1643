/* Some things in PyTorch do not go through the dispatcher: autograd.Function.apply, backward
 * passes, hooks and printing. And requires_grad, by which Python code decides what to keep for the
 * backward pass, knows only of the innermost transform. They are diverted to the package's hooks
 * while some thread is in a callback, and put back after.
 *
 * `apply` is diverted in its method table, not in its class, because programs keep bound copies
 * (`relu = Relu.apply`), and one that missed the hook would give wrong derivatives.
 */
#include "module.h"

#include "dispatch/host.h"

static PyMethodDef *apply_method;
static PyCFunction own_method;
static PyObject *apply_hook;

/* A tuple of (a module's name, a name in it, its replacement), and a dict of what the names stood
 * for. A module that has not been imported is passed over. */
static PyObject *replacements, *replaced;

static PyGetSetDef *tensor_hooks;
static setter own_set_hooks;

static PyGetSetDef *tracking;
static getter own_tracking;

static size_t callbacks;                   /* on all threads; the GIL guards it */
static _Thread_local size_t own_callbacks; /* on this one */

/* In older versions of torch, it takes none. */
static bool apply_takes_keywords(void) {
    return apply_method->ml_flags & METH_KEYWORDS;
}

static PyObject *own_apply(PyObject *function_class, PyObject *args, PyObject *keywords) {
    if (apply_takes_keywords())
        return ((PyCFunctionWithKeywords)(void (*)(void))own_method)(function_class, args,
                                                                     keywords);
    return own_method(function_class, args);
}

static PyObject *diverted_apply(PyObject *function_class, PyObject *args, PyObject *keywords) {
    if (own_callbacks == 0)
        return own_apply(function_class, args, keywords);
    return PyObject_CallFunctionObjArgs(apply_hook, function_class, args,
                                        keywords ? keywords : Py_None, NULL);
}

static PyObject *diverted_positional_apply(PyObject *function_class, PyObject *args) {
    return diverted_apply(function_class, args, NULL);
}

static PyObject *diverted_tracking(PyObject *tensor, void *closure) {
    PyObject *answer = own_tracking(tensor, closure);
    if (answer != Py_False || own_callbacks == 0)
        return answer;
    Py_DECREF(answer);
    if (PyObject_HasAttrString(tensor, "_batchlift_stands_for_tracked")) /* see _function.py */
        Py_RETURN_TRUE;
    bl_scope scope = bl_enter();
    bl_value value = to_value(tensor);
    answer = bl_failed(value) ? NULL : PyBool_FromLong(bl_tracks_gradient(value));
    bl_leave(scope, BL_NONE);
    return answer;
}

static int diverted_set_hooks(PyObject *tensor, PyObject *hooks, void *closure) {
    bool refused = false;
    if (own_callbacks > 0 && hooks != Py_None) {
        bl_scope scope = bl_enter();
        bl_value outcome = bl_host_check_autograd_("register_hook", to_value(tensor), BL_EMPTY);
        refused = bl_failed(outcome);
        if (refused && !PyErr_Occurred())
            raise_error(outcome);
        bl_leave(scope, BL_NONE);
    }
    return refused ? -1 : own_set_hooks(tensor, hooks, closure);
}

static PyObject *namespace_of(PyObject *entry) {
    PyObject *module = PyDict_GetItem(PyImport_GetModuleDict(), PyTuple_GET_ITEM(entry, 0));
    return module && PyModule_Check(module) ? PyModule_GetDict(module) : NULL;
}

static void restore_names(void) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(replacements); i++) {
        PyObject *entry = PyTuple_GET_ITEM(replacements, i), *name = PyTuple_GET_ITEM(entry, 1);
        PyObject *namespace = namespace_of(entry), *own = PyDict_GetItem(replaced, name);
        if (own && namespace && PyDict_GetItem(namespace, name) == PyTuple_GET_ITEM(entry, 2))
            PyDict_SetItem(namespace, name, own); /* this cannot fail: the key is there already */
    }
}

static bool replace_names(void) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(replacements); i++) {
        PyObject *entry = PyTuple_GET_ITEM(replacements, i), *name = PyTuple_GET_ITEM(entry, 1);
        PyObject *namespace = namespace_of(entry), *replacement = PyTuple_GET_ITEM(entry, 2);
        PyObject *own = namespace ? PyDict_GetItem(namespace, name) : NULL;
        if (own && own != replacement &&
            (PyDict_SetItem(replaced, name, own) < 0 ||
             PyDict_SetItem(namespace, name, replacement) < 0))
            return false;
    }
    return true;
}

PyObject *host_replaced(PyObject *module, PyObject *name) {
    (void)module;
    return PyObject_GetItem(replaced, name);
}

PyMethodDef *find_method(PyTypeObject *type, const char *name, int flags) {
    PyObject *found = PyDict_GetItemString(type->tp_dict, name);
    if (found && Py_IS_TYPE(found, &PyMethodDescr_Type) &&
        ((PyMethodDescrObject *)found)->d_method->ml_flags == flags)
        return ((PyMethodDescrObject *)found)->d_method;
    PyErr_Format(PyExc_ImportError, "Batchlift cannot serve this torch's %s.%s", type->tp_name,
                 name);
    return NULL;
}

bool host_is_in_callback(void) {
    return own_callbacks > 0;
}

PyObject *host_in_transform(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyBool_FromLong(bl_host_is_transforming_());
}

PyObject *host_apply(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *function_class, *arguments, *keywords;
    if (!PyArg_ParseTuple(args, "O!O!O!", &PyType_Type, &function_class, &PyTuple_Type, &arguments,
                          &PyDict_Type, &keywords))
        return NULL;
    return own_apply(function_class, arguments, PyDict_Size(keywords) ? keywords : NULL);
}

bool host_enter(void) {
    if (callbacks == 0 && apply_method) {
        if (!replace_names() || !indexing_divert()) {
            restore_names();
            return false;
        }
        apply_method->ml_meth = apply_takes_keywords() ? (PyCFunction)(void (*)(void))diverted_apply
                                                       : diverted_positional_apply;
        tracking->get = diverted_tracking;
        reading_divert();
        legacy_types_divert();
        tensor_hooks->set = diverted_set_hooks;
    }
    callbacks++;
    own_callbacks++;
    return true;
}

void host_leave(void) {
    own_callbacks--;
    if (--callbacks > 0 || !apply_method)
        return;
    indexing_restore();
    reading_restore();
    legacy_types_restore();
    apply_method->ml_meth = own_method;
    tracking->get = own_tracking;
    tensor_hooks->set = own_set_hooks;
    restore_names();
}

PyObject *host_set_hooks(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *apply, *on_apply, *requires_grad, *hooks, *float_tensor, *names, *unused;
    if (!PyArg_ParseTuple(args, "O!OO!O!OO!", &PyClassMethodDescr_Type, &apply, &on_apply,
                          &PyGetSetDescr_Type, &requires_grad, &PyGetSetDescr_Type, &hooks,
                          &float_tensor, &PyTuple_Type, &names))
        return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); i++)
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(names, i), "UUO", &unused, &unused, &unused))
            return NULL;
    if (!replaced)
        replaced = PyDict_New();
    if (!replaced)
        return NULL;
    PyMethodDef *method = ((PyMethodDescrObject *)apply)->d_method;
    if (callbacks > 0 || (method->ml_flags & ~METH_KEYWORDS) != (METH_CLASS | METH_VARARGS))
        return PyErr_Format(PyExc_ImportError,
                            "Batchlift cannot serve this torch's autograd.Function.apply");
    if (!reading_start(PyDescr_TYPE(requires_grad)) ||
        !legacy_types_start(PyDescr_TYPE(requires_grad), Py_TYPE(float_tensor)))
        return NULL;
    apply_method = method;
    tracking = ((PyGetSetDescrObject *)requires_grad)->d_getset;
    own_tracking = tracking->get;
    own_method = method->ml_meth;
    Py_XSETREF(apply_hook, Py_NewRef(on_apply));
    Py_XSETREF(replacements, Py_NewRef(names));
    tensor_hooks = ((PyGetSetDescrObject *)hooks)->d_getset;
    own_set_hooks = tensor_hooks->set;
    Py_RETURN_NONE;
}
