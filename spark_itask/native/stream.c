/* One iterator type for any loop that can be written as a `next` function. */
#include "itask.h"

static PyObject *stream_next(Stream *stream) {
    if (stream->busy) return PyErr_Format(PyExc_ValueError, "this iterator is already being read");
    if (stream->failed) return itask_failed_before();
    if (!stream->held[0]) return NULL;
    stream->busy = 1;
    PyObject *record = stream->next(stream);
    stream->busy = 0;
    if (!record && PyErr_Occurred()) {
        stream->failed = !stream->resumes;
        itask_disarm_stop_iteration();
    }
    return record;
}

static int stream_traverse(Stream *stream, visitproc visit, void *arg) {
    for (size_t i = 0; i < Py_ARRAY_LENGTH(stream->held); i++) Py_VISIT(stream->held[i]);
    return 0;
}

static int stream_clear(Stream *stream) {
    for (size_t i = 0; i < Py_ARRAY_LENGTH(stream->held); i++) Py_CLEAR(stream->held[i]);
    return 0;
}

static void stream_dealloc(Stream *stream) {
    PyObject_GC_UnTrack(stream);
    stream_clear(stream);
    Py_TYPE(stream)->tp_free(stream);
}

static PyTypeObject StreamType = {
    COLLECTED_TYPE("Stream", Stream, stream),
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)stream_next,
};

PyObject *stream_new(PyObject *(*next)(Stream *), PyObject *first, PyObject *second,
                     Py_ssize_t option) {
    Stream *stream = (Stream *)StreamType.tp_alloc(&StreamType, 0);
    if (stream) {
        stream->next = next;
        stream->held[0] = Py_NewRef(first);
        stream->held[1] = Py_XNewRef(second);
        stream->option = option;
    }
    return (PyObject *)stream;
}

int stream_init(void) { return PyType_Ready(&StreamType); }
