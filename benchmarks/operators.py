"""Spark's own operators on local[2] with memory to spare: stock, the plugin, and the floor.

A time is the first shuffle of a new application, as the median of `--repeats` applications. The
timed job counts the result and adds up its values. One more run, an eighth of the size and not
timed, compares the keys too, and the sort's order.
"""

import operator
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import spark_itask
from benchmarks import breakdown as parts
from benchmarks import harness
from benchmarks.answers import totals
from spark_itask.application import OPERATORS, ZC

MAPS = REDUCERS = 4
STEP = 2_654_435_761
PRIME = 1_000_000_007
"""Record i has the key number i * STEP % PRIME % keys, so keys come in no order."""


def pairs(keys: int, partition: Iterable[range]) -> Iterator[tuple[str, int]]:
    return ((f"key{i * STEP % PRIME % keys}", i) for span in partition for i in span)


def int_pairs(keys: int, partition: Iterable[range]) -> Iterator[tuple[int, int]]:
    return ((i * STEP % PRIME % keys, i) for span in partition for i in span)


def tuple_pairs(keys: int, partition: Iterable[range]) -> Iterator[tuple[tuple[str, int], int]]:
    for number, i in int_pairs(keys, partition):
        yield (f"user{number >> 3}", number & 7), i


class Case(NamedTuple):
    records: int
    keys: int
    apply: Callable[[Any, Any], Any]
    """The operator, on an RDD and (for a join) a second one."""
    measure: Callable[[Any], int]
    """The number that the job adds up for each value of the result."""
    inputs: int = 1
    make: Callable[[int, Iterable[range]], Iterator[Any]] = pairs
    partitions: int = MAPS
    """Of each input, and of the result."""


def _reduce(first: Any, _: Any) -> Any:
    return first.reduceByKey(operator.add)


def _group(first: Any, _: Any) -> Any:
    return first.groupByKey()


def _join(first: Any, second: Any) -> Any:
    return first.join(second, first.getNumPartitions())


def _sort(first: Any, _: Any) -> Any:
    return first.sortByKey()


_INTS: dict[str, Any] = {"make": int_pairs, "partitions": 16}
_TUPLES: dict[str, Any] = {"make": tuple_pairs, "partitions": 2}
CASES = {
    "reduceByKey": Case(4_000_000, 1_000_000, _reduce, int),
    "reduceByKey-ints": Case(4_000_000, 1000, _reduce, int, **_INTS),
    "reduceByKey-tuples": Case(1_000_000, PRIME, _reduce, int, **_TUPLES),
    "groupByKey": Case(3_000_000, 1_000_000, _group, sum),
    "groupByKey-ints": Case(3_000_000, 1000, _group, sum, **_INTS),
    "groupByKey-tuples": Case(600_000, PRIME, _group, sum, **_TUPLES),
    "join": Case(1_000_000, 1_000_000, _join, sum, inputs=2),
    "join-ints": Case(300_000, 60_000, _join, sum, inputs=2, **_INTS),
    "join-tuples": Case(300_000, 600_000, _join, sum, inputs=2, **_TUPLES),
    "sortByKey": Case(3_000_000, PRIME, _sort, int),
    "sortByKey-ints": Case(1_500_000, 1000, _sort, int, **_INTS),
    "sortByKey-tuples": Case(1_000_000, 250_000, _sort, int, **_TUPLES),
    "distinct": Case(3_000_000, PRIME, lambda a, _: a.distinct(), int),
    "repartition": Case(4_000_000, PRIME, lambda a, _: a.repartition(REDUCERS), int),
    "tiny": Case(8, 4, _reduce, int),
}


def sizes(case: Case, scale: float) -> tuple[int, int]:
    records = max(int(case.records * scale), case.partitions)
    return records, max(int(case.keys * min(scale, 1)), 1)


