/* Which reducer a key goes to: always the one that stock PySpark would pick. */
#include "writer.h"

#include "portable_hash.h"

Py_ssize_t reducer_of(Writer *w, PyObject *key) {
    Py_hash_t hash;
    if (w->portable && (PyUnicode_CheckExact(key) || PyLong_CheckExact(key)))
        return (hash = Py_TYPE(key)->tp_hash(key)) == -1 ? -1 : modulo(hash, w->reducers);
    int status = w->portable ? portable_hash(key, &hash, 0) : 0;
    if (status) return status < 0 ? -1 : modulo(hash, w->reducers);

    int64_t value;
    PyObject *result = PyObject_CallOneArg(w->function, key);
    if (result && !(PyLong_CheckExact(result) && int_value(result, &value))) {
        Py_SETREF(result, PyObject_CallMethodOneArg(w->host, name_place, result));
        value = result ? PyLong_AsLongLong(result) : -1;
    }
    if (!result) return -1;
    Py_DECREF(result);
    return PyErr_Occurred() ? -1 : modulo(value, w->reducers);
}
