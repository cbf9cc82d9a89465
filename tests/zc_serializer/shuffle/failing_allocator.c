/* Fails chosen allocations: those of Python's three allocators and, when this library is preloaded,
 * mmap and mremap. Not every Python comes with _testcapi, which also leaves those two out. */
#include <Python.h>
#include <stdarg.h>
#include <sys/syscall.h>

static PyMemAllocatorEx wrapped[3];
static long made, first, last, failed_mappings;

static int fails(void) {
    long nth = made++;
    return nth >= first && nth < last;
}

static void *try_malloc(void *context, size_t size) {
    PyMemAllocatorEx *next = context;
    return fails() ? NULL : next->malloc(next->ctx, size);
}

static void *try_calloc(void *context, size_t count, size_t size) {
    PyMemAllocatorEx *next = context;
    return fails() ? NULL : next->calloc(next->ctx, count, size);
}

static void *try_realloc(void *context, void *memory, size_t size) {
    PyMemAllocatorEx *next = context;
    return fails() ? NULL : next->realloc(next->ctx, memory, size);
}

static void pass_free(void *context, void *memory) {
    PyMemAllocatorEx *next = context;
    next->free(next->ctx, memory);
}

static void *no_mapping(void) {
    failed_mappings++, errno = ENOMEM;
    return (void *)-1;
}

void *mmap64(void *at, size_t size, int protection, int flags, int fd, off_t offset) {
    return fails() ? no_mapping()
                   : (void *)syscall(SYS_mmap, at, size, protection, flags, fd, offset);
}

void *mremap(void *at, size_t size, size_t new_size, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    void *to = flags & 2 /* MREMAP_FIXED */ ? va_arg(rest, void *) : NULL;
    va_end(rest);
    return fails() ? no_mapping() : (void *)syscall(SYS_mremap, at, size, new_size, flags, to);
}

/* call(nth, failures, function) -> whether it raised, allocations, failed mappings */
static PyObject *call(PyObject *module, PyObject *args) {
    PyObject *function;
    long nth, failures;
    if (!PyArg_ParseTuple(args, "llO", &nth, &failures, &function)) return NULL;
    for (int domain = 0; domain < 3; domain++) {
        PyMem_GetAllocator(domain, &wrapped[domain]);
        PyMemAllocatorEx hook = {&wrapped[domain], try_malloc, try_calloc, try_realloc, pass_free};
        PyMem_SetAllocator(domain, &hook);
    }
    made = failed_mappings = 0, first = nth, last = nth + failures;
    PyObject *result = PyObject_CallNoArgs(function);
    last = 0;
    for (int domain = 0; domain < 3; domain++) PyMem_SetAllocator(domain, &wrapped[domain]);
    long allocations = made;
    PyObject *raised = result ? Py_False : Py_True;
    Py_XDECREF(result);
    PyErr_Clear();
    return Py_BuildValue("Oll", raised, allocations, failed_mappings);
}

PyMODINIT_FUNC PyInit_failing_allocator(void) {
    static PyMethodDef functions[] = {{"call", call, METH_VARARGS, NULL}, {0}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "failing_allocator", NULL, -1, functions};
    return PyModule_Create(&module);
}
