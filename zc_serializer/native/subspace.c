/* The class sub-space, and the pass that fits another process's image to this one's. */
#include "memo.h"
#include "native.h"

PyObject *subspace[ADDRESSES];

/* Builds an object as a sender would, and asks CPython whether it is the original. */
static int agrees(PyObject *original) {
    _Alignas(16) char space[512];
    PyObject *copy;
    size_t size = image_size(original);
    if (PyTuple_CheckExact(original)) {
        copy = place_tuple(space, (size_t)Py_SIZE(original));
        memcpy(ITEMS(copy), ITEMS(original), 8 * (size_t)Py_SIZE(original));
    } else {
        copy = place_leaf(space, (uintptr_t)space, original);
    }
    PyObject *getsizeof = PySys_GetObject("getsizeof");
    PyObject *sizes = Py_BuildValue("NN", PyObject_CallOneArg(getsizeof, copy),
                                    PyObject_CallOneArg(getsizeof, original));
    if (!sizes) return 0;
    size_t ours = PyLong_AsSize_t(ITEMS(sizes)[0]), theirs = PyLong_AsSize_t(ITEMS(sizes)[1]);
    Py_DECREF(sizes);
    bool same = ALIGNED(ours) == size && ours <= theirs && !PyObject_GC_IsTracked(copy) &&
                PyObject_RichCompareBool(copy, original, Py_EQ) == 1 &&
                PyObject_Hash(copy) == PyObject_Hash(original) && !in_use(copy);
    Py_INCREF(copy);
    same = same && in_use(copy) && Py_REFCNT(copy) == (Py_ssize_t)IDLE + 1;
    mark_shared(copy);
    Py_DECREF(copy);
    return same && is_shared(copy, 0) && !in_use(copy);
}

static int check_layout(void) {
    PyObject *probes =
        Py_BuildValue("(sssy)ssssyiLKd", "a", "bc", "def", "g", "plain", "caf\xc3\xa9",
                      "\xe2\x82\xac"
                      "5",
                      "\xf0\x9f\x90\x8d!", "bytes", 1000, -(1LL << 40), ~0ULL, -2.5);
    if (!probes) return -1;
    bool known = (Py_hash_t)offsetof(PyBytesObject, ob_sval) == sizeof(PyVarObject) + 8;
    for (Py_ssize_t i = 0; known && i < Py_SIZE(probes); i++) known = agrees(ITEMS(probes)[i]);
    Py_DECREF(probes);
    if (known) return 0;
    if (!error_is_fatal())
        raise_from_cause(PyExc_ImportError,
                         "this interpreter lays out its objects in an unknown way");
    return -1;
}

int subspace_init(PyObject *module) {
    subspace[SINGLE_NONE] = Py_None;
    subspace[SINGLE_FALSE] = Py_False;
    subspace[SINGLE_TRUE] = Py_True;
    subspace[SINGLE_TUPLE] = PyTuple_New(0);
    subspace[SINGLE_STR] = PyUnicode_New(0, 0);
    subspace[SINGLE_BYTES] = PyBytes_FromStringAndSize(NULL, 0);
    for (int i = -5; i <= 256; i++) subspace[SINGLE_ZERO + i] = PyLong_FromLong(i);
    for (int i = 0; i < 256; i++) {
        subspace[SINGLE_CHAR + i] = PyUnicode_FromOrdinal(i);
        subspace[SINGLE_BYTE + i] = PyBytes_FromStringAndSize(&(char){(char)i}, 1);
    }
    PyTypeObject *types[] = {&PyTuple_Type, &PyUnicode_Type, &PyBytes_Type, &PyLong_Type,
                             &PyFloat_Type};
    memcpy(subspace + SINGLES, types, sizeof types);
    if (PyErr_Occurred() || check_layout() < 0) return -1;
    for (int i = 0; i < SINGLES; i++) make_permanent(subspace[i]);

    PyObject *addresses = PyBytes_FromStringAndSize((char *)subspace, sizeof subspace);
    int status = PyModule_AddObjectRef(module, "ADDRESSES", addresses);
    Py_XDECREF(addresses);
    return status;
}

#define TABLE 4096

/* Our counterpart of the sender's singleton at `address`. */
static PyObject *counterpart(const uint16_t *table, const uintptr_t *theirs, uintptr_t address) {
    for (size_t i = address_hash((void *)address); table[i % TABLE]; i++)
        if (theirs[table[i % TABLE] - 1] == address) return subspace[table[i % TABLE] - 1];
    return NULL;
}

/* One pass that shifts pointers to where the image is, and swaps the sender's types and singletons
 * for ours. It stays within the image whatever that holds. */
int image_patch(char *image, size_t end, uintptr_t laid_out_for, const uintptr_t *theirs,
                bool rehash) {
    uint16_t table[TABLE] = {0};
    for (uint16_t s = 0; s < SINGLES; s++) {
        size_t i = address_hash((void *)theirs[s]);
        while (table[i % TABLE]) i++;
        table[i % TABLE] = s + 1;
    }
    for (size_t at = HEADER_SIZE, size; at < end; at += size) {
        PyObject *o = object_at(image + at);
        size_t left = end - at, type = SINGLES;
        if (left < 32 + (size_t)((char *)o - image - at)) goto bad;
        while (type < ADDRESSES && theirs[type] != (uintptr_t)o->ob_type) type++;
        if (type == ADDRESSES) goto bad;
        o->ob_type = (PyTypeObject *)subspace[type];
        bool tuple = Py_TYPE(o) == &PyTuple_Type, str = Py_TYPE(o) == &PyUnicode_Type;
        if (tuple != ((char *)o != image + at) || (str && left < sizeof(PyASCIIObject))) goto bad;
        size = image_size(o);
        if (size < 32 || size > left || (tuple && (size_t)Py_SIZE(o) > left)) goto bad;
        if (str) str_moved(o, (uintptr_t)o);
        if (rehash) forget_hash(o);
        for (Py_ssize_t i = 0; tuple && i < Py_SIZE(o); i++) {
            uintptr_t item = (uintptr_t)ITEMS(o)[i], offset = item - laid_out_for;
            ITEMS(o)
            [i] = offset >= HEADER_SIZE && offset < at ? (PyObject *)(image + offset)
                                                       : counterpart(table, theirs, item);
            if (!ITEMS(o)[i]) goto bad;
        }
    }
    return 0;
bad:
    damaged("the image holds something that is no object");
    return -1;
}
