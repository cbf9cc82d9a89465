/* A stable radix sort, for keys that are all ints, all floats, all bytes or all Latin-1 text.
 * It reads each key once for every seven bytes that it shares with another, where comparing
 * would visit it, at a cache miss each, about twenty times. */
#include "operators.h"

enum { FEW = 40, RANK_BYTES = 7, LONGEST_KEY = 1024, AHEAD = 16 };
#define TOP_BIT ((uint64_t)1 << 63)

typedef struct {
    uint64_t rank;
    union {
        Py_ssize_t index;
        PyObject *record;
    };
} Item;

typedef struct {
    PyObject **keys;
    Item *spare;
    uint64_t flip; /* all ones for descending order */
} Sort;

static void insertion_sort(Item *items, size_t count) {
    for (size_t i = 1; i < count; i++) {
        Item item = items[i];
        size_t at = i;
        for (; at && items[at - 1].rank > item.rank; at--) items[at] = items[at - 1];
        items[at] = item;
    }
}

/* Partitions by the highest eight bits in which the ranks differ, so it goes at most eight deep. */
static void sort_ranks(Item *items, Item *spare, size_t count) {
    if (count <= FEW) return insertion_sort(items, count);
    uint64_t differing = 0;
    for (size_t i = 1; i < count; i++) differing |= items[i].rank ^ items[0].rank;
    if (!differing) return;
    int shift = differing < 256 ? 0 : 56 - __builtin_clzll(differing);
    size_t ends[256] = {0}, start = 0;
    for (size_t i = 0; i < count; i++) ends[items[i].rank >> shift & 255]++;
    for (int digit = 0; digit < 256; digit++) {
        size_t length = ends[digit];
        ends[digit] = start;
        start += length;
    }
    for (size_t i = 0; i < count; i++) spare[ends[items[i].rank >> shift & 255]++] = items[i];
    memcpy(items, spare, count * sizeof(Item));
    start = 0;
    for (int digit = 0; shift && digit < 256; start = ends[digit++])
        if (ends[digit] - start > 1) sort_ranks(items + start, spare, ends[digit] - start);
}

/* Seven bytes from `offset` on, then how many there were, or eight if more follow. */
static inline uint64_t rank_text(PyObject *key, Py_ssize_t offset) {
    int is_bytes = PyBytes_CheckExact(key);
    const uint8_t *text = is_bytes ? (uint8_t *)PyBytes_AS_STRING(key) : PyUnicode_1BYTE_DATA(key);
    Py_ssize_t left = (is_bytes ? PyBytes_GET_SIZE(key) : PyUnicode_GET_LENGTH(key)) - offset;
    uint64_t rank = left > RANK_BYTES ? RANK_BYTES + 1 : left;
    for (int i = 0; i < left && i < RANK_BYTES; i++)
        rank |= (uint64_t)text[offset + i] << (56 - 8 * i);
    return rank;
}

/* Orders the texts that agree up to `offset`, among items that are sorted that far. */
static void break_ties(const Sort *sort, Item *items, size_t count, Py_ssize_t offset) {
    for (size_t start = 0, end; start < count; start = end) {
        for (end = start + 1; end < count && items[end].rank == items[start].rank;) end++;
        if (end - start == 1 || ((items[start].rank ^ sort->flip) & 255) <= RANK_BYTES) continue;
        for (size_t i = start; i < end; i++) {
            if (i + 2 * AHEAD < count) {
                __builtin_prefetch(&sort->keys[items[i + 2 * AHEAD].index]);
                __builtin_prefetch((char *)sort->keys[items[i + AHEAD].index] + 32);
            }
            items[i].rank = rank_text(sort->keys[items[i].index], offset) ^ sort->flip;
        }
        sort_ranks(items + start, sort->spare, end - start);
        break_ties(sort, items + start, end - start, offset + RANK_BYTES);
    }
}

