"""Cached RDDs and broadcasts, against stock: passes, fills, sizes, loads and whole jobs.

Every figure is from a new application, and is the median of `--repeats` applications a side. The
sides take turns. A pass counts the records. Its floor is a pass over stock's cache that reads the
bytes and makes no object.
"""

import statistics
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from operator import add
from typing import Any

import xxhash

import zc_serializer
from benchmarks import answers
from benchmarks.harness import application, clocked, main, noted, status_mb, tiny_shuffle
from benchmarks.shuffle import pairs, rows
from spark_itask.application import ZC

Figures = dict[str, float]
Case = Callable[[Any, float], tuple[Any, Figures]]
_PARTITIONS = 4
_MB = 1 << 20
_CONF = {"spark.driver.memory": "3g"}


def _arrays(numbers: Iterable[int]) -> Iterator[Any]:
    import numpy as np

    chance = None
    for i in numbers:
        chance = chance or np.random.default_rng(i)
        yield i, chance.random(16)


def _digest(records: Iterable[Any]) -> list[int]:
    digest = xxhash.xxh3_64()
    for record in records:
        last = record[-1]
        shown = (record[0], last.dtype.str, last.tobytes()) if hasattr(last, "dtype") else record
        digest.update(repr(shown).encode())
    return [digest.intdigest()]


def _cache(shape: Any, count: int, sc: Any, scale: float) -> tuple[Any, Figures]:
    from pyspark import RDD
    from pyspark.serializers import NoOpSerializer

    rdd = sc.range(int(count * scale), numSlices=_PARTITIONS).mapPartitions(shape)
    records, fill = clocked(lambda: rdd.cache().count())
    passes = [clocked(rdd.count)[1] for _ in range(3)]
    (stored,) = sc._jsc.sc().getRDDStorageInfo()
    figures = {
        "first pass, s": passes[0],
        "later passes, s": statistics.mean(passes[1:]),
        "fill, s": fill,
        "size, MB": (stored.memSize() + stored.diskSize()) / _MB,
    }
    if not zc_serializer.stats(sc).cached_records:
        figures["floor"] = clocked(RDD(rdd._jrdd, sc, NoOpSerializer()).count)[1]
    return (records, rdd.mapPartitions(_digest).collect()), figures


def _broadcast(make: Any, use: Any, sc: Any, scale: float) -> tuple[Any, Figures]:
    value = make(scale)

    def import_libraries(_: int) -> None:
        """On both sides, so that they count as neither time nor memory."""
        make(0.001)
        time.sleep(0.5)  # so that the other task gets the other worker

    sc.parallelize(range(2), 2).foreach(import_libraries)
    shared, write = clocked(partial(sc.broadcast, value))

    def load(_: int) -> tuple[Any, float, float]:
        before = status_mb("RssAnon")
        loaded, seconds = clocked(lambda: shared.value)
        answer = use(loaded)
        return answer, seconds, status_mb("RssAnon") - before

    job, seconds = clocked(sc.parallelize(range(2), 2).map(load).collect)
    results, loads, memory = zip(*job, strict=True)
    figures = {
        "first use, s": max(loads),
        "private memory, MB": max(memory),
        "sc.broadcast, s": write,
        "that and the job, s": write + seconds,
    }
    return results, figures


def _table(scale: float) -> dict[str, Any]:
    return {f"key{i:08d}": (i, i * 0.5, f"name{i}") for i in range(int(1_500_000 * scale))}


def _look_up(table: dict[str, Any]) -> Any:
    return len(table), [table[f"key{i:08d}"] for i in range(0, len(table), 997)]


def _matrix(scale: float) -> dict[str, Any]:
    import numpy as np

    return {"weights": np.random.default_rng(1).random((int(40_000 * scale), 1000)), "bias": 0.5}


def _frame(scale: float) -> Any:
    import numpy as np
    import pandas as pd

    chance, length = np.random.default_rng(1), int(5_000_000 * scale)
    frame = pd.DataFrame({f"x{i}": chance.random(length) for i in range(5)})
    frame["id"] = np.arange(length)
    frame["at"] = pd.to_datetime(frame["id"], unit="s")
    frame["kind"] = pd.Categorical.from_codes(frame["id"] % 3, ["a", "b", "c"])
    return frame


