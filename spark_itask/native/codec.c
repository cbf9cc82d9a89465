/* Spills batches of built-in values several times faster than pickle, which takes all the rest.
 * The bytes are only ever read by the process that wrote them, after their checksum. */
#include "codec.h"

enum { MAX_COPIED = 1 << 20, HEADER = 48 };

int codec_grow(Writer *writer, Py_ssize_t more) {
    Py_ssize_t used = written(writer);
    Py_ssize_t size = used + more + (used < 1 << 20 ? used : used / 8) + 64;
    if (_PyBytes_Resize(&writer->bytes, size)) return FAILED;
    writer->at = PyBytes_AS_STRING(writer->bytes) + used;
    writer->end = PyBytes_AS_STRING(writer->bytes) + size;
    return DONE;
}

/* Pickle keeps one list that a record holds twice as one list, so such records are left to it. */
static int seen_before(Writer *writer, PyObject *container) {
    for (int i = 0; i < writer->sharing; i++)
        if (writer->shared[i] == container) return 1;
    if (writer->sharing == SHARED) return 1;
    writer->shared[writer->sharing++] = container;
    return 0;
}

/* So are records that would swell, as one text that a list holds a million times does. */
static inline int swells(Writer *writer, Py_ssize_t size) {
    int was_full = writer->copied > MAX_COPIED;
    writer->copied += HEADER + size;
    return was_full;
}

static int write_value(Writer *writer, PyObject *value, int depth, int shared);

static int write_container(Writer *writer, PyObject *value, int depth, int shared) {
    int status, is_tuple = PyTuple_CheckExact(value);
    if (depth > DEPTH ||
        (shared && (is_tuple ? swells(writer, 8 * Py_SIZE(value)) : seen_before(writer, value))))
        return UNSUPPORTED;
    if (PyDict_CheckExact(value)) {
        PyObject *key, *item;
        status = put(writer, DICT, PyDict_GET_SIZE(value), NULL, 0);
        for (Py_ssize_t at = 0; !status && PyDict_Next(value, &at, &key, &item);)
            if (!(status = write_value(writer, key, depth + 1, 0)))
                status = write_value(writer, item, depth + 1, 0);
        return status;
    }
    status = put(writer, is_tuple ? TUPLE : LIST, Py_SIZE(value), NULL, 0);
    PyObject **items = PySequence_Fast_ITEMS(value);
    for (Py_ssize_t i = 0; !status && i < Py_SIZE(value); i++)
        status = write_value(writer, items[i], depth + 1, shared && is_tuple);
    return status;
}

/* `shared` says that the record may come to this value again, through a tuple that holds it. */
static int write_value(Writer *writer, PyObject *value, int depth, int shared) {
    shared |= depth && Py_REFCNT(value) > 1; /* a record that holds itself is too deep */
    if (PyUnicode_CheckExact(value)) {
        Py_ssize_t length = PyUnicode_GET_LENGTH(value);
        if (shared && swells(writer, length)) return UNSUPPORTED;
        if (PyUnicode_IS_ASCII(value))
            return put(writer, ASCII, length, PyUnicode_DATA(value), length);
        if (!PyUnicode_IS_COMPACT(value)) return UNSUPPORTED;
        int kind = PyUnicode_KIND(value);
        if (put(writer, TEXT, -1, NULL, 0)) return FAILED;
        return put(writer, (char)kind, length, PyUnicode_DATA(value), length * kind);
    }
    if (PyLong_CheckExact(value)) {
        int overflow;
        int64_t wide = PyLong_AsLongLongAndOverflow(value, &overflow);
        int32_t narrow = (int32_t)wide;
        if (overflow) return UNSUPPORTED;
        return narrow == wide ? put(writer, INT32, -1, &narrow, 4)
                              : put(writer, INT64, -1, &wide, 8);
    }
    if (PyTuple_CheckExact(value) || PyList_CheckExact(value) || PyDict_CheckExact(value))
        return write_container(writer, value, depth, shared);
    if (PyFloat_CheckExact(value)) {
        double number = PyFloat_AS_DOUBLE(value);
        return put(writer, FLOAT, -1, &number, 8);
    }
    if (PyBytes_CheckExact(value)) {
        if (shared && swells(writer, Py_SIZE(value))) return UNSUPPORTED;
        return put(writer, BYTES, Py_SIZE(value), PyBytes_AS_STRING(value), Py_SIZE(value));
    }
    if (value == Py_None || PyBool_Check(value))
        return put(writer, value == Py_None ? NONE : value == Py_True ? TRUE : FALSE, -1, NULL, 0);
    return UNSUPPORTED;
}

