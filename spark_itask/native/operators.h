/* The operators' per-record loops. kernel/portable_operators.py is their specification. */
#pragma once

#include "itask.h"

int unpack_any(PyObject *record, PyObject **key, PyObject **value);

static inline int is_exact_pair(PyObject *record) {
    return PyTuple_CheckExact(record) && PyTuple_GET_SIZE(record) == 2;
}

/* As `key, value = record`. Gives new references. */
static inline int unpack_pair(PyObject *record, PyObject **key, PyObject **value) {
    if (!is_exact_pair(record)) return unpack_any(record, key, value);
    *key = Py_NewRef(PyTuple_GET_ITEM(record, 0));
    *value = Py_NewRef(PyTuple_GET_ITEM(record, 1));
    return 0;
}

/* Takes over both references, either of which may be the NULL of a failed call. */
static inline PyObject *pair_of(PyObject *first, PyObject *second) {
    PyObject *pair = first && second ? PyTuple_New(2) : NULL;
    if (!pair) {
        Py_XDECREF(first);
        Py_XDECREF(second);
        return NULL;
    }
    PyTuple_SET_ITEM(pair, 0, first);
    PyTuple_SET_ITEM(pair, 1, second);
    return pair;
}

static inline int need_iterator(PyObject *source) {
    if (PyIter_Check(source)) return 0;
    PyErr_SetString(PyExc_TypeError, "an iterator is needed");
    return -1;
}

int operators_tables_init(PyObject *module);
int operators_sort_init(PyObject *module);
