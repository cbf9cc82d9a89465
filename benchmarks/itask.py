"""The ITask paper's five programs under a memory cap, against stock and hand-tuned stock.

python -m benchmarks.itask [--scale F] [--only CASE] [--program NAME] [--survived N]
"""

import argparse
import gc
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any
from unittest import mock

import psutil

import spark_itask
from benchmarks import answers, harness
from benchmarks.harness import application, clocked, noted, show
from benchmarks.programs import PROGRAMS, Program
from spark_itask.cli.jvm import attempt

CAP_MB = 160
CASES = ("survival", "by-hand", "growth", "spare", "streaming", "budget")
Row = dict[str, Any]


def digest(program: Program, by_hand: bool = False) -> Callable[[Iterable[Any]], list[Any]]:
    """Reduces a partition to (count, hash of the bag, hash of the sequence) where it is made."""
    postings = program.function.__name__ == "inverted_index"
    ordered = program.ordered and not by_hand

    def reduce(records: Iterable[Any]) -> list[Any]:
        if postings:
            records = ((word, *(sorted(found) if by_hand else found)) for word, found in records)
        hashes = map(hash, records)
        count = bag = sequence = 0
        while batch := tuple(islice(hashes, 4096)):
            count, bag = count + len(batch), bag + sum(batch)
            sequence = hash((sequence, batch)) if ordered else 0
        return [(count, bag, sequence)]

    return reduce


def _input(sc: Any, program: Program, n: int, parts: int = 1) -> Any:
    records = program.records
    return sc.range(parts, numSlices=parts).flatMap(lambda part: records(n, part, parts))


def _run(sc: Any, program: Program, function: Any, n: int) -> tuple[Any, float]:
    output = _input(sc, program, n).mapPartitions(function)
    return clocked(output.mapPartitions(digest(program)).collect)


def _application(capped: bool, master: str = "local[1]", **settings: str) -> Any:
    conf = {"spark.log.level": "OFF", **settings}
    if capped:
        conf["spark.executor.pyspark.memory"] = f"{CAP_MB}m"
    return application(conf, master)


def _warm(sc: Any) -> None:
    sc.range(8, numSlices=sc.defaultParallelism).mapPartitions(
        spark_itask.interruptible(lambda records: records)
    ).count()


def largest_survived(program: Program) -> int:
    """The most records that the plain function gets through under the cap, to within 4%."""
    with _application(capped=True) as sc:

        def survives(n: int) -> bool:
            job = partial(_run, sc, program, program.function, n)
            return not attempt(sc, job, 5 + n / 2e5).failure

        low, high = 1000, 800_000
        while survives(high):
            low, high = high, 2 * high
        while high - low > 0.04 * high:
            middle = (low + high) // 2
            low, high = (middle, high) if survives(middle) else (low, middle)
    return low


def _stock(program: Program, n: int) -> tuple[Any, float]:
    with _application(capped=False) as sc:
        sc.range(1, numSlices=1).count()
        return _run(sc, program, program.function, n)


def _capped(program: Program, n: int) -> tuple[Row, Any]:
    with _application(capped=True) as sc:
        _warm(sc)
        result, seconds = _run(sc, program, program.decorated, n)
        seen = spark_itask.stats(sc)
    row = {
        "records": n,
        "seconds": seconds,
        "peak MB": max(sample.memory for sample in seen.timeline) / 2**20,
        "interrupts": seen.interrupts,
        "spilled MB": seen.bytes_spilled / 2**20,
    }
    return row, result


def survival(program: Program, n: int) -> Row:
    """Decorated under the cap, against stock with no cap."""
    expected, stock_seconds = _stock(program, n)
    row, result = _capped(program, n)
    answers.check(result, expected, "the decorated function")
    return {**row, "stock seconds": stock_seconds, "ratio": row["seconds"] / stock_seconds}


