"""Knows which RDDs may give their records in another order the next time that they are computed."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from pyspark import RDD

from _spark_plugin.host import rdds
from _spark_plugin.host.features import Feature

_OTHERWISE = "repartition and randomSplit stay as they are, so sort after key= or an ITask"
_NEEDS = {
    **rdds.NEEDS,
    "rdd:RDD._reserialize": "",
    "rdd:RDD.coalesce": "numPartitions shuffle _batchSize",
    "rdd:RDD.randomSplit": "",
    "rdd:PipelinedRDD._jrdd": "_jrdd_val func",
}
BY_POSITION = Feature("repartition and randomSplit", _OTHERWISE, _NEEDS)
WATCH = Feature("sorting unordered input", _OTHERWISE, _NEEDS)
Answer = Callable[[set[int]], bool]
"""Takes the ids of the objects that are known to lead to no such task, and adds to them."""
_pickling = threading.local()
_answers: dict[int, Answer] = {}
"""By id. They are never dropped, so stages with the same code must share one."""
_stages: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""For each context, a weak map from the JVM's RDDs that may have such a task to an answer's id.

It is in the JVM, since a lineage keeps an RDD there long after Python has dropped its own.
"""


def always(seen: set[int]) -> bool:
    return True


def note_pickled() -> None:
    """Says that the stage which this thread is pickling has such a task."""
    _pickling.unordered = True


def watch_stages(examine: Callable[[Any], Answer | None]) -> None:
    """`examine(function)` looks for such a task where pickling does not go. None is no."""
    WATCH.install({"rdd:PipelinedRDD._jrdd": functools.partial(_noting, examine)})


def _noting(examine: Callable[[Any], Answer | None], stock: Any) -> property:
    build = stock.fget

    @functools.wraps(build)
    def noting(stage: Any) -> Any:
        if stage._jrdd_val:
            return build(stage)
        outer, _pickling.unordered = getattr(_pickling, "unordered", False), False
        try:
            built = build(stage)
            answer = always if _pickling.unordered else examine(stage.func)
        finally:
            _pickling.unordered = outer
        if answer:
            _answers[id(answer)] = answer
            _stages_of(stage.ctx).put(built.rdd(), id(answer))
        return built

    return property(noting)


def _stages_of(sc: Any) -> Any:
    if sc not in _stages:
        util = sc._jvm.java.util
        _stages.setdefault(sc, util.Collections.synchronizedMap(util.WeakHashMap()))
    return _stages[sc]


def is_unordered(rdd: Any) -> bool:
    """Spark itself promises no order after a shuffle, and a checkpoint is not computed again."""
    if not WATCH.is_on:
        return False
    # Through a child, so that the user's RDD is still pickled only when a job needs it.
    child = rdd.mapPartitions(iter)
    waiting, seen = [rdds.build_extra_stage(child, child._jrdd_deserializer).rdd()], set()
    searched: set[int] = set()
    while waiting and rdd.ctx in _stages:
        if (number := (jvm_rdd := waiting.pop()).id()) in seen or jvm_rdd.isCheckpointed():
            continue
        if (answer := _answers.get(_stages[rdd.ctx].get(jvm_rdd))) and answer(searched):
            return True
        seen.add(number)
        dependencies = jvm_rdd.dependencies()
        for dependency in map(dependencies.apply, range(dependencies.size())):
            if dependency.getClass().getSimpleName() != "ShuffleDependency":
                waiting.append(dependency.rdd())
    return False


def frame_length(sc: Any) -> int:
    """The records that stock's `repartition` deals together."""
    length: int = min(10, sc._batchSize or 1024)
    return length


def repartition(rdd: Any, partitions: int, frames: Any, is_unordered: bool) -> Any:
    """Stock's, with the serializer `frames`."""
    jrdd = rdd._reserialize(frames)._jrdd
    if is_unordered and not rdd._is_barrier():
        # No sort helps if the records themselves differ, as an ITask's partial sums do.
        jrdd = _as_unordered_to_spark(rdd.ctx, jrdd)
    return RDD(jrdd.coalesce(partitions, True), rdd.ctx, frames)


def _as_unordered_to_spark(sc: Any, jrdd: Any) -> Any:
    """After a lost map of a repartition of it, Spark reruns the whole stage or fails the job."""
    # An RDD is as unordered as its parents, and a shuffle with no partitions has no task to run.
    spark = sc._jvm.org.apache.spark
    nothing = spark.api.java.JavaPairRDD.fromJavaRDD(sc._jsc.emptyRDD())
    parents = [jrdd.rdd(), nothing.partitionBy(spark.HashPartitioner(0)).rdd()]
    union = spark.rdd.UnionRDD(sc._jsc.sc(), sc._jvm.PythonUtils.toSeq(parents), jrdd.classTag())
    return union.toJavaRDD()
