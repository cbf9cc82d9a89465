/* Estimates the memory of a record in bounded time: long containers are sampled. */
#include "itask.h"

enum { DEPTH = 4, SAMPLE = 8, FIELDS = 32, OBJECT = 64 };
#define HEAVIEST ((Py_ssize_t)1 << 40)

static PyObject *weigh_table; /* Python's weigher of pandas and Arrow objects */

static Py_ssize_t extrapolate(Py_ssize_t sum, Py_ssize_t seen, Py_ssize_t length)
{
    if (seen == length || !seen)
        return sum;
    double whole = (double)sum / seen * length;
    return whole < HEAVIEST ? (Py_ssize_t)whole : HEAVIEST;
}

static Py_ssize_t weigh_sequence(PyObject *sequence, int depth)
{
    Py_ssize_t length = Py_SIZE(sequence), sum = 0, seen = 0;
    Py_ssize_t step = length <= (depth < 2 ? FIELDS : SAMPLE) ? 1 : length / SAMPLE;
    for (Py_ssize_t i = 0; i < Py_SIZE(sequence); i += step, seen++)
        sum += itask_weigh_at(PySequence_Fast_ITEMS(sequence)[i], depth + 1);
    return 48 + extrapolate(sum, seen, length);
}

static Py_ssize_t weigh_dict(PyObject *dict, int depth)
{
    Py_ssize_t at = 0, sum = 0, seen = 0, most = depth < 2 ? FIELDS : SAMPLE;
    PyObject *key, *value;
    for (; seen < most && PyDict_Next(dict, &at, &key, &value); seen++) {
        Py_INCREF(key);
        sum += 32 + itask_weigh_at(value, depth + 1);
        /* The few keys of a row are shared with every other row. */
        if (PyDict_GET_SIZE(dict) > FIELDS && (PyUnicode_Check(key) || PyTuple_Check(key)))
            sum += itask_weigh_at(key, depth + 1);
        Py_DECREF(key);
    }
    return 128 + extrapolate(sum, seen, PyDict_GET_SIZE(dict));
}

typedef struct {
    PyObject *referents[FIELDS];
    int seen, most;
} Visit;

static int visit_referent(PyObject *referent, void *argument)
{
    Visit *visit = argument;
    if (visit->seen < visit->most && !PyType_Check(referent))
        visit->referents[visit->seen++] = Py_NewRef(referent);
    return visit->seen == visit->most;
}

/* Weighing can run Python, which may change the object, so it waits until the traversal is over. */
static Py_ssize_t weigh_referents(PyObject *object, int depth)
{
    Visit visit;
    visit.seen = 0, visit.most = depth < 2 ? FIELDS : SAMPLE;
    Py_TYPE(object)->tp_traverse(object, visit_referent, &visit);
    Py_ssize_t sum = 0;
    for (int i = 0; i < visit.seen; i++) {
        sum += itask_weigh_at(visit.referents[i], depth + 1);
        Py_DECREF(visit.referents[i]);
    }
    if (PyAnySet_Check(object))
        return 160 + extrapolate(sum + 32 * visit.seen, visit.seen, PySet_GET_SIZE(object));
    return sum;
}

static int is_table(PyTypeObject *type)
{
    const char *name = type->tp_name;
    return !strcmp(name, "DataFrame") || !strcmp(name, "Series") || !strncmp(name, "pyarrow.", 8) ||
           !strcmp(name, "StoredValues");
}

static Py_ssize_t weigh_object(PyObject *object, int depth)
{
    Py_ssize_t size = 0;
    if (PyObject_CheckBuffer(object)) {
        Py_buffer view;
        if (!PyObject_GetBuffer(object, &view, PyBUF_STRIDES)) {
            size = view.len;
            PyBuffer_Release(&view);
        }
        PyErr_Clear();
    } else if (weigh_table && is_table(Py_TYPE(object))) {
        PyObject *answer = PyObject_CallOneArg(weigh_table, object);
        size = answer ? PyLong_AsSsize_t(answer) : 0;
        Py_XDECREF(answer);
        PyErr_Clear();
    }
    if (size <= 0 && PyObject_IS_GC(object) && !PyType_Check(object) && !PyModule_Check(object) &&
        !PyFunction_Check(object))
        size = weigh_referents(object, depth);
    return OBJECT + Py_MIN(Py_MAX(size, 0), HEAVIEST);
}

Py_ssize_t itask_weigh_any(PyObject *record, int depth)
{
    if (PyBytes_Check(record))
        return 48 + PyBytes_GET_SIZE(record);
    if (PyUnicode_Check(record))
        return 64 + PyUnicode_GET_LENGTH(record) * PyUnicode_KIND(record);
    if (record == Py_None || PyBool_Check(record))
        return 8;
    if (depth > DEPTH)
        return OBJECT;
    Py_INCREF(record);
    int is_sequence = PyTuple_Check(record) || PyList_Check(record);
    Py_ssize_t weight = is_sequence            ? weigh_sequence(record, depth)
                        : PyDict_Check(record) ? weigh_dict(record, depth)
                                               : weigh_object(record, depth);
    Py_DECREF(record);
    return weight;
}

static PyObject *weigh(PyObject *module, PyObject *record)
{
    return PyLong_FromSsize_t(itask_weigh(record));
}

static PyObject *weigh_tables_with(PyObject *module, PyObject *function)
{
    Py_XSETREF(weigh_table, Py_NewRef(function));
    Py_RETURN_NONE;
}

static PyObject *take(PyObject *module, PyObject *args)
{
    PyObject *source, *record;
    Py_ssize_t most, weight = 0;
    if (!PyArg_ParseTuple(args, "On", &source, &most))
        return NULL;
    if (!PyIter_Check(source))
        return PyErr_Format(PyExc_TypeError, "take() needs an iterator");
    PyObject *batch = PyList_New(0);
    while (batch && (record = itask_next(source))) {
        weight += itask_weigh(record);
        if (PyList_Append(batch, record))
            Py_CLEAR(batch);
        Py_DECREF(record);
        if (weight >= most)
            break;
    }
    if (PyErr_Occurred()) {
        Py_XDECREF(batch);
        return NULL;
    }
    return Py_BuildValue("Nn", batch, weight);
}

static PyMethodDef functions[] = {
    {"weigh", weigh, METH_O, NULL},
    {"weigh_tables_with", weigh_tables_with, METH_O, NULL},
    {"take", take, METH_VARARGS, NULL},
    {0},
};

int weight_init(PyObject *module) { return PyModule_AddFunctions(module, functions); }
