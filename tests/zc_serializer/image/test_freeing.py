"""Memory that the user frees is free, with no collection and no further read."""

import gc
import os
import subprocess
import sys
import tracemalloc

import pytest

from tests.zc_serializer.pinning import pinned
from tests.zc_serializer.wire import Wire
from zc_serializer.image import extension, segments

pytestmark = pytest.mark.parametrize("route", ["image", "compact"])
needs_the_usual_allocator = pytest.mark.skipif(
    os.environ.get("PYTHONMALLOC") == "malloc", reason="frees bypass the hook, and RSS is ASan's"
)

PRELUDE = """
import collections, gc, resource, sys
from tests.zc_serializer.wire import Wire, extension
gc.disable()
MB = 1 << 20
def size():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[0]) * resource.getpagesize()
wire = Wire(sys.argv[1]).send((i, "x" * 400 + str(i)) for i in range(190_000))  # 100 MB as objects
"""


def run(code, route, **environment):
    command = [sys.executable, "-c", PRELUDE + code, route]
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@needs_the_usual_allocator
def test_dropping_the_container_frees_its_records(route):
    code = """
for hold in list, dict, set, tuple, collections.deque:
    before = size()
    with wire.reading() as records:
        data = hold(records)
    assert size() - before > 90 * MB and not wire.counts["copied_segments"]
    del data
    assert size() - before < 16 * MB, hold
"""
    run(code, route)


@needs_the_usual_allocator
@pytest.mark.parametrize("tune", ["0", "1"])
def test_under_a_limit_the_next_large_allocation_succeeds(route, tune):
    code = """
import mmap
resource.setrlimit(resource.RLIMIT_AS, (size() + 140 * MB, resource.RLIM_INFINITY))
with wire.reading() as records:
    data = list(records)
del data
mmap.mmap(-1, 120 * MB).close()  # as NumPy allocates: unseen by Python's allocators
bytearray(120 * MB)
"""
    run(code, route, SPARK_ITASK_TUNE_GC=tune)


def test_with_tuning_off_nothing_is_hooked_and_pinning_is_bounded(route):
    code = """
import ctypes
def raw_allocator():
    fields = (ctypes.c_void_p * 5)()
    ctypes.pythonapi.PyMem_GetAllocator(0, fields)
    return list(fields)
before = raw_allocator()
data = wire.receive()
assert len(data) == 190_000 and extension.native.pinned()[1] < 68 * MB
assert raw_allocator() == before
assert not any("zc_serializer" in callback.__module__ for callback in gc.callbacks)
"""
    run(code, route, SPARK_ITASK_TUNE_GC="0")


def test_copying_stops_once_the_kept_records_are_gone(route, monkeypatch):
    gc.collect()
    before = pinned()
    waste = before.bytes - before.bytes_in_use
    monkeypatch.setattr(segments, "max_staged", lambda: waste // 2 + (512 << 10))
    wire = Wire(route).send((f"key{i}", i) for i in range(60_000))
    with wire.reading() as records:
        kept = [record for record in records if record[1] % 1000 == 0]
    assert len(kept) == 60 and wire.counts.pop("copied_segments") > wire.counts["segments"] / 2
    del kept
    with wire.reading() as records:
        assert sum(1 for _ in records) == 60_000
    assert wire.counts["copied_segments"] <= before.segments


def test_records_are_dropped_while_tracemalloc_is_above_the_hook(route):
    data = Wire(route).send((i, f"é{i}") for i in range(60_000)).receive()
    kept = data[30_000]
    tracemalloc.start()
    try:
        assert not extension.native.hook_frees()
        del data
    finally:
        tracemalloc.stop()
    assert kept == (30_000, "é30000")


def test_a_sweep_leaves_no_stale_slot_in_running_code(route):
    """Where a sweep starts the types' version tags again, a changed class passes for unchanged."""
    kept = Wire(route).send([(0, "pinned")]).receive()
    cls = type("Slotted", (), {"__slots__": ("a", "b")})
    instance = cls()
    instance.a, instance.b = "a", "b"

    def read(instance):
        return instance.chosen

    for slot in "abab":
        cls.chosen = vars(cls)[slot]
        extension.native.sweep()
        assert {read(instance) for _ in range(2000)} == {slot}
    assert kept == [(0, "pinned")]
