"""Jobs in an executor of 1,408 MB, under a monitor that applies YARN's rule.

A fresh JVM has barely touched its heap, and a full one holds all of it. `stock` and `plugin` are
seconds, or say how the job ended.
"""

import operator
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import spark_itask
from benchmarks import harness, itask, shared_models
from benchmarks.operators_memory import digested, members, numbers, text, values
from benchmarks.programs import PROGRAMS, Program
from benchmarks.yarn_monitor import FULL_JVM, MB, Monitor, container
from spark_itask.application import OPERATORS, ZC

BOTH = {**OPERATORS, **ZC}
Row = dict[str, Any]
Job = Callable[[Any, float], Any]


def few_keys(sc: Any, scale: float) -> Any:
    return sorted(numbers(sc, 100_000, lambda i: (i % 1000, 1)).reduceByKey(operator.add).collect())


def many_keys(sc: Any, scale: float) -> Any:
    pairs = numbers(sc, int(2_000_000 * scale), lambda i: (i, text(i, 100)))
    return digested(pairs.reduceByKey(max), values)


def groups(sc: Any, scale: float) -> Any:
    """500 MB."""
    pairs = numbers(sc, int(1_000_000 * scale), lambda i: (i % 100_003, text(i, 500)))
    return digested(pairs.groupByKey(), members)


def outer(sc: Any, scale: float) -> Any:
    """One native call of 1.6 GB in each of two tasks."""

    def sums(ids: pd.Series) -> pd.Series:
        return pd.Series(np.outer(ids, np.ones(int(20_000 * scale))).sum(axis=1))

    ids = SparkSession(sc).range(20_000, numPartitions=2)
    return ids.select(F.sum(F.pandas_udf(sums, "double")("id"))).first()[0]  # type: ignore[call-overload, index]


def broadcast(sc: Any, scale: float) -> Any:
    """An array of 550 MB, which YARN counts in each worker that has read it."""
    shared = sc.broadcast(np.ones(int(550 * MB * scale), "int8"))

    def total(_: Any) -> int:
        found = int(np.count_nonzero(shared.value))
        time.sleep(1)  # stands for the task's other work
        return found

    try:
        return sc.range(2, numSlices=2).map(total).collect()
    finally:
        shared.destroy()


def program(own: Program, sc: Any, scale: float) -> Any:
    """Decorated where the plugin is on."""
    count, records = int(2_000_000 * scale), own.records
    function = own.decorated if sc.getConf().contains("spark.itask.operators") else own.function
    parts = sc.range(2, numSlices=2).flatMap(lambda part: records(count, part, 2))
    return parts.mapPartitions(function).mapPartitions(itask.digest(own)).collect()


JOBS: dict[str, Job] = {
    "1,000 keys": few_keys,
    "reduceByKey": many_keys,
    "groupByKey": groups,
    **{name: partial(program, own) for name, own in PROGRAMS.items()},
    "np.outer": outer,
    "broadcast": broadcast,
}


def timed(job: Job, scale: float, sc: Any, monitor: Monitor) -> tuple[float | str, Any]:
    monitor.reset()
    start = time.perf_counter()
    try:
        result = job(sc, scale)
    except Exception as error:
        if not (monitor.kills or "CannotFitError" in str(error)):
            raise
        return "executor killed" if monitor.kills else "cannot fit", None
    return ("executor killed", None) if monitor.kills else (time.perf_counter() - start, result)


def in_turn(jobs: Mapping[str, Job], conf: Mapping[str, str], scale: float, **how: Any) -> Row:
    """Each job's outcome and result. They share an application until its executor is killed."""
    found, waiting = {}, list(jobs)
    while waiting:
        with container(conf, **how) as (sc, monitor):
            harness.start_workers(sc)
            while waiting and not monitor.kills:
                found[waiting[0]] = timed(jobs[waiting[0]], scale, sc, monitor)
                waiting.pop(0)
    return found


def survival(scale: float, repeats: int) -> list[Row]:
    rows, expected = [], in_turn(JOBS, {}, scale, kills=False)
    for jvm, conf in {"fresh": {}, "full": FULL_JVM}.items():
        stock, plugin = (in_turn(JOBS, {**conf, **side}, scale) for side in ({}, BOTH))
        for name, (outcome, result) in plugin.items():
            if result is not None and result != expected[name][1]:
                raise AssertionError(f"{name} gives {result}, and stock {expected[name][1]}")
            row = {"case": name, "jvm": jvm, "stock": stock[name][0], "plugin": outcome}
            rows.append(harness.noted(row))
    return rows


