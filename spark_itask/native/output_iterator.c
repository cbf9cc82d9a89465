/* The iterator that downstream reads: the outputs that a generator yields, one after another. */
#include "itask.h"

#include <unistd.h>

typedef struct {
    PyObject_HEAD
    PyObject *outputs, *output, *owner;
    PyObject **reader; /* the `running` of the thread that is inside, if any */
    int failed;        /* a MemoryError came out of it */
} OutputIterator;

static PyObject *name_throw, *name_close; /* so that telling the generator takes no memory */
static _Thread_local PyObject *running;   /* borrowed from the iterator that is being read */

static PyObject *output_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *outputs, *owner;
    if (!PyArg_ParseTuple(args, "O!O", &PyGen_Type, &outputs, &owner)) return NULL;
    OutputIterator *self = (OutputIterator *)type->tp_alloc(type, 0);
    if (self) {
        self->outputs = Py_NewRef(outputs);
        self->owner = Py_NewRef(owner);
    }
    return (PyObject *)self;
}

/* Drops the finished output and takes the next. An error of the output goes to the generator. */
static int advance(OutputIterator *self) {
    PyObject *next;
    if (self->failed) return itask_failed_before(), 0;
    do {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        Py_CLEAR(self->output);
        if (type) {
            PyErr_NormalizeException(&type, &error, &traceback);
            if (traceback) PyException_SetTraceback(error, traceback);
            next = PyObject_CallMethodOneArg(self->outputs, name_throw, error);
            Py_DECREF(type);
            Py_DECREF(error);
            Py_XDECREF(traceback);
        } else {
            next = itask_next(self->outputs);
        }
        if (!next) {
            /* CPython may lose a MemoryError as it unwinds, and raise a SystemError. */
            self->failed |= PyErr_ExceptionMatches(PyExc_MemoryError) ||
                            PyErr_ExceptionMatches(PyExc_SystemError);
            return 0;
        }
        self->output = PyObject_GetIter(next);
        Py_DECREF(next);
    } while (!self->output);
    return 1;
}

static PyObject *output_next(OutputIterator *self) {
    PyObject **volatile found = &running; /* or the compiler calls __tls_get_addr at each use */
    PyObject **current = found, *outer = *current, *record = NULL;
    /* Threads take turns, as they may on the dict or list that stock hands on. */
    while (self->reader && self->reader != current) {
        Py_BEGIN_ALLOW_THREADS
        usleep(100);
        Py_END_ALLOW_THREADS
    }
    PyObject **before = self->reader;
    self->reader = current;
    *current = self->owner;
    do {
        PyObject *output = Py_XNewRef(self->output);
        if (output) {
            record = itask_next(output);
            Py_DECREF(output);
        }
    } while (!record && advance(self));
    *current = outer;
    self->reader = before;
    return record;
}

static PyObject *output_prime(OutputIterator *self, PyObject *unused) {
    PyObject *outer = running;
    running = self->owner;
    int found = self->output || advance(self);
    running = outer;
    return PyErr_Occurred() ? NULL : PyBool_FromLong(found);
}

static PyObject *output_close(OutputIterator *self, PyObject *unused) {
    Py_CLEAR(self->output);
    return PyObject_CallMethodNoArgs(self->outputs, name_close);
}

static int output_traverse(OutputIterator *self, visitproc visit, void *arg) {
    Py_VISIT(self->outputs);
    Py_VISIT(self->output);
    Py_VISIT(self->owner);
    return 0;
}

/* Finalizing the generator breaks any cycle through that. */
static int output_clear(OutputIterator *self) {
    Py_CLEAR(self->output);
    return 0;
}

static void output_dealloc(OutputIterator *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->output);
    Py_XDECREF(self->outputs);
    Py_XDECREF(self->owner);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"prime", (PyCFunction)output_prime, METH_NOARGS, NULL},
    {"close", (PyCFunction)output_close, METH_NOARGS, NULL},
    {0},
};

static PyTypeObject OutputIteratorType = {
    COLLECTED_TYPE("OutputIterator", OutputIterator, output),
    .tp_new = output_new,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)output_next,
    .tp_methods = methods,
};

static PyObject *current_owner(PyObject *module, PyObject *unused) {
    return Py_NewRef(running ? running : Py_None);
}

static PyMethodDef functions[] = {{"current_owner", current_owner, METH_NOARGS, NULL}, {0}};

int output_iterator_init(PyObject *module) {
    return !(name_throw = PyUnicode_InternFromString("throw")) ||
           !(name_close = PyUnicode_InternFromString("close")) ||
           PyModule_AddType(module, &OutputIteratorType) ||
           PyModule_AddFunctions(module, functions);
}
