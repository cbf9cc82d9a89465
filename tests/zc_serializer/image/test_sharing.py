"""Large buffers, and values that several records share."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.zc_serializer.values import Plain, as_stock_gives
from tests.zc_serializer.wire import NATIVE_ROUTES, ROUTES, Wire, cross
from zc_serializer.image import extension, segments
from zc_serializer.shuffle import writer

MB = 1 << 20


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("size", [0, 6, 600, 2000, 60_000])
@pytest.mark.parametrize(
    "shape",
    [
        lambda a: a,
        read_only,
        lambda a: a[::2],
        lambda a: a.reshape(2, len(a) // 2).T,
        lambda a: a.astype(object),
        lambda a: a.astype("M8[s]"),
        lambda a: a.astype([("x", ">i4"), ("y", "U3")]),
        np.ma.masked_array,
    ],
)
def test_an_array_arrives_as_from_stock(route, size, shape):
    array = shape(np.arange(size))
    received, expected = cross(array, route), as_stock_gives(array)
    assert (type(received), received.dtype) == (type(expected), expected.dtype)
    assert np.array_equal(received, expected)
    for flag in "WCFA":
        assert received.flags[flag] == expected.flags[flag]


@pytest.mark.parametrize(
    "value",
    [
        np.arange(20_000),
        pd.DataFrame({"a": np.arange(20_000), "b": "text"}),
        pa.table({"a": np.arange(20_000)}),
    ],
    ids=type,
)
def test_large_buffers_are_mapped(value):
    wire = Wire().send([(0, value)])
    [(_, received)] = wire.receive()
    assert received.equals(value) if hasattr(value, "equals") else (received == value).all()
    assert wire.counts["mapped_bytes"] >= 160_000


@pytest.mark.parametrize("route", NATIVE_ROUTES)
@pytest.mark.parametrize("shape", [lambda a: a, lambda a: a[::2], np.ma.masked_array])
def test_a_write_to_an_array_is_seen_by_no_one_else(route, shape):
    wire = Wire(route).send((0, shape(np.zeros(20_000))) for _ in range(5))
    arrays = [array for _, array in wire.receive()]
    for array in arrays:
        array += 1
    assert [array.max() for array in arrays] == [1] * 5
    assert [array.max() for _, array in wire.receive()] == [0] * 5


@pytest.mark.parametrize(
    "make",
    [
        lambda: "x" * MB,
        lambda: b"x" * MB,
        lambda: np.arange(MB // 8),
        lambda: Plain(["x" * MB]),
        lambda: [float(i) for i in range(MB // 9)],
    ],
    ids=["str", "bytes", "array", "instance", "list"],
)
def test_a_large_value_is_stored_once_for_all_reducers_and_rounds(make):
    value = make()
    records = ((i, value if i % 1000 < 1 else i) for i in range(40_000))
    wire = Wire().send(records, 7)
    plain = Wire().send(((i, i) for i in range(40_000)), 7)
    assert wire.size - plain.size < 1.1 * MB
    received = [v for r in range(7) for k, v in wire.receive(r) if k % 1000 == 0]
    assert [repr(getattr(v, "content", v)) for v in received[::13]] == [
        repr(getattr(value, "content", value))
    ] * 4


@pytest.mark.parametrize("route", NATIVE_ROUTES)
def test_a_repeated_record_shares_its_text(route):
    records = itertools.repeat(tuple(["key", "x" * 5000 + route]), 2000)  # noqa: C409
    wire = Wire(route).send(records)
    assert wire.counts["exchange_bytes"] + wire.counts["inline_bytes"] < 300_000
    assert wire.receive() == [("key", "x" * 5000 + route)] * 2000


@pytest.mark.parametrize("route", [*NATIVE_ROUTES, "decoder"])
@pytest.mark.parametrize("make", [list, np.array, bytearray])
@pytest.mark.parametrize("size", [3, 300, 20_000])
def test_a_value_that_changes_between_records_arrives_as_it_was(route, make, size):
    def records():
        value = make([0] * size)
        for i in range(30):
            value[-1] = i // 3
            yield i, value

    received = Wire(route).send(records()).receive()
    assert [value[-1] for _, value in received] == [i // 3 for i in range(30)]
    assert len({id(value) for _, value in received}) == 30


@pytest.mark.parametrize("route", ["image", "compact", "decoder"])
def test_a_widely_shared_value_costs_a_bounded_amount_and_keeps_its_inner_sharing(route):
    table = {i: [str(i) * 20] for i in range(2000)}
    wire = Wire(route).send((i, (table, table[i % 2000])) for i in range(4000))
    received = wire.receive()
    assert [key for key, _ in received] == list(range(4000))
    assert all(whole[key % 2000] is part for key, (whole, part) in received)
    copies = {id(whole): whole for _, (whole, _) in received}
    assert len(copies) < 60
    assert all(whole == table for whole in copies.values())
    assert 3500 < wire.counts["pickled_records"] < 4000


def test_a_repeated_value_that_points_out_of_itself_is_never_one_copy():
    inner = []
    table = [inner, *map(float, range(20_000))]
    received = Wire().send((i, (inner, table)) for i in range(60)).receive()
    assert all(whole[0] is part for _, (part, whole) in received)


def test_a_widely_shared_array_is_stored_once_even_when_its_records_are_pickled():
    array = np.arange(MB)
    wire = Wire().send(((i, array) for i in range(300)), 3)
    assert wire.counts["pickled_records"] > 0
    assert wire.size < 1.1 * array.nbytes
    with wire.reading(2) as records:
        assert all(v[-1] == MB - 1 and v.flags.writeable for _, v in records)


@pytest.mark.parametrize("route", ["image", "compact"])
def test_staging_is_bounded_whatever_the_reducers(route, monkeypatch):
    monkeypatch.setattr(segments, "max_staged", lambda: MB)
    made, real = [], extension.native.Partitioner
    monkeypatch.setattr(
        extension.native, "Partitioner", lambda *a: made.append(real(*a)) or made[0]
    )
    peaks = []
    records = (peaks.append(made[0].staged) or (i, "x" * 50 + str(i)) for i in range(60_000))
    wire = Wire(route).send(records, 5000)
    assert MB // 2 < max(peaks) <= MB
    assert [key for key, _ in wire.receive(17)] == list(range(17, 60_000, 5000))


@pytest.mark.parametrize("room", [0, 100_000, 600_000])
def test_disk_full_during_the_write_loses_nothing(room):
    records = [(i, ("x" * 20_000 + str(i) if i % 500 == 0 else str(i))) for i in range(20_000)]
    wire = Wire(room=room).send(records, 2)
    assert [wire.receive(0), wire.receive(1)] == [records[::2], records[1::2]]
    assert wire.counts["fallback:other:The disk is full."] == wire.counts["inline_records"] > 0


def shared_by_all(value):
    return lambda: ((i, value) for i in range(3000))


def children():
    parent = []
    parent += [Plain(parent) for _ in range(3000)]
    return enumerate(parent)


def counting_context():
    context = {"table": [str(i) for i in range(20_000)], "count": 0}
    for context["count"] in range(3000):
        yield context["count"], context


@pytest.mark.parametrize("route", ["image", "compact"])
@pytest.mark.parametrize(
    "records",
    [
        shared_by_all(tuple(f"word{i}" for i in range(5000))),
        shared_by_all(frozenset(f"word{i}" for i in range(5000))),
        shared_by_all("x" * 300_000),
        children,
        counting_context,
    ],
    ids=["tuple", "frozenset", "str", "children", "counter"],
)
def test_the_cost_of_sharing_is_not_size_times_records(route, records):
    wire = Wire(route).send(records(), 3)
    assert wire.counts["exchange_bytes"] + wire.counts["inline_bytes"] < 25 * MB  # of 100 or more
    assert [key for key, _ in wire.receive(1)] == list(range(1, 3000, 3))


def test_a_large_immutable_value_is_stored_once():
    words = tuple(f"word{i}" for i in range(20_000))
    wire = Wire().send(((i, words) for i in range(20_000)), 4)
    assert wire.size < 4 * MB  # the records, one image of it, and one program
    assert wire.counts["pickled_records"] == 0
    assert wire.receive(3)[-1] == (19_999, words)


def test_the_writer_lets_go_of_large_values_inside_shared_tuples(monkeypatch):
    monkeypatch.setattr(segments, "max_staged", lambda: 2 * MB)

    def records():
        for i in range(100):
            row = ("name", bytes([i]) * (MB // 2))
            yield i, row

    tracemalloc.start()
    try:
        Wire().send(records())
        assert tracemalloc.get_traced_memory()[1] < 8 * MB
    finally:
        tracemalloc.stop()


def test_a_segment_whose_blobs_were_announced_earlier_still_names_its_chunks(monkeypatch):
    monkeypatch.setattr(writer, "_MAX_ITEMS", 0)
    records = [(0, "x" * 9000), *((1, i) for i in range(20_000))]
    assert Wire("compact-blobs").send(records, 2).receive(0) == records[:1]
