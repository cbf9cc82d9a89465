/* For both extensions, after Python.h. */
#pragma once

/* Raises a new error. One that is set already becomes its cause. */
static inline void raise_from_cause(PyObject *kind, const char *message) {
    PyObject *type, *cause, *traceback;
    PyErr_Fetch(&type, &cause, &traceback);
    PyErr_NormalizeException(&type, &cause, &traceback);
    if (traceback) PyException_SetTraceback(cause, traceback);
    PyObject *error = PyObject_CallFunction(kind, "s", message);
    if (error) {
        PyException_SetCause(error, Py_XNewRef(cause));
        PyErr_SetObject(kind, error);
    }
    Py_XDECREF(error), Py_XDECREF(type), Py_XDECREF(cause), Py_XDECREF(traceback);
}
