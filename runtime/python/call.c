/* Calls from Python to the library and back, and the exceptions and warnings that cross them.
 *
 * The library runs without the GIL: autograd's engine insists on it, and other threads go on.
 */
#include "module.h"

#include "dispatch/host.h"

#include <frameobject.h>
#include <time.h>

/* Looking for signals takes the GIL, for which the call may have to wait. */
enum { MILLISECONDS_BETWEEN_SIGNAL_CHECKS = 50 };

/* One call into the library. An exception waits here while an error value stands in for it. */
typedef struct call_frame {
    struct call_frame *outer;
    PyObject *exception, *text; /* `text` is that error's message, as bytes */
    PyObject *warning;          /* one that the filters made an exception */
    /* Ctrl-C, SystemExit, or what a signal's handler raised. It ends the call, even where the
     * library would try another way after an error. */
    PyObject *interrupt;
    int64_t checked_at; /* in milliseconds; 0 before the first check */
} call_frame;

static _Thread_local call_frame *innermost;
static PyObject *error_class, *torch_empty;

static PyObject *take_exception(void) {
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    if (traceback)
        PyException_SetTraceback(exception, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return exception;
}

static PyObject *raise_again(PyObject *exception) {
    PyErr_Restore(Py_NewRef(Py_TYPE(exception)), Py_NewRef(exception),
                  PyException_GetTraceback(exception));
    return NULL;
}

PyObject *raise_error(bl_value error) {
    const call_frame *frame = innermost;
    if (frame && frame->text && strstr(bl_message(error), PyBytes_AS_STRING(frame->text)))
        return raise_again(frame->exception);
    return PyErr_Format(error_class, "%s", bl_message(error));
}

static PyObject *describe_exception(PyObject *exception) {
    const char *name = Py_TYPE(exception)->tp_name;
    PyObject *words = PyUnicode_FromFormat("%s: %S", name, exception);
    PyObject *text = words ? PyUnicode_AsEncodedString(words, "utf-8", "replace") : NULL;
    Py_XDECREF(words);
    PyErr_Clear();
    return text ? text : PyBytes_FromString(name);
}

static bl_value exception_as_error(void) {
    PyObject *exception = take_exception(), *text = describe_exception(exception);
    PyErr_Clear();
    bl_value error = bl_error(text ? PyBytes_AS_STRING(text) : "out of memory");
    if (innermost) {
        if (!PyErr_GivenExceptionMatches(exception, PyExc_Exception))
            Py_XSETREF(innermost->interrupt, Py_NewRef(exception));
        Py_XSETREF(innermost->exception, Py_NewRef(exception));
        Py_XSETREF(innermost->text, Py_XNewRef(text));
    }
    Py_DECREF(exception);
    Py_XDECREF(text);
    return error;
}

static bl_value pending_interrupt(void) {
    return innermost && innermost->interrupt ? bl_error("the call was interrupted") : BL_NONE;
}

static bl_value check_signals(void) {
    call_frame *frame = innermost;
    struct timespec time;
    if (!frame || frame->interrupt || clock_gettime(CLOCK_MONOTONIC_COARSE, &time))
        return pending_interrupt();
    int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1000000;
    if (frame->checked_at == 0)
        frame->checked_at = now;
    if (now - frame->checked_at < MILLISECONDS_BETWEEN_SIGNAL_CHECKS)
        return BL_NONE;
    frame->checked_at = now;
    PyGILState_STATE state = PyGILState_Ensure();
    if (PyErr_CheckSignals() < 0)
        frame->interrupt = take_exception();
    PyGILState_Release(state);
    return pending_interrupt();
}

/* Young objects first: a collection of all takes longer than most recordings. */
static bool collect_generation(int generation) {
    if (!innermost || generation > 2)
        return false;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *gc = PyImport_ImportModule("gc");
    PyObject *count = gc ? PyObject_CallMethod(gc, "collect", "i", generation) : NULL;
    if (!count)
        Py_XSETREF(innermost->interrupt, take_exception());
    Py_XDECREF(count);
    Py_XDECREF(gc);
    PyGILState_Release(state);
    return !innermost->interrupt;
}

bl_value call_python(PyObject *callable, bl_value args) {
    if (innermost && innermost->interrupt)
        return pending_interrupt();
    PyGILState_STATE state = PyGILState_Ensure();
    /* An exception that libtorch left pending (see call_library) must not be lost by going on. */
    PyObject *arguments = PyErr_Occurred() ? NULL : to_object(args), *result = NULL;
    if (arguments && host_enter()) {
        result = PyObject_Call(callable, arguments, NULL);
        host_leave();
    }
    bl_value value = result ? to_value(result) : BL_NONE;
    /* The value of a handle lasts only as long as the handle, unless something else holds it. */
    value = PyErr_Occurred() ? exception_as_error() : bl_at(BL_TUPLE(value), 0);
    Py_XDECREF(result);
    Py_XDECREF(arguments);
    PyGILState_Release(state);
    return value;
}

static bl_value make_empty_tensor(bl_value args, void *unused) {
    (void)args, (void)unused;
    return call_python(torch_empty, BL_TUPLE(0));
}

PyObject *call_library(bl_value f, PyObject *args) {
    call_frame frame = {innermost};
    innermost = &frame;
    bl_scope scope = bl_enter();
    bl_value arguments = to_value(args);
    PyObject *result = NULL;
    if (!bl_failed(arguments)) {
        PyThreadState *state = PyEval_SaveThread();
        bl_value value = bl_host_rethrow_(bl_apply(f, arguments), make_empty_tensor);
        PyEval_RestoreThread(state);
        PyObject *pending = frame.interrupt ? frame.interrupt : frame.warning;
        /* Python code that libtorch called, such as a hook, leaves its exception pending. */
        if (!PyErr_Occurred())
            result = pending ? raise_again(pending) : to_object(value);
    }
    /* Releasing values runs finalizers, which must not find an exception set. */
    PyObject *exception = result ? NULL : take_exception();
    bl_leave(scope, BL_NONE);
    innermost = frame.outer;
    Py_XDECREF(frame.exception);
    Py_XDECREF(frame.text);
    Py_XDECREF(frame.warning);
    Py_XDECREF(frame.interrupt);
    if (exception)
        raise_again(exception);
    Py_XDECREF(exception);
    return result;
}

/* The stack level of the first frame outside this package. */
static int level_of_user(void) {
    int level = 1;
    PyFrameObject *frame = (PyFrameObject *)Py_XNewRef(PyEval_GetFrame());
    for (; frame; level++) {
        PyObject *globals = PyObject_GetAttrString((PyObject *)frame, "f_globals");
        PyObject *package = globals ? PyDict_GetItemString(globals, "__package__") : NULL;
        bool is_ours = package && PyUnicode_Check(package) &&
                       PyUnicode_CompareWithASCIIString(package, "batchlift") == 0;
        Py_XDECREF(globals);
        if (!is_ours)
            break;
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    Py_XDECREF(frame);
    return level;
}

static void warn(const char *message, void *unused) {
    (void)unused;
    PyGILState_STATE state = PyGILState_Ensure();
    if (PyErr_WarnEx(PyExc_UserWarning, message, level_of_user()) < 0) {
        if (innermost)
            Py_XSETREF(innermost->warning, take_exception());
        else
            PyErr_WriteUnraisable(NULL);
    }
    PyGILState_Release(state);
}

static void stop_warning(void) {
    bl_set_warning_handler(NULL, NULL);
}

bool call_start(PyObject *module) {
    /* torch.func raises either class for a transform's bad arguments. */
    PyObject *bases = PyTuple_Pack(2, PyExc_RuntimeError, PyExc_ValueError);
    error_class = bases ? PyErr_NewExceptionWithDoc("batchlift.Error",
                                                    "A transform refused its arguments or results.",
                                                    bases, NULL)
                        : NULL;
    Py_XDECREF(bases);
    if (!error_class || PyModule_AddObjectRef(module, "Error", error_class) < 0)
        return false;
    PyObject *torch = PyImport_ImportModule("torch");
    torch_empty = torch ? PyObject_GetAttrString(torch, "empty") : NULL;
    Py_XDECREF(torch);
    if (!torch_empty)
        return false;
    static const host_hooks hooks = {check_signals, collect_generation, host_is_in_callback};
    bl_host_set_hooks_(&hooks);
    if (Py_AtExit(stop_warning) == 0)
        bl_set_warning_handler(warn, NULL);
    return true;
}
