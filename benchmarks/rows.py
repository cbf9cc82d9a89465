"""Rows between the JVM and Python: plain UDFs, df.rdd, createDataFrame and collect.

Each side runs the jobs in turn in a new application with a new JVM, on tables that it has cached.
A time is a job's first run there. The floor does the least that crosses the same way, in an
application of its own.
"""

import datetime
import hashlib
import importlib
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import zc_serializer
from benchmarks import aggregate_udfs, harness
from benchmarks.answers import digest
from spark_itask.application import OPERATORS, ZC

SCHEMA = "id long, name string, price double, day date, at timestamp, tags array<int>"
COLUMNS = [
    "id",
    "concat('customer ', id % 50000) AS name",
    "id % 1000 / 4 AS price",
    "date_add(DATE '2020-01-01', int(id % 1500)) AS day",
    "timestamp_micros(1600000000000000 + id * 97000003) AS at",
    "array(int(id % 7), int(id % 11), int(id % 13)) AS tags",
]
WIDE = [f"id * {n} AS c{n}" if n % 2 else f"string(id + {n}) AS c{n}" for n in range(200)]
LARGE = ["id", "repeat(md5(string(id)), 2048) AS text"]
Job = Callable[["Tables"], Callable[[], Any]]
"""Prepares its input, and gives what is timed."""


