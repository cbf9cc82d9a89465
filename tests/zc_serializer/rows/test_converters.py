"""Each of the converter's methods against PySpark's own function, which is its specification."""

import calendar
import datetime as dt
import functools
import gc
import itertools
import os
import pickle
import random
import sys
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("pyspark")

from pyspark.sql import Row
from pyspark.sql import types as T

from _spark_plugin.host import features
from _spark_plugin.host.rows import row_types
from tests.zc_serializer.rows.drawing import (
    TZINFOS,
    ZONES,
    Moment,
    Pair,
    Point,
    draw_schema,
    draw_type,
    draw_value,
    exact,
    leaves,
    outcome,
    zone,
)
from zc_serializer.rows import converters, inference

seeds, zones = st.integers(0, 1 << 32).map(random.Random), st.sampled_from(ZONES)
UTC = {"timezone": "UTC"} if features.version() >= "4.2" else {}
with_arrow = pytest.mark.skipif(features.version() < "4.1", reason="stock goes through pandas")


@pytest.fixture(autouse=True)
def _available():
    assert converters.is_available()


def compiled(conversion, data_type, counts=None, stock=None):
    counts = Counter() if counts is None else counts
    return converters.compile_type(conversion, data_type, counts, stock=stock).converter()


def drawn(rng, wrong):
    rare = [T.NullType(), T.YearMonthIntervalType()] * (rng.random() < 0.1)
    schema = draw_schema(rng, leaves() + rare, 4)
    usable = "YearMonth" not in repr(schema)
    return schema, [draw_value(rng, schema, wrong=wrong) if usable else (1,) * 4 for _ in range(40)]


def outcomes(function, values):
    # The last result of mktime settles an hour that comes twice, so both sides start alike.
    compiled(converters.TO_INTERNAL, T.TimestampType()).to_internal(Moment(2000, 1, 1))
    return [outcome(function, value) for value in values]


@given(seeds, zones)
def test_to_internal_and_back(rng, name):
    schema, rows = drawn(rng, 0.03)
    with zone(name):
        ours = compiled(converters.TO_INTERNAL, schema).to_internal
        assert outcomes(ours, rows) == outcomes(schema.toInternal, rows)
        row = compiled(converters.FROM_INTERNAL, schema).row
        for value in filter(None, rows):
            try:
                internal = schema.toInternal(value)
            except Exception:
                internal = value if type(value) is tuple else ()
            assert outcome(row, *internal) == outcome(schema.fromInternal, internal)


@given(seeds)
def test_verify_and_to_tuple(rng):
    schema, rows = drawn(rng, 0.02)
    verify, to_tuple = row_types.verifier(schema, True), row_types.to_tuple(schema)
    ours = compiled(converters.VERIFY, schema, stock=verify).verify
    assert outcomes(ours, rows) == outcomes(verify, rows)
    assert outcomes(compiled(converters.TO_TUPLE, schema).to_tuple, rows) == outcomes(
        to_tuple, rows
    )


@given(st.lists(st.integers(-(1 << 64), 1 << 64) | st.integers(-(1 << 58), 1 << 58)), zones)
def test_any_number_as_a_time(numbers, name):
    kinds = T.DateType(), T.TimestampType(), T.TimestampNTZType(), T.DayTimeIntervalType()
    limits = [-719163, -719162, 2932896, 2932897]
    numbers += limits + [n * 86_400_000_000 + d for n in limits for d in (-1, 0)] + [-(1 << 63)]
    with zone(name):
        for schema in (T.StructType().add("t", kind) for kind in kinds):
            row = compiled(converters.FROM_INTERNAL, schema).row
            for number in [*numbers, *(n >> 36 for n in numbers)]:
                assert outcome(row, number) == outcome(schema.fromInternal, (number,))


@pytest.mark.parametrize("name", ZONES)
def test_a_year_hour_by_hour_leaves_few_values_to_stock(name):
    schema, counts = T.StructType().add("at", T.TimestampType()), Counter()
    start = calendar.timegm((2011, 1, 1, 0, 0, 0)) * 10**6
    numbers = [(start + hour * 3_600_000_001,) for hour in range(24 * 366)]
    with zone(name):
        row = compiled(converters.FROM_INTERNAL, schema, counts).row
        rows = [row(*number) for number in numbers]
        assert exact(rows) == exact([*map(schema.fromInternal, numbers)])
        random.Random(0).shuffle(rows)
        back = compiled(converters.TO_INTERNAL, schema, counts).to_internal
        assert [*map(back, rows)] == [*map(schema.toInternal, rows)]
    assert counts.total() < len(rows) / 15 and bool(counts) == (name != "UTC")