def setting(scale: float, repeats: int) -> list[Row]:
    row: Row = {"case": "np.outer, spark.itask.memory=700m"}
    results = []
    for side, conf in {"stock": {}, "plugin": {**BOTH, "spark.itask.memory": "700m"}}.items():
        with container(conf, overhead_mb=8192) as (sc, monitor):
            row[side], result = timed(outer, scale, sc, monitor)
            row[f"{side}_python_mb"] = monitor.peak_python // MB
            results.append(result)
    assert results[0] == results[1], results
    return [harness.noted(row)]


def holding(sc: Any, scale: float) -> Any:
    def hold(_: Any) -> int:
        held = b"x" * (200 * MB)
        time.sleep(1)
        return len(held)

    return sc.range(2, numSlices=2).map(hold).collect()


def tight(scale: float, repeats: int) -> list[Row]:
    """The container is 16 MB larger than stock's peak, on a full JVM."""
    rows = []
    for name, job in {"1,000 keys": few_keys, "reduceByKey": many_keys, "200 MB": holding}.items():
        with container(FULL_JVM, kills=False) as (sc, monitor):
            stock, expected = timed(job, scale, sc, monitor)
        overhead = ceil(monitor.peak / MB) + 16 - 1024
        with container({**FULL_JVM, **BOTH}, overhead) as (sc, monitor):
            plugin, result = timed(job, scale, sc, monitor)
            requeues = spark_itask.stats(sc).requeues
        assert result in (None, expected)
        row = {"case": f"{name}, 16 MB to spare", "stock": stock, "plugin": plugin}
        rows.append(harness.noted({**row, "requeues": requeues}))
    return rows


def spills(scale: float, repeats: int) -> list[Row]:
    with container(BOTH) as (sc, monitor):
        seconds, _ = timed(groups, scale, sc, monitor)
        full = monitor.at_first_spill and round(100 * monitor.at_first_spill / monitor.limit)
        spilled = spark_itask.stats(sc).bytes_spilled // MB
    row = {"case": "groupByKey, spills", "plugin": seconds, "spilled_mb": spilled}
    return [harness.noted({**row, "percent_full_at_first_spill": full or "no spill"})]


def peaks(scale: float, repeats: int) -> list[Row]:
    def growing(sc: Any, scale: float) -> Any:
        def grow(_: Any) -> None:
            held = []
            while True:
                held.append(b"x" * (8 * MB))
                time.sleep(0.01)

        return sc.range(1, numSlices=1).foreach(grow)

    rows = []
    for name, job in {"a success": holding, "a death": growing}.items():
        with container(BOTH) as (sc, monitor):
            outcome, _ = timed(job, scale, sc, monitor)
            ours, theirs = spark_itask.stats(sc).peak_memory // MB, monitor.peak_worker // MB
        row = {"case": f"the peak after {name}", "plugin": outcome}
        rows.append(harness.noted({**row, "report_mb": ours, "monitor_mb": theirs}))
    return rows


def watching(scale: float, repeats: int) -> list[Row]:
    """The same job in one application, with and without a limit for the watchdog to keep."""
    times: dict[str, list[float]] = {"8g": [], "": []}
    with harness.application(BOTH) as sc:
        expected = many_keys(sc, scale)
        for turn in range(4 * repeats):
            for limit in sorted(times, reverse=bool(turn % 2)):
                sc.setLocalProperty("spark.itask.memory", limit or None)
                timing = harness.timed(partial(many_keys, sc, scale), 1)
                assert timing.result == expected
                times[limit].append(timing.seconds)
    ratios = map(operator.truediv, times["8g"], times[""])
    return [harness.noted({"case": "watching", "ratio": statistics.median(ratios)})]


CASES = {
    "survival": survival,
    "setting": setting,
    "tight": tight,
    "spills": spills,
    "models": shared_models.run,
    "peaks": peaks,
    "watching": watching,
}


def run(scale: float, only: Collection[str], repeats: int) -> list[Row]:
    return [row for name in only for row in CASES[name](scale, repeats)]


if __name__ == "__main__":
    harness.main(run, CASES)
