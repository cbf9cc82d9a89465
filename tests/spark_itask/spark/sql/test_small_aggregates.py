"""Stock's worker is the oracle, fed the same bytes. tests/differential does the same on Spark."""

import datetime
import decimal
import gc
import io
import itertools
import random
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyspark.version
import pytest
from pyspark.sql import types as T

from _spark_plugin.errors import PluginWarning
from _spark_plugin.host.eval_types import EvalType
from _spark_plugin.host.rows.aggregated import SMALL_AGGREGATES
from _spark_plugin.host.worker import Command
from spark_itask.runtime.task import Task
from spark_itask.spark.sql import aggregate_inputs, group_results, groups, small_aggregates
from spark_itask.spark.sql.groups import GROUPS_JOINED, RESULTS_JOINED
from tests.differential import columns
from tests.differential.grouped import last, telling_columns
from tests.spark_itask.spark.sql import grouped_task
from tests.spark_itask.spark.sql.grouped_task import VERSION, Outcome, Udf, batch_of
from tests.spark_itask.spark.sql.test_groups import FLAGS, NUMBERS, SAFELY, TARGETS, seeds

pytestmark = [
    pytest.mark.smoke,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:modifications to a method"),
]

ARROW = pytest.param(True, marks=pytest.mark.skipif(VERSION < "4.1", reason="no arrow_udf"))
either = pytest.mark.parametrize("arrow", [False, ARROW], ids=["pandas", "arrow"])
FORMS = ["aggregate", "unbounded", "bounded"]
every_form = pytest.mark.parametrize("form", FORMS)
DOUBLE, STRING, LONGS = T.DoubleType(), T.StringType(), T.ArrayType(T.LongType())


@pytest.fixture(autouse=True)
def _no_deadline(monkeypatch):
    monkeypatch.setattr(group_results, "HOLD_SECONDS", 1e9)


def with_bounds(batches, before, after):
    """As the JVM sends them: two columns in front, with each row's frame in the whole group."""
    total, start = sum(map(len, batches)), 0
    for batch in batches:
        rows = np.arange(start, start := start + len(batch), dtype="int32")
        bounds = [pa.array(np.clip(rows + by, 0, total)) for by in (before, after + 1)]
        yield pa.record_batch([*bounds, *batch.columns], ["begin", "end", *batch.schema.names])


def prepared(udfs, forms, data, arrow=False, conf=None, frame=(-1, 0)):
    """Stock's command, its kind and its input. `data` has each group's batch, or its batches."""
    forms = [forms] * len(udfs) if type(forms) is str else forms
    data = [group if type(group) is list else [group] for group in data]
    if "bounded" in forms:
        data = [list(with_bounds(group, *frame)) for group in data]
        udfs = [
            udf._replace(
                offsets=[0, 1] * (form == "bounded") + [at + 2 for at in udf.offsets],
                keywords={name: at + 2 for name, at in udf.keywords.items()},
            )
            for udf, form in zip(udfs, forms, strict=True)
        ]
    kind = EvalType(202 + 50 * arrow + (forms[0] != "aggregate"))
    bounds = dict.fromkeys(["window_bound_types", "pandas_window_bound_types"], ",".join(forms))
    conf = {"spark.sql.session.timeZone": "UTC", **bounds, **(conf or {})}
    stream = grouped_task.stream_of([[group] for group in data], False)
    return Command(*grouped_task.plan_of(udfs, int(kind), conf)), kind, stream


def run(udfs, forms, data, *, plugin, task=None, **options):
    """The outcome's rows are the batches, since the JVM needs one for each group."""
    command, kind, stream = prepared(udfs, forms, data, **options)
    task, output, error = task or Task(), io.BytesIO(), None
    if plugin:
        command = small_aggregates.faster(command, kind, ["f"], task)
    try:
        results = command.function(0, command.deserializer.load_stream(stream))
        command.serializer.dump_stream(results, output)
    except Exception as raised:
        error = grouped_task.explained(raised, udfs[0].function, kind, task)
    batches = list(pa.ipc.open_stream(output.getvalue()[4:])) if output.tell() else []
    return Outcome(batches, error, task.counters.counts["f"], len(batches))


def shown(batch):
    try:
        return batch.schema.to_string(), repr(batch.to_pydict())
    except (UnicodeDecodeError, OverflowError, ValueError):  # what an unsafe cast has made
        return batch.schema.to_string(), [column.to_string() for column in batch.columns]


