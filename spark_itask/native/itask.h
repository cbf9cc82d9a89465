/* What the files of spark_itask._native share. kernel/portable.py is their specification. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>
#include <stdint.h>

#define RARELY(condition) __builtin_expect(!!(condition), 0)

/* Advances while a task is watched: each millisecond that memory grows in, and every eighth. */
extern atomic_uint itask_ticks;

static inline Py_ssize_t itask_digit_bytes(PyObject *number) {
#if PY_VERSION_HEX >= 0x030C0000
    size_t digits = ((PyLongObject *)number)->long_value.lv_tag >> _PyLong_NON_SIZE_BITS;
#else
    size_t digits = Py_ABS(Py_SIZE(number));
#endif
    return digits * sizeof(digit);
}

/* The weight of a value that has no parts, or 0 for any other. */
static inline __attribute__((always_inline)) Py_ssize_t itask_weigh_flat(PyObject *value) {
    if (PyLong_CheckExact(value)) return 40 + (itask_digit_bytes(value) & ~15);
    if (PyUnicode_CheckExact(value))
        return 64 + PyUnicode_GET_LENGTH(value) * PyUnicode_KIND(value);
    if (PyFloat_CheckExact(value)) return 40;
    if (PyBytes_CheckExact(value)) return 48 + PyBytes_GET_SIZE(value);
    return value == Py_None || PyBool_Check(value) ? 8 : 0;
}

Py_ssize_t itask_weigh_any(PyObject *record);

/* An estimate of the bytes that a record holds, or -1 on error. */
static inline __attribute__((always_inline)) Py_ssize_t itask_weigh(PyObject *record) {
    Py_ssize_t weight = PyTuple_CheckExact(record) ? 0 : itask_weigh_flat(record);
    return weight ? weight : itask_weigh_any(record);
}

/* The next record, or NULL with an exception set only if it is a real error. */
static inline PyObject *itask_next(PyObject *iterator) {
    PyObject *record = Py_TYPE(iterator)->tp_iternext(iterator);
    if (RARELY(!record) && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_StopIteration))
        PyErr_Clear();
    return record;
}

/* Call after a user's callback fails: its StopIteration must not pass for the end of the data. */
void itask_disarm_stop_iteration(void);

/* The error of an iterator or a table that is used again after it failed. */
PyObject *itask_failed_before(void);

/* The start of a type that the collector knows, from prefix_dealloc, _traverse and _clear. */
#define COLLECTED_TYPE(name, Struct, prefix)                                                       \
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "spark_itask._native." name,                          \
                                .tp_basicsize = sizeof(Struct),                                    \
                                .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,               \
                                .tp_dealloc = (destructor)prefix##_dealloc,                        \
                                .tp_traverse = (traverseproc)prefix##_traverse,                    \
                                .tp_clear = (inquiry)prefix##_clear

/* An iterator. What `held`, `at` and `option` mean is up to `next`. After an error every read
 * fails, unless it `resumes`: then an error loses nothing. */
typedef struct Stream {
    PyObject_HEAD
    PyObject *(*next)(struct Stream *);
    PyObject *held[6];
    Py_ssize_t at, option;
    char busy, failed, resumes;
} Stream;

/* Holds new references to `first` and, unless it is NULL, `second`. */
PyObject *stream_new(PyObject *(*next)(Stream *), PyObject *first, PyObject *second,
                     Py_ssize_t option);

int stream_init(void);
int sampler_init(PyObject *module);
int weight_init(PyObject *module);
int slice_iterator_init(PyObject *module);
int output_iterator_init(PyObject *module);
int order_init(PyObject *module);
int hashing_init(PyObject *module);
int codec_init(PyObject *module);
int bucket_buffers_init(PyObject *module);
int packed_fold_init(PyObject *module);
int packed_merge_init(PyObject *module);
int operators_init(PyObject *module);
