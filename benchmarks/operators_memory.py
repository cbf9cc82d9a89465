"""Eight jobs of Spark's own operators under spark.executor.pyspark.memory=200m, on local[1].

Stock is tuned for that limit, and the plugin is not. `stock_s` says so if stock does not finish.
"""

import operator
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from py4j.protocol import Py4JJavaError

import spark_itask
from benchmarks import harness
from benchmarks.answers import totals
from benchmarks.harness import application
from spark_itask.application import OPERATORS, ZC

CAP = {"spark.executor.pyspark.memory": "200m"}
TUNED = {"spark.python.worker.memory": "80m", "spark.default.parallelism": "16"}
"""Stock spills well below the limit, and each of its reducers gets less."""
SETUPS = {"stock": TUNED, "both": {**OPERATORS, **ZC}}
PATIENCE = 120
"""Seconds until a job is given up: at its limit, a stock worker can spin for ever."""


def text(number: int, length: int) -> str:
    return f"{number:010}" * (length // 10)


def numbers(sc: Any, count: int, make: Callable[[int], Any]) -> Any:
    halves = [range(count // 2), range(count // 2, count)]
    return sc.parallelize(halves, 2).flatMap(partial(map, make))


def digest(texts: Iterable[str]) -> Iterator[tuple[int, int, int]]:
    count = length = total = 0
    for value in texts:
        count += 1
        length += len(value)
        total += int(value[:10])
    yield count, length, total


def digested(rdd: Any, texts: Callable[[Any], Iterable[str]]) -> tuple[int, ...]:
    return totals(rdd.mapPartitions(lambda records: digest(texts(records))).collect())


def values(pairs: Iterable[Any]) -> Iterable[Any]:
    return map(operator.itemgetter(1), pairs)


def members(groups: Iterable[Any]) -> Iterator[str]:
    return (value for _, group in groups for value in group)


def ascending(pairs: Iterable[tuple[int, str]], ends: list[int]) -> Iterator[str]:
    """The values. `ends` gets the first key and the last."""
    for key, value in pairs:
        ends += () if ends else (key, key)
        assert ends[1] <= key, "the keys are out of order"
        ends[1] = key
        yield value


def distinct_keys(sc: Any, count: int) -> Any:
    return digested(numbers(sc, count, lambda i: (i, text(i, 100))).reduceByKey(max), values)


def scattered(sc: Any, count: int) -> Any:
    return numbers(sc, count, lambda i: (i * 2_654_435_761 % 2**32, text(i, 300)))


def sorted_keys(sc: Any, count: int) -> Any:
    def examine(pairs: Iterable[Any]) -> Iterator[Any]:
        ends: list[int] = []
        yield next(digest(ascending(pairs, ends))), ends

    parts = scattered(sc, count).sortByKey().mapPartitions(examine).collect()
    keys = [key for _, ends in parts for key in ends]
    assert keys == sorted(keys), "the partitions are out of order"
    return totals(sums for sums, _ in parts)


def growing_values(sc: Any, count: int) -> Any:
    pieces = numbers(sc, 100 * count, lambda i: (i % count, text(i, 3000)))
    return digested(pieces.reduceByKey(operator.add), values)


def skewed(sc: Any, count: int) -> Any:
    """Nine records in ten have one key."""
    return numbers(sc, count, lambda i: ("hot" if i % 10 else i, text(i, 300)))


def hot_join(sc: Any, count: int) -> Any:
    names = sc.parallelize([("hot", 0)] + [(i, 0) for i in range(0, min(count, 1000), 10)], 2)
    joined = skewed(sc, count).join(names, 2)
    return digested(joined, lambda pairs: (both[0] for _, both in pairs))


def each_once(length: int, count: int) -> tuple[int, ...]:
    return count, count * length, count * (count - 1) // 2


def joined_once(count: int) -> tuple[int, ...]:
    unmatched = range(1000, count, 10)
    kept = count - len(unmatched)
    return kept, kept * 300, count * (count - 1) // 2 - sum(unmatched)


class Case(NamedTuple):
    job: Callable[[Any, int], Any]
    size: int
    expected: Callable[[int], tuple[int, ...]]
    stock_batch_size: int = 0
    """SparkContext's `batchSize`. 1 suits huge records, and would slow the other jobs."""


CASES = {
    "reduceByKey": Case(distinct_keys, 4_000_000, partial(each_once, 100)),
    "groupByKey": Case(
        lambda sc, n: digested(scattered(sc, n).groupByKey(), members),
        2_000_000,
        partial(each_once, 300),
    ),
    "sortByKey": Case(sorted_keys, 2_000_000, partial(each_once, 300)),
    "distinct": Case(
        lambda sc, n: digested(numbers(sc, n, lambda i: text(i, 100)).distinct(), iter),
        4_000_000,
        partial(each_once, 100),
    ),
    "growing-values": Case(growing_values, 2000, partial(each_once, 300_000)),
    "hot-group": Case(
        lambda sc, n: digested(skewed(sc, n).groupByKey(), members),
        2_000_000,
        partial(each_once, 300),
    ),
    "hot-join": Case(hot_join, 2_000_000, joined_once),
    "repartition": Case(
        lambda sc, n: digested(numbers(sc, n, lambda i: text(i, 10**7)).repartition(2), iter),
        40,
        partial(each_once, 10**7),
        stock_batch_size=1,
    ),
}


def attempt(case: Case, scale: float, setup: str) -> dict[str, Any]:
    """Each side's result must equal the known sums, and so the other side's."""
    count = max(int(case.size * scale), 2)
    batch_size = case.stock_batch_size if setup == "stock" else 0
    with application({**CAP, **SETUPS[setup]}, "local[1]", batchSize=batch_size) as sc:
        patience = PATIENCE * max(scale, 1)
        timer = threading.Timer(patience, sc.cancelAllJobs)
        start = time.perf_counter()
        timer.start()
        try:
            result = case.job(sc, count)
        except Py4JJavaError as error:
            if setup != "stock":
                raise
            if time.perf_counter() - start >= patience:
                return {"stock_s": f"over {patience:.0f}"}
            if "MemoryError" not in str(error):
                raise
            return {"stock_s": "MemoryError"}
        finally:
            timer.cancel()
        row: dict[str, Any] = {f"{setup}_s": time.perf_counter() - start}
        assert result == case.expected(count), (result, case.expected(count))
        if setup == "both":
            stats = spark_itask.stats(sc)
            row |= {"interrupts": stats.interrupts, "spilled_mb": stats.bytes_spilled >> 20}
        return row


def run(scale: float = 1.0, only: Iterable[str] = CASES, repeats: int = 1) -> list[dict[str, Any]]:
    """Each job runs once for each setup, whatever `repeats` is."""
    table = []
    for name in only:
        row: dict[str, Any] = {"case": name}
        for setup in SETUPS:
            row |= attempt(CASES[name], scale, setup)
        table.append(harness.noted(row))
    return table


if __name__ == "__main__":
    harness.main(run, CASES)
