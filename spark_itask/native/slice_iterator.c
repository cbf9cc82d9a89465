/* The iterator that a function reads one slice through. */
#include "itask.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    PyObject *source, *check, *pending, *error;
    Py_ssize_t count, weight, due;
    unsigned tick;
    char cut, ended;
} SliceIterator;

static PyObject *slice_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *source, *check, *pending;
    if (!PyArg_ParseTuple(args, "OOO!", &source, &check, &PyList_Type, &pending)) return NULL;
    if (!PyIter_Check(source))
        return PyErr_Format(PyExc_TypeError, "the source must be an iterator");
    SliceIterator *self = (SliceIterator *)type->tp_alloc(type, 0);
    if (self) {
        self->source = Py_NewRef(source);
        self->check = Py_NewRef(check);
        self->pending = Py_NewRef(pending);
    }
    return (PyObject *)self;
}

/* The reader may swallow an error. A MemoryError can cost a record, so it displaces any other. */
static __attribute__((noinline)) void note_error(SliceIterator *self) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (!self->error || (PyErr_GivenExceptionMatches(value, PyExc_MemoryError) &&
                         !PyErr_GivenExceptionMatches(self->error, PyExc_MemoryError)))
        Py_XSETREF(self->error, Py_XNewRef(value));
    PyErr_Restore(type, value, traceback);
}

/* 0 if the record may pass. Otherwise it waits in `pending`, also after an error. */
static __attribute__((noinline)) int consult(SliceIterator *self, PyObject *record,
                                             Py_ssize_t weight) {
    self->tick = itask_ticks;
    PyObject *answer =
        weight < 0 ? NULL : PyObject_CallFunction(self->check, "OOn", self, record, weight);
    if (!answer) {
        itask_disarm_stop_iteration();
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        if (PyList_Append(self->pending, record)) note_error(self);
        PyErr_Restore(type, value, traceback);
        note_error(self);
        return -1;
    }
    int cut = answer == Py_True;
    Py_DECREF(answer);
    if (cut && !(self->cut = !PyList_Append(self->pending, record))) note_error(self);
    return cut;
}

static inline int is_due(SliceIterator *self, Py_ssize_t weight) {
    return self->weight + weight > self->due ||
           self->tick != atomic_load_explicit(&itask_ticks, memory_order_relaxed);
}

static inline PyObject *pass(SliceIterator *self, PyObject *record, Py_ssize_t weight) {
    self->count++;
    self->weight += weight;
    return record;
}

static __attribute__((noinline)) PyObject *weigh_and_pass(SliceIterator *self, PyObject *record) {
    Py_ssize_t weight = itask_weigh(record);
    if (RARELY(weight < 0 || is_due(self, weight)) && consult(self, record, weight)) {
        Py_DECREF(record);
        return NULL;
    }
    return pass(self, record, weight);
}

static PyObject *slice_next(SliceIterator *self) {
    if (RARELY(self->cut || self->ended)) return NULL;
    Py_ssize_t waiting = PyList_GET_SIZE(self->pending);
    if (RARELY(waiting)) { /* a pop that cannot fail, and leaves room to put the record back */
        PyObject *record = PyList_GET_ITEM(self->pending, waiting - 1);
        Py_SET_SIZE(self->pending, waiting - 1);
        return weigh_and_pass(self, record);
    }
    PyObject *record = itask_next(self->source);
    if (RARELY(!record)) {
        if (!(self->ended = !PyErr_Occurred())) note_error(self);
        return NULL;
    }
    Py_ssize_t weight = PyTuple_CheckExact(record) ? 0 : itask_weigh_flat(record);
    if (!weight || RARELY(is_due(self, weight))) return weigh_and_pass(self, record);
    return pass(self, record, weight);
}

static int slice_traverse(SliceIterator *self, visitproc visit, void *arg) {
    Py_VISIT(self->source);
    Py_VISIT(self->check);
    Py_VISIT(self->pending);
    Py_VISIT(self->error);
    return 0;
}

static int slice_clear(SliceIterator *self) {
    self->ended = 1;
    Py_CLEAR(self->source);
    Py_CLEAR(self->check);
    Py_CLEAR(self->pending);
    Py_CLEAR(self->error);
    return 0;
}

static void slice_dealloc(SliceIterator *self) {
    PyObject_GC_UnTrack(self);
    slice_clear(self);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef members[] = {
    {"count", T_PYSSIZET, offsetof(SliceIterator, count), READONLY, NULL},
    {"weight", T_PYSSIZET, offsetof(SliceIterator, weight), READONLY, NULL},
    {"error", T_OBJECT, offsetof(SliceIterator, error), READONLY, NULL},
    {"due", T_PYSSIZET, offsetof(SliceIterator, due), 0, NULL},
    {"cut", T_BOOL, offsetof(SliceIterator, cut), READONLY, NULL},
    {"ended", T_BOOL, offsetof(SliceIterator, ended), READONLY, NULL},
    {0},
};

static PyTypeObject SliceIteratorType = {
    COLLECTED_TYPE("SliceIterator", SliceIterator, slice),
    .tp_new = slice_new,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)slice_next,
    .tp_members = members,
};

int slice_iterator_init(PyObject *module) { return PyModule_AddType(module, &SliceIteratorType); }
