"""Times a job on stock PySpark and on the plugin in one run, and checks that the results agree."""

import argparse
import gc
import inspect
import statistics
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil
from pyspark import cloudpickle

from spark_itask.application import application as _application

Job = Callable[[Any], Any]


@dataclass(frozen=True)
class Timing:
    seconds: float
    result: Any
    seen: Any
    start_seconds: float = 0  # of the tiny job that started the workers


def application(
    conf: Mapping[str, str] | None = None, master: str = "local[2]", **options: Any
) -> Any:
    """A SparkContext whose workers are sent the benchmarks, which they may be unable to import."""
    cloudpickle.register_pickle_by_value(sys.modules["benchmarks"])
    return _application(conf, master, **options)


def start_workers(sc: Any) -> None:
    """Shuffles nothing, so the next job still pays what an application's first shuffle does."""
    sc.range(2, numSlices=2).count()


def workers() -> list[psutil.Process]:
    """The Python workers under this process, and their daemons."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * ("pyspark.daemon" in child.cmdline())
    return found


def status_mb(field: str, process: int | str = "self") -> float:
    """A size in a process's /proc status, such as RssAnon, the memory that is its own."""
    return int(Path(f"/proc/{process}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def clocked(action: Callable[[], Any]) -> tuple[Any, float]:
    """Its result and its seconds."""
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def tiny_shuffle(sc: Any) -> None:
    sc.parallelize([(i, i) for i in range(8)], 2).partitionBy(2).count()


def measure(
    job: Job,
    conf: Mapping[str, str] | None = None,
    repeats: int = 3,
    observe: Job = lambda sc: None,
    verify: Job | None = None,
    warm_up: Job = tiny_shuffle,
) -> Timing:
    """The median time of `job(sc)` in a new application whose workers `warm_up` has started.

    `verify(sc)` is not timed, and adds to the result. `observe(sc)` runs last, to fetch the
    counters that show which route the job took.
    """
    with application(conf) as sc:
        start = timed(partial(warm_up, sc), 1)
        timing = timed(partial(job, sc), repeats, partial(drop_shuffles, sc))
        result = (timing.result, verify(sc)) if verify else timing.result
        return replace(timing, result=result, seen=observe(sc), start_seconds=start.seconds)


@cache
def warm_the_jvm() -> None:
    """Loads Spark's classes, so that the side that runs first does not pay for that."""
    with application() as sc:
        tiny_shuffle(sc)


def first_runs(
    sides: Mapping[str, tuple[Job, Mapping[str, str]]], applications: int, observe: Job, verify: Job
) -> dict[str, Timing]:
    """For each side's job and settings, the median time of the first run in a new application.

    The sides take turns, so that the JVM's warm-up and the machine's load affect all. Each has its
    workers started, and has shuffled nothing yet. The side named "floor" is not verified, and the
    others only in their first application.
    """
    warm_the_jvm()
    runs: dict[str, list[Timing]] = {name: [] for name in sides}
    for turn in range(applications):
        for name, (job, conf) in sides.items():
            check = verify if not turn and name != "floor" else lambda sc: None
            runs[name].append(measure(job, conf, 1, observe, check, start_workers))
            if runs[name][-1].result[0] != runs[name][0].result[0]:
                raise AssertionError(f"two applications of the side {name} disagree")
    return {
        name: replace(
            timings[0],
            seconds=statistics.median(timing.seconds for timing in timings),
            start_seconds=statistics.median(timing.start_seconds for timing in timings),
        )
        for name, timings in runs.items()
    }


def timed(job: Callable[[], Any], repeats: int, tidy: Callable[[], None] = lambda: None) -> Timing:
    """The median time. `tidy` comes between runs that are long enough to leave much behind."""
    times = []
    for _ in range(repeats):
        result, seconds = clocked(job)
        times.append(seconds)
        if seconds > 0.5 and len(times) < repeats:
            tidy()
    return Timing(statistics.median(times), result, None)


def drop_shuffles(sc: Any) -> None:
    """Lets Spark clean up the shuffles that are done, as it does in a long application."""
    gc.collect()
    time.sleep(1.1)  # py4j tells the JVM once a second
    sc._jvm.System.gc()
    time.sleep(0.1)


def speedup(stock: Timing, plugin: Timing) -> float:
    """Stock's time over the plugin's. There is none unless the results are equal."""
    if stock.result != plugin.result:
        raise AssertionError(f"stock gave {stock.result!r:.200}, the plugin {plugin.result!r:.200}")
    return stock.seconds / plugin.seconds


def main(run: Callable[..., list[dict[str, Any]]], cases: Collection[str], **switches: str) -> None:
    """The command line of a benchmark whose `run(scale, only, repeats)` returns rows.

    Each of `switches` names one more argument of `run`, a flag, and gives its help.
    """
    parser = argparse.ArgumentParser(description=inspect.getdoc(inspect.getmodule(run)))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the input's size")
    parser.add_argument("--only", nargs="+", choices=list(cases), default=list(cases))
    parser.add_argument("--repeats", type=int, default=3)
    for name, meaning in switches.items():
        parser.add_argument(f"--{name}", action="store_true", help=meaning)
    options = parser.parse_args()
    flags = {name: getattr(options, name) for name in switches}
    show(run(options.scale, options.only, options.repeats, **flags))


def noted(row: dict[str, Any]) -> dict[str, Any]:
    """Tells of a row as soon as it is measured, since the table may be many minutes away."""
    print(", ".join(f"{name} {_cell(row[name])}" for name in row), file=sys.stderr, flush=True)
    return row


def show(rows: list[dict[str, Any]]) -> None:
    """Prints rows as a Markdown table."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[_cell(row.get(name, "")) for name in names] for row in rows]
    lines = [names, ["---"] * len(names), *cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 100 else f"{value:,.0f}"
    return str(value)
