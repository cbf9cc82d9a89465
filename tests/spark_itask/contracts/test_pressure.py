"""The shapes that users report, each on far more data than a real address-space limit holds."""

import gc
import pickle
import sqlite3
import time
from collections import Counter
from contextlib import closing
from functools import partial
from operator import add, iadd, itemgetter
from types import SimpleNamespace

import pytest
from pyspark.resultiterable import ResultIterable

from _spark_plugin.settings import Settings
from benchmarks.itask import digest
from benchmarks.programs import PROGRAMS
from spark_itask import CannotFitError, interruptible, kernel
from spark_itask.operators import batching, combining, grouping, sorting
from spark_itask.runtime import monitor
from spark_itask.spark.stages import run
from tests.spark_itask.forcing import MB, in_child

SPARE = 48 * MB
pytestmark = [
    pytest.mark.skipif(not kernel.NATIVE, reason="too slow on the portable route"),
    pytest.mark.slow(in_ci=True),
]


def texts(count, length=200):
    return (f"{i:0{length}}" for i in range(count))


def survives(function, records, reduce=lambda output: sum(1 for _ in output), spare=SPARE):
    """The reduced output and the stats, having seen the plain function die of the same input."""
    with pytest.raises(MemoryError):
        in_child(lambda: reduce(function.plain(records())), spare)
    return in_child(lambda: reduce(function(records())), spare)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_papers_programs(name):
    program = PROGRAMS[name]
    expected, _ = in_child(lambda: digest(program)(program.function(program.records(500_000))))
    output, stats = in_child(
        lambda: digest(program)(program.decorated(program.records(500_000))), 24 * MB
    )
    assert output == expected
    assert stats.interrupts and stats.bytes_spilled


