"""Stock's worker is the oracle, fed the same bytes. tests/differential does the same on Spark."""

import datetime
import decimal
import gc
import itertools
import random
import re
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyspark.version
import pytest
from pyspark.sql import types as T

from _spark_plugin import arrow_stream
from _spark_plugin.errors import PluginWarning
from _spark_plugin.host.eval_types import EvalType
from _spark_plugin.host.rows.grouped import SMALL_GROUPS
from _spark_plugin.host.worker import Command
from spark_itask.runtime.task import Task
from spark_itask.spark.sql import group_results, groups
from spark_itask.spark.sql.groups import GROUPS_JOINED, RESULTS_JOINED
from tests.differential import columns, grouped
from tests.spark_itask.spark.sql import grouped_task
from tests.spark_itask.spark.sql.grouped_task import VERSION, batch_of, run

pytestmark = [
    pytest.mark.smoke,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]

TOLD = T.StructType().add("told", "string")
NUMBERS = T.StructType().add("k", "long").add("v", "double")
ARROW = pytest.param(True, marks=pytest.mark.skipif(VERSION < "4", reason="no applyInArrow"))
either = pytest.mark.parametrize("arrow", [False, ARROW], ids=["pandas", "arrow"])
SAFELY = "spark.sql.execution.pandas.convertToArrowArraySafely"
FLAGS = [
    SAFELY,
    "spark.sql.legacy.execution.pandas.groupedMap.assignColumnsByName",
    "spark.sql.execution.pythonUDF.pandas.intToDecimalCoercionEnabled",
    "spark.sql.execution.pythonUDF.pandas.preferIntExtensionDtype",
]


@pytest.fixture(autouse=True)
def _no_deadline(monkeypatch):
    monkeypatch.setattr(group_results, "HOLD_SECONDS", 1e9)


def numbers(count, rows=3):
    return [(batch_of([(k, k + i / 4) for i in range(rows)], NUMBERS),) for k in range(count)]


def compare(make_function, returns, cogroups, **options):
    """The plugin's outcome, once it has proved to be stock's."""
    stock = run(make_function(), returns, cogroups, plugin=False, **options)
    ours = run(make_function(), returns, cogroups, plugin=True, **options)
    assert ours.error == stock.error
    assert ours.rows == stock.rows
    return ours


def returning(results):
    """For `compare`: the function returns `results(n)` in its call number n."""

    def make():
        calls = itertools.count()
        return lambda rows: results(next(calls))

    return make


def random_case(seed, sides):
    rng = random.Random(seed)
    every = columns.LEAVES + columns.NESTED
    schema = columns.schema_of(rng.sample(every, 6)) if seed % 2 else columns.random_schema(rng, 4)

    def side(least):
        count, nulls = rng.randint(least, 4), rng.choice([0, 0, 0, 0.1, 0.5, 1])
        return batch_of(columns.random_rows(rng, schema, count, nulls), schema)

    cogroups = [tuple(rng.sample([side(1), side(0)][:sides], sides)) for _ in range(24)]
    conf = {name: rng.choice(["true", "false"]) for name in FLAGS}
    return schema, cogroups, conf | {"spark.sql.session.timeZone": rng.choice(columns.ZONES)}


def seeds(quick):
    slow = pytest.param(range(quick, 400), id="many", marks=pytest.mark.slow)
    return pytest.mark.parametrize("seeds", [pytest.param(range(quick), id="few"), slow])


@either
@pytest.mark.parametrize("sides", [1, 2])
@seeds(8)
def test_each_call_gets_what_stock_gives_it_whatever_the_others_did(seeds, sides, arrow):
    refused = 0  # stock cannot convert some arrays of arrays
    for seed in seeds:
        _, cogroups, conf = random_case(seed, sides)
        options = {"arrow": arrow, "conf": conf, "keys": (0, 2), "values": (3, 1, 2)}
        ours = compare(lambda: grouped.telling(arrow, sides), TOLD, cogroups, **options)
        assert ours.error or ours.counts[GROUPS_JOINED] == 23, seed
        refused += bool(ours.error)
    assert refused <= len(seeds) // 50


@either
@seeds(16)
def test_results_of_every_type_are_stocks(seeds, arrow):
    joined = 0
    for seed in seeds:
        schema, cogroups, conf = random_case(seed, 1)
        ours = compare(lambda: lambda rows: rows[1:], schema, cogroups, arrow=arrow, conf=conf)
        joined += ours.counts[RESULTS_JOINED]
    assert joined > 4 * len(seeds)


def test_an_int_column_is_float_only_in_the_groups_that_have_a_null():
    schema = T.StructType().add("k", "long").add("n", "long")
    cogroups = [(batch_of([(k, 2**62 + 1), (k, k % 3 or None)], schema),) for k in range(9)]
    seen = []
    run(lambda rows: seen.append(rows.n) or rows[:0], schema, cogroups, plugin=True)
    assert [column.dtype.kind for column in seen] == list("fii" * 3)
    assert seen[-1][0] == 2**62 + 1


