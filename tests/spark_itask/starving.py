"""Makes chosen allocations fail, through the hooks that CPython's own tests use."""

import gc
from itertools import count

import pytest


def starved(nth, function, *args, failures=1):
    """What the call returns or raises when allocations fail from the nth on."""
    hooks = pytest.importorskip("_testcapi")
    gc.collect(0)
    window = nth, nth + failures
    try:
        hooks.set_nomemory(*window)
        try:
            return function(*args)
        finally:
            hooks.remove_mem_hooks()
    except Exception as error:
        return error


def assert_right_or_out_of_memory(work):
    """Fails each allocation of `work` in turn, until it has long stopped noticing."""
    wanted, last_failure = work(), None
    for nth in count():
        outcome = starved(nth, work)
        if isinstance(outcome, MemoryError):
            last_failure = nth
        else:
            assert outcome == wanted, nth
        if nth > (last_failure or 0) + 30:
            break
    assert last_failure is not None
