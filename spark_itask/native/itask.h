/* What the files of spark_itask._native share. spark_itask/portable.py is their specification. */
#ifndef SPARK_ITASK_H
#define SPARK_ITASK_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>
#include <stdint.h>

/* Advances about once a millisecond while any task is watched. */
extern atomic_uint itask_ticks;

/* An estimate of the bytes that a record holds. It never fails. */
Py_ssize_t itask_weigh_any(PyObject *record, int depth);

static inline Py_ssize_t itask_weigh_at(PyObject *record, int depth)
{
    if (PyLong_CheckExact(record) || PyFloat_CheckExact(record))
        return 40;
    if (PyUnicode_CheckExact(record))
        return 64 + PyUnicode_GET_LENGTH(record) * PyUnicode_KIND(record);
    return itask_weigh_any(record, depth);
}

static inline Py_ssize_t itask_weigh(PyObject *record) { return itask_weigh_at(record, 0); }

/* The next record, or NULL with an exception set only if it is a real error. */
static inline PyObject *itask_next(PyObject *iterator)
{
    PyObject *record = Py_TYPE(iterator)->tp_iternext(iterator);
    if (!record && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_StopIteration))
        PyErr_Clear();
    return record;
}

/* Call after a user's callback fails: its StopIteration must not pass for the end of the data. */
void itask_disarm_stop_iteration(void);

/* An iterator. What `held`, `at` and `option` mean is up to `next`. */
typedef struct Stream {
    PyObject_HEAD
    PyObject *(*next)(struct Stream *);
    PyObject *held[6];
    Py_ssize_t at, option;
    int busy;
} Stream;

/* Holds new references to `first` and, unless it is NULL, `second`. */
PyObject *stream_new(PyObject *(*next)(Stream *), PyObject *first, PyObject *second,
                     Py_ssize_t option);

int stream_init(void);
int sampler_init(PyObject *module);
int weight_init(PyObject *module);
int gate_init(PyObject *module);
int outflow_init(PyObject *module);
int order_init(PyObject *module);
int hashing_init(PyObject *module);
int codec_init(PyObject *module);
int packed_fold_init(PyObject *module);
int operators_init(PyObject *module);

#endif