def test_writing_to_a_frame_reaches_the_views_of_it_that_it_does_on_stock():
    def function(rows):
        before, whole = rows["v"].to_numpy(), rows.values
        rows.loc[0, "v"] = -1.0
        return pd.DataFrame({"k": whole[:, 1], "v": before})

    schema = T.StructType().add("k", "double").add("v", "double")
    cogroups = [(batch_of([(k, 1.0), (k, 2.0)], schema),) for k in range(5)]
    assert compare(lambda: function, schema, cogroups).counts[GROUPS_JOINED] == 4


_NOON = datetime.datetime(2021, 3, 14, 12)
_SKIPPED = datetime.datetime(2021, 3, 14, 2, 30)  # in Los Angeles
VALUES = [
    ([1, 2], [2**53 + 1, -(2**40)], "int64"),
    ([1.0, np.nan], [1.5, 1e300], "float64"),
    ([True, False], [False, False], "bool"),
    ([1, None], [2**40, 3], "Int64"),
    (["1", None], ["x", "2020-01-01"], "string"),
    (["1", None], ["x", ""], "string[pyarrow]"),
    (["a", "b"], ["c", None], "category"),
    ([_NOON, None], [_SKIPPED, _NOON], "datetime64[ns]"),
    ([_NOON, None], [_NOON, _NOON], "datetime64[ns, Asia/Tokyo]"),
    ([None, None], ["a", np.nan], object),
    ([1, 2], [1.5, "3"], object),
    ([b"a", "b"], [b"\xff", bytearray(b"c")], object),
    ([decimal.Decimal("1.25"), None], [decimal.Decimal("1.255"), 7], object),
    ([_NOON.date(), None], [_NOON, pd.NaT], object),
    ([[1, None], np.arange(2)], [(1.5,), {1}], object),
    ([{"a": 1}, None], [{"b": 2.5}, (3,)], object),
]
TARGETS = [
    *columns.LEAVES,
    T.ArrayType(T.LongType()),
    T.MapType(T.StringType(), T.LongType()),
    T.StructType().add("a", "long"),
]


@pytest.mark.parametrize("usual, odd, dtype", VALUES, ids=str)
@pytest.mark.parametrize("safely", ["true", pytest.param("false", marks=pytest.mark.slow)])
def test_a_result_of_another_type_is_cast_or_refused_as_on_stock(usual, odd, dtype, safely):
    conf = {SAFELY: safely, "spark.sql.session.timeZone": "America/Los_Angeles"}
    frames = [pd.DataFrame({"c0": pd.Series(values, dtype=dtype)}) for values in (usual, odd)]
    order = [frames[0]] * 3 + [frames[1], frames[0], frames[0][:0], frames[0][:0]]
    for target in TARGETS:
        compare(returning(order.__getitem__), columns.schema_of([target]), numbers(7), conf=conf)


def test_results_of_several_layouts_keep_their_order():
    layouts = [
        lambda n: pd.DataFrame({"k": [n, n], "v": [0.5, None]}),
        lambda n: pd.DataFrame({"v": [n], "k": [float(n)]}, index=["x"]),
        lambda n: pd.DataFrame([[n, 1.5]]),
        lambda n: pd.DataFrame(),
        lambda n: pd.DataFrame({"k": [], "v": []}),
    ]
    ours = compare(returning(lambda n: layouts[n % 5](n)), NUMBERS, numbers(50))
    assert (ours.error, ours.counts[RESULTS_JOINED], ours.batches) == (None, 27, 6)


@either
def test_a_result_that_the_function_changes_later_is_sent_as_it_was(arrow):
    def make():
        array, items, fields = np.zeros(1), [], {"a": [0]}
        frame = pd.DataFrame({"c0": array, "c1": [items], "c2": [fields]})

        def function(rows):
            array[0] = fields["a"][0] = frame.iloc[0, 0] = len(items)
            items.append(1)
            return pa.table({"c0": array, "c1": [items], "c2": [fields]}) if arrow else frame

        return function

    longs = T.ArrayType(T.LongType())
    schema = columns.schema_of([T.DoubleType(), longs, T.StructType().add("a", longs)])
    ours = compare(make, schema, numbers(9), arrow=arrow)
    assert len(set(ours.rows)) == 9 and ours.counts[RESULTS_JOINED] == 8


def _raise(error):
    raise error


@either
@pytest.mark.parametrize(
    "wrong",
    [
        lambda make: None,
        lambda make: make({"k": [1]}),
        lambda make: make({"k": [1], "v": [1.0], "w": [1]}),
        lambda make: make({"k": ["x"], "v": [1.0]}),
        lambda make: _raise(KeyError("mine")),
        lambda make: _raise(StopIteration()),
    ],
)
def test_a_failure_is_stocks_and_follows_the_earlier_groups_rows(wrong, arrow):
    make = pa.table if arrow else pd.DataFrame
    results = returning(lambda n: wrong(make) if n == 5 else make({"k": [n], "v": [1.0]}))
    ours = compare(results, NUMBERS, numbers(9), arrow=arrow)
    assert ours.error and len(ours.rows) == 5


