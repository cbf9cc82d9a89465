/* Merges runs of packed groups by position, on a tree of winners. A group's objects are built, and
 * its values merged, only when its turn has come. */
#include "codec.h"

enum { RUNS, MERGE, ITEMS, CURSORS, TREE }; /* what the stream holds */
enum { RUN_BITS = 16, POSITION_BITS = 47 };
#define ENDED UINT64_MAX

/* Where a run is in its present item, if that is a batch. */
typedef struct {
    Reader reader;             /* at the key of the next group */
    Py_ssize_t groups, values; /* the groups after that one, and the values in it */
} Cursor;

/* The position of the run's next group or row: -1 at its end, or with an error set. */
static int64_t advance(Stream *stream, Py_ssize_t run, Cursor *cursor) {
    while (!cursor->groups) {
        PyList_SetItem(stream->held[ITEMS], run, Py_NewRef(Py_None));
        PyObject *item = itask_next(PyTuple_GET_ITEM(stream->held[RUNS], run));
        if (!item) return -1;
        PyList_SetItem(stream->held[ITEMS], run, item);
        if (PyTuple_CheckExact(item) && PyTuple_GET_SIZE(item) == 3) {
            int64_t position = PyLong_AsLongLong(PyTuple_GET_ITEM(item, 0));
            return position < 0 && !PyErr_Occurred() ? (malformed(), -1) : position;
        }
        if (!PyBytes_CheckExact(item)) return malformed(), -1;
        const char *data = PyBytes_AS_STRING(item);
        cursor->reader = (Reader){data, data + PyBytes_GET_SIZE(item)};
        if ((cursor->groups = open_sequence(&cursor->reader)) < 0) return malformed(), -1;
    }
    char tag;
    int64_t position;
    cursor->groups--;
    cursor->values = open_sequence(&cursor->reader) - 2;
    if (cursor->values < 1 || !get(&cursor->reader, &tag, 1) || tag != INT64 ||
        !get(&cursor->reader, &position, 8) || position < 0)
        return malformed(), -1;
    __builtin_prefetch(cursor->reader.at + 64);
    return position;
}

/* Moves a run on, and plays its matches again. A node is a position and a run, as one number. */
static int replay(Stream *stream, Py_ssize_t run, Cursor *cursors, uint64_t *tree) {
    int64_t position = advance(stream, run, &cursors[run]);
    if (position >= (int64_t)1 << POSITION_BITS) return malformed(), FAILED;
    if (position < 0 && PyErr_Occurred()) return FAILED;
    uint64_t winner = position < 0 ? ENDED : (uint64_t)position << RUN_BITS | run;
    size_t node = PyTuple_GET_SIZE(stream->held[RUNS]) + run;
    for (tree[node] = winner; node > 1; node /= 2)
        tree[node / 2] = winner = Py_MIN(winner, tree[node ^ 1]);
    return DONE;
}

/* `at` says whether the runs have been started, and `option` whether to give positions. */
static PyObject *next_merged(Stream *stream) {
    Cursor *cursors = (Cursor *)PyBytes_AS_STRING(stream->held[CURSORS]);
    uint64_t *tree = (uint64_t *)PyBytes_AS_STRING(stream->held[TREE]);
    if (!stream->at) {
        stream->at = 1;
        for (Py_ssize_t run = 0; run < PyTuple_GET_SIZE(stream->held[RUNS]); run++)
            if (replay(stream, run, cursors, tree)) return NULL;
    } else if (tree[1] != ENDED && replay(stream, (uint16_t)tree[1], cursors, tree)) {
        return NULL;
    }
    if (tree[1] == ENDED) return NULL;
    PyObject *item = PyList_GET_ITEM(stream->held[ITEMS], (uint16_t)tree[1]);
    if (PyTuple_CheckExact(item)) return PyTuple_GetSlice(item, !stream->option, 3);
    Cursor *cursor = &cursors[(uint16_t)tree[1]];
    PyObject *key = codec_read(&cursor->reader, 2), *position = NULL, *row = NULL;
    PyObject *value = key ? codec_read(&cursor->reader, 2) : NULL;
    while (value && --cursor->values)
        value = merge_next_value(stream->held[MERGE], value, &cursor->reader);
    if (value && !stream->option)
        row = PyTuple_Pack(2, key, value);
    else if (value && (position = PyLong_FromLongLong(tree[1] >> RUN_BITS)))
        row = PyTuple_Pack(3, position, key, value);
    Py_XDECREF(position);
    Py_XDECREF(key);
    Py_XDECREF(value);
    return row;
}

static PyObject *filled_bytes(Py_ssize_t size, int byte) {
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, size);
    if (bytes) memset(PyBytes_AS_STRING(bytes), byte, size);
    return bytes;
}

static PyObject *merge_packed(PyObject *module, PyObject *args) {
    PyObject *runs, *merge;
    int positions;
    if (!PyArg_ParseTuple(args, "O!Op", &PyTuple_Type, &runs, &merge, &positions)) return NULL;
    Py_ssize_t size = PyTuple_GET_SIZE(runs);
    if (size > 1 << RUN_BITS) return PyErr_Format(PyExc_ValueError, "too many runs");
    for (Py_ssize_t i = 0; i < size; i++)
        if (!PyIter_Check(PyTuple_GET_ITEM(runs, i)))
            return PyErr_Format(PyExc_TypeError, "a run must be an iterator");
    Stream *stream = (Stream *)stream_new(next_merged, runs, merge, positions);
    if (!stream) return NULL;
    if (!(stream->held[CURSORS] = filled_bytes(size * sizeof(Cursor), 0)) ||
        !(stream->held[TREE] = filled_bytes((2 * size + 2) * sizeof(uint64_t), 0xff)) ||
        !(stream->held[ITEMS] = PyList_New(size))) {
        Py_DECREF(stream);
        return NULL;
    }
    for (Py_ssize_t i = 0; i < size; i++)
        PyList_SET_ITEM(stream->held[ITEMS], i, Py_NewRef(Py_None));
    return (PyObject *)stream;
}

static PyMethodDef functions[] = {{"merge_packed", merge_packed, METH_VARARGS, NULL}, {0}};

int packed_merge_init(PyObject *module) { return PyModule_AddFunctions(module, functions); }
