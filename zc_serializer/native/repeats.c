/* A mutable value that several records share.
 *
 * Each time it comes it is written as a program of its own, and equal programs are stored once, so
 * every record gets the value as it was then. That costs its whole size a record, where stock pays
 * once a batch. So the cost is bounded in two steps, each of which is what stock does all along:
 * past COPIES_MOST the records of a segment share one copy, and past CHECKS_MOST a value that does
 * not change is no longer looked at until its records are pickled together. */
#include "writer.h"

/* Work is in bytes of program, or what takes as long: about a nanosecond each. */
#define WORTH_TRACKING 256
#define COPIES_MOST (4 << 20)
#define CHECKS_MOST (64 << 20)
#define CHECKS_A_RECORD 256 /* part of what a record saves over stock */
#define SURELY_LARGE 1024   /* items */

static void evict(Writer *w, Repeat *repeat) {
    Repeat old = *repeat;
    *repeat = (Repeat){0};
    w->repeats_held -= old.work;
    Py_XDECREF(old.value);
    Py_XDECREF(old.program);
    Py_XDECREF(old.version);
}

void forget_repeats(Writer *w) {
    for (size_t i = 0; w->repeats && i < REPEATS; i++) evict(w, &w->repeats[i]);
}

static Repeat *track(Writer *w, PyObject *o, size_t work) {
    if (!w->repeats && !(w->repeats = PyMem_Calloc(REPEATS, sizeof(Repeat))))
        return (Repeat *)PyErr_NoMemory();
    if (w->repeats_held > w->staging_bound / 4) {
        /* Lets go of what only this table keeps alive, and of what has not come for a while. */
        for (Repeat *r = w->repeats; r < w->repeats + REPEATS; r++) {
            if (r->value && (Py_REFCNT(r->value) == 1 || ++r->sweeps > 2)) evict(w, r);
            r->work = 0;
        }
        w->repeats_held = 0;
    }
    Repeat *repeat = &w->repeats[address_hash(o) % REPEATS];
    evict(w, repeat);
    *repeat = (Repeat){.value = Py_NewRef(o), .work = work};
    w->repeats_held += work;
    return repeat;
}

/* Writes the value's own program, and makes that the repeat's if it differs. */
static int rewrite(Writer *w, Repeat *repeat) {
    Staging *program = w->program;
    bool imaging = w->imaging;
    size_t work = w->work;
    w->program = &w->scratch, w->imaging = false, w->scratch.length = 0;
    int status = put_contents(w, repeat->value, true);
    w->program = program, w->imaging = imaging;
    if (status < 0) return FAILED;

    size_t length = w->scratch.length;
    if (repeat->program && (size_t)Py_SIZE(repeat->program) == length &&
        memcmp(PyBytes_AS_STRING(repeat->program), w->scratch.data, length) == 0) {
        repeat->same++;
        w->rework += length + w->work - work;
        return 0;
    }
    repeat->changed += repeat->program != NULL;
    repeat->work += length, w->repeats_held += length;
    Py_XSETREF(repeat->program, PyBytes_FromStringAndSize(w->scratch.data, (Py_ssize_t)length));
    Py_XSETREF(repeat->version, PyList_New(0)); /* only its identity matters */
    return repeat->program && repeat->version ? 0 : FAILED;
}

static int put_repeat(Writer *w, Repeat *repeat) {
    repeat->sweeps = 0;
    bool steady = repeat->same > 4 * repeat->changed;
    if (steady && w->rework > CHECKS_MOST + CHECKS_A_RECORD * w->records) return FAILED;
    /* An empty op puts out the codes that are pending, which belong to the segment's program. */
    if (w->pendings && put_count(w, OP_POP, 0) < 0) return FAILED;
    size_t notes = w->lowest_noted = w->notes;
    if (rewrite(w, repeat) < 0) return FAILED;

    bool one_copy = steady && w->rework > COPIES_MOST && w->lowest_noted >= notes;
    MemoEntry *entry = one_copy ? memo_find(&w->segment->memo, repeat->version) : NULL;
    if (entry) return put_count(w, OP_AGAIN, entry->value) < 0 ? FAILED : MUTABLE;
    if (put_binary(w, repeat->program, AS_BYTES, true) < 0 ||
        put_op(w, one_copy ? OP_RUN_KEEP : OP_RUN) < 0 ||
        (one_copy && keep(w, repeat->version, w->segment->kept++) < 0))
        return FAILED;
    return MUTABLE;
}

static inline size_t work_so_far(Writer *w) {
    return w->work + w->program->length + w->segment->image.length + 5 * w->pendings;
}

/* A value that something besides its parent refers to. The caller holds it. */
int put_shared(Writer *w, PyObject *o) {
    Repeat *repeat = w->repeats ? &w->repeats[address_hash(o) % REPEATS] : NULL;
    if (repeat && repeat->value == o) return put_repeat(w, repeat);
    if ((PyList_CheckExact(o) || PyDict_CheckExact(o) || PySet_CheckExact(o)) &&
        PyObject_Size(o) >= SURELY_LARGE)
        return (repeat = track(w, o, 0)) ? put_repeat(w, repeat) : FAILED;

    size_t before = work_so_far(w);
    int status = put_contents(w, o, true);
    if (status != MUTABLE) return status;
    size_t work = work_so_far(w) - before;
    return work >= WORTH_TRACKING && !track(w, o, work) ? FAILED : MUTABLE;
}
