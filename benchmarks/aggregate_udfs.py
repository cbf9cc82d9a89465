"""The jobs with aggregate and window UDFs that `rows` times.

Each takes a session and a scale, caches its input, and returns the function to time. `FLOORS`
gather the same values in the JVM, and call no Python.
"""

from collections.abc import Callable
from typing import Any

import pandas as pd
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from benchmarks.answers import digest

CORES = 2
ROWS = 200_000
GROUP_ROWS = 4
PARTITION_ROWS = 200
FRAME_ROWS = 10

Job = Callable[[SparkSession, float], Callable[[], Any]]


def mean(prices: pd.Series) -> float:
    return prices.mean()  # type: ignore[no-any-return]


def _in_python() -> Column:
    return F.pandas_udf(mean, "double")("price")  # type: ignore[call-overload, no-any-return]


def _sales(spark: SparkSession, scale: float, rows_a_shop: int) -> DataFrame:
    """Already partitioned by shop, or Spark would give so small a shuffle to one task."""
    shops = max(int(ROWS * scale) // rows_a_shop, 1)
    numbers = spark.range(shops * rows_a_shop, numPartitions=CORES)
    # Whole numbers, whose sum does not depend on the order of the rows.
    sales = numbers.selectExpr("id", f"id % {shops} as shop", "double(id % 1009) as price")
    sales = sales.repartition(CORES, "shop").cache()
    sales.count()
    return sales


def _by_group(value: Callable[[], Column]) -> Job:
    def prepare(spark: SparkSession, scale: float) -> Callable[[], Any]:
        groups = _sales(spark, scale, GROUP_ROWS).groupBy("shop")
        return lambda: digest(groups.agg(value().alias("value")))

    return prepare


def _over_window(value: Callable[[], Column]) -> Job:
    def prepare(spark: SparkSession, scale: float) -> Callable[[], Any]:
        sales = _sales(spark, scale, PARTITION_ROWS)
        window = Window.partitionBy("shop").orderBy("id").rowsBetween(1 - FRAME_ROWS, 0)
        return lambda: digest(sales.select("id", value().over(window).alias("value")))

    return prepare


def _in_the_jvm() -> Column:
    return F.collect_list("price")


JOBS: dict[str, Job] = {"aggregate": _by_group(_in_python), "window": _over_window(_in_python)}
FLOORS: dict[str, Job] = {"aggregate": _by_group(_in_the_jvm), "window": _over_window(_in_the_jvm)}
