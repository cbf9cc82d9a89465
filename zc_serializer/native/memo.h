/* A table from objects, by identity, to numbers. It holds its keys, so no address is reused. */
#pragma once

#include "layout.h"

typedef struct {
    PyObject *key;
    size_t value;
} MemoEntry;

typedef struct {
    MemoEntry *entries;
    size_t size, used; /* size is 0 or a power of two */
} Memo;

static inline size_t address_hash(const void *p) {
    return ((uintptr_t)p * 0x9E3779B97F4A7C15u) >> 32;
}

/* The key's entry, or the empty one where it belongs. The table must not be of size 0. */
static inline MemoEntry *memo_slot(const Memo *memo, const void *key) {
    size_t mask = memo->size - 1, i = address_hash(key) & mask;
    while (memo->entries[i].key && memo->entries[i].key != key) i = (i + 1) & mask;
    return &memo->entries[i];
}

static inline MemoEntry *memo_find(const Memo *memo, const void *key) {
    if (!memo->used) return NULL;
    MemoEntry *entry = memo_slot(memo, key);
    return entry->key ? entry : NULL;
}

static inline int memo_set(Memo *memo, PyObject *key, size_t value) {
    if (unlikely(2 * memo->used >= memo->size)) {
        Memo grown = {NULL, memo->size ? 4 * memo->size : 16, memo->used};
        if (!(grown.entries = PyMem_Calloc(grown.size, sizeof(MemoEntry)))) {
            PyErr_NoMemory();
            return -1;
        }
        for (size_t i = 0; i < memo->size; i++)
            if (memo->entries[i].key) *memo_slot(&grown, memo->entries[i].key) = memo->entries[i];
        PyMem_Free(memo->entries);
        *memo = grown;
    }
    MemoEntry *entry = memo_slot(memo, key);
    if (!entry->key) {
        entry->key = Py_NewRef(key);
        memo->used++;
    }
    entry->value = value;
    return 0;
}

static inline void memo_free(Memo *memo) {
    Memo old = *memo;
    *memo = (Memo){0};
    for (size_t i = 0; i < old.size; i++) Py_XDECREF(old.entries[i].key);
    PyMem_Free(old.entries);
}
