/* Records by key: assigning them to buckets, and folding pairs into a table. */
#include "hashing.h"

enum { TABLE_ENTRY = 64 };

typedef struct {
    PyObject *records, *positions;
    Py_ssize_t count, filled, weight;
    Py_hash_t hash;
    int mixed;
} Bucket;

static PyObject *describe(Bucket *buckets, Py_ssize_t fanout) {
    PyObject *partitioned = PyList_New(0);
    for (Py_ssize_t i = 0; partitioned && i < fanout; i++) {
        Bucket *bucket = &buckets[i];
        if (!bucket->count) continue;
        PyObject *hash = bucket->mixed ? Py_NewRef(Py_None) : PyLong_FromSsize_t(bucket->hash);
        PyObject *row =
            Py_BuildValue("nOOnN", i, bucket->records, bucket->positions, bucket->weight, hash);
        if (!row || PyList_Append(partitioned, row)) Py_CLEAR(partitioned);
        Py_XDECREF(row);
    }
    return partitioned;
}

static PyObject *hash_partition(PyObject *module, PyObject *args) {
    PyObject *records, *positions, *key, *partitioned = NULL;
    Py_ssize_t salt, fanout;
    if (!PyArg_ParseTuple(args, "O!OOnn", &PyList_Type, &records, &positions, &key, &salt, &fanout))
        return NULL;
    Py_ssize_t count = PyList_GET_SIZE(records);
    int listed = PyBytes_Check(positions);
    int64_t first = listed ? 0 : PyLong_AsLongLong(positions);
    if (PyErr_Occurred()) return NULL;
    if (fanout < 1 || fanout > 1 << 16 || (listed && PyBytes_GET_SIZE(positions) != 8 * count))
        return PyErr_Format(PyExc_ValueError, "bad fanout or positions");
    Bucket *buckets = PyMem_Calloc(fanout, sizeof(Bucket));
    uint32_t *homes = PyMem_Malloc(sizeof(uint32_t) * (count + 1));
    if (!buckets || !homes) {
        PyErr_NoMemory();
        goto done;
    }
    for (Py_ssize_t i = 0; i < count && count == PyList_GET_SIZE(records); i++) {
        PyObject *record = Py_NewRef(PyList_GET_ITEM(records, i));
        Py_hash_t hash = hash_of(record, key);
        Py_ssize_t weight = hash == -1 ? -1 : itask_weigh(record);
        Py_DECREF(record);
        if (weight < 0) goto done;
        Bucket *bucket = &buckets[homes[i] = bucket_of(hash, salt, fanout)];
        bucket->mixed |= bucket->count++ && bucket->hash != hash;
        bucket->hash = hash;
        bucket->weight += weight;
    }
    for (Bucket *bucket = buckets; bucket < buckets + fanout; bucket++) {
        if (bucket->count &&
            (!(bucket->records = PyList_New(bucket->count)) ||
             !(bucket->positions = PyBytes_FromStringAndSize(NULL, 8 * bucket->count))))
            goto done;
    }
    if (count != PyList_GET_SIZE(records)) {
        PyErr_SetString(PyExc_RuntimeError, "the batch changed while it was partitioned");
        goto done;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        Bucket *bucket = &buckets[homes[i]];
        int64_t position = first + i;
        if (listed) memcpy(&position, PyBytes_AS_STRING(positions) + 8 * i, 8);
        memcpy(PyBytes_AS_STRING(bucket->positions) + 8 * bucket->filled, &position, 8);
        PyList_SET_ITEM(bucket->records, bucket->filled, Py_NewRef(PyList_GET_ITEM(records, i)));
        bucket->filled++;
    }
    partitioned = describe(buckets, fanout);
done:
    for (Py_ssize_t i = 0; buckets && i < fanout; i++) {
        Py_XDECREF(buckets[i].records);
        Py_XDECREF(buckets[i].positions);
    }
    PyMem_Free(buckets);
    PyMem_Free(homes);
    return partitioned;
}

/* CPython 3.13.5's PyDict_SetDefault damages a dict that it fails to grow, and returns a value. */
static inline PyObject *set_default(PyObject *table, PyObject *key, PyObject *value) {
#if PY_VERSION_HEX < 0x030D0000
    return PyDict_SetDefault(table, key, value);
#else
    PyObject *old = PyDict_GetItemWithError(table, key);
    return old || PyErr_Occurred() || PyDict_SetItem(table, key, value) ? old : value;
#endif
}

static inline int add_weight(Py_ssize_t *sum, PyObject *value) {
    Py_ssize_t weight = itask_weigh(value);
    *sum += weight;
    return weight < 0 ? -1 : 0;
}

/* 1 if the key is new, 0 if its value was merged, -1 on error. Adds to `weight` what it added. */
static int fold_one(PyObject *table, PyObject *key, PyObject *value, PyObject *merge,
                    Py_ssize_t *weight) {
    Py_ssize_t before = PyDict_GET_SIZE(table);
    PyObject *old = set_default(table, key, value);
    if (!old) return -1;
    if (PyDict_GET_SIZE(table) > before) {
        *weight += TABLE_ENTRY;
        return add_weight(weight, key) || add_weight(weight, value) ? -1 : 1;
    }
    Py_INCREF(old);
    PyObject *merged = PyObject_Vectorcall(merge, (PyObject *[]){old, value}, 2, NULL);
    Py_DECREF(old);
    if (!merged) return -1;
    int status = PyDict_SetItem(table, key, merged);
    if (!status && !PyLong_CheckExact(merged) && !PyFloat_CheckExact(merged))
        status = add_weight(weight, value);
    Py_DECREF(merged);
    return status;
}

static PyObject *fold(PyObject *module, PyObject *args) {
    PyObject *table, *pairs, *merge;
    const char *positions = NULL;
    Py_ssize_t length = 0, weight = 0, kept = 0, i = 0;
    if (!PyArg_ParseTuple(args, "O!O!O|y#", &PyDict_Type, &table, &PyList_Type, &pairs, &merge,
                          &positions, &length))
        return NULL;
    char *firsts = PyMem_Malloc(length + 1);
    if (!firsts) return PyErr_NoMemory();
    int status = 0;
    for (; status >= 0 && i < PyList_GET_SIZE(pairs) && is_pair(PyList_GET_ITEM(pairs, i)); i++) {
        PyObject **pair = PySequence_Fast_ITEMS(PyList_GET_ITEM(pairs, i));
        PyObject *key = Py_NewRef(pair[0]), *value = Py_NewRef(pair[1]);
        status = fold_one(table, key, value, merge, &weight);
        Py_DECREF(key);
        Py_DECREF(value);
        if (status > 0 && 8 * i + 8 <= length) {
            memcpy(firsts + kept, positions + 8 * i, 8);
            kept += 8;
        }
    }
    PyObject *result = status < 0 ? NULL : Py_BuildValue("nny#", i, weight, firsts, kept);
    PyMem_Free(firsts);
    return result;
}

static PyMethodDef functions[] = {
    {"hash_partition", hash_partition, METH_VARARGS, NULL},
    {"fold", fold, METH_VARARGS, NULL},
    {0},
};

int hashing_init(PyObject *module) { return PyModule_AddFunctions(module, functions); }
