"""A received object is valid while anything refers to it, and its segment no longer than that."""

import ast
import ctypes
import gc
import os
import subprocess
import sys
import threading
import tracemalloc

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tests.zc_serializer.pinning import pinned
from tests.zc_serializer.values import as_stock_gives, describe, immutables, values
from tests.zc_serializer.wire import NATIVE_ROUTES, Wire, cross
from zc_serializer.image import segments

forms = pytest.mark.parametrize("route", ["image", "compact"])


def churn():
    """Overwrites any segment that was recycled too early."""
    segments.sweep()
    for route in ("image", "compact"):
        wire = Wire(route).send((-i, "#" * 30 + str(i)) for i in range(6000))
        with wire.reading() as records:
            assert sum(1 for _ in records) == 6000


@pytest.fixture
def newly_pinned():
    gc.collect()
    before = pinned().segments
    return lambda: pinned().segments - before


@forms
def test_one_kept_leaf_pins_its_segment_until_it_is_dropped(route, newly_pinned):
    kept = Wire(route).send((i, (f"text{i}", i / 2)) for i in range(20_000)).receive()[7000][1][0]
    churn()
    assert (kept, newly_pinned()) == ("text7000", 1)
    del kept
    assert newly_pinned() == 0


@forms
def test_an_abandoned_reader_frees_its_segment(route, newly_pinned):
    with Wire(route).send((i, str(i)) for i in range(20_000)).reading() as records:
        first = next(records)
    del records
    churn()
    assert (first, newly_pinned()) == ((0, "0"), 1)


@forms
def test_an_interned_string_outlives_its_last_counted_reference(route):
    sys.intern(cross(f"interned_{route}_" + "name", route))
    churn()
    assert sys.intern("_".join(["interned", route, "name"])) == f"interned_{route}_name"


@forms
def test_an_attribute_name_stays_valid(route):
    holder = type("Holder", (), {})()
    setattr(holder, cross("_".join(["attribute", route]), route), 1)
    churn()
    assert vars(holder) == {f"attribute_{route}": 1}


@forms
@pytest.mark.skipif(sys.version_info < (3, 11), reason="that cache cannot be cleared safely")
def test_a_name_in_the_type_cache_does_not_pin(route, newly_pinned):
    assert not hasattr(object(), cross("looked_" + route, route))
    assert newly_pinned() == 0


@forms
def test_instances_do_not_pin_by_their_attribute_names(route, newly_pinned):
    holder = type("Holder", (), {})()
    vars(holder)["fresh_" + route] = 1
    assert vars(cross(holder, route)) == vars(holder)
    assert newly_pinned() == 0