def _column_sums(frame: Any) -> list[int]:
    """Reads every byte, and makes no copy that would count as the frame's."""
    columns = [column.array for _, column in frame.items()]
    views = [getattr(array, "codes", array) for array in columns]
    return [xxhash.xxh3_64_intdigest(view.__array__().view("u1")) for view in views]


def _page_rank(sc: Any, scale: float) -> Any:
    pages = int(300_000 * scale)
    edges = sc.range(pages, numSlices=_PARTITIONS).flatMap(
        lambda page: [(page, (page * 7919 + k * k * 104_729) % pages) for k in range(1 + page % 15)]
    )
    links = edges.groupByKey(_PARTITIONS).mapValues(list).cache()
    ranks = links.mapValues(lambda _: 1.0)
    for _ in range(10):
        shares = links.join(ranks, _PARTITIONS).values()
        shares = shares.flatMap(lambda it: [(to, it[1] / len(it[0])) for to in it[0]])
        ranks = shares.reduceByKey(add, _PARTITIONS).mapValues(lambda total: 0.15 + 0.85 * total)
    return sorted(ranks.filter(lambda it: it[0] % 1000 == 0).collect())


def _k_means(sc: Any, scale: float) -> Any:
    import numpy as np

    def totals(centres: Any, points: Iterator[Any]) -> Iterator[Any]:
        matrix = np.array([point for _, point in points])
        nearest = ((centres.value**2).sum(axis=1) - 2 * matrix @ centres.value.T).argmin(axis=1)
        for k in np.unique(nearest):
            yield int(k), np.append(matrix[nearest == k].sum(axis=0), (nearest == k).sum())

    points = sc.range(int(600_000 * scale), numSlices=_PARTITIONS).mapPartitions(_arrays).cache()
    centres = np.random.default_rng(0).random((8, 16))
    for _ in range(10):
        sums = points.mapPartitions(partial(totals, sc.broadcast(centres))).reduceByKeyLocally(add)
        for k, total in sums.items():
            centres[k] = total[:-1] / total[-1]
    return [tuple(centre) for centre in centres.tolist()]


def _whole(job: Any, sc: Any, scale: float) -> tuple[Any, Figures]:
    result, seconds = clocked(partial(job, sc, scale))
    return result, {"whole job, s": seconds}


CASES: dict[str, Case] = {
    "pairs": partial(_cache, pairs, 8_000_000),
    "rows": partial(_cache, rows, 3_000_000),
    "arrays": partial(_cache, _arrays, 600_000),
    "dict": partial(_broadcast, _table, _look_up),
    "matrix": partial(_broadcast, _matrix, lambda model: model["weights"].sum()),
    "frame": partial(_broadcast, _frame, _column_sums),
    "pagerank": partial(_whole, _page_rank),
    "kmeans": partial(_whole, _k_means),
}


def _measure(case: Case, scale: float, plugin: bool) -> tuple[Any, Figures]:
    with application({**_CONF, **(ZC if plugin else {})}) as sc:
        tiny_shuffle(sc)
        outcome = case(sc, scale)
        stats = zc_serializer.stats(sc)
        if plugin and not (stats.cache_segments_read or stats.broadcast_loads):
            raise AssertionError(f"it was left to stock: {dict(stats.fallbacks)}; raise --scale")
        return outcome


def run(scale: float, only: Collection[str], repeats: int) -> list[dict[str, Any]]:
    table = []
    for name in only:
        runs: tuple[list[Figures], list[Figures]] = [], []
        for _ in range(repeats):
            expected, figures = _measure(CASES[name], scale, plugin=False)
            runs[0].append(figures)
            result, figures = _measure(CASES[name], scale, plugin=True)
            runs[1].append(figures)
            if name == "pagerank":  # its sums of floats come in another order
                answers.check(result, expected, name)
            elif result != expected:
                raise AssertionError(f"{name}: the plugin's result is not stock's")
        stock, plugin = (
            {what: statistics.median(run[what] for run in side) for what in side[0]}
            for side in runs
        )
        for what, ours in plugin.items():
            row = {"case": name, "figure": what, "stock": stock[what], "plugin": ours}
            row["stock / plugin"] = (
                stock[what] / ours if ours > stock[what] / 1000 else "over 1,000"
            )
            table.append(noted(row | ({"floor": stock["floor"]} if "pass" in what else {})))
    return table


if __name__ == "__main__":
    main(run, CASES)
