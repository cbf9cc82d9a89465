/* The packed form of a batch: each value is a tag, then its length or its bytes, then its items. */
#pragma once

#include "itask.h"

enum { NONE, FALSE, TRUE, INT32, INT64, FLOAT, ASCII, TEXT, BYTES, TUPLE, LIST, DICT };
enum { DEPTH = 8, LONG_LENGTH = 255, SHARED = 16 };
enum { DONE = 0, FAILED = -1, UNSUPPORTED = 1 };

/* One batch on its way into `bytes`. */
typedef struct {
    PyObject *bytes;
    char *at, *end;
    Py_ssize_t count;  /* of its records */
    Py_ssize_t copied; /* the bytes of this record's texts and tuples that it may hold again */
    int sharing;
    PyObject *shared[SHARED]; /* its mutable containers that it may hold again */
} Writer;

/* Starts a batch with space for `size` bytes. It grows if it must. */
int codec_open(Writer *writer, Py_ssize_t size);

/* Adds a record, or leaves the batch as it was if that is UNSUPPORTED. It runs no Python. */
int codec_write(Writer *writer, PyObject *record);

/* The batch, which the writer lets go of. */
PyObject *codec_close(Writer *writer);

int codec_grow(Writer *writer, Py_ssize_t more);

static inline Py_ssize_t written(const Writer *writer) {
    return writer->at - PyBytes_AS_STRING(writer->bytes);
}

static inline int put_bytes(Writer *writer, const void *data, size_t size) {
    if ((size_t)(writer->end - writer->at) < size && codec_grow(writer, size)) return FAILED;
    memcpy(writer->at, data, size);
    writer->at += size;
    return DONE;
}

/* Writes a tag, a length unless it is negative, and `size` bytes. */
static inline int put(Writer *writer, char tag, Py_ssize_t length, const void *data, size_t size) {
    if ((size_t)(writer->end - writer->at) < size + 10 && codec_grow(writer, size + 10))
        return FAILED;
    char *at = writer->at;
    *at++ = tag;
    if (length >= 0) *at++ = (char)(length < LONG_LENGTH ? length : LONG_LENGTH);
    if (length >= LONG_LENGTH) {
        memcpy(at, &length, sizeof length);
        at += sizeof length;
    }
    if (size) memcpy(at, data, size);
    writer->at = at + size;
    return DONE;
}

typedef struct {
    const char *at, *end;
} Reader;

static inline PyObject *malformed(void) {
    return PyErr_Format(PyExc_ValueError, "these bytes did not come from pack()");
}

static inline int get(Reader *reader, void *into, size_t size) {
    if ((size_t)(reader->end - reader->at) < size) return 0;
    memcpy(into, reader->at, size);
    reader->at += size;
    return 1;
}

/* A length whose items, of `unit` bytes or more each, fit in what is left; or -1. */
static inline Py_ssize_t get_length(Reader *reader, int unit) {
    unsigned char first;
    if (!get(reader, &first, 1)) return -1;
    Py_ssize_t length = first;
    if (first == LONG_LENGTH && !get(reader, &length, sizeof length)) return -1;
    return length >= 0 && length <= (reader->end - reader->at) / unit ? length : -1;
}

/* The length of the list or tuple that starts here, or -1. */
static inline Py_ssize_t open_sequence(Reader *reader) {
    char tag;
    return get(reader, &tag, 1) && (tag == LIST || tag == TUPLE) ? get_length(reader, 1) : -1;
}

/* Builds the next value, which lies inside `depth` containers. */
PyObject *codec_read(Reader *reader, int depth);

/* Builds the next value and merges it into `merged`, whose reference it takes. */
static inline PyObject *merge_next_value(PyObject *merge, PyObject *merged, Reader *reader) {
    PyObject *both[] = {merged, codec_read(reader, 2)};
    merged = both[1] ? PyObject_Vectorcall(merge, both, 2, NULL) : NULL;
    Py_DECREF(both[0]);
    Py_XDECREF(both[1]);
    return merged;
}