def test_a_held_results_failure_comes_before_a_later_calls():
    def results(n):
        return pd.DataFrame({"k": pd.Series([[1, 2, 3, "x"][n]], dtype=object), "v": 1.0})

    ours = compare(returning(results), NUMBERS, numbers(9))
    assert "IndexError" not in ours.error and len(ours.rows) == 3


def test_a_group_that_cannot_be_converted_fails_in_its_turn():
    schema = T.StructType().add("at", T.TimestampNTZType())
    cogroups = [(batch_of([(_NOON.replace(year=y),)], schema),) for y in (2001, 2002, 9999, 2003)]
    ours = compare(lambda: lambda rows: rows, schema, cogroups)
    assert ours.error and len(ours.rows) == 2


@either
def test_large_groups_and_results_go_alone_and_in_their_turn(arrow):
    small, (large,) = numbers(4), numbers(1, rows=20_000)
    split = ([small[0][0], small[0][0]],)
    cogroups = [*small, large, *small, split, *small]
    ours = compare(lambda: lambda rows: rows, NUMBERS, cogroups, arrow=arrow)
    assert ours.counts[GROUPS_JOINED] == ours.counts[RESULTS_JOINED] == 11 + (VERSION < "4.1")
    assert (ours.counts["calls"], ours.counts["records"]) == (14, 20_042)


def test_a_large_group_is_gone_before_the_next_is_converted():
    frames = []

    def function(rows):
        assert not any(frame() is not None for frame in frames)
        frames.append(weakref.ref(rows))
        return rows

    gc.disable()
    try:
        ours = run(function, NUMBERS, numbers(3, rows=20_000), plugin=True)
    finally:
        gc.enable()
    assert ours.error is None and len(frames) == 3


def test_few_bytes_of_results_are_held_however_few_their_rows():
    blob = pd.DataFrame({"c0": [bytes(group_results.MOST_HELD // 10)]})
    ours = compare(returning(lambda n: blob), columns.schema_of([T.BinaryType()]), numbers(41))
    assert ours.batches == 5


def test_a_slow_functions_results_do_not_wait_for_others(monkeypatch):
    monkeypatch.setattr(group_results, "HOLD_SECONDS", -1)
    assert compare(lambda: lambda rows: rows, NUMBERS, numbers(9)).batches == 9


def test_a_large_group_that_does_not_fit_is_named():
    cogroups = numbers(1, rows=20_000)
    error = run(lambda rows: _raise(MemoryError()), NUMBERS, cogroups, plugin=True).error
    assert error.startswith("CannotFitError: <lambda> ran out of memory")
    assert re.search(r"cannot fit in [1-9][\d.]* .B, from \w.* peak was [1-9]", error)
    assert "a group of 20,000 rows, with the key (0,), cannot fit in" in error
    assert "@interruptible(combine=...)" in error


def test_a_small_group_that_does_not_fit_is_named():
    def function(key, rows):
        return _raise(MemoryError()) if key == (3,) else rows

    ours = run(function, NUMBERS, numbers(5, rows=2), plugin=True)
    assert len(ours.rows) == 6 and "a group of 2 rows, with the key (3,), cannot fit" in ours.error
    assert ("sends a group as one batch" in ours.error) == (VERSION < "4.1")


@pytest.mark.skipif(VERSION < "4.1", reason="this PySpark sends a group as one batch")
def test_a_group_that_cannot_be_read_whole_is_named(monkeypatch):
    def read_batches(stream):
        yield batch_of([(7, 0.5)] * 3, NUMBERS)
        raise MemoryError

    monkeypatch.setattr(arrow_stream, "read_batches", read_batches)
    error = run(lambda rows: rows, NUMBERS, numbers(1), plugin=True).error
    assert "a group of over 3 rows, with the key (7,), cannot fit in" in error


@pytest.mark.parametrize("how", ["checked only against", "its grouped maps differ"])
def test_another_pyspark_is_left_alone_with_one_warning(monkeypatch, request, how):
    plan = grouped_task.stock_plan(lambda rows: rows, NUMBERS, 201, [3, 1, 0, 1], {})
    if "differ" in how:
        plan = (lambda index, data: data, *plan[1:])
    else:
        monkeypatch.setattr(pyspark.version, "__version__", "9.0.0")
    SMALL_GROUPS.undo()
    request.addfinalizer(SMALL_GROUPS.undo)
    command, kind = Command(*plan), EvalType.GROUPED_MAP_PANDAS
    with pytest.warns(PluginWarning, match=f"{how}.*small groups are no faster") as warned:
        assert all(groups.faster(command, kind, "f", Task()) is command for _ in range(2))
    assert len(warned) == 1
