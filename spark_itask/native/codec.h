/* The packed form of a batch: each value is a tag, then its length or its bytes, then its items. */
#pragma once

#include "itask.h"

enum { NONE, FALSE, TRUE, INT32, INT64, FLOAT, ASCII, TEXT, BYTES, TUPLE, LIST, DICT };
enum { DEPTH = 8, LONG_LENGTH = 255 };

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

/* Builds the next value, which lies inside `depth` containers. */
PyObject *codec_read(Reader *reader, int depth);