def test_a_function_may_change_the_time_zone_between_values():
    kind, moment = T.TimestampType(), dt.datetime(2020, 6, 1)
    ours, found = compiled(converters.TO_INTERNAL, kind).to_internal, set()
    with zone("UTC"):
        for name in ZONES:
            os.environ["TZ"] = name  # which mktime sees without a tzset
            found.add(micros := ours(moment))
            assert micros == kind.toInternal(moment)
    assert len(found) == len(ZONES)


def test_an_hour_that_comes_twice_is_settled_as_on_stock_among_rows_of_any_class():
    schema = T.StructType().add("at", T.TimestampType())
    winter, summer, twice = (dt.datetime(2021, month, 7, 1, 30) for month in (1, 7, 11))
    forms = (lambda at: (at,)), (lambda at: SimpleNamespace(at=at))
    ours = compiled(converters.TO_INTERNAL, schema).to_internal
    with zone("America/Los_Angeles"):
        for chosen in itertools.product(forms, repeat=3):
            for times in (winter, summer, twice), (summer, winter, twice):
                rows = [form(at) for form, at in zip(chosen, times, strict=True)]
                assert outcomes(ours, rows) == outcomes(schema.toInternal, rows)


def test_a_schema_that_was_edited_in_place_is_left_to_stock():
    schema = T.StructType().add("a", T.LongType()).add("b", T.DateType())
    schema.fields[0].dataType, row = T.DateType(), (dt.date.max, dt.date.max)
    assert compiled(converters.TO_INTERNAL, schema).to_internal(row) == schema.toInternal(row)


@with_arrow
@given(seeds, zones, st.booleans())
def test_to_arrow_and_back(rng, name, flag):
    pa = pytest.importorskip("pyarrow")
    from pyspark.sql.pandas.types import to_arrow_type

    from zc_serializer.rows import arrow

    for wrong in 0, 0, 0, 0.01, 0.01, 0.2:
        kind = draw_type(rng, [*leaves(), T.NullType()], duplicates=False)
        if "NullType(), False" in repr(kind):
            continue
        values = [draw_value(rng, kind, wrong=wrong) for _ in range(rng.choice([0, 1, 9, 30]))]
        arrow_type = to_arrow_type(kind, prefers_large_types=flag, **UTC)
        with zone(name):
            ours = arrow.ToArrow(kind, arrow_type, flag, Counter())(values)
            if ours is None:
                assert wrong or converters.kind_of(kind) in ("OTHER", "DECIMAL", "VOID")
                continue
            convert = row_types.for_arrow(kind, True, flag)
            stock = pa.array([*map(convert, values)] if convert else values, arrow_type)
            ours.validate(full=True)
            assert ours.type == stock.type
            assert outcome(ours.to_pylist) == outcome(stock.to_pylist)
            counts, column = Counter(), stock[rng.randint(0, 3) :]
            found = outcome(arrow.from_arrow(kind, flag, counts), column)
            assert found == outcome(row_types.from_arrow(kind, flag), column)
            assert wrong or not counts or "UDT" in repr(kind) or "Variant" in repr(kind)


@with_arrow
def test_what_pyarrow_refuses_is_left_to_it():
    pa = pytest.importorskip("pyarrow")
    from zc_serializer.rows import arrow

    twins = pa.StructArray.from_arrays([[1], [2]], ["a", "a"])
    for kind, column in [
        (T.StringType(), pa.array([b"a", b"\xff"]).view(pa.string())),
        (T.DateType(), pa.array([0, 1 << 30], pa.date32())),
        (T.LongType(), pa.array(["a"]).dictionary_encode()),
        (T.StructType().add("a", T.LongType()).add("a", T.LongType()), twins),
        (T.StructType().add("b", T.LongType()), pa.array([{"a": 1}])),
    ]:
        counts = Counter()
        ours = outcome(arrow.from_arrow(kind, True, counts), column)
        assert ours == outcome(row_types.from_arrow(kind, True), column) and counts


