"""An RDD's JVM side, the wiring of a shuffle, and the methods that are replaced. For the driver."""

import bisect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, combinations
from types import FrameType
from typing import Any

import pyspark
from pyspark import RDD

from _spark_plugin.host.features import Feature, Mismatch, require_parameters

_rdd: Any = sys.modules[RDD.__module__]
# None if this PySpark lacks it. Every feature that uses it is then off, since it is in its `needs`.
Partitioner: Any = getattr(_rdd, "Partitioner", None)
portable_hash: Any = getattr(_rdd, "portable_hash", None)
fail_on_stopiteration: Any = getattr(_rdd, "fail_on_stopiteration", None)

NEEDS = {
    "rdd:Partitioner": "",
    "rdd:portable_hash": "",
    "rdd:RDD.__init__": "_jrdd _jrdd_deserializer partitioner",
    "rdd:RDD._defaultReducePartitions": "",
    "rdd:RDD._is_barrier": "",
    "rdd:PipelinedRDD.__init__": "func _prev_jrdd _prev_jrdd_deserializer _bypass_serializer",
    "rdd:_prepare_for_python_RDD": "_jvm _jsc _pickled_broadcast_vars",
    "rdd:SCCallSiteSync.__enter__": "_call_site",
    # The JVM has these names for as long as PySpark calls them.
    "rdd:RDD.partitionBy": "_unbatched_serializer PairwiseRDD PythonPartitioner valueOfPair",
    "sql.readwriter:DataFrameReader.text": "PythonUtils toSeq",
}
"""What every feature for RDDs needs."""
_KEYED = "numPartitions partitionFunc"
REPLACED = {
    "combineByKey": f"createCombiner mergeValue mergeCombiners {_KEYED}",
    "reduceByKey": f"func {_KEYED}",
    "aggregateByKey": f"zeroValue seqFunc combFunc {_KEYED}",
    "foldByKey": f"zeroValue func {_KEYED}",
    "distinct": "numPartitions",
    "groupByKey": _KEYED,
    "groupWith": "other others",
    "sortByKey": "ascending numPartitions keyfunc",
    "repartitionAndSortWithinPartitions": f"{_KEYED} ascending keyfunc",
    "saveAsPickleFile": "path batchSize",
    **dict.fromkeys(
        ("cogroup", "join", "leftOuterJoin", "rightOuterJoin", "fullOuterJoin"),
        "other numPartitions",
    ),
}
"""The methods of RDD that the operators replace, with their parameters."""


def _check_operators() -> None:
    if vars(_rdd.ResultIterable([None])) != {"data": [None], "index": 0, "maxindex": 1}:
        raise Mismatch("ResultIterable has other fields")
    require_parameters({f"rdd:RDD.{name}": f"self {own}" for name, own in REPLACED.items()})


OPERATORS = Feature(
    "the operators",
    "Spark's own operators stay in place",
    {
        **NEEDS,
        **{f"rdd:RDD.{name}": "" for name in REPLACED},
        "rdd:RDDSampler.initRandomGenerator": "_random",
        "rdd:ResultIterable": "",
        "rdd:fail_on_stopiteration": "",
        "accumulators:_accumulatorRegistry": "",
    },
    check=_check_operators,
)


def default_reducers(rdd: Any) -> int:
    count: int = rdd._defaultReducePartitions()
    return count


def deserializer_of(rdd: Any) -> Any:
    return rdd._jrdd_deserializer


def partition_by(
    rdd: Any,
    reducers: int,
    function: Callable[[Any], Any],
    map_side: Callable[[int, Iterable[Any]], Iterator[bytes]],
    deserializer: Any,
) -> Any:
    """`map_side` yields a reducer's number, then bytes for it, which `deserializer` reads."""
    sc, keyed = rdd.ctx, rdd.mapPartitionsWithIndex(map_side, preservesPartitioning=True)
    keyed._bypass_serializer = True
    with _rdd.SCCallSiteSync(sc):
        pairs = sc._jvm.PairwiseRDD(keyed._jrdd.rdd()).asJavaPairRDD()
        # The JVM tells partitioners apart by this id, so the result is co-partitioned with stock's.
        placed = pairs.partitionBy(sc._jvm.PythonPartitioner(reducers, id(function)))
    shuffled: Any = RDD(sc._jvm.PythonRDD.valueOfPair(placed), sc, deserializer)
    shuffled.partitioner = Partitioner(reducers, function)
    return shuffled


def build_extra_stage(stage: Any, serializer: Any) -> Any:
    """Builds the JVM side of a stage that stock does not have.

    Building a stage empties the context's list of pickled broadcasts. They are put back, for the
    user's next stage.
    """
    registry = stage.ctx._pickled_broadcast_vars
    waiting = list(registry)
    stage._jrdd_deserializer = serializer
    built = stage._jrdd
    for broadcast in waiting:
        registry.add(broadcast)
    return built


def union_concatenates(stages: list[Any]) -> bool:
    """Whether `concatenate` gives the partitions that stock's union would.

    Not with a barrier stage, or if two inputs have equal partitioners in the JVM, which may then
    merge their partitions pairwise. The Python RDDs may not know of those partitioners.
    """
    kept = [stage._prev_jrdd.partitioner() for stage in stages if stage.preservesPartitioning]
    return not (
        any(stage._is_barrier() for stage in stages)
        or any(one.isPresent() and one.equals(other) for one, other in combinations(kept, 2))
    )


def concatenate(stages: list[Any], unread: Any) -> Any:
    """The union of Python stages as one Python stage, so that no record crosses the JVM for it.

    The inputs have different deserializers. So `unread` reads nothing itself: it yields a function
    that takes the right deserializer for the partition, and returns the records.
    """
    sc, inputs = stages[0].ctx, [stage._prev_jrdd for stage in stages]
    starts = list(accumulate((jrdd.partitions().size() for jrdd in inputs), initial=0))
    readers = [(stage.func, stage._prev_jrdd_deserializer) for stage in stages]

    def read(index: int, unread: Iterable[Any]) -> Any:
        side = bisect.bisect_right(starts, index) - 1
        function, deserializer = readers[side]
        return function(index - starts[side], next(iter(unread))(deserializer))

    # Not SparkContext.union, which would zip the partitions of inputs that are partitioned alike.
    parents = sc._jvm.PythonUtils.toSeq([jrdd.rdd() for jrdd in inputs])
    union = sc._jvm.org.apache.spark.rdd.UnionRDD(sc._jsc.sc(), parents, inputs[0].classTag())
    return RDD(union.toJavaRDD(), sc, unread).mapPartitionsWithIndex(read)


def sample_draws() -> Callable[[int], Callable[[], float]]:
    """For a partition's index, the random numbers by which `sortByKey` picks its sample."""
    sampler = _rdd.RDDSampler(False, 1.0, 1)

    def draws(index: int) -> Any:
        sampler.initRandomGenerator(index)
        return sampler._random.random

    return draws


def call_site(sc: Any, name: str, ours: str) -> Any:
    """Names the stage in Spark's UI after the user's line, which stock cannot find.

    `ours` is the file of the caller, which stands between PySpark and the user.
    """
    frame: FrameType = sys._getframe(1)
    skipped = os.path.dirname(pyspark.__file__) + os.sep, ours
    while frame.f_back and frame.f_code.co_filename.startswith(skipped):
        if frame.f_code.co_filename != ours:
            name = frame.f_code.co_name
        frame = frame.f_back
    sync = _rdd.SCCallSiteSync(sc)
    sync._call_site = f"{name} at {frame.f_code.co_filename}:{frame.f_lineno}"
    return sync