def compare(make_udfs, forms, data, **options):
    """The plugin's outcome, once it has proved to be stock's."""
    stock = run(make_udfs(), forms, data, plugin=False, **options)
    ours = run(make_udfs(), forms, data, plugin=True, **options)
    assert ours.error == stock.error
    assert list(map(shown, ours.rows)) == list(map(shown, stock.rows))
    return ours


def numbers(count, rows=2):
    return [batch_of([(k, k + i / 4) for i in range(rows)], NUMBERS) for k in range(count)]


def returning(results, returns):
    """For `compare`: one UDF, which returns `results(n)` in its call number n."""

    def make():
        calls = itertools.count()
        return [Udf(lambda v: results(next(calls)), returns, [1])]

    return make


def random_case(seed):
    rng = random.Random(seed)
    every = columns.LEAVES + columns.NESTED
    schema = columns.schema_of(rng.sample(every, 4)) if seed % 2 else columns.random_schema(rng, 4)

    def group():
        count, nulls = rng.randint(1, 4), rng.choice([0, 0, 0, 0.1, 0.5, 1])
        return batch_of(columns.random_rows(rng, schema, count, nulls), schema)

    conf = {name: rng.choice(["true", "false"]) for name in FLAGS}
    conf["spark.sql.session.timeZone"] = rng.choice(columns.ZONES)
    windows = [rng.choice(FORMS[1:]) for _ in range(3)]
    options = {"conf": conf, "frame": rng.choice([(-1, 0), (-9, 9), (1, 2), (-3, -2)])}
    data = [group() for _ in range(12)] + [[group(), group()]]
    return schema, data, windows if seed % 4 > 1 else "aggregate", options


def assert_calls_are_stocks(seeds, arrow):
    named = ([2], {"b": 3, "a": 0}) if VERSION >= "4.0" else ([2, 3, 0], {})
    udfs = [Udf(telling_columns, STRING, *own) for own in [([0, 1], {}), named, ([1, 1], {})]]
    refused = 0  # stock cannot convert some arrays of arrays
    for seed in seeds:
        _, data, forms, options = random_case(seed)
        ours = compare(lambda: udfs, forms, data, arrow=arrow, **options)
        assert ours.error or arrow or ours.counts[GROUPS_JOINED] >= 11, seed
        assert ours.error or ours.counts[RESULTS_JOINED] or forms != "aggregate", seed
        refused += bool(ours.error)
    assert refused <= len(seeds) // 50


@either
@seeds(8)
def test_each_call_gets_what_stock_gives_it_whatever_the_others_did(seeds, arrow):
    assert_calls_are_stocks(seeds, arrow)


def test_a_pandas_with_other_internals_is_cut_through_its_public_names(monkeypatch):
    assert aggregate_inputs._can_cut() == hasattr(pd.Series, "_constructor_from_mgr")  # 2.1
    monkeypatch.setattr(aggregate_inputs, "_can_cut", lambda: False)
    assert_calls_are_stocks(range(8, 12), arrow=False)


@either
@seeds(16)
def test_results_of_every_type_are_stocks(seeds, arrow):
    joined = 0
    for seed in seeds:
        schema, data, forms, options = random_case(seed)
        # The driver refuses a struct from pandas.
        allowed = [i for i, f in enumerate(schema) if arrow or type(f.dataType) is not T.StructType]
        if udfs := [Udf(last, schema[i].dataType, [i]) for i in allowed[:3]]:
            forms = forms if type(forms) is str else forms[: len(udfs)]
            ours = compare(udfs.copy, forms, data, arrow=arrow, **options)
            joined += ours.counts[RESULTS_JOINED]
    assert joined > 4 * len(seeds)


def test_an_int_column_is_float_only_in_the_groups_that_have_a_null():
    schema, seen = T.StructType().add("n", "long"), []
    data = [batch_of([(2**62 + 1,), (k % 3 or None,)], schema) for k in range(9)]
    ours = run([Udf(seen.append, DOUBLE, [0])], "aggregate", data, plugin=True)
    assert [column.dtype.kind for column in seen] == list("fii" * 3)
    assert seen[-1][0] == 2**62 + 1 and ours.counts[GROUPS_JOINED] == 8


