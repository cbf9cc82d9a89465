"""The ITask paper's experiment on the paper's kinds of data: a web graph or your text, and TPC-H.

Under one memory cap, each program runs on the largest input that stock survives, and then on
24 x SCALE times as much, where stock needs tuning by hand.
"""

import argparse
import dataclasses
import math
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

import spark_itask
from benchmarks import answers, harness, paper_data
from benchmarks.harness import application
from benchmarks.itask import digest, workers_peak
from benchmarks.paper_data import Staged
from benchmarks.programs import PROGRAMS, Program
from spark_itask.cli.jvm import Outcome, attempt

CAP_MB = 128
_CAPPED = {
    "spark.executor.pyspark.memory": f"{CAP_MB}m",
    "spark.python.worker.memory": "48m",  # or stock's shuffle dies at any number of partitions
    "spark.python.worker.reuse": "false",  # so that no run's peak holds an earlier run's memory
    "spark.log.level": "OFF",
}
Row = dict[str, Any]


def _sorted_by_hand(rdd: Any, parts: int) -> Any:
    """The keys here are skewed, so the ranges must come from a sample, as sortBy's do."""
    return rdd.sortBy(lambda record: record, numPartitions=parts)


def _measure(sc: Any, program: Program, rdd: Any, patience: float) -> tuple[Outcome, Row]:
    """The outcome's result is the count of the output, and a hash that ignores its order."""
    digests = rdd.mapPartitions(digest(program, by_hand=True))
    with workers_peak() as peak:
        outcome = attempt(sc, lambda: answers.totals(digests.collect()), patience)
    return outcome, {"seconds": outcome.seconds, "peak MB": peak[0] / 2**20}


def _largest_survived(sc: Any, program: Program, data: Staged, most: int) -> tuple[int, Any]:
    """To within a sixth, and with that run's measurement."""
    low, high, best = 0, math.inf, None
    n = data.available(min(200_000, most))
    while low < n and high - low > max(low / 6, paper_data.BATCH):
        plain = data.rdd(sc, n).mapPartitions(program.function)
        outcome, row = _measure(sc, program, plain, 4 + n / 2e5)
        if outcome.failure:
            high = n
        else:
            low, best = n, (outcome, row)
        n = data.available(min(2 * low, most) if high == math.inf else int(low + high) // 2)
    if best is None:
        raise RuntimeError(f"Stock survives no input in {CAP_MB} MB: {outcome.failure}")
    return low, best


def _decorated(sc: Any, program: Program, rdd: Any, expected: Any) -> Row:
    start, before = time.time(), spark_itask.stats(sc).interrupts
    outcome, row = _measure(sc, program, rdd.mapPartitions(program.decorated), 3600)
    if outcome.failure or outcome.result != (expected or outcome.result):
        raise AssertionError(outcome.failure or f"stock gave {expected}, ITask {outcome.result}")
    stats = spark_itask.stats(sc)
    timeline = [sample for sample in stats.timeline if sample.time >= start]
    return {**row, "interrupts": stats.interrupts - before, "timeline": timeline}


def _experiment(sc: Any, program: Program, data: Staged, scale: float) -> Iterator[Row]:
    survived, (stock, row) = _largest_survived(sc, program, data, max(int(6e6 * scale), 1000))
    small = {"input": "small", "records": survived}
    yield {**small, "side": "stock", **row}
    ours = _decorated(sc, program, data.rdd(sc, survived), stock.result)
    yield {**small, "side": "ITask", **ours}

    n = data.available(int(24 * scale * survived))
    if n <= survived:
        return
    large = {"input": "large", "records": n}
    for parts in (math.ceil(1.5 * n / survived) << doubled for doubled in range(3)):
        rdd = program.by_hand(data.rdd(sc, n, parts), parts)
        tuned, row = _measure(sc, program, rdd, 30 + 20 * stock.seconds * n / survived)
        if not tuned.failure:
            yield {**large, "side": "hand-tuned", **row, "partitions": parts}
            break
    ours = _decorated(sc, program, data.rdd(sc, n), tuned.result)
    yield {**large, "side": "ITask", **ours, "checked": not tuned.failure}


def run(
    scale: float = 1.0,
    only: Iterable[str] = PROGRAMS,
    edges: str | Path | None = None,
    text: str | Path | None = None,
) -> list[Row]:
    """Up to four rows a program. ITask's have a `timeline` of the runtime's samples."""
    next(paper_data.lines(edges, text))  # refuses a bad file before Spark starts
    rows = []
    with application(_CAPPED, "local[1]") as sc:
        sc.range(1, numSlices=1).count()
        for name in tqdm(list(only), desc="programs", unit="program"):
            program = PROGRAMS[name]
            if name == "heap sort":
                program = dataclasses.replace(program, by_hand=_sorted_by_hand)
            with tempfile.TemporaryDirectory(prefix="itask-paper-") as place:
                data = Staged(paper_data.records(name, edges, text), Path(place, "records"))
                rows += [{"program": name, **row} for row in _experiment(sc, program, data, scale)]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--only", nargs="+", choices=list(PROGRAMS), default=list(PROGRAMS))
    parser.add_argument("--edges", help="an edge list, in place of the generated web graph")
    parser.add_argument("--text", help="a text, in place of the generated web graph")
    rows = run(**vars(parser.parse_args()))
    harness.show([{name: row[name] for name in row if name != "timeline"} for row in rows])


if __name__ == "__main__":
    main()
