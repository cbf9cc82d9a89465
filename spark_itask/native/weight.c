/* Estimates the memory of a record in bounded time. spark_itask/kernel/weights.py is the
 * specification. */
#include "itask.h"

enum { BUDGET = 2048, SHARE = 16, SHALLOW = 4, DEEPEST = 64 };
enum { WHOLE = 128, FIELDS = 32, SAMPLE = 8 };
enum { OBJECT = 64, POINTER = 8, ENTRY = 32, DICT = 128, LARGE = 256, SEEN_BITS = 9 };
enum { HEAVY = 2048, SEEN = 1 << SEEN_BITS };
#define HEAVIEST ((Py_ssize_t)1 << 40)
#define INLINE static inline __attribute__((always_inline))

static PyObject *sizers, *size_of_table, *name_buffer, *name_release_buffer;

/* The weighing of one record. */
typedef struct {
    PyObject *record, *seen[SEEN];
    uint64_t taken[SEEN / 64]; /* a bit for each place of `seen`; not set up while that is empty */
    int remembered, spent;
} Walk;

/* The parts of one object that were looked at. Weighing a nested one can run Python, which may
 * change the object, so those are held until the looking is over. */
typedef struct {
    Py_ssize_t sum, heaviest;
    int looked, repeats, waiting;
    PyObject **nested;
} Parts;

static Py_ssize_t weigh_nested(Walk *walk, PyObject *object, int depth, int budget);

static int seen_before(Walk *walk, PyObject *object) {
    if (object == walk->record) return 1;
    if (!walk->remembered) memset(walk->taken, 0, sizeof walk->taken);
    size_t at = (uint64_t)(uintptr_t)object * 0x9e3779b97f4a7c15u >> (64 - SEEN_BITS);
    for (; walk->taken[at / 64] >> at % 64 & 1; at = (at + 1) % SEEN)
        if (walk->seen[at] == object) return 1;
    if (walk->remembered < SEEN * 3 / 4) {
        walk->remembered++;
        walk->taken[at / 64] |= (uint64_t)1 << at % 64;
        walk->seen[at] = object;
    }
    return 0;
}

INLINE void look_at(Walk *walk, Parts *parts, PyObject *part) {
    Py_ssize_t weight = itask_weigh_flat(part);
    if (weight && weight < LARGE) {
        parts->sum += weight;
    } else if ((Py_REFCNT(part) > 1 || !PyTuple_CheckExact(part)) && seen_before(walk, part)) {
        parts->sum += POINTER;
        parts->repeats++;
    } else if (weight) {
        parts->sum += weight;
        parts->heaviest = Py_MAX(parts->heaviest, weight);
    } else {
        parts->nested[parts->waiting++] = Py_NewRef(part);
    }
}

/* What `length` parts weigh if `looked` of them weigh `sum`. One that outweighs all the others
 * together is taken to be the only one of its kind. */
static Py_ssize_t extrapolate(Py_ssize_t sum, Py_ssize_t heaviest, int looked, Py_ssize_t length) {
    Py_ssize_t outlier = looked >= SAMPLE && heaviest > sum / 2 ? heaviest : 0;
    double whole = outlier + (double)(sum - outlier) / Py_MAX(looked, 1) * length;
    return whole < HEAVIEST ? (Py_ssize_t)whole : HEAVIEST;
}

/* Weighs as many nested parts as the budget allows. Each may spend all but the others' shares. */
INLINE Py_ssize_t add_up(Walk *walk, Parts *parts, Py_ssize_t length, int depth, int budget) {
    int waiting = parts->waiting;
    walk->spent += parts->looked;
    if (waiting) {
        budget -= parts->looked;
        int chosen = waiting, share = SHARE, end = walk->spent + budget;
        if (budget < SHARE * waiting || depth >= DEEPEST) {
            chosen = Py_MIN(waiting, Py_MAX(budget / SHARE, 2));
            share = budget / chosen;
            if (depth >= (budget > 0 ? DEEPEST : SHALLOW)) chosen = 0;
        }
        Py_ssize_t sum = 0, heaviest = 0;
        for (int i = 0; i < chosen && sum >= 0; i++) {
            PyObject *part = parts->nested[chosen == waiting ? i : i * waiting / chosen];
            int most = end - walk->spent - SHARE * (chosen - 1 - i);
            Py_ssize_t weight = weigh_nested(walk, part, depth + 1, Py_MAX(most, share));
            sum = weight < 0 ? -1 : sum + weight;
            heaviest = Py_MAX(heaviest, weight);
        }
        for (int i = 0; i < waiting; i++) Py_DECREF(parts->nested[i]);
        if (sum < 0) return -1;
        if (chosen < waiting)
            sum = chosen ? extrapolate(sum, heaviest, chosen, waiting) : OBJECT * waiting;
        parts->sum += sum;
        parts->heaviest = Py_MAX(parts->heaviest, heaviest);
    }
    if (length <= parts->looked) return Py_MIN(parts->sum, HEAVIEST);
    if (parts->repeats > parts->looked / 2) /* a few values, over and over */
        return Py_MIN(parts->sum + POINTER * length, HEAVIEST);
    return extrapolate(parts->sum, parts->heaviest, parts->looked, length);
}

