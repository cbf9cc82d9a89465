/* A thread that reads this process's memory every millisecond, so that a peak is seen even while
 * the function holds the GIL. It never calls malloc: an arena would cost 64 MB of address space. */
#include "itask.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

enum { RESERVE = 4 << 20, WALL = 2 << 20, STUCK_TICKS = 500, STACK = 256 << 10 };
enum { QUIET_TICKS = 8 };

typedef struct {
    long long address_space, resident;
} Usage;

atomic_uint itask_ticks;
static atomic_llong peak_address_space, peak_resident, address_limit;
static _Atomic(void *) reserve;
static atomic_int watchers;
static int statm = -1, started;
static long page;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wanted = PTHREAD_COND_INITIALIZER;

static void raise_to(atomic_llong *peak, long long value) {
    long long seen = atomic_load(peak);
    while (seen < value && !atomic_compare_exchange_weak(peak, &seen, value)) {
    }
}

static Usage sample(void) {
    char text[128], *at = text;
    ssize_t length = pread(statm, text, sizeof text - 1, 0);
    text[length > 0 ? length : 0] = 0;
    long long size = strtoll(at, &at, 10);
    long long resident = strtoll(at, &at, 10);
    long long file_backed = strtoll(at, &at, 10);
    Usage now = {size * page, (resident - file_backed) * page};
    raise_to(&peak_address_space, now.address_space);
    raise_to(&peak_resident, now.resident);
    return now;
}

static void drop_reserve(void) {
    void *held = atomic_exchange(&reserve, NULL);
    if (held) munmap(held, RESERVE);
}

static void *run(void *unused) {
    Usage before = {0};
    for (int stuck = 0, quiet = 0;;) {
        pthread_mutex_lock(&lock);
        while (!watchers) pthread_cond_wait(&wanted, &lock);
        pthread_mutex_unlock(&lock);
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
        Usage now = sample();
        if (now.address_space > before.address_space || now.resident > before.resident ||
            ++quiet == QUIET_TICKS) {
            itask_ticks++;
            quiet = 0;
        }
        before = now;
        /* CPython retries for ever when it cannot allocate while it unwinds a MemoryError. */
        stuck = address_limit && now.address_space > address_limit - WALL ? stuck + 1 : 0;
        if (stuck > STUCK_TICKS) drop_reserve();
    }
    return NULL;
}

static void after_fork(void) {
    if (statm >= 0) close(statm);
    statm = -1;
    started = 0;
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    wanted = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}

static int open_statm(void) {
    if (statm < 0 && (statm = open("/proc/self/statm", O_RDONLY | O_CLOEXEC)) < 0) {
        PyErr_SetFromErrnoWithFilename(PyExc_OSError, "/proc/self/statm");
        return -1;
    }
    return 0;
}

/* Without the thread, slice iterators still check by weight. */
static void start(void) {
    pthread_attr_t attributes;
    pthread_t thread;
    sigset_t all, before;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    started = !pthread_create(&thread, &attributes, run, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

static PyObject *watch(PyObject *module, PyObject *argument) {
    long long limit = PyLong_AsLongLong(argument);
    if ((limit == -1 && PyErr_Occurred()) || open_statm()) return NULL;
    address_limit = limit;
    if (limit && !reserve) {
        void *held = mmap(NULL, RESERVE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        reserve = held == MAP_FAILED ? NULL : held;
    }
    if (!started) start();
    pthread_mutex_lock(&lock);
    watchers++;
    pthread_cond_signal(&wanted);
    pthread_mutex_unlock(&lock);
    Py_RETURN_NONE;
}

static PyObject *unwatch(PyObject *module, PyObject *unused) {
    if (!--watchers) drop_reserve();
    Py_RETURN_NONE;
}

static PyObject *release_reserve(PyObject *module, PyObject *unused) {
    drop_reserve();
    Py_RETURN_NONE;
}

static PyObject *trim(PyObject *module, PyObject *unused) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
    Py_RETURN_NONE;
}

static PyObject *usage(PyObject *module, PyObject *unused) {
    if (open_statm()) return NULL;
    Usage now = sample();
    long long address_space = atomic_exchange(&peak_address_space, 0);
    long long resident = atomic_exchange(&peak_resident, 0);
    return Py_BuildValue("LLLL", now.address_space, now.resident, address_space, resident);
}

static PyMethodDef functions[] = {
    {"watch", watch, METH_O, NULL},
    {"unwatch", unwatch, METH_NOARGS, NULL},
    {"release_reserve", release_reserve, METH_NOARGS, NULL},
    {"trim", trim, METH_NOARGS, NULL},
    {"usage", usage, METH_NOARGS, NULL},
    {0},
};

int sampler_init(PyObject *module) {
    page = sysconf(_SC_PAGESIZE);
    pthread_atfork(NULL, NULL, after_fork);
    return PyModule_AddFunctions(module, functions);
}
