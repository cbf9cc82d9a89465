/* Groups pairs that are still packed. Equal keys are found by their bytes and linked in chains. A
 * short chain is copied as it is, for packed_merge.c. A long one is merged here. */
#include "codec.h"

enum { DATA, POSITIONS, PAIRS, MERGE, MOST }; /* what the stream holds */
enum { COMPARABLE, INCOMPARABLE, MALFORMED };
enum { AHEAD = 8 };

typedef struct {
    uint32_t key, value; /* offsets in the data */
    union {
        uint32_t hash; /* until it is linked */
        uint32_t next; /* the next pair with its key, or 0 */
    };
    uint32_t bytes : 31;  /* of itself and the rest of its chain */
    uint32_t follows : 1; /* an earlier pair leads to it */
} Pair;

typedef struct {
    uint32_t hash, taken_by; /* a pair's index plus one */
} Slot;

static inline int pass(Reader *reader, Py_ssize_t size, int verdict) {
    if (size < 0 || size > reader->end - reader->at) return MALFORMED;
    reader->at += size;
    return verdict;
}

/* Moves past a value. Two COMPARABLE ones are equal exactly when their bytes are: 1, 1.0 and True
 * are one key with three encodings, and a NaN is one encoding of many keys. */
static int skip(Reader *reader, int depth) {
    char tag, kind;
    if (depth > DEPTH + 2 || !get(reader, &tag, 1)) return MALFORMED;
    switch (tag) {
    case NONE: return COMPARABLE;
    case FALSE:
    case TRUE: return INCOMPARABLE;
    case INT32: return pass(reader, 4, COMPARABLE);
    case INT64: return pass(reader, 8, COMPARABLE);
    case FLOAT: return pass(reader, 8, INCOMPARABLE);
    case ASCII:
    case BYTES: return pass(reader, get_length(reader, 1), COMPARABLE);
    case TEXT:
        if (!get(reader, &kind, 1) || (kind != 1 && kind != 2 && kind != 4)) return MALFORMED;
        return pass(reader, kind * get_length(reader, kind), COMPARABLE);
    }
    Py_ssize_t length = get_length(reader, 1);
    if (length < 0 || (tag != TUPLE && tag != LIST && tag != DICT)) return MALFORMED;
    int verdict = tag == TUPLE ? COMPARABLE : INCOMPARABLE;
    for (length *= tag == DICT ? 2 : 1; length && verdict != MALFORMED; length--) {
        int item = skip(reader, depth + 1);
        verdict = Py_MAX(verdict, item);
    }
    return verdict;
}

static int locate(const char *data, Py_ssize_t size, Pair *pairs, Py_ssize_t count) {
    Py_hash_t (*hash)(const void *, Py_ssize_t) = PyHash_GetFuncDef()->hash;
    Reader reader = {data, data + size};
    while (reader.at < reader.end) {
        Py_ssize_t length = open_sequence(&reader);
        if (length < 0 || length > count) return MALFORMED;
        for (count -= length; length; length--, pairs++) {
            if (open_sequence(&reader) != 2) return MALFORMED;
            const char *key = reader.at;
            int verdict = skip(&reader, 2);
            if (verdict != COMPARABLE) return verdict;
            pairs->key = key - data;
            pairs->value = reader.at - data;
            pairs->hash = (uint32_t)hash(key, reader.at - key);
            if (skip(&reader, 2) == MALFORMED) return MALFORMED;
            pairs->bytes = reader.at - key;
            pairs->follows = 0;
        }
    }
    return count ? MALFORMED : COMPARABLE;
}

static inline int same_key(const char *data, const Pair *a, const Pair *b) {
    return a->value - a->key == b->value - b->key &&
           !memcmp(data + a->key, data + b->key, a->value - a->key);
}

/* Goes backwards, so that each chain is in order. Returns the bytes of the largest, or -1. */
static Py_ssize_t link_pairs(const char *data, Pair *pairs, Py_ssize_t count) {
    uint64_t size = count + count / 2 + 1;
    Slot *slots = PyMem_Calloc(size, sizeof(Slot));
    if (!slots) {
        PyErr_NoMemory();
        return -1;
    }
    uint32_t largest = 0;
    for (Py_ssize_t i = count - 1; i >= 0; i--) {
        if (i >= AHEAD) __builtin_prefetch(&slots[pairs[i - AHEAD].hash * size >> 32]);
        Pair *pair = &pairs[i];
        Slot *slot = &slots[pair->hash * size >> 32];
        while (slot->taken_by &&
               (slot->hash != pair->hash || !same_key(data, pair, &pairs[slot->taken_by - 1])))
            slot = slot + 1 < slots + size ? slot + 1 : slots;
        slot->hash = pair->hash;
        pair->next = slot->taken_by ? slot->taken_by - 1 : 0;
        slot->taken_by = i + 1;
        if (pair->next) {
            pair->bytes += pairs[pair->next].bytes;
            pairs[pair->next].follows = 1;
        }
        largest = Py_MAX(largest, (uint32_t)pair->bytes);
    }
    PyMem_Free(slots);
    return largest;
}

static inline Reader reader_at(Stream *stream, uint32_t offset) {
    const char *data = PyBytes_AS_STRING(stream->held[DATA]);
    return (Reader){data + offset, data + PyBytes_GET_SIZE(stream->held[DATA])};
}