/* From one part that is looked at to the next. It is odd, as parts often alternate. */
INLINE Py_ssize_t step_for(Py_ssize_t length, int budget) {
    if (length <= FIELDS || length <= Py_MIN(budget, WHOLE)) return 1;
    return length / (budget < WHOLE ? SAMPLE : FIELDS) | 1;
}

INLINE Py_ssize_t weigh_array(Walk *walk, PyObject **items, Py_ssize_t length, int depth,
                              int budget) {
    PyObject *nested[WHOLE];
    Parts parts = {.nested = nested};
    Py_ssize_t i = 0, step = step_for(length, budget);
    if (step == 1) { /* a vector, which needs no more than its types looked at */
#pragma GCC unroll 4
        for (; i < length; i++)
            if (!items[i] || !PyFloat_CheckExact(items[i])) break;
        parts.looked = i;
        parts.sum = i ? i * itask_weigh_flat(items[0]) : 0;
    }
    for (; i < length; i += step, parts.looked++)
        if (items[i]) look_at(walk, &parts, items[i]);
    Py_ssize_t sum = add_up(walk, &parts, length, depth, budget);
    return sum < 0 ? -1 : 48 + sum;
}

static Py_ssize_t weigh_sequence(Walk *walk, PyObject *sequence, int depth, int budget) {
    return weigh_array(walk, PySequence_Fast_ITEMS(sequence), Py_SIZE(sequence), depth, budget);
}

static Py_ssize_t weigh_dict(Walk *walk, PyObject *dict, int depth, int budget) {
    PyObject *nested[2 * WHOLE], *key, *value;
    Parts parts = {.nested = nested};
    Py_ssize_t length = PyDict_GET_SIZE(dict), skipped = step_for(length, budget) - 1;
    Py_ssize_t most = Py_MIN(length, WHOLE);
    for (Py_ssize_t at = 0; parts.looked < most && PyDict_Next(dict, &at, &key, &value);
         at += skipped, parts.looked++) {
        look_at(walk, &parts, value);
        /* The few names of a row are shared with every other row. */
        if (length > FIELDS || !PyUnicode_CheckExact(key) || PyUnicode_GET_LENGTH(key) >= LARGE)
            look_at(walk, &parts, key);
    }
    parts.repeats = 0; /* the keys never do */
    Py_ssize_t sum = add_up(walk, &parts, length, depth, budget);
    return sum < 0 ? -1 : DICT + ENTRY * length + sum;
}

typedef struct {
    Walk *walk;
    Parts parts;
    PyObject *last; /* the class of a list or a dict, which comes between its fields and items */
    int most, has_dict;
} Visit;

static int visit_field(PyObject *field, void *argument) {
    Visit *visit = argument;
    if (field == visit->last || visit->parts.looked == visit->most) return 1;
    if (!PyType_Check(field)) {
        look_at(visit->walk, &visit->parts, field);
        visit->parts.looked++;
        visit->has_dict |= PyDict_CheckExact(field);
    }
    return 0;
}

/* The length of a deque, a set or the like, from its nearest class that is not the user's. */
static Py_ssize_t length_of(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    while (!PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE)) type = type->tp_base;
    lenfunc length = type->tp_as_sequence ? type->tp_as_sequence->sq_length : NULL;
    return length ? length(object) : 0;
}

static Py_ssize_t weigh_fields(Walk *walk, PyObject *object, PyObject *last, int depth,
                               int budget) {
    if (!PyObject_IS_GC(object)) return 0;
    PyObject *nested[WHOLE];
    Visit visit = {walk, {.nested = nested}, last, budget < WHOLE ? FIELDS : WHOLE, 0};
    int stopped = Py_TYPE(object)->tp_traverse(object, visit_field, &visit);
    Py_ssize_t length = stopped && !last ? length_of(object) : 0;
    if (length < 0) {
        while (visit.parts.waiting) Py_DECREF(nested[--visit.parts.waiting]);
        return -1;
    }
    length = Py_MAX(length, visit.parts.looked);
    Py_ssize_t sum = add_up(walk, &visit.parts, length, depth, budget);
    Py_ssize_t slot = stopped && !PyAnySet_Check(object) ? POINTER : ENTRY;
    /* Pickling moves an instance's fields into a dict, which should not change its weight. */
    return sum < 0 ? -1 : Py_MAX(sum + slot * length - visit.has_dict * (DICT + ENTRY), 0);
}

