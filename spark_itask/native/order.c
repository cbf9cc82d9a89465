/* Sorted streams: a stable k-way merge on a tree of losers, and the check that one is sorted. */
#include "itask.h"

typedef struct {
    PyObject *source, *record, *key; /* no record: the source has ended */
    long long number;                /* the key, when it is an int that fits */
    int numeric;
} Head;

typedef struct {
    PyObject_HEAD
    PyObject *key, *broken;
    Head *heads;
    Py_ssize_t *losers, size;
    int reverse, started, busy, failed;
} Merge;

/* As `a < b`, which is all that `sorted` asks of keys. */
static int less(PyObject *a, PyObject *b) {
    if (PyFloat_CheckExact(a) && PyFloat_CheckExact(b))
        return PyFloat_AS_DOUBLE(a) < PyFloat_AS_DOUBLE(b);
    if (PyUnicode_CheckExact(a) && PyUnicode_CheckExact(b) && PyUnicode_IS_COMPACT(a) &&
        PyUnicode_IS_COMPACT(b))
        return PyUnicode_Compare(a, b) < 0; /* which cannot fail for these */
    return PyObject_RichCompareBool(a, b, Py_LT);
}

static inline int precedes(Merge *merge, Head *a, Head *b) {
    if (merge->reverse) {
        Head *swap = a;
        a = b, b = swap;
    }
    return a->numeric && b->numeric ? a->number < b->number : less(a->key, b->key);
}

/* Whether run `a` goes before run `b`. The earlier run wins a tie. */
static inline int wins(Merge *merge, Py_ssize_t a, Py_ssize_t b) {
    Head *first = &merge->heads[a], *second = &merge->heads[b];
    if (!first->record || !second->record) return first->record != NULL;
    if (a > b) return precedes(merge, first, second);
    int behind = precedes(merge, second, first);
    return behind < 0 ? -1 : !behind;
}

static int refill(Merge *merge, Head *head) {
    Py_CLEAR(head->key);
    Py_CLEAR(head->record);
    if (!(head->record = itask_next(head->source))) return PyErr_Occurred() ? -1 : 0;
    head->key = merge->key == Py_None ? Py_NewRef(head->record)
                                      : PyObject_CallOneArg(merge->key, head->record);
    if (!head->key) return -1;
    int overflow = 1;
    if (PyLong_CheckExact(head->key))
        head->number = PyLong_AsLongLongAndOverflow(head->key, &overflow);
    head->numeric = !overflow;
    return 0;
}

/* Plays the matches below `node`, and returns their winner or -1. */
static Py_ssize_t build(Merge *merge, Py_ssize_t node) {
    if (node >= merge->size)
        return refill(merge, &merge->heads[node - merge->size]) ? -1 : node - merge->size;
    Py_ssize_t left = build(merge, 2 * node), right = left < 0 ? -1 : build(merge, 2 * node + 1);
    int won = right < 0 ? -1 : wins(merge, left, right);
    if (won < 0) return -1;
    merge->losers[node] = won ? right : left;
    return won ? left : right;
}

/* Moves the last winner's run on by one record, and tells `broken` if that goes backwards. */
static int step(Merge *merge, Head *head) {
    if (merge->broken == Py_None) return refill(merge, head);
    Head last = *head;
    head->record = head->key = NULL;
    int status = refill(merge, head);
    if (!status && head->record && (status = precedes(merge, head, &last)) > 0) {
        PyObject *answer =
            PyObject_CallFunctionObjArgs(merge->broken, last.record, head->record, NULL);
        status = answer ? 0 : -1;
        Py_XDECREF(answer);
    }
    Py_XDECREF(last.record);
    Py_XDECREF(last.key);
    return status;
}

static Py_ssize_t replay(Merge *merge) {
    Py_ssize_t winner = merge->losers[0];
    if (!merge->heads[winner].record) return winner;
    if (step(merge, &merge->heads[winner])) return -1;
    for (Py_ssize_t node = (winner + merge->size) / 2; node; node /= 2) {
        Py_ssize_t rival = merge->losers[node];
        int lost = wins(merge, rival, winner);
        if (lost < 0) return -1;
        merge->losers[node] = lost ? winner : rival;
        winner = lost ? rival : winner;
    }
    return winner;
}

static PyObject *merge_next(Merge *merge) {
    if (merge->busy) return PyErr_Format(PyExc_ValueError, "this merge is already being read");
    if (merge->failed) return itask_failed_before();
    if (!merge->size) return NULL;
    merge->busy = 1;
    Py_ssize_t winner = merge->started ? replay(merge) : build(merge, 1);
    merge->busy = 0;
    merge->started = 1;
    if (winner < 0) {
        merge->failed = 1;
        itask_disarm_stop_iteration();
        return NULL;
    }
    merge->losers[0] = winner;
    return Py_XNewRef(merge->heads[winner].record);
}

static PyObject *merge_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *runs, *key, *broken = Py_None;
    int reverse;
    if (!PyArg_ParseTuple(args, "O!Op|O", &PyTuple_Type, &runs, &key, &reverse, &broken))
        return NULL;
    Merge *merge = (Merge *)type->tp_alloc(type, 0);
    if (!merge) return NULL;
    Py_ssize_t size = PyTuple_GET_SIZE(runs);
    merge->key = Py_NewRef(key);
    merge->broken = Py_NewRef(broken);
    merge->reverse = reverse;
    merge->heads = PyMem_Calloc(size + 1, sizeof(Head));
    merge->losers = PyMem_Calloc(size + 1, sizeof(Py_ssize_t));
    if (!merge->heads || !merge->losers) {
        Py_DECREF(merge);
        return PyErr_NoMemory();
    }
    merge->size = size;
    for (Py_ssize_t i = 0; i < size; i++) {
        if (!(merge->heads[i].source = PyObject_GetIter(PyTuple_GET_ITEM(runs, i)))) {
            Py_DECREF(merge);
            return NULL;
        }
    }
    return (PyObject *)merge;
}

static int merge_traverse(Merge *merge, visitproc visit, void *arg) {
    Py_VISIT(merge->key);
    Py_VISIT(merge->broken);
    for (Py_ssize_t i = 0; i < merge->size; i++) {
        Py_VISIT(merge->heads[i].source);
        Py_VISIT(merge->heads[i].record);
        Py_VISIT(merge->heads[i].key);
    }
    return 0;
}

static int merge_clear(Merge *merge) {
    merge->failed = 1;
    Py_CLEAR(merge->key);
    Py_CLEAR(merge->broken);
    for (Py_ssize_t i = 0; i < merge->size; i++) {
        Py_CLEAR(merge->heads[i].source);
        Py_CLEAR(merge->heads[i].record);
        Py_CLEAR(merge->heads[i].key);
    }
    return 0;
}

static void merge_dealloc(Merge *merge) {
    PyObject_GC_UnTrack(merge);
    merge_clear(merge);
    PyMem_Free(merge->heads);
    PyMem_Free(merge->losers);
    Py_TYPE(merge)->tp_free(merge);
}

static PyTypeObject MergeType = {
    COLLECTED_TYPE("Merge", Merge, merge),
    .tp_new = merge_new,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)merge_next,
};

int order_init(PyObject *module) { return PyModule_AddType(module, &MergeType); }
