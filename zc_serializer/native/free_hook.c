/* Notices that received records have been dropped.
 *
 * An image object has no deallocator to say so. But the list, dict or set that held many of them
 * frees its table straight after, and a table of over 512 bytes goes to the raw allocator. Only
 * that allocator's `free` is wrapped; it takes no part in allocating. */
#include "native.h"

static void (*wrapped_free)(void *, void *);
static bool was_called;

static void free_and_look(void *context, void *memory);

/* A hook above this one, as tracemalloc's is, may call it with a lock held. */
static bool is_outermost(void) {
    PyMemAllocatorEx raw;
    PyMem_GetAllocator(PYMEM_DOMAIN_RAW, &raw);
    return raw.free == free_and_look;
}

static void free_and_look(void *context, void *memory) {
    wrapped_free(context, memory);
    if (unlikely(!was_called) && holds_main_gil()) was_called = true;
    if (likely(!much_is_pinned()) || !holds_main_gil()) return;
    int error = errno;
    if (sample_is_released() && is_outermost()) recycle_released();
    errno = error;
}

/* The hook goes in once and never comes out, since another may have wrapped it. */
PyObject *hook_frees(PyObject *module, PyObject *unused) {
    if (!wrapped_free) {
        PyMemAllocatorEx raw;
        PyMem_GetAllocator(PYMEM_DOMAIN_RAW, &raw);
        wrapped_free = raw.free, raw.free = free_and_look;
        PyMem_SetAllocator(PYMEM_DOMAIN_RAW, &raw);
    }
    /* Under PYTHONMALLOC=malloc, tables go straight to the C library. */
    void *table = PyMem_Malloc(1024);
    if (!table) return PyErr_NoMemory();
    was_called = false;
    PyMem_Free(table);
    return PyBool_FromLong(was_called && is_outermost());
}