def by_hand(program: Program, n: int, survived: int) -> Row:
    """Stock under the cap on the same core, with the fewest partitions, doubling, that survive."""
    row, (expected,) = _capped(program, n)
    # Stock's own shuffle must also be told to spill, or it dies at any number of partitions.
    with _application(capped=True, **{"spark.python.worker.memory": "64m"}) as sc:
        for parts in (max(2 * n // survived, 1) << doubled for doubled in range(4)):
            rdd = program.by_hand(_input(sc, program, n, parts), parts)
            job = rdd.mapPartitions(digest(program, by_hand=True))
            seconds, digests, failure = attempt(sc, job.collect, 30 + 12 * row["seconds"])
            if not failure:
                answers.check(answers.totals(digests)[:2], expected[:2], "stock, tuned by hand")
                tuned = {"partitions": parts, "by hand seconds": seconds}
                return {**row, **tuned, "ratio": row["seconds"] / seconds}
    return {**row, "partitions": f"fails with up to {parts}"}


def _plain_digest(name: str, n: int) -> Any:
    gc.disable()
    program = PROGRAMS[name]
    function = sorted if name == "heap sort" else program.function  # the same, far sooner
    return digest(program)(function(program.records(n)))


def growth(name: str, n: int) -> Row:
    """One long run. Meanwhile another process runs the plain function with no cap, to compare."""
    seeded = mock.patch.dict(os.environ, PYTHONHASHSEED="0")  # as in Spark's workers
    with seeded, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        expected = other.submit(_plain_digest, name, n)
        row, result = _capped(PROGRAMS[name], n)
        answers.check(result, expected.result(), "the decorated function")
    return row


def _alternating(plain: Callable[[], Any], decorated: Callable[[], Any]) -> Row:
    """The median times of two jobs, run in turns so that other load affects both."""
    pairs = [(plain(), decorated()) for _ in range(5)]
    for (expected, _), (result, _) in pairs:
        answers.check(result, expected, "the decorated function")
    stock, own = (statistics.median(run[1] for run in runs) for runs in zip(*pairs, strict=True))
    return {"seconds": own, "stock seconds": stock, "ratio": own / stock}


def spare(program: Program, n: int) -> Row:
    """Decorated over plain, with no cap."""
    with _application(capped=False) as sc:
        _warm(sc)
        plain, decorated = (
            partial(_run, sc, program, function, n)
            for function in (program.function, program.decorated)
        )
        return {"records": n, **_alternating(plain, decorated)}


def streaming(n: int) -> Row:
    """Decorated over plain, for a function that holds nothing and does next to nothing."""

    def add_one(numbers: Iterable[int]) -> Iterator[int]:
        for number in numbers:
            yield number + 1

    with _application(capped=False) as sc:
        _warm(sc)

        def job(function: Any) -> tuple[Any, float]:
            numbers = sc.range(n, numSlices=1).mapPartitions(function)
            return clocked(numbers.mapPartitions(lambda numbers: [sum(numbers)]).collect)

        decorated = spark_itask.interruptible(add_one)
        return {"records": n, **_alternating(partial(job, add_one), partial(job, decorated))}


@contextmanager
def workers_peak() -> Iterator[list[int]]:
    """The most that this process's Python workers and their daemon have resident together."""
    peak, done = [0], threading.Event()

    def sample() -> None:
        while not done.is_set():
            workers = harness.workers()
            for _ in range(25):
                with suppress(psutil.Error):
                    peak[0] = max(peak[0], sum(worker.memory_info().rss for worker in workers))
                time.sleep(0.004)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()


def budget(program: Program, n: int) -> Row:
    """Four workers with no address-space limit, each with `n` records, that share 500 MB."""

    def job(function: Any, **settings: str) -> tuple[float, Any, float, Any]:
        with _application(False, "local[4]", **settings) as sc, workers_peak() as peak:
            rdd = sc.range(4, numSlices=4).flatMap(lambda _: program.records(n))
            digests = rdd.mapPartitions(function).mapPartitions(digest(program))
            result, seconds = clocked(digests.collect)
            return seconds, result, peak[0] / 2**20, spark_itask.stats(sc)

    stock_seconds, expected, stock_peak, _ = job(program.function)
    seconds, result, peak, seen = job(program.decorated, **{"spark.itask.memory": "500m"})
    answers.check(result, expected, "the decorated function")
    return {
        "records": n,
        "seconds": seconds,
        "stock seconds": stock_seconds,
        "peak MB": peak,
        "stock peak MB": stock_peak,
        "parks": seen.parks,
    }


def run(
    scale: float = 1.0,
    only: str | None = None,
    programs: Sequence[str] = tuple(PROGRAMS),
    survived: int | None = None,
) -> list[Row]:
    """One row a case and program. `survived` skips the bisection; `scale` multiplies the inputs."""
    sizes: dict[str, int] = {}
    rows: list[Row] = []

    def times(name: str, factor: float) -> int:
        if name not in sizes:
            sizes[name] = survived or largest_survived(PROGRAMS[name])
        return max(int(factor * sizes[name] * scale), 100)

    cases: dict[str, Callable[[str], Row]] = {
        "survival": lambda name: survival(PROGRAMS[name], times(name, 24)),
        "by-hand": lambda name: by_hand(PROGRAMS[name], times(name, 8), sizes[name]),
        "growth": lambda name: growth(name, times(name, 100)),
        "spare": lambda name: spare(PROGRAMS[name], max(int(600_000 * scale), 100)),
        "streaming": lambda name: streaming(max(int(30e6 * scale), 100)),
        "budget": lambda name: budget(PROGRAMS[name], max(int(3e6 * scale), 100)),
    }
    for case in [only] if only else CASES:
        for name in {"streaming": ["add one"], "budget": programs[:1]}.get(case, programs):
            row = cases[case](name)
            found = {"stock survives": sizes[name]} if case in CASES[:3] else {}
            rows.append(noted({"case": case, "program": name, **found, **row}))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--program", choices=PROGRAMS, action="append")
    parser.add_argument("--survived", type=int, help="what stock survives, if that is known")
    options = parser.parse_args()
    rows = run(options.scale, options.only, options.program or list(PROGRAMS), options.survived)
    show(rows)
    for case in CASES:
        ratios = [row["ratio"] for row in rows if row["case"] == case and "ratio" in row]
        if len(ratios) > 1:
            print(f"{case}: geometric mean of the ratios {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