@given(seeds)
def test_the_same_schema_is_inferred_from_fewer_rows(rng):
    def inferred(rows, names):
        each = (T._infer_schema(row, names, infer_dict_as_struct=as_struct) for row in rows)
        return functools.reduce(T._merge_type, each).json()

    schema, as_struct = draw_schema(rng, leaves(), 2), rng.random() < 0.5
    few = [draw_value(rng, schema, False, rng.choice([0, 0.05])) for _ in range(5)]
    rows = rng.choices(few, k=40)
    for names in [None, ["a", "a"]]:
        kept = inference.representatives(rows)
        assert outcome(inferred, kept, names and names[:]) == outcome(inferred, rows, names)


@pytest.mark.parametrize("last", [[1, "b", "a"], [1, 2, "a", "more"]])
def test_a_row_that_is_a_list_is_inferred_by_position(last):
    rows = [[1, 2, "a"]] * 3 + [last]
    assert inference.representatives(rows) == rows[1:]


def test_usual_rows_are_not_kept_for_inference():
    rows = [(i, [i] * 3, Pair(1, "a"), Row(a=dt.datetime.max), {"k": None}) for i in range(99)]
    assert inference.representatives(rows) == rows[:2]


def test_a_row_gives_what_it_gives_on_stock():
    class Own(Row):
        pass

    class Doubling(tuple):
        __slots__ = ()

        def __getitem__(self, at):
            return 2 * super().__getitem__(at)

    class Mixed(Row, Doubling):
        pass

    hidden = Row(a=1)
    vars(hidden)["a"] = 2
    rows = [Row(a=1, count=2, _b=3, __c=4), Row("a", "a", "b")(1, 2), Row(1), Own(a=5), hidden]
    rows.append(Mixed(a=6))
    keys = ["a", "b", "count", "_b", "__c", "", 0, -1, 9, True, slice(1), 1 << 70]

    def seen():
        found = [outcome(row.__getitem__, key) for row in rows for key in keys]
        return found + [outcome(getattr, row, key) for row in rows for key in keys[:6]]

    ours = seen()
    assert pickle.loads(pickle.dumps(Row.__getitem__))(rows[0], "a") == 1
    row_types.ROWS.undo()
    assert Row.__getitem__.__module__ == "pyspark.sql.types" and seen() == ours


@pytest.mark.parametrize("wrong", [0, 0.1])
def test_no_conversion_keeps_or_loses_a_reference(wrong):
    rng = random.Random(0)
    schemas = [draw_schema(rng, leaves(), 4) for _ in range(20)]
    calls, watched = [], []

    def watch(value):
        if isinstance(value, dict | list | tuple):
            for part in [*value, *value.values()] if isinstance(value, dict) else value:
                watch(part)
        if isinstance(value, dict | list | Row | float | dt.date | bytearray):
            watched.append(value)
        return value

    for schema in schemas:
        rows = [watch(draw_value(rng, schema, False, wrong)) for _ in range(10)]
        for name in "verify", "to_tuple", "to_internal":
            method = getattr(compiled(getattr(converters, name.upper()), schema), name)
            calls += [functools.partial(method, row) for row in rows]
        calls.append(functools.partial(compiled(converters.VERIFY, schema).to_arrow, rows, False))
        make = compiled(converters.FROM_INTERNAL, schema).row
        for row in rows:
            with suppress(Exception):
                calls.append(functools.partial(make, *watch(schema.toInternal(row))))

    def references():
        for call in calls:
            with suppress(Exception):
                call()
        gc.collect()
        return [*map(sys.getrefcount, watched)]

    assert references() == references() and len(watched) > 500


def test_a_users_own_getattr_is_called(monkeypatch):
    monkeypatch.setattr(Row, "__getattr__", lambda row, name: name.upper())
    assert Row(a=1).a == "A"


def test_a_users_own_conversion_is_called(monkeypatch):
    monkeypatch.setattr(T.TimestampType, "fromInternal", lambda _, micros: f"at {micros}")
    schema = T.StructType().add("at", T.ArrayType(T.TimestampType()))
    assert compiled(converters.FROM_INTERNAL, schema).row([5]) == Row(at=["at 5"])


def test_dataclasses_and_pythons_time_zones_are_not_left_to_stock():
    schema, counts = (
        T.StructType().add("c0", T.TimestampType()).add("c1", T.StringType()),
        Counter(),
    )
    ours = compiled(converters.TO_INTERNAL, schema, counts).to_internal
    rows = [Point(dt.datetime(2021, 11, 7, 1, tzinfo=own, fold=1)) for own in TZINFOS[:3]]
    assert [*map(ours, rows)] == [*map(schema.toInternal, rows)] and not counts