static inline int64_t position_of(Stream *stream, Py_ssize_t index) {
    int64_t position;
    memcpy(&position, PyBytes_AS_STRING(stream->held[POSITIONS]) + 8 * index, 8);
    return position;
}

/* In both streams `at` is the first pair that may lead a chain, and `option` their count. */
static PyObject *next_long_row(Stream *stream) {
    const Pair *pairs = (const Pair *)PyBytes_AS_STRING(stream->held[PAIRS]);
    Py_ssize_t most = PyLong_AsSsize_t(stream->held[MOST]), at = stream->at;
    while (at < stream->option && (pairs[at].follows || pairs[at].bytes <= most)) at++;
    if (at == stream->option) return NULL;
    stream->at = at + 1;
    Reader reader = reader_at(stream, pairs[at].key);
    PyObject *key = codec_read(&reader, 2), *value = key ? codec_read(&reader, 2) : NULL;
    for (uint32_t next = pairs[at].next; value && next; next = pairs[next].next) {
        reader = reader_at(stream, pairs[next].value);
        value = merge_next_value(stream->held[MERGE], value, &reader);
    }
    PyObject *position = value ? PyLong_FromLongLong(position_of(stream, at)) : NULL;
    PyObject *row = position ? PyTuple_Pack(3, position, key, value) : NULL;
    Py_XDECREF(position);
    Py_XDECREF(key);
    Py_XDECREF(value);
    return row;
}

/* Writes a chain as the tuple (position, key, value, ...). */
static int copy_chain(Writer *writer, const char *data, const Pair *pairs, const Pair *pair,
                      int64_t position) {
    Py_ssize_t length = 3;
    for (uint32_t next = pair->next; next; next = pairs[next].next) length++;
    if (put(writer, TUPLE, length, NULL, 0) || put(writer, INT64, -1, &position, 8)) return FAILED;
    for (uint32_t from = pair->key;; pair = &pairs[pair->next], from = pair->value) {
        uint32_t end = pair->key + pair->bytes - (pair->next ? pairs[pair->next].bytes : 0);
        if (put_bytes(writer, data + from, end - from)) return FAILED;
        if (!pair->next) break;
    }
    writer->count++;
    return DONE;
}

static PyObject *next_short_groups(Stream *stream) {
    const char *data = PyBytes_AS_STRING(stream->held[DATA]);
    const Pair *pairs = (const Pair *)PyBytes_AS_STRING(stream->held[PAIRS]);
    Py_ssize_t most = PyLong_AsSsize_t(stream->held[MOST]), at = stream->at;
    Writer writer;
    if (codec_open(&writer, most + most / 8)) return NULL;
    for (; at < stream->option && (!writer.count || written(&writer) < most); at++) {
        if (at + 2 * AHEAD < stream->option) {
            __builtin_prefetch(&pairs[pairs[at + 2 * AHEAD].next]);
            __builtin_prefetch(data + pairs[pairs[at + AHEAD].next].value);
        }
        if (!pairs[at].follows && pairs[at].bytes <= most &&
            copy_chain(&writer, data, pairs, &pairs[at], position_of(stream, at)))
            return NULL; /* a writer that could not grow holds nothing */
    }
    stream->at = at;
    if (writer.count) return codec_close(&writer);
    Py_DECREF(writer.bytes);
    return NULL;
}

static PyObject *fold_packed(PyObject *module, PyObject *args) {
    PyObject *data, *positions, *merge, *most, *streams[2] = {0}, *result = NULL;
    if (!PyArg_ParseTuple(args, "SSOO!", &data, &positions, &merge, &PyLong_Type, &most))
        return NULL;
    if ((size_t)PyLong_AsSsize_t(most) > INT32_MAX)
        return PyErr_Format(PyExc_ValueError, "bad size of a batch");
    Py_ssize_t size = PyBytes_GET_SIZE(data), count = PyBytes_GET_SIZE(positions) / 8, largest;
    if (size > INT32_MAX || count > size) return malformed();
    PyObject *index = PyBytes_FromStringAndSize(NULL, count * sizeof(Pair));
    if (!index) return NULL;
    Pair *pairs = (Pair *)PyBytes_AS_STRING(index);
    int verdict = locate(PyBytes_AS_STRING(data), size, pairs, count);
    if (verdict != COMPARABLE) {
        result = verdict == MALFORMED ? malformed() : Py_NewRef(Py_None);
    } else if ((largest = link_pairs(PyBytes_AS_STRING(data), pairs, count)) >= 0 &&
               (streams[0] = stream_new(next_short_groups, data, positions, count)) &&
               (streams[1] = stream_new(next_long_row, data, positions, count))) {
        for (int i = 0; i < 2; i++) {
            ((Stream *)streams[i])->held[PAIRS] = Py_NewRef(index);
            ((Stream *)streams[i])->held[MERGE] = Py_NewRef(merge);
            ((Stream *)streams[i])->held[MOST] = Py_NewRef(most);
        }
        result = Py_BuildValue("OOn", streams[0], streams[1], largest);
    }
    Py_XDECREF(streams[0]);
    Py_XDECREF(streams[1]);
    Py_DECREF(index);
    return result;
}

static PyMethodDef functions[] = {{"fold_packed", fold_packed, METH_VARARGS, NULL}, {0}};

int packed_fold_init(PyObject *module) { return PyModule_AddFunctions(module, functions); }