static int is_written_in_python(PyTypeObject *type, PyObject *name) {
    PyObject *method = _PyType_Lookup(type, name);
    return method && !Py_IS_TYPE(method, &PyWrapperDescr_Type);
}

/* 0 if the object declines, as a closed mmap does, and an array of dates if asked its format. */
static int get_buffer(PyObject *object, Py_buffer *view, int flags) {
    if (!PyObject_GetBuffer(object, view, flags)) return 1;
    if (!PyErr_ExceptionMatches(PyExc_BufferError) && !PyErr_ExceptionMatches(PyExc_ValueError) &&
        !PyErr_ExceptionMatches(PyExc_TypeError) && !PyErr_ExceptionMatches(PyExc_RuntimeError))
        return -1;
    PyErr_Clear();
    return 0;
}

static Py_ssize_t weigh_buffer(Walk *walk, PyObject *object, int depth, int budget) {
    if (is_written_in_python(Py_TYPE(object), name_buffer) ||
        is_written_in_python(Py_TYPE(object), name_release_buffer))
        return 0;
    Py_buffer view;
    int got = get_buffer(object, &view, PyBUF_RECORDS_RO);
    if (got < 0 || (!got && (got = get_buffer(object, &view, PyBUF_STRIDES)) <= 0)) return got;
    Py_ssize_t size = Py_MIN(Py_MAX(view.len, 0), HEAVIEST);
    if (view.format && !strcmp(view.format, "O") && PyBuffer_IsContiguous(&view, 'A'))
        size = weigh_array(walk, view.buf, view.len / sizeof(PyObject *), depth, budget);
    PyBuffer_Release(&view);
    return size;
}

static Py_ssize_t ask(PyObject *sizer, PyObject *object) {
    PyObject *answer = PyObject_CallOneArg(sizer, object);
    if (!answer && PyErr_ExceptionMatches(PyExc_RecursionError)) /* the caller was at the limit */
        return PyErr_Clear(), 0;
    Py_ssize_t size = answer ? PyNumber_AsSsize_t(answer, NULL) : -1;
    Py_XDECREF(answer);
    return size < 0 && PyErr_Occurred() ? -1 : Py_MIN(Py_MAX(size, 0), HEAVIEST);
}

static int may_be_table(const char *name) {
    return !strcmp(name, "DataFrame") || !strcmp(name, "Series") || !strncmp(name, "pyarrow.", 8);
}

static Py_ssize_t weigh_object(Walk *walk, PyObject *object, int depth, int budget) {
    PyTypeObject *type = Py_TYPE(object);
    if (PyType_Check(object) || PyFunction_Check(object) || PyModule_Check(object)) return 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(sizers); i++) {
        PyObject **pair = PySequence_Fast_ITEMS(PyList_GET_ITEM(sizers, i));
        if (PyType_IsSubtype(type, (PyTypeObject *)pair[0])) return ask(pair[1], object);
    }
    Py_ssize_t size = 0;
    if (PyUnicode_Check(object))
        size = PyUnicode_GET_LENGTH(object) * PyUnicode_KIND(object);
    else if (PyLong_Check(object))
        size = itask_digit_bytes(object);
    else if (PyObject_CheckBuffer(object))
        size = weigh_buffer(walk, object, depth, budget);
    else if (size_of_table && may_be_table(type->tp_name) && (size = ask(size_of_table, object)))
        return size;
    if (size < 0 || PyMemoryView_Check(object)) return size;
    Py_ssize_t fields = weigh_fields(walk, object, NULL, depth, budget);
    return fields < 0 ? -1 : size + fields;
}

static Py_ssize_t weigh_nested(Walk *walk, PyObject *object, int depth, int budget) {
    if (PyTuple_Check(object) || PyList_CheckExact(object))
        return weigh_sequence(walk, object, depth, budget);
    if (PyDict_CheckExact(object)) return weigh_dict(walk, object, depth, budget);
    if (!PyList_Check(object) && !PyDict_Check(object)) {
        Py_ssize_t size = weigh_object(walk, object, depth, budget);
        return size < 0 ? -1 : OBJECT + size;
    }
    int end = walk->spent + budget;
    Py_ssize_t items = PyList_Check(object) ? weigh_sequence(walk, object, depth, budget)
                                            : weigh_dict(walk, object, depth, budget);
    if (items < 0 || PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_IMMUTABLETYPE)) return items;
    Py_ssize_t fields =
        weigh_fields(walk, object, (PyObject *)Py_TYPE(object), depth, end - walk->spent);
    return fields < 0 ? -1 : items + fields;
}

