"""Makes chosen allocations fail, through the hooks in starving.c."""

import ctypes
import gc
import subprocess
import sysconfig
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from types import CodeType, FunctionType

FROM_THEN_ON = 10_000
"""Failures in a row. They have an end because CPython retries for ever in some of its unwinding."""


def _keep_code(code):
    """CPython 3.12 and 3.13 release a function's code once too often if they cannot allocate it."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            references = ctypes.c_ssize_t.from_address(id(inner))
            references.value = max(references.value, 1 << 24)
            _keep_code(inner)


@cache
def _hooks():
    for function in gc.get_objects():
        if type(function) is FunctionType:
            _keep_code(function.__code__)
    source, headers = Path(__file__).with_suffix(".c"), sysconfig.get_path("include")
    with TemporaryDirectory() as directory:
        built = Path(directory, "_starving.so")
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-I", headers]
        subprocess.run(["cc", *flags, source, "-o", built], check=True)
        return module_from_spec(spec_from_file_location("_starving", built))


def starved(nth, function, *args, failures=1):
    """What the call returns or raises when allocations fail from the nth on."""
    hooks = _hooks()
    gc.collect(0)
    [MemoryError() for _ in range(16)]  # CPython keeps that many in reserve, and aborts without
    try:
        return hooks.call(nth, nth + failures, function, args)
    except Exception as error:
        return error


def allocations():
    """How many allocations the last starved call asked for. Up to `nth`, none has failed."""
    return _hooks().allocations()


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