@pytest.mark.parametrize(
    "change",
    [
        lambda v: v.attrs.update(seen=[1]),
        lambda v: setattr(v, "index", ["a", "b"]),
        lambda v: setattr(v, "index", pd.RangeIndex(9, 5, -2, name="back")),
        lambda v: setattr(v.flags, "allows_duplicate_labels", False),
        lambda v: v.drop(0, inplace=True),
    ],
)
def test_frames_show_what_an_earlier_udf_did_to_the_partition(change):
    udfs = [Udf(change, DOUBLE, [1]), Udf(telling_columns, STRING, [1])]
    compare(lambda: udfs, ["unbounded", "bounded"], numbers(4))


_NOON = datetime.datetime(2021, 3, 14, 12)
_SKIPPED = datetime.datetime(2021, 3, 14, 2, 30)  # in Los Angeles
# What a function usually returns, and then other values, most of them of the same class.
VALUES = [
    (1, [2**53 + 1, -(2**40), 2**63, 2**64, True, None]),
    (1.0, [np.nan, 1.5, 1e300, -0.0, 2]),
    (True, [False, np.True_, pd.NA]),
    (np.int64(1), [np.int64(2**40), np.uint64(2**63), np.int8(-1)]),
    (np.float32(1), [np.float32(0.1), np.float64(0.1), np.float32("nan")]),
    ("1", ["", "2020-01-01", "x", "\ud800", np.str_("2")]),
    (b"a", [b"\xff", bytearray(b"c")]),
    (None, [np.nan, pd.NaT, "a"]),
    (decimal.Decimal("1.25"), [decimal.Decimal("1.255"), decimal.Decimal("NaN"), 7]),
    (_NOON.date(), [datetime.date.min, _NOON]),
    (_NOON, [_SKIPPED, pd.Timestamp(_NOON, tz="Asia/Tokyo"), datetime.datetime.max]),
    (datetime.timedelta(1), [pd.Timedelta(1), np.timedelta64(1, "D")]),
    ([1, None], [[], np.arange(2), (1.5,), {1}, np.array(1.0), pd.Series([1])]),
    ({"a": 1}, [{}, {"b": 2.5}, (3,)]),
    (pa.scalar(1), [pa.scalar(None, pa.int64()), pa.scalar(2**40), pa.scalar(0.5), pa.scalar("1")]),
]


@either
@pytest.mark.parametrize(
    "share", [pytest.param(0.015, id="some"), pytest.param(1, id="all", marks=pytest.mark.slow)]
)
def test_a_value_of_another_type_is_cast_or_refused_as_on_stock(share, arrow):
    rng, joined, data = random.Random(0), 0, numbers(6)
    targets = TARGETS if arrow else TARGETS[:-1]
    pairs = [(usual, odd) for usual, others in VALUES for odd in others]
    for (usual, odd), target, form in itertools.product(pairs, targets, FORMS):
        if rng.random() < share:
            conf = {SAFELY: rng.choice(["true", "false"])}
            conf["spark.sql.session.timeZone"] = "America/Los_Angeles"
            calls = [usual] * 3 + [odd, odd, usual, odd] + [usual] * 5
            ours = compare(returning(calls.__getitem__, target), form, data, arrow=arrow, conf=conf)
            joined += ours.counts[RESULTS_JOINED]
    assert joined > 1000 * share


@either
@every_form
def test_a_value_that_a_later_call_changes_is_sent_as_on_stock(form, arrow):
    def make():
        items = []

        def function(v):
            items.append(len(items))
            return items

        return [Udf(function, LONGS, [1])] * 2

    assert compare(make, form, numbers(9), arrow=arrow).counts[RESULTS_JOINED] == 8


def _raise(error):
    raise error


@either
@every_form
@pytest.mark.parametrize(
    "wrong", [lambda: "x", lambda: len, lambda: _raise(KeyError("mine")), lambda: next(iter(()))]
)
def test_a_failure_is_stocks_and_follows_the_earlier_groups_rows(wrong, form, arrow):
    results = returning(lambda n: wrong() if n == 5 else 1.0, DOUBLE)
    ours = compare(results, form, numbers(9, rows=1), arrow=arrow)
    assert ours.error and ours.batches == 5


def test_a_held_values_failure_comes_before_a_later_calls():
    results = returning(["1", "2", "3", "x"].__getitem__, T.LongType())
    ours = compare(results, "aggregate", numbers(9))
    assert "IndexError" not in ours.error


