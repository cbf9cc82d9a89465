/* The bucket that a record belongs to. */
#pragma once

#include "itask.h"

static inline int is_pair(PyObject *record) {
    return (PyTuple_Check(record) || PyList_Check(record)) && Py_SIZE(record) == 2;
}

/* The finalizer of SplitMix64, so that each salt spreads the same hashes differently. */
static inline uint32_t bucket_of(Py_hash_t hash, uint64_t salt, uint64_t fanout) {
    uint64_t x = (uint64_t)hash + (salt + 1) * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return (uint32_t)((x >> 32) * fanout >> 32);
}

static inline Py_hash_t hash_of(PyObject *record, PyObject *key) {
    if (key == Py_None && !is_pair(record)) {
        PyErr_SetString(PyExc_TypeError, "a record without a key function must be a pair");
        return -1;
    }
    PyObject *value = key == Py_None ? Py_NewRef(PySequence_Fast_ITEMS(record)[0])
                                     : PyObject_CallOneArg(key, record);
    Py_hash_t hash = value ? PyObject_Hash(value) : -1;
    Py_XDECREF(value);
    return hash;
}