int codec_open(Writer *writer, Py_ssize_t size) {
    if (!(writer->bytes = PyBytes_FromStringAndSize(NULL, size + 64))) return FAILED;
    writer->at = PyBytes_AS_STRING(writer->bytes);
    writer->end = writer->at + size + 64;
    writer->count = 0;
    return put(writer, LIST, LONG_LENGTH, NULL, 0); /* the long form, for any count to go in */
}

int codec_write(Writer *writer, PyObject *record) {
    Py_ssize_t before = written(writer);
    writer->copied = writer->sharing = 0;
    int status = write_value(writer, record, 0, 0);
    if (status == UNSUPPORTED) writer->at = PyBytes_AS_STRING(writer->bytes) + before;
    writer->count += status == DONE;
    return status;
}

PyObject *codec_close(Writer *writer) {
    memcpy(PyBytes_AS_STRING(writer->bytes) + 2, &writer->count, sizeof writer->count);
    _PyBytes_Resize(&writer->bytes, written(writer));
    PyObject *batch = writer->bytes;
    writer->bytes = NULL;
    return batch;
}

/* The records of a bucket lie far apart, and so do their fields. */
static inline void prefetch_fields(PyObject *record) {
    for (Py_ssize_t i = 0; PyTuple_CheckExact(record) && i < Py_MIN(Py_SIZE(record), 4); i++) {
        __builtin_prefetch(PyTuple_GET_ITEM(record, i));
        __builtin_prefetch((char *)PyTuple_GET_ITEM(record, i) + sizeof(PyASCIIObject));
    }
}

static PyObject *pack(PyObject *module, PyObject *batch) {
    if (!PyList_Check(batch)) return PyErr_Format(PyExc_TypeError, "pack() needs a list");
    Py_ssize_t count = PyList_GET_SIZE(batch);
    Writer writer;
    int status = codec_open(&writer, 32 * count);
    for (Py_ssize_t i = 0; !status && i < count; i++) {
        if (i + 16 < count) __builtin_prefetch(PyList_GET_ITEM(batch, i + 16));
        if (i + 8 < count) prefetch_fields(PyList_GET_ITEM(batch, i + 8));
        status = codec_write(&writer, PyList_GET_ITEM(batch, i));
    }
    if (status) {
        Py_XDECREF(writer.bytes);
        return status == FAILED ? NULL : Py_NewRef(Py_None);
    }
    return codec_close(&writer);
}

static PyObject *read_value(Reader *reader, int depth);

static PyObject *read_sequence(Reader *reader, int tag, Py_ssize_t length, int depth) {
    PyObject *sequence = tag == TUPLE ? PyTuple_New(length) : PyList_New(length);
    int atomic = tag == TUPLE && length;
    for (Py_ssize_t i = 0; sequence && i < length; i++) {
        PyObject *item = read_value(reader, depth + 1);
        if (!item) {
            Py_DECREF(sequence);
            return NULL;
        }
        PySequence_Fast_ITEMS(sequence)[i] = item;
        if (PyType_IS_GC(Py_TYPE(item)))
            atomic = atomic && PyTuple_CheckExact(item) && !PyObject_GC_IsTracked(item);
    }
    /* As the collector would on its first visit. */
    if (sequence && atomic) PyObject_GC_UnTrack(sequence);
    return sequence;
}