def spans(case: Case, scale: float, side: int) -> list[range]:
    """The record numbers of each partition. A join's second input continues the first."""
    total, maps = sizes(case, scale)[0], case.partitions
    edges = [side * total + part * total // maps for part in range(maps + 1)]
    return list(map(range, edges, edges[1:]))


def summary(measure: Callable[[Any], int], records: Iterable[Any]) -> Iterator[tuple[int, int]]:
    count = total = 0
    for _, value in records:
        count += 1
        total += measure(value)
    yield count, total


def source(case: Case, scale: float, side: int, sc: Any) -> Any:
    numbers = sc.parallelize(spans(case, scale, side), case.partitions)
    return numbers.mapPartitions(partial(case.make, sizes(case, scale)[1]))


def output(name: str, scale: float, sc: Any) -> Any:
    case = CASES[name]
    return case.apply(source(case, scale, 0, sc), source(case, scale, 1, sc))


def job(name: str, scale: float, sc: Any) -> Any:
    summaries = (
        output(name, scale, sc).mapPartitions(partial(summary, CASES[name].measure)).collect()
    )
    # Which partition a record lands in is part of the result, except after a repartition.
    return totals(summaries) if name == "repartition" else summaries


def fingerprint(measure: Callable[[Any], int], records: Iterable[Any]) -> Iterator[tuple[int, ...]]:
    """The count, and sums of checksums: of the records, the keys, and the keys times position."""
    count = bag = keys = sequence = 0
    for count, (key, value) in enumerate(records, 1):
        checksum = zlib.crc32(repr(key).encode())
        bag += zlib.crc32(f" {measure(value)}".encode(), checksum)
        keys, sequence = keys + checksum, sequence + count * checksum
    yield count, bag, keys, sequence


def contents(name: str, result: Any) -> tuple[int, ...]:
    """Stands for an RDD's records and, after a sort, the order of its keys across partitions."""
    count = bag = sequence = 0
    found = result.mapPartitions(partial(fingerprint, CASES[name].measure)).collect()
    for its_count, its_bag, its_keys, its_sequence in found:
        sequence += its_sequence + count * its_keys
        count, bag = count + its_count, bag + its_bag
    return (count, bag, sequence) if CASES[name].apply is _sort else (count, bag)


def verify(name: str, scale: float, sc: Any) -> tuple[int, ...]:
    return contents(name, output(name, scale, sc))


def floor(name: str, scale: float, sc: Any) -> Any:
    """The same stages, which make and read every record and shuffle none."""
    case, read = CASES[name], partial(summary, int)
    made = [source(case, scale, side, sc).mapPartitions(read) for side in range(case.inputs)]
    if case.apply is _sort:
        made[0].collect()  # the pass that finds the bounds
    return sc.union(made).partitionBy(case.partitions).keys().sum()


def steps(name: str) -> parts.Steps:
    case = CASES[name]

    def make(scale: float, sc: Any) -> None:
        for side in [0, 0] if case.apply is _sort else range(case.inputs):
            sc.runJob(source(case, scale, side, sc), parts.drop)

    return parts.Steps(make, partial(output, name), partial(summary, case.measure))


def run(
    scale: float = 1.0,
    only: Iterable[str] = CASES,
    repeats: int = 3,
    headline: bool = False,
    breakdown: bool = False,
) -> list[dict[str, Any]]:
    table, both = [], OPERATORS | ZC
    if breakdown:
        return [parts.row(name, steps(name), scale, both, repeats) for name in only]
    setups = ({} if headline else {"operators": OPERATORS}) | {"both": both}
    for name in only:
        work, check = partial(job, name, scale), partial(verify, name, scale / 8)
        sides = {side: (work, conf) for side, conf in {"stock": {}, **setups}.items()}
        sides["floor"] = partial(floor, name, scale), both
        found = harness.first_runs(sides, repeats, spark_itask.stats, check)
        stock = found["stock"]
        row: dict[str, Any] = {"case": name, "stock_s": stock.seconds}
        for label in setups:
            plugin = found[label]
            assert plugin.seen.tasks or name == "repartition", "the operators did not run"
            row |= {f"{label}_s": plugin.seconds, f"{label}_x": harness.speedup(stock, plugin)}
        row["floor_s"] = found["floor"].seconds
        table.append(harness.noted(row))
    return table


if __name__ == "__main__":
    only_both = "leaves out the operators without the serializer"
    harness.main(run, CASES, headline=only_both, breakdown=parts.HELP)