def test_a_group_that_cannot_be_converted_fails_in_its_turn():
    schema = T.StructType().add("at", T.TimestampNTZType())
    data = [batch_of([(_NOON.replace(year=y),)], schema) for y in (2001, 2002, 9999, 2003)]
    ours = compare(lambda: [Udf(len, T.LongType(), [0])], "aggregate", data)
    assert ours.error and ours.batches == 2 and not ours.counts[GROUPS_JOINED]


@either
@every_form
def test_large_groups_go_alone_and_in_their_turn(form, arrow, monkeypatch):
    monkeypatch.setattr(groups, "LARGEST_GROUP", 4000)
    small, (large,) = numbers(4), numbers(1, rows=300)
    data = [*small, large, *small, [small[0], large], *small]
    udfs = [Udf(lambda v: float(np.sum(v.to_numpy())), DOUBLE, [1])]
    ours = compare(lambda: udfs, form, data, arrow=arrow)
    assert ours.counts[RESULTS_JOINED] == 11 and ours.counts[GROUPS_JOINED] == 11 * (not arrow)


def test_a_large_group_is_gone_before_the_next_is_converted():
    seen = []

    def function(v):
        assert not any(column() is not None for column in seen)
        seen.append(weakref.ref(v))

    gc.disable()
    try:
        ours = run([Udf(function, DOUBLE, [1])], "aggregate", numbers(3, 20_000), plugin=True)
    finally:
        gc.enable()
    assert ours.error is None and len(seen) == 3


@either
@pytest.mark.parametrize("form", FORMS[:2])
def test_a_large_group_holds_no_more_memory_than_on_stock(form, arrow):
    batch = pa.record_batch([np.arange(20_000), ["the same text " * 4] * 20_000], ["k", "text"])

    def held(plugin):
        def function(k, text):
            levels.append(tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes())

        udfs, levels = [Udf(function, DOUBLE, [0, 1])], []
        command, kind, stream = prepared(udfs, form, [[batch] * 3] * 2, arrow=arrow)
        command = small_aggregates.faster(command, kind, ["f"], Task()) if plugin else command
        gc.collect()
        before = pa.total_allocated_bytes()
        tracemalloc.start()
        try:
            results = command.function(0, command.deserializer.load_stream(stream))
            command.serializer.dump_stream(results, pa.MockOutputStream())
        finally:
            tracemalloc.stop()
        return max(levels) - before

    held(True)  # imports
    assert 500_000 < held(True) < held(False) + (100 << 10)


def test_a_slow_functions_values_do_not_wait_for_others(monkeypatch):
    monkeypatch.setattr(group_results, "HOLD_SECONDS", -1)
    assert not compare(returning(float, DOUBLE), "aggregate", numbers(9)).counts[RESULTS_JOINED]


@either
@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("batches", [[5], [2000, 500]])
def test_the_group_that_does_not_fit_is_described_also_before_its_call(batches, form, arrow):
    written = []

    def greedy(k, v):
        if len(v) > 2:
            written.append("called")
            raise MemoryError

    data = [*numbers(3), [numbers(1, rows)[0] for rows in batches], *numbers(2)]
    task = Task(write_subject=written.append)
    ours = run([Udf(greedy, DOUBLE, [0, 1])], form, data, plugin=True, arrow=arrow, task=task)
    subject = (
        f"the group at position 3, of {sum(batches):,} rows, "
        "whose columns start with [0, 0, 0], [0.0, 0.25, 0.5],"
    )
    assert ours.batches == 3 and f"{subject} cannot fit" in ours.error
    assert written[-2].startswith(subject) and written[-1] == "called"


@pytest.mark.parametrize("how", ["checked only against", "its aggregates differ"])
def test_another_pyspark_is_left_alone_with_one_warning(monkeypatch, request, how):
    command, kind, _ = prepared([Udf(len, DOUBLE, [0])], "aggregate", numbers(1))
    if "differ" in how:
        command = command._replace(function=lambda index, data: data)
    else:
        monkeypatch.setattr(pyspark.version, "__version__", "9.0.0")
    SMALL_AGGREGATES.undo()
    request.addfinalizer(SMALL_AGGREGATES.undo)
    with pytest.warns(PluginWarning, match=f"{how}.*window UDFs are no faster") as warned:
        for _ in range(2):
            ours = small_aggregates.faster(command, kind, ["f"], Task())
            assert ours.deserializer is command.deserializer
    assert len(warned) == 1