static __attribute__((noinline)) Py_ssize_t walk_through(PyObject *record) {
    Walk walk;
    walk.record = Py_NewRef(record), walk.remembered = walk.spent = 0;
    Py_ssize_t weight = weigh_nested(&walk, record, 0, BUDGET);
    Py_DECREF(record);
    if (weight < 0) itask_disarm_stop_iteration();
    return weight;
}

/* Most records are a short tuple, list or dict of flat values, or of such containers. Those need no
 * walk, unless they may hold something heavy twice. For any other value these functions give 0. */
typedef Py_ssize_t (*Inner)(PyObject *);

INLINE Py_ssize_t weigh_plain_part(PyObject *part, Inner inner) {
    Py_ssize_t weight = itask_weigh_flat(part);
    if (!weight && inner) weight = inner(part);
    return weight >= HEAVY && Py_REFCNT(part) > 1 ? 0 : weight;
}

INLINE Py_ssize_t weigh_plain_dict(PyObject *dict, Inner inner) {
    Py_ssize_t left = PyDict_GET_SIZE(dict), sum = DICT + ENTRY * left, at = 0, weight;
    if (left > FIELDS) return 0;
    for (PyObject *key, *value; left-- && PyDict_Next(dict, &at, &key, &value); sum += weight) {
        if (!(weight = weigh_plain_part(value, inner))) return 0;
        if (PyUnicode_CheckExact(key) && PyUnicode_GET_LENGTH(key) < LARGE) continue;
        Py_ssize_t own = weigh_plain_part(key, inner);
        if (!own) return 0;
        sum += own;
    }
    return sum;
}

INLINE Py_ssize_t weigh_plain(PyObject *value, Inner inner) {
    PyObject **items;
    if (PyTuple_CheckExact(value))
        items = ((PyTupleObject *)value)->ob_item;
    else if (PyList_CheckExact(value))
        items = ((PyListObject *)value)->ob_item;
    else
        return PyDict_CheckExact(value) ? weigh_plain_dict(value, inner) : 0;
    Py_ssize_t sum = 48, length = Py_SIZE(value), weight;
    if (length > FIELDS) return 0;
    for (Py_ssize_t i = 0; i < length; i++, sum += weight)
        if (!(weight = weigh_plain_part(items[i], inner))) return 0;
    return sum;
}

static Py_ssize_t weigh_innermost(PyObject *value) { return weigh_plain(value, NULL); }

static Py_ssize_t weigh_inner(PyObject *value) { return weigh_plain(value, weigh_innermost); }

Py_ssize_t itask_weigh_any(PyObject *record) {
    Py_ssize_t weight = weigh_plain(record, weigh_inner);
    return weight ? weight : walk_through(record);
}

static PyObject *weigh(PyObject *module, PyObject *record) {
    Py_ssize_t weight = itask_weigh(record);
    return weight < 0 ? NULL : PyLong_FromSsize_t(weight);
}

static PyObject *weigh_by(PyObject *module, PyObject *args) {
    PyObject *kind, *sizer;
    if (!PyArg_ParseTuple(args, "O!O", &PyType_Type, &kind, &sizer) || PyList_Append(sizers, args))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *weigh_tables_with(PyObject *module, PyObject *function) {
    Py_XSETREF(size_of_table, Py_NewRef(function));
    Py_RETURN_NONE;
}

static PyObject *take(PyObject *module, PyObject *args) {
    PyObject *source, *record;
    Py_ssize_t most, weight = 0;
    if (!PyArg_ParseTuple(args, "On", &source, &most)) return NULL;
    if (!PyIter_Check(source)) return PyErr_Format(PyExc_TypeError, "take() needs an iterator");
    PyObject *batch = PyList_New(0);
    while (batch && (record = itask_next(source))) {
        Py_ssize_t own = itask_weigh(record);
        if (own < 0 || PyList_Append(batch, record)) Py_CLEAR(batch);
        Py_DECREF(record);
        if ((weight += own) >= most) break;
    }
    if (PyErr_Occurred()) {
        Py_XDECREF(batch);
        return NULL;
    }
    return Py_BuildValue("Nn", batch, weight);
}

static PyMethodDef functions[] = {
    {"weigh", weigh, METH_O, NULL},
    {"weigh_by", weigh_by, METH_VARARGS, NULL},
    {"weigh_tables_with", weigh_tables_with, METH_O, NULL},
    {"take", take, METH_VARARGS, NULL},
    {0},
};

int weight_init(PyObject *module) {
    return !(sizers = PyList_New(0)) || !(name_buffer = PyUnicode_InternFromString("__buffer__")) ||
           !(name_release_buffer = PyUnicode_InternFromString("__release_buffer__")) ||
           PyModule_AddFunctions(module, functions);
}
