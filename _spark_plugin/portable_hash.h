/* PySpark's portable_hash, for both extensions: it must place a key exactly as stock does. */
#pragma once

#include <Python.h>
#include <stdint.h>

#define MAX_HASH_DEPTH 32

/* Returns 1, or 0 for a key that only PySpark's own function can judge, or -1 on error. */
static int portable_hash(PyObject *key, Py_hash_t *hash, int depth) {
    PyTypeObject *type = Py_TYPE(key);
    if (type == &PyUnicode_Type || type == &PyLong_Type)
        return (*hash = type->tp_hash(key)) == -1 ? -1 : 1;
    if (key == Py_None) {
        *hash = 0;
        return 1;
    }
    if (!PyTuple_Check(key)) {
        int poses = PyObject_IsInstance(key, (PyObject *)&PyTuple_Type); /* as a proxy can */
        if (poses) return poses < 0 ? -1 : 0;
        return (*hash = PyObject_Hash(key)) == -1 ? -1 : 1;
    }
    if (depth == MAX_HASH_DEPTH || type->tp_iter != PyTuple_Type.tp_iter ||
        type->tp_as_sequence->sq_length != PyTuple_Type.tp_as_sequence->sq_length)
        return 0;
    /* The original works on unbounded ints and keeps 63 bits, which wrapping leaves as they are. */
    uint64_t h = 0x345678;
    for (Py_ssize_t i = 0; i < Py_SIZE(key); i++) {
        int status = portable_hash(PyTuple_GET_ITEM(key, i), hash, depth + 1);
        if (status < 1) return status;
        h = ((h ^ (uint64_t)*hash) * 1000003) & INT64_MAX;
    }
    *hash = (Py_hash_t)(h ^ (uint64_t)Py_SIZE(key));
    return 1;
}

/* Python's `value % n`, for a positive n. */
static inline Py_ssize_t modulo(int64_t value, Py_ssize_t n) {
    if ((n & (n - 1)) == 0) return value & (n - 1);
    Py_ssize_t rest = value % n;
    return rest < 0 ? rest + n : rest;
}