/* False for a key that has no rank. */
static inline int rank_key(PyObject *key, uint64_t *rank) {
    if (PyLong_CheckExact(key)) {
        int overflow;
        *rank = (uint64_t)PyLong_AsLongLongAndOverflow(key, &overflow) ^ TOP_BIT;
        return !overflow;
    }
    if (PyFloat_CheckExact(key)) {
        double number = PyFloat_AS_DOUBLE(key) + 0.0; /* -0.0 equals 0.0 */
        memcpy(rank, &number, sizeof number);
        *rank = *rank & TOP_BIT ? ~*rank : *rank | TOP_BIT;
        return number == number;
    }
    if (PyBytes_CheckExact(key)
            ? PyBytes_GET_SIZE(key) > LONGEST_KEY
            : !PyUnicode_CheckExact(key) || PyUnicode_KIND(key) != PyUnicode_1BYTE_KIND ||
                  PyUnicode_GET_LENGTH(key) > LONGEST_KEY)
        return 0;
    *rank = rank_text(key, 0);
    return 1;
}

static PyObject *sort_plain(PyObject *module, PyObject *args) {
    PyObject *records, *keys;
    int reverse;
    if (!PyArg_ParseTuple(args, "O!O!p", &PyList_Type, &records, &PyList_Type, &keys, &reverse))
        return NULL;
    Py_ssize_t count = PyList_GET_SIZE(records), ranked = 0;
    if (count != PyList_GET_SIZE(keys))
        return PyErr_Format(PyExc_ValueError, "each record needs one key");
    Item *items = PyMem_Malloc((2 * count + 1) * sizeof(Item));
    if (!items) Py_RETURN_FALSE; /* comparing needs less memory */
    Sort sort = {PySequence_Fast_ITEMS(keys), items + count, reverse ? UINT64_MAX : 0};
    for (; ranked < count; ranked++) {
        PyObject *key = sort.keys[ranked];
        if (Py_TYPE(key) != Py_TYPE(sort.keys[0]) || !rank_key(key, &items[ranked].rank)) break;
        items[ranked].rank ^= sort.flip;
        items[ranked].index = ranked;
    }
    if (count && ranked == count) {
        sort_ranks(items, sort.spare, count);
        if (PyUnicode_CheckExact(sort.keys[0]) || PyBytes_CheckExact(sort.keys[0]))
            break_ties(&sort, items, count, RANK_BYTES);
        for (Py_ssize_t i = 0; i < count; i++)
            items[i].record = PyList_GET_ITEM(records, items[i].index);
        for (Py_ssize_t i = 0; i < count; i++) PyList_SET_ITEM(records, i, items[i].record);
    }
    PyMem_Free(items);
    return PyBool_FromLong(ranked == count);
}

/* Sorted records lie all over memory, so each is fetched a little before it is read. */
static PyObject *release_next(Stream *stream) {
    PyObject *records = stream->held[0], **items = PySequence_Fast_ITEMS(records);
    Py_ssize_t at = stream->at, left = PyList_GET_SIZE(records) - at;
    if (left <= 0) return NULL;
    if (left > 2 * AHEAD) {
        __builtin_prefetch(items[at + 2 * AHEAD]);
        __builtin_prefetch((char *)items[at + 2 * AHEAD] + 32);
        if (is_exact_pair(items[at + AHEAD])) {
            __builtin_prefetch(PyTuple_GET_ITEM(items[at + AHEAD], 0));
            __builtin_prefetch(PyTuple_GET_ITEM(items[at + AHEAD], 1));
        }
    }
    PyObject *record = items[stream->at++];
    items[at] = Py_NewRef(Py_None);
    return record;
}

static PyObject *release(PyObject *module, PyObject *records) {
    if (!PyList_CheckExact(records)) return PyErr_Format(PyExc_TypeError, "release() needs a list");
    return stream_new(release_next, records, NULL, 0);
}

static PyMethodDef functions[] = {
    {"sort_plain", sort_plain, METH_VARARGS, NULL},
    {"release", release, METH_O, NULL},
    {0},
};

int operators_sort_init(PyObject *module) { return PyModule_AddFunctions(module, functions); }