OPERATORS = {
    "combine": (combining.combine, combining.Aggregator("x", None, add, add, lambda f: f)),
    "group": (grouping.group, grouping.Grouping("x", 1, False, (ResultIterable, False))),
    "sort": (sorting.sort, "x", None, False),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operators_slices_do_not_creep_up_to_the_limit(name):
    def job():
        pairs = ((f"key{i}", (0, [i])) for i in range(1_500_000))
        return sum(1 for _ in run(*OPERATORS[name], pairs))

    count, stats = in_child(job, 24 * MB)
    assert (count, stats.interrupts > 20) == (1_500_000, True)


def test_a_map_side_never_combines_more_than_can_be_pickled():
    def job():
        aggregator, sizes = combining.Aggregator("x", None, iadd, iadd, lambda f: f), []
        for _ in range(2):  # the second task starts in the memory that the first has freed
            pairs = (("key", [bytes([i % 256]) * 200_000]) for i in range(1000))
            combined = run(combining.combine_early, aggregator, pairs)
            sizes += map(len, batching.keyed_frames(pickle.dumps, hash, False, 1, 0, combined))
        return sizes

    sizes, _ = in_child(job, 135 * MB)
    assert sum(sizes) > 400_000_000 and max(sizes) < 135 * MB // 4


def test_slices_that_each_need_a_little_more_do_not_creep_up_to_the_limit():
    @interruptible(merge=add)
    def longer_and_longer(numbers):
        table = {n: "x" * (n // 5000) for n in numbers}
        return ((n, len(text)) for n, text in table.items() if n % 50 == 0)

    count, stats = in_child(lambda: sum(1 for _ in longer_and_longer(range(2_000_000))), 24 * MB)
    assert (count, stats.interrupts > 20) == (40_000, True)


def test_a_peak_after_the_input_ends():
    @interruptible
    def expand(rows):
        rows = list(rows)
        features = [row * 15 for row in rows]
        return map(len, features)

    total, stats = survives(expand, lambda: texts(300_000), sum)
    assert total == 300_000 * 3000
    assert stats.calls < 150


def test_a_peak_that_grows_with_the_square_of_the_input():
    @interruptible
    def pairwise(rows):
        rows = list(rows)
        matrix = b"x" * (len(rows) ** 2 // 20)
        return rows if matrix is not None else []

    assert survives(pairwise, lambda: texts(500_000))[0] == 500_000


MODEL = []


def load_lazily(rows):
    rows = list(rows)
    if not MODEL:
        MODEL.append(b"x" * (70 * MB))
    return rows


def load_every_call(rows):
    model = bytes(70 * MB)
    return [row for row in list(rows) if model]


@pytest.mark.parametrize(
    "function",
    [
        interruptible(lambda rows, model: list(rows), setup=lambda: b"x" * (70 * MB)),
        interruptible(load_lazily),
        interruptible(load_every_call),
    ],
    ids=["setup", "lazily", "every call"],
)
def test_a_model_that_takes_much_of_the_limit(function):
    count, stats = survives(function, lambda: texts(1_000_000), spare=100 * MB)
    assert count == 1_000_000
    assert stats.calls < 150, "the slices shrank to nothing"


def test_each_record_reaches_a_database_once(tmp_path):
    def connect():
        database = sqlite3.connect(tmp_path / "rows.db")
        database.execute("create table if not exists rows (number)")
        return database

    @interruptible(setup=connect)
    def write(rows, database):
        database.executemany("insert into rows values (?)", [(int(row),) for row in list(rows)])

    _, stats = survives(write, lambda: texts(300_000, 600), reduce=bool)
    with closing(connect()) as database:
        counts = database.execute("select count(*), count(distinct number) from rows").fetchone()
    assert counts == (300_000, 300_000)
    assert stats.interrupts


@pytest.mark.parametrize("large", [bytes, lambda n: "x" * n, lambda n: {"body": [b"x" * n]}])
@pytest.mark.parametrize(
    "options", [{}, {"sorted_by": itemgetter(0)}, {"key": itemgetter(0)}, {"merge": max}]
)
def test_records_that_suddenly_get_a_thousand_times_larger(large, options):
    def records():
        return ((i, large(200 if i < 50_000 else 200_000)) for i in range(51_000))

    output, _ = survives(
        interruptible(list, **options), records, lambda pairs: sum(key for key, _ in pairs)
    )
    assert output == sum(range(51_000))


@pytest.mark.parametrize(("size", "held"), [(100, 500_000), (20_000, 5000)])
def test_a_function_that_streams_for_long_and_then_holds(size, held):
    @interruptible
    def late(numbers):
        kept = []
        for number in numbers:
            if number >= 3_000_000:
                kept.append(b"x" * size)
            yield number

    count, stats = survives(late, lambda: iter(range(3_000_000 + held)))
    assert count == 3_000_000 + held
    assert stats.counters["interrupts by pressure"]


@pytest.mark.parametrize("options", [{}, {"replay": True}, {"sorted_by": int}])
def test_output_far_larger_than_input(options):
    @interruptible(**options)
    def explode(numbers):
        return [f"{number * 200 + i:0500}" for number in numbers for i in range(200)]

    total, _ = survives(explode, lambda: iter(range(2000)), lambda output: sum(map(int, output)))
    assert total == sum(range(400_000))


def test_replay_catches_a_peak_that_slow_start_cannot_foresee():
    @interruptible(replay=True)
    def expand(numbers):
        numbers = list(numbers)
        return map(len, [b"x" * (100_000 if number >= 200_000 else 1) for number in numbers])

    total, stats = survives(expand, lambda: iter(range(202_000)), sum)
    assert total == 200_000 + 2000 * 100_000
    assert stats.replays


def test_replay_aborts_at_the_hard_line_where_no_memory_error_would_come():
    @interruptible(replay=True)
    def expand(numbers):
        return map(len, [b"x" * 100_000 for _ in list(numbers)])

    total, stats = in_child(lambda: sum(expand(range(6000))), settings=Settings(memory=150 * MB))
    assert total == 6000 * 100_000
    assert stats.replays
    assert stats.peak_memory < 150 * MB


def test_an_abort_that_the_function_swallows_still_counts():
    @interruptible(replay=True)
    def forgiving(numbers):
        kept = []
        for _ in list(numbers):
            try:
                kept.append(b"x" * 100_000)
                len(kept)
            except BaseException:
                kept.clear()
        return map(len, kept)

    total, _ = in_child(lambda: sum(forgiving(range(3000))), settings=Settings(150 * MB))
    assert total == 3000 * 100_000


def test_several_stacked_in_one_stage():
    hold, order = interruptible(list), interruptible(sorted, sorted_by=str)
    count = interruptible(lambda rows: Counter(rows).items(), merge=add)
    total, stats = in_child(
        lambda: sum(n for _, n in hold(count(hold(order(hold(texts(600_000))))))), SPARE
    )
    assert total == 600_000
    assert stats.calls < 1000


def test_a_partition_computed_twice_comes_out_the_same():
    program = PROGRAMS["inverted index"]

    def job():
        return digest(program)(program.decorated(program.records(300_000)))

    (tight, tight_stats), (roomy, roomy_stats) = in_child(job, 20 * MB), in_child(job, 90 * MB)
    assert tight == roomy
    assert tight_stats.calls != roomy_stats.calls


def test_a_key_larger_than_memory_streams_through_one_call():
    count = interruptible(lambda rows: Counter(key for key, _ in rows).items(), key=itemgetter(0))
    output, _ = in_child(lambda: dict(count(("hot", row) for row in texts(200_000, 900))), SPARE)
    assert output == {"hot": 200_000}


def hot_key():
    return (("hot" if i >= 7 else i, row) for i, row in enumerate(texts(200_000, 900)))


FAILURES = {
    "record": (
        interruptible(lambda sizes: [len(b"x" * size) for size in sizes]),
        lambda: [1] * 50 + [200 * MB, 1],
        "position 50",
    ),
    "replayed record": (
        interruptible(lambda sizes: map(len, [b"x" * size for size in list(sizes)]), replay=True),
        lambda: [1] * 50 + [200 * MB, 1],
        "the record at position 50 cannot",
    ),
    "key": (interruptible(list, key=itemgetter(0)), hot_key, "key 'hot', first at position 7"),
    "replayed key": (
        interruptible(list, key=itemgetter(0), replay=True),
        hot_key,
        "key 'hot', first at position 7",
    ),
    "boundary": (interruptible(list, boundary=itemgetter(0)), hot_key, "boundary value 'hot'"),
    "merged value": (
        interruptible(
            lambda rows: ((k, [v]) for k, v in rows), merge=lambda a, b: a.extend(b) or a
        ),
        hot_key,
        "merged value of the key 'hot'",
    ),
}


@pytest.mark.parametrize("what", FAILURES)
def test_what_cannot_fit_the_address_space_is_named(what):
    function, records, subject = FAILURES[what]
    with pytest.raises(CannotFitError, match=f"{subject}.* raise spark.executor.pyspark.memory"):
        in_child(lambda: sum(1 for _ in function(iter(records()))), SPARE)


@pytest.mark.parametrize("what", ["replayed record", "key", "boundary", "merged value"])
def test_what_cannot_fit_the_setting_is_named(what):
    function, records, subject = FAILURES[what]
    with pytest.raises(CannotFitError, match=f"{subject}.* 64 MB, from spark.itask.memory"):
        in_child(lambda: sum(1 for _ in function(iter(records()))), settings=Settings(64 * MB))


def test_a_worker_that_fills_its_limit_with_small_objects_does_not_spin():
    @interruptible
    def hoard(_):
        kept = None
        while True:
            with open(__file__):
                for number in range(1000, 100_000):
                    kept = (kept, number)

    with pytest.raises(CannotFitError):
        in_child(lambda: hoard([1]), SPARE)


def test_useless_collections_are_pressure():
    @interruptible
    def collecting(numbers):
        for number in numbers:
            gc.collect()
            time.sleep(0.01)
            yield number

    def job():
        # By this clock a full collection takes a second, and nothing else takes any time.
        ends = []
        gc.callbacks.insert(0, lambda phase, info: ends.append((phase, info["generation"])))
        clock = partial(ends.count, ("stop", 2))
        monitor.time = SimpleNamespace(thread_time=clock, monotonic=clock)
        return list(collecting(range(6)))

    output, stats = in_child(job)
    assert output == list(range(6))
    assert stats.counters["interrupts by pressure"]
