/* Fails chosen allocations of one thread. Not every build of Python has _testcapi to do that. */
#include <Python.h>

enum { DOMAINS = PYMEM_DOMAIN_OBJ + 1 };

static PyMemAllocatorEx real[DOMAINS];
static _Thread_local Py_ssize_t asked, first, end;

static int refuses(void) {
    Py_ssize_t nth = asked++;
    return first <= nth && nth < end;
}

static void *allocate(void *context, size_t size) {
    PyMemAllocatorEx *inner = context;
    return refuses() ? NULL : inner->malloc(inner->ctx, size);
}

static void *allocate_zeros(void *context, size_t count, size_t size) {
    PyMemAllocatorEx *inner = context;
    return refuses() ? NULL : inner->calloc(inner->ctx, count, size);
}

static void *reallocate(void *context, void *block, size_t size) {
    PyMemAllocatorEx *inner = context;
    return refuses() ? NULL : inner->realloc(inner->ctx, block, size);
}

static void release(void *context, void *block) {
    PyMemAllocatorEx *inner = context;
    inner->free(inner->ctx, block);
}

static PyObject *call(PyObject *module, PyObject *args) {
    PyObject *function, *arguments;
    if (!PyArg_ParseTuple(args, "nnOO!", &first, &end, &function, &PyTuple_Type, &arguments))
        return NULL;
    for (int domain = 0; domain < DOMAINS; domain++) {
        PyMemAllocatorEx hooks = {&real[domain], allocate, allocate_zeros, reallocate, release};
        PyMem_GetAllocator(domain, &real[domain]);
        PyMem_SetAllocator(domain, &hooks);
    }
    asked = 0;
    PyObject *result = PyObject_Call(function, arguments, NULL);
    for (int domain = 0; domain < DOMAINS; domain++) PyMem_SetAllocator(domain, &real[domain]);
    return result;
}

static PyObject *allocations(PyObject *module, PyObject *unused) {
    return PyLong_FromSsize_t(asked);
}

static PyMethodDef functions[] = {
    {"call", call, METH_VARARGS, NULL},
    {"allocations", allocations, METH_NOARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_starving", NULL, -1, functions};

PyMODINIT_FUNC PyInit__starving(void) { return PyModule_Create(&definition); }
