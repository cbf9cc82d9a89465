"""Runs DataFrame queries for `dataframes`: tunes stock for them, and times them on each side."""

import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

import spark_itask
from benchmarks import answers, harness

BATCH = "spark.sql.execution.arrow.maxRecordsPerBatch"
# While this is on, a scalar UDF gets the Parquet reader's batches, whatever BATCH says.
COLUMNAR_INPUT = "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled"
# Arrow's default pool reserves up to 1 GB of address space, which a worker's limit counts.
SYSTEM_POOL = {"spark.executorEnv.ARROW_DEFAULT_MEMORY_POOL": "system"}
Row = dict[str, Any]
Query = Callable[[Any], Any]  # from a SparkSession to a DataFrame
Side = tuple[harness.Job, Mapping[str, str]]  # a job that takes a SparkSession, and its settings


@contextmanager
def session(conf: Mapping[str, str]) -> Iterator[Any]:
    settings = {"spark.sql.shuffle.partitions": "2", "spark.log.level": "OFF", **conf}
    with harness.application(settings) as sc, SparkSession(sc) as spark:
        yield spark


def digest(query: Query, spark: Any) -> tuple[int, ...]:
    return answers.digest(query(spark))


def outcome(job: harness.Job, conf: Mapping[str, str]) -> str:
    """Either "finishes", or "fails" with the worker's error."""
    with session(conf) as spark:
        try:
            job(spark)
        except (PySparkException, Py4JJavaError) as error:
            return f"fails: {cause(str(error))}"
    return "finishes"


def cause(message: str) -> str:
    """The last Python error in Spark's message, or else the reason that the JVM gives."""
    errors = re.findall(r"^(?:\w+\.)*(\w*(?:Error|Exception|Fail): .*|\w*Error$)", message, re.M)
    in_python = [error for error in errors if not re.match("(Spark|Python|EOF)Exception", error)]
    crash = re.findall(r"Python worker exited unexpectedly[^.\n]*", message)
    line: str = (crash or in_python or [message.strip().partition("\n")[0]])[-1]
    return line if len(line) <= 120 else f"{line[:45]} … {line[-72:]}"


def at_batch_size(job: harness.Job, size: int) -> Side:
    return job, {BATCH: str(size), COLUMNAR_INPUT: "false"}


def seconds_by_size(
    side_at: Callable[[int], Side], conf: Mapping[str, str], sizes: Sequence[int]
) -> dict[int, float]:
    """Stock's best of three times, in one application that has run the job before.

    The sizes ascend, and are tried until one fails or takes 1.5 times as long as the best.
    """
    seconds: dict[int, float] = {}
    with session(conf) as spark:
        for size in (sizes[0], *sizes):
            job, settings = side_at(size)
            for name, value in settings.items():
                spark.conf.set(name, value)
            try:
                runs = [harness.timed(partial(job, spark), 1) for _ in range(3 if seconds else 1)]
            except (PySparkException, Py4JJavaError):
                if not seconds:
                    raise
                break
            seconds[size] = min(run.seconds for run in runs)
            if seconds[size] > 1.5 * min(seconds.values()):
                break
    harness.noted({f"stock at {size}": time for size, time in seconds.items()})
    return seconds


def replays(stats: Any) -> Row:
    if not stats.calls:
        raise AssertionError("the plugin made no interruptible call")
    return {"replays_a_task": stats.replays / max(stats.tasks, 1)}


def requeues(stats: Any) -> Row:
    return {"requeues": stats.requeues}


def compared(
    sides: Mapping[str, Side],
    repeats: int,
    counts: Callable[[Any], Row] = replays,
    runs: Sequence[str] = ("first", "second"),
) -> list[Row]:
    """A row for each side but "stock". They take turns in one JVM, with a new application each.

    `counts` reads the plugin's stats after a first run. The row has the most that it saw.
    """
    timings: dict[str, list[list[harness.Timing]]] = {name: [] for name in sides}
    counted: dict[str, list[Row]] = {name: [] for name in sides}
    for turn in range(repeats):
        for name in reversed(list(sides)) if turn % 2 else sides:
            job, conf = sides[name]
            with session(conf) as spark:
                first, stats = harness.timed(partial(job, spark), 1), spark_itask.stats(spark)
                later = [harness.timed(partial(job, spark), 1) for _ in runs[1:]]
            timings[name].append([first, *later])
            if name != "stock":
                counted[name].append(counts(stats))
            elif stats.tasks:
                raise AssertionError("the plugin ran on stock's side")
    rows, stock = [], timings.pop("stock")
    for name, own in timings.items():
        row: Row = {"case": name}
        for at, run in enumerate(runs):
            for theirs, ours in zip(stock, own, strict=True):
                harness.speedup(theirs[at], ours[at])
            before, after = (statistics.median(t[at].seconds for t in s) for s in (stock, own))
            row |= {f"stock_{run}_s": before, f"{run}_s": after, f"{run}_ratio": after / before}
        row |= {key: max(seen[key] for seen in counted[name]) for key in counted[name][0]}
        rows.append(harness.noted(row))
    return rows
