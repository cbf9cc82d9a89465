"""The jobs of benchmarks.operators in Spark's DataFrame API and in Dask Bag, on two cores.

It needs `pip install "dask[distributed]"`. The DataFrame jobs make and read their records in the
JVM and run no Python, which is why they are the thing to use wherever a job can be put that way.
"""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from pyspark.sql import Observation, SparkSession, functions

from benchmarks import answers, harness, operators
from benchmarks.operators import MAPS, PRIME, REDUCERS, STEP
from spark_itask.application import OPERATORS, ZC

CASES = ("reduceByKey", "groupByKey", "join", "sortByKey")
SQL = {"spark.sql.shuffle.partitions": str(REDUCERS)}


def frame(name: str, scale: float, side: int, sc: Any) -> Any:
    total, keys = operators.sizes(operators.CASES[name], scale)
    numbers = SparkSession(sc).range(side * total, (side + 1) * total, 1, MAPS)
    return numbers.selectExpr(
        f"concat('key', id * {STEP} % {PRIME} % {keys}) AS key", f"id AS value{side}"
    )


def sorted_frame(scale: float, sc: Any) -> Any:
    return frame("sortByKey", scale, 0, sc).orderBy("key")


def in_dataframes(name: str, scale: float, sc: Any) -> tuple[int, ...]:
    first, second = (frame(name, scale, side, sc) for side in range(2))
    if name == "reduceByKey":
        result = first.groupBy("key").agg(functions.sum("value0").alias("value"))
    elif name == "groupByKey":
        groups = first.groupBy("key").agg(functions.collect_list("value0").alias("values"))
        result = groups.selectExpr("aggregate(values, 0L, (a, b) -> a + b) AS value")
    elif name == "join":
        result = first.join(second, "key").selectExpr("value0 + value1 AS value")
    else:
        # The optimizer drops a sort under a sum, so the rows are added up on their way to nowhere.
        seen = Observation()
        sums = functions.count("*").alias("count"), functions.sum("value0").alias("total")
        sorted_frame(scale, sc).observe(seen, *sums).write.format("noop").mode("overwrite").save()
        return seen.get["count"], seen.get["total"]
    return tuple(result.selectExpr("count(*)", "coalesce(sum(value), 0)").collect()[0])


def order(scale: float, sc: Any) -> tuple[int, ...]:
    return operators.contents("sortByKey", sorted_frame(scale, sc).rdd)


def in_rdds(name: str, scale: float, sc: Any) -> tuple[int, ...]:
    return answers.totals(operators.job(name, scale, sc))


def in_bags(name: str, scale: float) -> tuple[int, ...]:
    import dask.bag

    case, key = operators.CASES[name], operator.itemgetter(0)
    make = partial(operators.pairs, operators.sizes(case, scale)[1])
    first, second = (
        dask.bag.from_sequence(operators.spans(case, scale, side), npartitions=MAPS).map_partitions(
            lambda spans: list(make(spans))
        )
        for side in range(2)
    )
    if name == "reduceByKey":
        result = first.foldby(key, lambda total, pair: total + pair[1], 0, operator.add, 0)
    elif name == "groupByKey":
        groups = first.groupby(key, shuffle="tasks")
        result = groups.map(lambda group: (group[0], [pair[1] for pair in group[1]]))
    else:
        joined = first.join(second.repartition(npartitions=1), key)
        result = joined.map(lambda both: (both[0][0], (both[0][1], both[1][1])))
    summaries = result.map_partitions(lambda part: list(operators.summary(case.measure, part)))
    return answers.totals(summaries.compute())


def time_on_dask(job: Callable[[], Any], repeats: int) -> harness.Timing:
    from distributed import Client

    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as c:
        # The workers import this package before the clock starts.
        c.run(operators.sizes, operators.CASES["tiny"], 1)
        return harness.timed(job, repeats)


def run(
    scale: float = 1.0, only: Iterable[str] = CASES, repeats: int = 3, headline: bool = False
) -> list[dict[str, Any]]:
    table = []
    for name in only:
        plugin_order = frame_order = None
        if name == "sortByKey":  # sums cannot show an order, so one more run, not timed, does
            plugin_order, frame_order = (
                partial(operators.verify, name, scale),
                partial(order, scale),
            )
        measure = partial(harness.measure, repeats=repeats)
        plugin = measure(partial(in_rdds, name, scale), {**OPERATORS, **ZC}, verify=plugin_order)
        others = {
            "dataframe_s": measure(partial(in_dataframes, name, scale), SQL, verify=frame_order)
        }
        if name != "sortByKey" and not headline:  # a bag cannot be sorted
            others["dask_bag_s"] = time_on_dask(partial(in_bags, name, scale), repeats)
        row: dict[str, Any] = {"case": name, "plugin_s": plugin.seconds}
        for label, timing in others.items():
            harness.speedup(timing, plugin)
            row[label] = timing.seconds
        table.append(harness.noted(row))
    return table


if __name__ == "__main__":
    harness.main(run, CASES, headline="leaves out Dask, which takes minutes")
