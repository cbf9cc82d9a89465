/* The iterator that downstream reads: the outputs that a generator yields, one after another. */
#include "itask.h"

#include <unistd.h>

typedef struct {
    PyObject_HEAD
    PyObject *outputs, *output, *owner;
    PyObject **reader; /* the `running` of the thread that is inside, if any */
    int failed;        /* a MemoryError came out of it */
} Outflow;

static PyObject *name_throw, *name_close; /* so that telling the generator takes no memory */
static _Thread_local PyObject *running; /* borrowed from the outflow that is being read */

static PyObject *outflow_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *outputs, *owner;
    if (!PyArg_ParseTuple(args, "O!O", &PyGen_Type, &outputs, &owner))
        return NULL;
    Outflow *flow = (Outflow *)type->tp_alloc(type, 0);
    if (flow) {
        flow->outputs = Py_NewRef(outputs);
        flow->owner = Py_NewRef(owner);
    }
    return (PyObject *)flow;
}

/* Drops the finished output and takes the next. An error of the output goes to the generator. */
static int advance(Outflow *flow)
{
    PyObject *next;
    if (flow->failed)
        return itask_failed_before(), 0;
    do {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        Py_CLEAR(flow->output);
        if (type) {
            PyErr_NormalizeException(&type, &error, &traceback);
            if (traceback)
                PyException_SetTraceback(error, traceback);
            next = PyObject_CallMethodOneArg(flow->outputs, name_throw, error);
            Py_DECREF(type);
            Py_DECREF(error);
            Py_XDECREF(traceback);
        } else {
            next = itask_next(flow->outputs);
        }
        if (!next) {
            /* CPython may lose a MemoryError as it unwinds, and raise a SystemError. */
            flow->failed |= PyErr_ExceptionMatches(PyExc_MemoryError) ||
                            PyErr_ExceptionMatches(PyExc_SystemError);
            return 0;
        }
        flow->output = PyObject_GetIter(next);
        Py_DECREF(next);
    } while (!flow->output);
    return 1;
}

static PyObject *outflow_next(Outflow *flow)
{
    PyObject **volatile found = &running; /* or the compiler calls __tls_get_addr at each use */
    PyObject **current = found, *outer = *current, *record = NULL;
    /* Threads take turns, as they may on the dict or list that stock hands on. */
    while (flow->reader && flow->reader != current) {
        Py_BEGIN_ALLOW_THREADS
        usleep(100);
        Py_END_ALLOW_THREADS
    }
    PyObject **before = flow->reader;
    flow->reader = current;
    *current = flow->owner;
    do {
        PyObject *output = Py_XNewRef(flow->output);
        if (output) {
            record = itask_next(output);
            Py_DECREF(output);
        }
    } while (!record && advance(flow));
    *current = outer;
    flow->reader = before;
    return record;
}

static PyObject *outflow_prime(Outflow *flow, PyObject *unused)
{
    PyObject *outer = running;
    running = flow->owner;
    int found = flow->output || advance(flow);
    running = outer;
    return PyErr_Occurred() ? NULL : PyBool_FromLong(found);
}

static PyObject *outflow_close(Outflow *flow, PyObject *unused)
{
    Py_CLEAR(flow->output);
    return PyObject_CallMethodNoArgs(flow->outputs, name_close);
}

static int outflow_traverse(Outflow *flow, visitproc visit, void *arg)
{
    Py_VISIT(flow->outputs);
    Py_VISIT(flow->output);
    Py_VISIT(flow->owner);
    return 0;
}

/* Finalizing the generator breaks any cycle through that. */
static int outflow_clear(Outflow *flow)
{
    Py_CLEAR(flow->output);
    return 0;
}

static void outflow_dealloc(Outflow *flow)
{
    PyObject_GC_UnTrack(flow);
    Py_XDECREF(flow->output);
    Py_XDECREF(flow->outputs);
    Py_XDECREF(flow->owner);
    Py_TYPE(flow)->tp_free(flow);
}

static PyMethodDef methods[] = {
    {"prime", (PyCFunction)outflow_prime, METH_NOARGS, NULL},
    {"close", (PyCFunction)outflow_close, METH_NOARGS, NULL},
    {0},
};

static PyTypeObject OutflowType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "spark_itask._native.Outflow",
    .tp_basicsize = sizeof(Outflow),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = outflow_new,
    .tp_dealloc = (destructor)outflow_dealloc,
    .tp_traverse = (traverseproc)outflow_traverse,
    .tp_clear = (inquiry)outflow_clear,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)outflow_next,
    .tp_methods = methods,
};

static PyObject *current_owner(PyObject *module, PyObject *unused)
{
    return Py_NewRef(running ? running : Py_None);
}

static PyMethodDef functions[] = {{"current_owner", current_owner, METH_NOARGS, NULL}, {0}};

int outflow_init(PyObject *module)
{
    return !(name_throw = PyUnicode_InternFromString("throw")) ||
           !(name_close = PyUnicode_InternFromString("close")) ||
           PyModule_AddType(module, &OutflowType) || PyModule_AddFunctions(module, functions);
}
