"""Whatever is sent, by whatever route, arrives as pickle would bring it."""

import collections
import copyreg
import dataclasses
import datetime
import decimal
import pickle
import re
import struct
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.zc_serializer.values import (
    Pair,
    Plain,
    as_stock_gives,
    describe,
    immutables,
    keys,
    values,
)
from tests.zc_serializer.wire import NATIVE_ROUTES, ROUTES, Wire, cross, portable_hash
from zc_serializer.image import decoder


@pytest.mark.parametrize("route", ROUTES)
@given(st.lists(st.tuples(keys, values), max_size=4))
def test_any_records_arrive_as_pickle_brings_them(route, records):
    wire = Wire(route).send(records * 3)
    expected = [describe(as_stock_gives(record)) for record in records] * 3
    assert [describe(record) for record in wire.receive()] == expected
    assert wire.counts["pickled_records"] == (3 * len(records) if route == "portable" else 0)


@given(st.lists(st.tuples(immutables, st.none()), max_size=20), st.integers(1, 70))
def test_keys_are_placed_by_portable_hash(records, reducers):
    wire = Wire().send(records, reducers)
    for reducer in range(reducers):
        expected = [r for r in records if portable_hash(r[0]) % reducers == reducer]
        assert describe(wire.receive(reducer)) == describe(expected)


