/* The iterator that a function reads one slice through. */
#include "itask.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    PyObject *source, *check, *pending, *error;
    Py_ssize_t count, weight, due;
    unsigned tick;
    char cut, ended;
} Gate;

static PyObject *gate_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *source, *check, *pending;
    if (!PyArg_ParseTuple(args, "OOO!", &source, &check, &PyList_Type, &pending))
        return NULL;
    if (!PyIter_Check(source))
        return PyErr_Format(PyExc_TypeError, "a gate needs an iterator");
    Gate *gate = (Gate *)type->tp_alloc(type, 0);
    if (gate) {
        gate->source = Py_NewRef(source);
        gate->check = Py_NewRef(check);
        gate->pending = Py_NewRef(pending);
    }
    return (PyObject *)gate;
}

/* The reader may swallow an error. A MemoryError can cost a record, so it displaces any other. */
static __attribute__((noinline)) void note_error(Gate *gate)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (!gate->error || (PyErr_GivenExceptionMatches(value, PyExc_MemoryError) &&
                         !PyErr_GivenExceptionMatches(gate->error, PyExc_MemoryError)))
        Py_XSETREF(gate->error, Py_XNewRef(value));
    PyErr_Restore(type, value, traceback);
}

/* 0 if the record may pass. Otherwise it waits in `pending`, also after an error. */
static __attribute__((noinline)) int consult(Gate *gate, PyObject *record, Py_ssize_t weight)
{
    gate->tick = itask_ticks;
    PyObject *answer =
        weight < 0 ? NULL : PyObject_CallFunction(gate->check, "OOn", gate, record, weight);
    if (!answer) {
        itask_disarm_stop_iteration();
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        if (PyList_Append(gate->pending, record))
            note_error(gate);
        PyErr_Restore(type, value, traceback);
        note_error(gate);
        return -1;
    }
    int cut = answer == Py_True;
    Py_DECREF(answer);
    if (cut && !(gate->cut = !PyList_Append(gate->pending, record)))
        note_error(gate);
    return cut;
}

static PyObject *gate_next(Gate *gate)
{
    PyObject *record;
    if (gate->cut || gate->ended)
        return NULL;
    Py_ssize_t waiting = PyList_GET_SIZE(gate->pending);
    if (waiting) { /* a pop that cannot fail, and leaves room to put the record back */
        record = PyList_GET_ITEM(gate->pending, waiting - 1);
        Py_SET_SIZE(gate->pending, waiting - 1);
    } else if (!(record = itask_next(gate->source))) {
        if (!(gate->ended = !PyErr_Occurred()))
            note_error(gate);
        return NULL;
    }
    Py_ssize_t weight = itask_weigh(record);
    if ((weight < 0 || gate->weight + weight > gate->due ||
         gate->tick != atomic_load_explicit(&itask_ticks, memory_order_relaxed)) &&
        consult(gate, record, weight)) {
        Py_DECREF(record);
        return NULL;
    }
    gate->count++;
    gate->weight += weight;
    return record;
}

static int gate_traverse(Gate *gate, visitproc visit, void *arg)
{
    Py_VISIT(gate->source);
    Py_VISIT(gate->check);
    Py_VISIT(gate->pending);
    Py_VISIT(gate->error);
    return 0;
}

static int gate_clear(Gate *gate)
{
    gate->ended = 1;
    Py_CLEAR(gate->source);
    Py_CLEAR(gate->check);
    Py_CLEAR(gate->pending);
    Py_CLEAR(gate->error);
    return 0;
}

static void gate_dealloc(Gate *gate)
{
    PyObject_GC_UnTrack(gate);
    gate_clear(gate);
    Py_TYPE(gate)->tp_free(gate);
}

static PyMemberDef members[] = {
    {"count", T_PYSSIZET, offsetof(Gate, count), READONLY, NULL},
    {"weight", T_PYSSIZET, offsetof(Gate, weight), READONLY, NULL},
    {"error", T_OBJECT, offsetof(Gate, error), READONLY, NULL},
    {"due", T_PYSSIZET, offsetof(Gate, due), 0, NULL},
    {"cut", T_BOOL, offsetof(Gate, cut), READONLY, NULL},
    {"ended", T_BOOL, offsetof(Gate, ended), READONLY, NULL},
    {0},
};

static PyTypeObject GateType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "spark_itask._native.Gate",
    .tp_basicsize = sizeof(Gate),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = gate_new,
    .tp_dealloc = (destructor)gate_dealloc,
    .tp_traverse = (traverseproc)gate_traverse,
    .tp_clear = (inquiry)gate_clear,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)gate_next,
    .tp_members = members,
};

int gate_init(PyObject *module) { return PyModule_AddType(module, &GateType); }
