/* The iterator that downstream reads: the outputs that a generator yields, one after another. */
#include "itask.h"

#include <pthread.h>
#include <unistd.h>

typedef struct OutputIterator {
    PyObject_HEAD
    PyObject *outputs, *output, *owner;
    uintptr_t reader;                     /* the thread that is inside, or 0 */
    uint64_t entered;                     /* when it came in, by `entries` */
    int failed;                           /* a MemoryError came out of it */
    struct OutputIterator *older, **link; /* the list of all, and what points to this one */
} OutputIterator;

static PyObject *name_throw, *name_close; /* so that telling the generator takes no memory */
/* `current_owner` searches these, since a thread-local variable would cost a call each record. */
static OutputIterator *newest;
static uint64_t entries;

static inline uintptr_t this_thread(void) {
#if __GNUC__ >= 11 && (defined(__x86_64__) || defined(__aarch64__))
    return (uintptr_t)__builtin_thread_pointer();
#else
    return (uintptr_t)pthread_self();
#endif
}

static PyObject *output_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *outputs, *owner;
    if (!PyArg_ParseTuple(args, "O!O", &PyGen_Type, &outputs, &owner)) return NULL;
    OutputIterator *self = (OutputIterator *)type->tp_alloc(type, 0);
    if (self) {
        self->outputs = Py_NewRef(outputs);
        self->owner = Py_NewRef(owner);
        if ((self->older = newest)) newest->link = &self->older;
        self->link = &newest;
        newest = self;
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

/* Threads take turns, as they may on the dict or list that stock hands on. Returns whether this
 * one came in, and was not inside already. */
static int enter(OutputIterator *self) {
    while (self->reader && self->reader != this_thread()) {
        Py_BEGIN_ALLOW_THREADS
        usleep(100);
        Py_END_ALLOW_THREADS
    }
    if (self->reader) return 0;
    self->reader = this_thread();
    self->entered = ++entries;
    return 1;
}

/* The output's next record. The reference keeps it alive through a `close` from inside. */
static inline PyObject *read_output(OutputIterator *self) {
    PyObject *output = Py_NewRef(self->output), *record = itask_next(output);
    Py_DECREF(output);
    return record;
}

static __attribute__((noinline)) PyObject *read_later_outputs(OutputIterator *self) {
    PyObject *record = NULL;
    while (!record && advance(self)) record = read_output(self);
    return record;
}

static __attribute__((noinline)) PyObject *wait_and_read(OutputIterator *self) {
    int came_in = enter(self);
    PyObject *record = self->output ? read_output(self) : NULL;
    if (!record) record = read_later_outputs(self);
    if (came_in) self->reader = 0;
    return record;
}

static PyObject *output_next(OutputIterator *self) {
    if (RARELY(self->reader || !self->output)) return wait_and_read(self);
    self->reader = this_thread();
    self->entered = ++entries;
    PyObject *record = read_output(self);
    if (RARELY(!record)) record = read_later_outputs(self);
    self->reader = 0;
    return record;
}

static PyObject *output_prime(OutputIterator *self, PyObject *unused) {
    int came_in = enter(self), found = self->output || advance(self);
    if (came_in) self->reader = 0;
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
    if ((*self->link = self->older)) self->older->link = self->link;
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
    OutputIterator *innermost = NULL;
    for (OutputIterator *each = newest; each; each = each->older)
        if (each->reader == this_thread() && (!innermost || each->entered > innermost->entered))
            innermost = each;
    return Py_NewRef(innermost ? innermost->owner : Py_None);
}

static PyMethodDef functions[] = {{"current_owner", current_owner, METH_NOARGS, NULL}, {0}};

int output_iterator_init(PyObject *module) {
    return !(name_throw = PyUnicode_InternFromString("throw")) ||
           !(name_close = PyUnicode_InternFromString("close")) ||
           PyModule_AddType(module, &OutputIteratorType) ||
           PyModule_AddFunctions(module, functions);
}