static PyObject *read_dict(Reader *reader, Py_ssize_t length, int depth) {
    PyObject *dict = PyDict_New();
    while (dict && length--) {
        PyObject *key = read_value(reader, depth + 1);
        PyObject *item = key ? read_value(reader, depth + 1) : NULL;
        if (!item || PyDict_SetItem(dict, key, item)) Py_CLEAR(dict);
        Py_XDECREF(key);
        Py_XDECREF(item);
    }
    return dict;
}

static PyObject *read_text(Reader *reader, int kind, Py_UCS4 widest) {
    Py_ssize_t length = get_length(reader, kind);
    if (length < 0) return malformed();
    PyObject *text = PyUnicode_New(length, widest);
    if (text) get(reader, PyUnicode_DATA(text), length * kind);
    return text;
}

static PyObject *read_value(Reader *reader, int depth) {
    char tag, kind;
    int32_t narrow;
    int64_t wide;
    double number;
    if (depth > DEPTH + 2 || !get(reader, &tag, 1)) return malformed();
    switch (tag) {
    case NONE: Py_RETURN_NONE;
    case FALSE:
    case TRUE: return PyBool_FromLong(tag == TRUE);
    case INT32: return get(reader, &narrow, 4) ? PyLong_FromLong(narrow) : malformed();
    case INT64: return get(reader, &wide, 8) ? PyLong_FromLongLong(wide) : malformed();
    case FLOAT: return get(reader, &number, 8) ? PyFloat_FromDouble(number) : malformed();
    case ASCII: return read_text(reader, 1, 0x7f);
    case TEXT:
        if (!get(reader, &kind, 1) || (kind != 1 && kind != 2 && kind != 4)) return malformed();
        return read_text(reader, kind, kind == 1 ? 0xff : kind == 2 ? 0xffff : 0x10ffff);
    }
    Py_ssize_t length = get_length(reader, 1);
    if (length < 0) return malformed();
    if (tag == BYTES) {
        reader->at += length;
        return PyBytes_FromStringAndSize(reader->at - length, length);
    }
    if (tag == TUPLE || tag == LIST) return read_sequence(reader, tag, length, depth);
    return tag == DICT ? read_dict(reader, length, depth) : malformed();
}

PyObject *codec_read(Reader *reader, int depth) {
    int collecting = PyGC_Disable(); /* none of these objects is garbage */
    PyObject *value = read_value(reader, depth);
    if (collecting) PyGC_Enable();
    return value;
}

static PyObject *unpack(PyObject *module, PyObject *data) {
    Py_buffer view;
    if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)) return NULL;
    Reader reader = {view.buf, (const char *)view.buf + view.len};
    PyObject *batch = codec_read(&reader, 0);
    PyBuffer_Release(&view);
    return batch;
}

/* `at` is the next record's offset in the bytes. After an error it still is. */
static PyObject *unpack_next(Stream *stream) {
    const char *data = PyBytes_AS_STRING(stream->held[0]);
    Reader reader = {data + stream->at, data + PyBytes_GET_SIZE(stream->held[0])};
    if (!stream->option) return NULL;
    PyObject *record = codec_read(&reader, 1);
    if (record) {
        __builtin_prefetch(reader.at + 64);
        stream->at = reader.at - data;
        stream->option--;
    }
    return record;
}

static PyObject *unpack_lazily(PyObject *module, PyObject *data) {
    if (!PyBytes_Check(data)) return PyErr_Format(PyExc_TypeError, "unpack_lazily() needs bytes");
    Reader reader = {PyBytes_AS_STRING(data), PyBytes_AS_STRING(data) + PyBytes_GET_SIZE(data)};
    Py_ssize_t count = open_sequence(&reader);
    PyObject *stream = count < 0 ? malformed() : stream_new(unpack_next, data, NULL, count);
    if (stream) {
        ((Stream *)stream)->at = reader.at - PyBytes_AS_STRING(data);
        ((Stream *)stream)->resumes = 1;
    }
    return stream;
}

static PyMethodDef functions[] = {
    {"pack", pack, METH_O, NULL},
    {"unpack", unpack, METH_O, NULL},
    {"unpack_lazily", unpack_lazily, METH_O, NULL},
    {0},
};

int codec_init(PyObject *module) { return PyModule_AddFunctions(module, functions); }