class Tables:
    def __init__(self, spark: Any, scale: float, directory: Path) -> None:
        self.spark, self.scale, self.directory = spark, scale, directory
        self.count = max(int(1_000_000 * scale), 10)

    def made(self, columns: list[str], rows: int) -> Any:
        table = self.spark.range(0, max(rows, 10), 1, 4).selectExpr(*columns).cache()
        table.count()
        return table

    @cached_property
    def main(self) -> Any:
        return self.made(COLUMNS, self.count)

    @cached_property
    def wide(self) -> Any:
        return self.made(WIDE, self.count // 20)

    @cached_property
    def large(self) -> Any:
        return self.made(LARGE, self.count // 125)

    @cached_property
    def parquet(self) -> str:
        path = str(self.directory / "input")
        self.spark.range(0, self.count, 1, 4).selectExpr(*COLUMNS).write.parquet(path)
        return path


def applied(function: Any, returns: str, column: str, **options: Any) -> Job:
    def job(tables: Tables) -> Callable[[], Any]:
        table, udf = tables.main, F.udf(function, returns, **options)
        return lambda: digest(table.select(udf(F.expr(column)).alias("v")))

    return job


def passed(returns: str, column: str) -> Job:
    """An `arrow_udf` that gives its input back, or a struct's first field."""

    def job(tables: Tables) -> Callable[[], Any]:
        same = (lambda struct: struct.field(0)) if returns == "long" else lambda values: values
        table, udf = tables.main, F.arrow_udf(same, returns)  # type: ignore[call-overload]
        return lambda: digest(table.select(udf(F.expr(column)).alias("v")))

    return job


def on(table: str, action: Callable[[Any], Any]) -> Job:
    def job(tables: Tables) -> Callable[[], Any]:
        frame = getattr(tables, table).select("*")  # a new one has no `rdd` yet
        return lambda: action(frame)

    return job


def records(start: int, end: int, internal: bool = False) -> Iterator[tuple[Any, ...]]:
    days = [datetime.date(2020, 1, 1) + datetime.timedelta(n) for n in range(1500)]
    first, step = datetime.datetime(2020, 9, 13), datetime.timedelta(microseconds=97_000_003)
    for i in range(start, end):
        day, at = (i % 1500, i * 97_000_003) if internal else (days[i % 1500], first + i * step)
        yield i, f"customer {i % 50000}", i % 1000 / 4, day, at, [i % 7, i % 11, i % 13]


def from_rdd(schema: Any, internal: bool = False) -> Job:
    def job(tables: Tables) -> Callable[[], Any]:
        spark, each = tables.spark, tables.count // 4
        parts = spark.sparkContext.range(4, numSlices=4)
        rdd = parts.flatMap(lambda part: records(part * each, (part + 1) * each, internal))
        return lambda: digest(spark.createDataFrame(rdd, schema, verifySchema=not internal))

    return job


def from_list(tables: Tables) -> Callable[[], Any]:
    rows = list(records(0, tables.count // 10))
    return lambda: digest(tables.spark.createDataFrame(rows))


def udtf(**options: Any) -> Job:
    class Visits:
        def eval(self, at: datetime.datetime, tags: list[int]) -> Iterator[tuple[Any, ...]]:
            return ((tag, at + datetime.timedelta(tag)) for tag in tags)

    def job(tables: Tables) -> Callable[[], Any]:
        share = 50 if options["useArrow"] else 5
        tables.main.where(f"id % {share} = 0").createOrReplaceTempView("visitors")
        function = F.udtf(Visits, returnType="tag int, due timestamp", **options)
        tables.spark.udtf.register("visits", function)
        query = "SELECT v.* FROM visitors, LATERAL visits(at, tags) v"
        return lambda: digest(tables.spark.sql(query))

    return job


def ten_rows(tables: Tables) -> Callable[[], Any]:
    """Forty times, since one takes a few milliseconds."""
    frame = tables.main
    return lambda: [row for _ in range(40) for row in frame.take(10)]


def pipeline(tables: Tables) -> Callable[[], Any]:
    spark, source, target = tables.spark, tables.parquet, str(tables.directory / "output")

    def run() -> Any:
        pairs = spark.read.parquet(source).rdd.map(
            lambda r: ((r.name, r.day.year), (r.price, r.at))
        )
        totals = pairs.reduceByKey(lambda a, b: (a[0] + b[0], max(a[1], b[1])))
        rows = totals.map(lambda pair: (*pair[0], *pair[1]))
        rows.toDF(["name", "year", "total", "last"]).write.parquet(target)
        return lambda: digest(spark.read.parquet(target))

    return run


def grouped(job: aggregate_udfs.Job) -> Job:
    return lambda tables: job(tables.spark, tables.scale)


HOUR = datetime.timedelta(hours=1)
UDFS: dict[str, tuple[Any, str, str]] = {
    "string": (lambda name: name.upper(), "string", "name"),
    "array": (lambda name: name.split(), "array<string>", "name"),
    "timestamp": (lambda at: at + HOUR, "timestamp", "at"),
    "struct": (lambda row: row.price * len(row.tags), "double", "struct(*)"),
}
JOBS: dict[str, Job] = {
    "ten-rows": ten_rows,  # first, since its time is mostly that of the JVM warming up
    **{f"udf-{name}": applied(*udf) for name, udf in UDFS.items()},
    "rdd": on("main", lambda frame: frame.rdd.map(lambda r: r.price).sum()),
    "create": from_rdd(SCHEMA),
    "collect": on("main", lambda frame: frame.collect()),
    **{name: grouped(job) for name, job in aggregate_udfs.JOBS.items()},
    **{f"pickled-{name}": applied(*UDFS[name], useArrow=False) for name in ("timestamp", "struct")},
    "udtf": udtf(useArrow=False),
    "udtf-arrow": udtf(useArrow=True),
    "create-list": from_list,
    "wide-rdd": on("wide", lambda frame: frame.rdd.map(lambda r: r.c199).sum()),
    "wide-collect": on("wide", lambda frame: frame.collect()),
    "large-rdd": on("large", lambda frame: frame.rdd.map(lambda r: len(r.text)).sum()),
    "pipeline": pipeline,
}
FLOORS: dict[str, Job] = {
    "udf-string": passed("string", "name"),
    "udf-timestamp": passed("timestamp", "at"),
    "udf-struct": passed("long", "struct(*)"),
    "create": from_rdd(SCHEMA.replace("date", "int").replace("timestamp", "long"), internal=True),
    "collect": on("main", lambda frame: frame.toArrow().num_rows),
    **{name: grouped(job) for name, job in aggregate_udfs.FLOORS.items()},
}
ON_SAIL = [name for name in JOBS if name.startswith("udf-")] + ["collect", "aggregate"]
SAIL = "SPARK_ITASK_SAIL"
"""Names another Python, which has psutil, pysail and pyspark-client."""


def comparable(result: Any) -> Any:
    """A long list is hashed, and a function is called. Neither is timed."""
    if callable(result):
        return result()
    if not isinstance(result, list):
        return result
    hashed, rows = hashlib.sha256(), iter(result)
    while some := list(islice(rows, 1000)):
        hashed.update(repr([(*row,) if isinstance(row, tuple) else row for row in some]).encode())
    return hashed.hexdigest()


def worker_mb() -> int:
    """The most that one of the present workers has held."""
    peaks = [0]
    for worker in harness.workers():
        with suppress(OSError, IndexError):
            peaks.append(int(harness.status_mb("VmHWM", worker.pid)))
    return max(peaks)


def timings(tables: Tables, jobs: dict[str, Job]) -> dict[str, tuple[float, Any, int]]:
    found = {}
    for name, job in jobs.items():
        result, seconds = harness.clocked(job(tables))
        found[name] = seconds, comparable(result), worker_mb()
        del result
    return found


def on_spark(side: str, scale: float, names: list[str], directory: Path) -> Any:
    conf = {
        "spark.sql.shuffle.partitions": "4",
        **({**ZC, **OPERATORS} if side == "plugin" else {}),
    }
    with harness.application(conf) as sc:
        tables = Tables(SparkSession(sc), scale, directory)
        tiny = Tables(tables.spark, 0, directory)  # starts the workers, which import pyarrow
        passed("string", "name")(tiny)()
        harness.start_workers(sc)
        jobs, before = FLOORS if side == "floor" else JOBS, zc_serializer.stats(sc).converted_rows
        found = timings(tables, {name: jobs[name] for name in names})
        converted = zc_serializer.stats(sc).converted_rows - before  # with a row for each digest
    if side == "plugin" and converted <= len(names) and set(names) - set(aggregate_udfs.JOBS):
        raise AssertionError("the converter did not run")
    return found


def on_sail(scale: float, names: list[str], directory: Path) -> Any:
    """Sail has no cache, so it reads the rows from Parquet."""
    server = importlib.import_module("pysail.spark").SparkConnectServer()
    server.start()
    spark = SparkSession.builder.remote("sc://{}:{}".format(*server.listening_address)).create()
    tables = Tables(spark, scale, directory)
    passed("string", "name")(Tables(spark, 0, directory))()
    tables.main = spark.read.parquet(tables.parquet)
    found = timings(tables, {name: JOBS[name] for name in names})
    spark.stop()
    server.stop()
    return found


def side_apart(side: str, scale: float, names: list[str]) -> dict[str, tuple[float, Any, int]]:
    """In a process of its own, so that no side has another's warm JVM."""
    python = os.environ[SAIL] if side == "sail" else sys.executable
    with tempfile.TemporaryDirectory() as directory:
        code = f"from benchmarks import rows; rows.save({side!r}, {scale}, {names}, {directory!r})"
        path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        variables = {"PYTHONPATH": path, "PYSPARK_SUBMIT_ARGS": "--driver-memory 4g pyspark-shell"}
        if side == "sail":  # pyspark-client looks for one, and uses nothing in it
            variables["SPARK_HOME"] = directory
        subprocess.run([python, "-c", code], check=True, env={**os.environ, **variables})
        found: dict[str, tuple[float, Any, int]] = pickle.loads(
            Path(directory, "found").read_bytes()
        )
    return found


def save(side: str, scale: float, names: list[str], directory: str) -> None:
    arguments = scale, names, Path(directory)
    found = on_sail(*arguments) if side == "sail" else on_spark(side, *arguments)
    Path(directory, "found").write_bytes(pickle.dumps(found))


def run(scale: float, only: Collection[str], repeats: int) -> list[dict[str, Any]]:
    sides = {"stock": JOBS, "plugin": JOBS, "floor": FLOORS, "sail": ON_SAIL * (SAIL in os.environ)}
    runs: dict[str, list[Any]] = {side: [] for side in sides}
    for _ in range(repeats):
        for side, known in sides.items():
            if names := [name for name in only if name in known]:
                runs[side].append(side_apart(side, scale, names))
    rows = []
    for name in only:
        if len({repr(found[name][1]) for found in runs["stock"] + runs["plugin"]}) != 1:
            raise AssertionError(f"{name} gives other results than on stock")
        seconds = {
            side: statistics.median(found[name][0] for found in runs[side])
            for side in sides
            if name in sides[side]
        }
        row = {"case": name, "speedup": seconds["stock"] / seconds["plugin"], **seconds}
        rows.append({**row, "worker_mb": max(found[name][2] for found in runs["plugin"])})
    return rows


if __name__ == "__main__":
    harness.main(run, JOBS)