@forms
def test_python_exits_cleanly_with_interned_and_open_segments(route):
    code = f"""
import sys
from tests.zc_serializer.wire import Wire, cross
kept = sys.intern(cross("left" + "over_{route}", "{route}"))
setattr(type("Holder", (), {{}}), cross("class" + "_attribute", "{route}"), 1)
reading = Wire("{route}").send((f"name{{i}}", i) for i in range(9)).reading()
records = reading.__enter__()
setattr(type("Holder", (), {{}}), next(records)[0], 1)
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


@pytest.mark.parametrize("route", ["image", "shifted", "compact"])
def test_c_code_may_attach_encodings_and_they_are_freed(route):
    as_utf8 = ctypes.pythonapi.PyUnicode_AsUTF8
    as_utf8.argtypes, as_utf8.restype = [ctypes.py_object], ctypes.c_char_p
    texts = [f"{letter * 300}{i}" for i in range(300) for letter in "aé€🐍"]
    wire = Wire(route).send(enumerate(texts))

    def use():
        for i, text in wire.receive():
            assert as_utf8(text) == texts[i].encode()
            assert ctypes.create_unicode_buffer(text).value == texts[i]
            if sys.version_info < (3, 12):
                ctypes.pythonapi.PyUnicode_AsUnicode(ctypes.py_object(text))
        del i, text
        segments.sweep()

    use()
    tracemalloc.start()
    try:
        use()
        assert tracemalloc.get_traced_memory()[0] < 50_000
    finally:
        tracemalloc.stop()


@forms
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_objects_survive_a_fork(route):
    kept = cross(("parent", 1.5), route)
    if (child := os.fork()) == 0:
        try:
            churn()
            os._exit(kept != ("parent", 1.5))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_threads_read_and_keep_at_once():
    records = [(i, [f"text{i}"]) for i in range(20_000)]
    wires = [Wire(route).send(records) for route in ("image", "compact") * 2]
    kept = []
    threads = [threading.Thread(target=lambda w=w: kept.append(w.receive()[::99])) for w in wires]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    churn()
    assert kept == [records[::99]] * 4


@forms
def test_a_filter_that_keeps_little_pins_a_bounded_amount(route, monkeypatch):
    monkeypatch.setattr(segments, "max_staged", lambda: 2 << 20)
    before = pinned().bytes
    wire = Wire(route).send((f"key{i}", i) for i in range(200_000))
    with wire.reading() as records:
        kept = [record for record in records if record[1] % 100 == 0]
    assert kept == [(f"key{i}", i) for i in range(0, 200_000, 100)]
    assert pinned().bytes - before < 7 << 20  # of 32 MB
    assert wire.counts["copied_segments"] > 0


@forms
@pytest.mark.skipif(os.environ.get("PYTHONMALLOC") == "malloc", reason="then it is bounded")
def test_keeping_everything_is_not_bounded(route, monkeypatch):
    waste = pinned().bytes - pinned().bytes_in_use
    monkeypatch.setattr(segments, "max_staged", lambda: waste + (1 << 20))
    wire = Wire(route).send((f"key{i}", i) for i in range(200_000))
    assert len(wire.receive()) == 200_000
    assert wire.counts["copied_segments"] == 0


class Lifetimes(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.wires, self.readers, self.kept = [], [], []

    @rule(route=st.sampled_from(NATIVE_ROUTES), sent=st.lists(immutables | values, max_size=4))
    def send(self, route, sent):
        expected = [describe(as_stock_gives(value)) for value in sent]
        self.wires.append((Wire(route).send(enumerate(sent)), expected))

    @rule(which=st.integers(0))
    def load(self, which):
        if self.wires:
            wire, expected = self.wires[which % len(self.wires)]
            with wire.reading() as records:
                self.readers.append((records, expected))

    @rule(which=st.integers(0), inner=st.booleans())
    def keep(self, which, inner):
        if self.readers:
            records, expected = self.readers[which % len(self.readers)]
            for index, value in records:
                assert describe(value) == expected[index]
                value = value[0] if inner and type(value) is tuple and value else value
                self.kept.append((value, describe(as_stock_gives(value))))
                break

    @rule(which=st.integers(0), reader=st.booleans())
    def drop(self, which, reader):
        if held := self.readers if reader else self.kept:
            del held[which % len(held)]

    @rule()
    def collect(self):
        gc.collect(1)

    @rule()
    def recycle(self):
        segments.sweep()
        for _ in range(2):
            cross(tuple(map(str, range(1000, 1200))), "compact")

    @invariant()
    def kept_values_are_whole(self):
        for value, expected in self.kept:
            assert describe(as_stock_gives(value)) == expected


TestLifetimes = Lifetimes.TestCase
TestLifetimes.settings = settings(max_examples=settings().max_examples * 2 // 5)


@forms
def test_a_function_with_string_constants_pins_nothing(route, newly_pinned):
    name = "".join(["na", "me"])
    [(key, function)] = Wire(route).send([(name, lambda row: row["name"])]).receive()
    churn()
    assert function({key: 1}) == 1
    del key, function
    assert newly_pinned() == 0


@forms
def test_a_tuple_that_the_compiler_rewrites_keeps_its_old_items_valid(route):
    constants = cross(("".join(["na", "me"]), chr(97), (1000, "".join(["pri", "nt"]))), route)
    kept = constants[0], constants[2][1]
    tree = ast.fix_missing_locations(ast.Expression(ast.Constant(constants)))
    assert eval(compile(tree, "", "eval")) == ("name", "a", (1000, "print"))
    del constants, tree
    churn()
    assert kept == ("name", "print")


@forms
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("references", [1 << 28, 1 << 29, 1 << 30])
def test_no_number_of_references_passes_for_none(route, shared, references, newly_pinned):
    text = "".join(["fill", "er"])
    kept = cross((text, text if shared else None), route)[0]
    # What `[kept] * references` does, without its gigabytes.
    count = ctypes.c_uint32.from_address(id(kept))
    before = count.value
    count.value += references - 1
    try:
        assert newly_pinned() == 1
    finally:
        count.value = before
    del kept
    assert newly_pinned() == 0


@forms
@pytest.mark.parametrize(
    "late", ["atexit.register(use)", "last = type('Last', (), {'__del__': use})()"]
)
def test_python_exits_cleanly_when_a_string_becomes_immortal_late(route, late):
    code = f"""
import atexit, os, sys
def use(*_, compile=compile, write=os.write):
    compile("not late_name", "", "eval")
    write(1, b"used")
{late}
from tests.zc_serializer.wire import cross
kept = sys.intern(cross("_".join(["late", "name"]), "{route}"))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, b"used"), done.stderr
