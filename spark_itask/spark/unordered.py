"""Tells Spark when a task may give its records in another order the next time that it runs.

`repartition` deals by position. After a lost map output Spark reruns that map alone, which would
lose and repeat records, unless it knows the input to be unordered, as a shuffle's is. Then it runs
the whole stage again, or fails the job if results have already been used.
"""

import functools
from typing import Any

from pyspark import RDD


@functools.cache
def patch_coalesce() -> None:
    """Does nothing for an application until it sends such a task to its executors."""
    stock = RDD.coalesce

    @functools.wraps(stock)
    def coalesce(self: Any, numPartitions: Any, shuffle: Any = False) -> Any:
        result = stock(self, numPartitions, shuffle)
        return safe_to_retry(self, result, numPartitions) if shuffle else result

    RDD.coalesce = coalesce  # type: ignore[method-assign]


def safe_to_retry(rdd: Any, repartitioned: Any, partitions: int) -> Any:
    sc, serializer = rdd.ctx, repartitioned._jrdd_deserializer
    if not getattr(sc, "_itask_unordered", False) or rdd._is_barrier():
        return repartitioned
    if rdd.is_checkpointed and rdd.getCheckpointFile():  # the way out that Spark's error names
        return repartitioned
    spark, frames = sc._jvm.org.apache.spark, rdd._reserialize(serializer)._jrdd
    # An RDD is as unordered as its parents, and a shuffle with no partitions has no task to run.
    nothing = spark.api.java.JavaPairRDD.fromJavaRDD(sc._jsc.emptyRDD())
    parents = [frames.rdd(), nothing.partitionBy(spark.HashPartitioner(0)).rdd()]
    union = spark.rdd.UnionRDD(sc._jsc.sc(), sc._jvm.PythonUtils.toSeq(parents), frames.classTag())
    return RDD(union.toJavaRDD().coalesce(partitions, True), sc, serializer)
