"""The ZCOT paper's Spark applications on local[2], with the time split into write, read and rest.

Write and read are the workers' seconds divided by the two cores. "serializer" is the paper's
experiment; "both" adds spark.itask.operators, which is timed as a whole.
"""

import math
import random
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import islice
from operator import add, mul
from typing import Any

from tqdm import tqdm

import zc_serializer
from benchmarks import answers, harness, web_graph
from benchmarks.harness import application
from benchmarks.shuffle_clock import shuffle_clock
from spark_itask.application import OPERATORS, ZC

CORES = 2
ITERATIONS = 3
SIDES = {"stock": {}, "serializer": ZC, "both": {**ZC, **OPERATORS}}
Point = tuple[float, ...]


def _generate(sc: Any, n: float, make: Callable[[int], Iterator[Any]], parts: int = CORES) -> Any:
    each = max(int(n) // parts, 10)
    return sc.range(parts, numSlices=parts).flatMap(lambda part: islice(make(part), each))


def _edges(part: int) -> Iterator[web_graph.Edge]:
    return web_graph.generated(part, CORES)


def _points(part: int) -> Iterator[Point]:
    """In four dimensions, around five centres."""
    chance = random.Random(part)
    while True:
        centre = chance.randrange(5) - 2
        yield tuple(centre + 2 * chance.random() - 1 for _ in range(4))


def _plus(a: Point, b: Point) -> Point:
    return tuple(map(add, a, b))


def word_count(sc: Any, scale: float) -> Any:
    lines = _generate(sc, 800_000 * scale, lambda part: web_graph.as_text(_edges(part)))
    counts = lines.flatMap(str.split).map(lambda word: (word, 1)).reduceByKey(add)
    return counts.map(hash).sum()


def pagerank(sc: Any, scale: float) -> Any:
    links = _generate(sc, 600_000 * scale, _edges).groupByKey(CORES).mapValues(list).cache()
    ranks = links.mapValues(lambda _: 1.0)
    for _ in range(ITERATIONS):
        pages = links.join(ranks, CORES).values()
        shares = pages.flatMap(lambda page: [(to, page[1] / len(page[0])) for to in page[0]])
        ranks = shares.reduceByKey(add, CORES).mapValues(lambda rank: 0.15 + 0.85 * rank)
    return ranks.map(lambda page: (1, page[1], page[0] * page[1])).reduce(_plus)


def k_means(sc: Any, scale: float) -> Any:
    points = _generate(sc, 300_000 * scale, _points).cache()
    centres = list(islice(_points(0), 5))
    for _ in range(ITERATIONS):

        def assign(point: Point, centres: list[Point] = centres) -> tuple[int, Point]:
            distances = [math.dist(point, centre) for centre in centres]
            return distances.index(min(distances)), (1.0, *point)

        sums = sorted(points.map(assign).reduceByKey(_plus).collect())
        centres = [tuple(x / n for x in total) for _, (n, *total) in sums]
    return centres


def transitive_closure(sc: Any, scale: float) -> Any:
    """Of chains of six pages, doubling the paths' length in each round until none is new."""
    n = max(int(120_000 * scale), 12)
    paths = sc.range(n, numSlices=CORES).filter(lambda i: i % 6).map(lambda i: (i, i - 1)).cache()
    before, now = 0, paths.count()
    while now != before:
        longer = paths.map(lambda path: path[::-1]).join(paths, CORES).values()
        paths = paths.union(longer).distinct(CORES).cache()
        before, now = now, paths.count()
    return now, paths.map(hash).sum()


def logistic_regression(sc: Any, scale: float) -> Any:
    """The gradient is summed with treeAggregate, as in MLlib. With 6 partitions that shuffles."""
    points = _generate(sc, 300_000 * scale, _points, parts=6)
    labelled = points.map(lambda point: (1.0 if sum(point) > 0 else -1.0, point)).cache()
    weights: Point = (0.0,) * 4
    for _ in range(ITERATIONS):

        def gradient(total: Point, row: tuple[float, Point], weights: Point = weights) -> Point:
            label, point = row
            pull = label / (1 + math.exp(label * sum(map(mul, weights, point))))
            return _plus(total, (1.0, *(pull * x for x in point)))

        n, *step = labelled.treeAggregate((0.0,) * 5, gradient, _plus)
        weights = _plus(weights, tuple(x / n for x in step))
    return weights


APPLICATIONS = {
    "word-count": word_count,
    "pagerank": pagerank,
    "k-means": k_means,
    "transitive-closure": transitive_closure,
    "logistic-regression": logistic_regression,
}


def _once(sc: Any, side: str, name: str, scale: float) -> tuple[float, float, float, Any]:
    with nullcontext(Counter[str]()) if side == "both" else shuffle_clock(sc) as clock:
        result, seconds = harness.clocked(lambda: APPLICATIONS[name](sc, scale))
    return seconds, clock["write"] / CORES, clock["read"] / CORES, result


def run(
    scale: float = 1.0, only: Iterable[str] = APPLICATIONS, repeats: int = 3
) -> list[dict[str, Any]]:
    names, rows = list(only), []
    stock: dict[str, tuple[float, Any]] = {}
    with tqdm(desc="applications", total=len(SIDES) * len(names), unit="run") as progress:
        for side, conf in SIDES.items():
            with application(conf, f"local[{CORES}]") as sc:
                word_count(sc, 0.01)  # warms up
                for name in names:
                    before = zc_serializer.stats(sc).exchange_records
                    runs = [_once(sc, side, name, scale) for _ in range(repeats)]
                    seconds, write, read, result = statistics.median_low(runs)
                    stock_seconds, expected = stock.setdefault(name, (seconds, result))
                    answers.check(result, expected, f"{name} with {side}")
                    assert side == "stock" or zc_serializer.stats(sc).exchange_records > before
                    row = {"application": name, "side": side, "seconds": seconds}
                    row["speedup"] = stock_seconds / seconds
                    if side != "both":
                        row |= {"write_s": write, "read_s": read, "rest_s": seconds - write - read}
                    rows.append(row)
                    progress.update()
    return sorted(rows, key=lambda row: names.index(row["application"]))


if __name__ == "__main__":
    harness.main(run, APPLICATIONS)
