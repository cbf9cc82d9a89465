#include "itask.h"

#include "raise_from_cause.h"

void itask_disarm_stop_iteration(void) {
    if (PyErr_ExceptionMatches(PyExc_StopIteration))
        raise_from_cause(PyExc_RuntimeError,
                         "a key function, a comparison or a merge raised StopIteration");
}

PyObject *itask_failed_before(void) {
    return PyErr_Format(PyExc_RuntimeError, "records were lost to an earlier error");
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "spark_itask._native",
    .m_doc = "The per-record loops of the ITask runtime.",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (stream_init() || sampler_init(module) || weight_init(module) ||
         slice_iterator_init(module) || output_iterator_init(module) || order_init(module) ||
         hashing_init(module) || codec_init(module) || bucket_buffers_init(module) ||
         packed_fold_init(module) || packed_merge_init(module) || operators_init(module)))
        Py_CLEAR(module);
    return module;
}