@pytest.mark.parametrize("route", ["image", "compact"])
@settings(max_examples=settings().max_examples * 2 // 5)
@given(immutables)
def test_a_received_value_can_be_sent_on(route, value):
    once = cross((value, value), route)
    assert describe(cross([once, once[0]], route)) == describe([(value, value), value])


@pytest.mark.parametrize("route", ["image", "shifted", "compact"])
def test_held_pairs_take_no_heap_blocks(route):
    wire = Wire(route).send((f"key{i}", i) for i in range(100_000))
    before = sys.getallocatedblocks()
    held = wire.receive()
    assert (sys.getallocatedblocks() - before) / len(held) < 0.02
    assert held == [(f"key{i}", i) for i in range(100_000)]
    assert wire.counts["patched_segments"] == (wire.counts["segments"] if route == "shifted" else 0)


@pytest.mark.parametrize("route", NATIVE_ROUTES)
def test_singletons_stay_single(route):
    singles = (None, True, False, (), "", b"", -5, 0, 256, chr(97), chr(255), b"ab"[:1])
    assert list(map(id, cross(singles, route))) == list(map(id, singles))


@pytest.mark.parametrize("route", ROUTES)
def test_a_nan_keeps_its_bits_and_is_never_one_key(route):
    [nan] = struct.unpack("d", struct.pack("Q", 0xFFF8_0000_DEAD_BEEF))
    received = Wire(route).send([(nan, 1), (nan, 2)]).receive()
    assert len(dict(received)) == 2
    assert struct.pack("d", received[0][0]) == struct.pack("d", nan)


@pytest.mark.parametrize("route", NATIVE_ROUTES)
def test_a_table_row_needs_no_pickle(route):
    row = datetime.date(2024, 2, 29), datetime.datetime(1, 1, 1, fold=1), decimal.Decimal("-0.10")
    wire = Wire(route).send([(0, row)])
    assert repr(wire.receive()) == repr([(0, row)])
    assert wire.counts["pickled_records"] == 0


@pytest.mark.parametrize("route", [*NATIVE_ROUTES, "decoder"])
def test_a_closure_shares_with_its_record_and_leaves_it_on_the_fast_path(route):
    log = []
    wire = Wire(route).send([(0, (log, lambda x: log.append(x)))])
    [(_, (received, append))] = wire.receive()
    append(1)
    assert (received, log, wire.counts["pickled_records"]) == ([1], [], 0)


def test_a_local_class_is_sent_once_a_map_task():
    @dataclasses.dataclass
    class Local:
        """A docstring to look for."""

        number: int

    wire = Wire().send(((i, Local(i)) for i in range(20_000)), 4)
    assert [v for _, v in wire.receive(1)] == [Local(i) for i in range(1, 20_000, 4)]
    wire.file.seek(0)
    assert wire.file.read().count(b"A docstring to look for") == 1


def test_a_plain_named_tuple_needs_no_reduce():
    local = collections.namedtuple("Local", "a b")
    wire = Wire().send([(0, Pair(1, 2)), (0, local(3, 4))])
    assert repr(wire.receive()) == "[(0, Pair(left=1, right=2)), (0, Local(a=3, b=4))]"
    assert wire.counts["reduced_values"] == 0


def test_copyreg_is_honoured(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, Plain, lambda plain: (str, (plain.content,)))
    assert cross(Plain(12)) == "12"


@pytest.mark.parametrize("route", NATIVE_ROUTES)
@pytest.mark.parametrize("make", [list, tuple, set, dict.fromkeys, collections.deque])
def test_a_record_larger_than_a_segment(route, make):
    value = make(f"item{i}" for i in range(60_000))
    records = [(0, "before"), (1, [value, value]), (2, "after")]
    assert Wire(route).send(records).receive() == records


@pytest.mark.parametrize("route", NATIVE_ROUTES)
def test_a_tuple_that_doubles_sixty_times_stays_small(route):
    value = ("leaf", [])
    for _ in range(60):
        value = (value, value)
    received = cross(value, route)
    assert received[0] is received[1]


@pytest.mark.parametrize("route", [*NATIVE_ROUTES, "decoder"])
def test_a_deep_record_is_pickled_and_keeps_its_place(route):
    text, deep = "shared text", []
    for _ in range(140):
        deep = [text, deep]
    records = [(0, text), (1, ("new " + text, deep)), (2, text), (3, deep)]
    wire = Wire(route).send(records)
    assert wire.receive() == records
    assert wire.counts["pickled_records"] == 2


@pytest.mark.parametrize(
    "wrap", [lambda x: [x], lambda x: (x,), Plain], ids=["list", "tuple", "obj"]
)
def test_a_value_nested_100_000_deep_raises_what_pickle_raises(wrap):
    value = None
    for _ in range(100_000):
        value = wrap(value)
    with pytest.raises(pickle.PicklingError, match="deep recursion"):
        cross(value)


@pytest.mark.parametrize("route", ["image", "portable"])
@pytest.mark.parametrize(
    ("record", "error", "message"),
    [
        (1, TypeError, "cannot unpack non-iterable int"),
        ((1, 2, 3), ValueError, "too many values"),
        ("a", ValueError, "not enough values"),
        (([], 1), TypeError, "unhashable type: 'list'"),
        (((1, {}), 1), TypeError, "unhashable type: 'dict'"),
        ((1, [threading.Lock()]), TypeError, "cannot pickle"),
    ],
)
def test_a_bad_record_raises_what_stock_raises(route, record, error, message):
    with pytest.raises(error, match=message):
        Wire(route).send([(0, 0), record])


def test_anything_of_two_items_is_a_pair():
    records = [[1, 2], "ab", Pair(3, 4), iter((5, 6)), {7: 0, 8: 0}]
    assert describe(Wire().send(records).receive()) == describe(
        [(1, 2), ("a", "b"), (3, 4), (5, 6), (7, 8)]
    )


@pytest.mark.parametrize("route", ["image", "portable"])
def test_a_partition_function_may_give_any_integer(route):
    results = [-1, True, 2**100, -(2**61), 7]
    wire = Wire(route).send(enumerate(results), 3, results.__getitem__)
    placed = {value: reducer for reducer in range(3) for _, value in wire.receive(reducer)}
    assert placed == {result: result % 3 for result in results}
    with pytest.raises(struct.error):
        Wire(route).send([(1, 1)], 3, float)


def test_a_pickle_hook_that_empties_its_list_does_no_harm():
    class Emptying:
        def __reduce__(self):
            items.clear()
            return int, ()

    items = [Emptying(), *map(str, range(1000, 1100))]
    if sys.version_info < (3, 14):
        assert cross(items) == [0]
    else:  # as pickle itself refuses a list that changes
        with pytest.raises(RuntimeError, match="list changed size"):
            cross(items)


def test_stop_iteration_from_a_class_does_not_end_the_segment():
    class Stopping:
        def __reduce__(self):
            return next, (iter(()),)

    with pytest.raises(RuntimeError, match="StopIteration"):
        Wire().send([(0, Stopping()), (1, 1)]).receive()


def test_both_readers_know_the_same_ops():
    header = Path(decoder.__file__).parents[1] / "native" / "format.h"
    assert re.findall(r"X\(([A-Z_\d]+)\)", header.read_text()) == decoder.OPS.split()
