"""Times a job on stock PySpark and on the plugin in one run, and checks that the results agree."""

import argparse
import inspect
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from spark_itask.application import application

Job = Callable[[Any], Any]


@dataclass(frozen=True)
class Timing:
    seconds: float
    result: Any
    seen: Any


def measure(
    job: Job,
    conf: Mapping[str, str] | None = None,
    master: str = "local[2]",
    repeats: int = 3,
    observe: Job = lambda sc: None,
) -> Timing:
    """The median time of `job(sc)` in a new application whose workers have been started.

    `observe(sc)` runs last, to fetch the counters that show which route the job took.
    """
    with application(conf, master) as sc:
        sc.parallelize([(i, i) for i in range(8)], 2).partitionBy(2).count()
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            result = job(sc)
            times.append(time.perf_counter() - start)
            sc._jvm.System.gc()  # lets Spark drop the shuffle, as a long application would
        return Timing(statistics.median(times), result, observe(sc))


def speedup(stock: Timing, plugin: Timing) -> float:
    """Stock's time over the plugin's. There is none unless the results are equal."""
    if stock.result != plugin.result:
        raise AssertionError(f"stock gave {stock.result!r:.200}, the plugin {plugin.result!r:.200}")
    return stock.seconds / plugin.seconds


def main(run: Callable[..., list[dict[str, Any]]], cases: Collection[str]) -> None:
    """The command line of a benchmark whose `run(scale, only, repeats)` returns rows."""
    parser = argparse.ArgumentParser(description=inspect.getdoc(inspect.getmodule(run)))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the input's size")
    parser.add_argument("--only", nargs="+", choices=list(cases), default=list(cases))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    show(run(options.scale, options.only, options.repeats))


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
