"""Times a job on stock PySpark and on the plugin in one run, and checks that the results agree."""

import statistics
import time
from collections.abc import Callable, Mapping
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
