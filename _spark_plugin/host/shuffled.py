"""The RDD that our `partitionBy` returns. In the JVM it is stock's, and its elements are handles.

Handles must not outlive their chunks, so only Python stages may read them. When anything else asks
for the JVM's RDD, as `cache`, `checkpoint` and `union` do, a stage that turns handles into records
is put underneath it. It stays the same RDD, so children that exist already use its cache and its
checkpoint. Their deserializer reads handles and records alike.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from py4j.protocol import Py4JError
from pyspark import RDD, SparkContext
from pyspark.serializers import AutoBatchedSerializer

from _spark_plugin.host import rdds
from _spark_plugin.host.features import Feature, Mismatch, require_parameters

# Methods that may see the handles: they read no element, or read them in a Python stage.
_SAFE_WITH_HANDLES = (
    "mapPartitionsWithIndex barrier _is_barrier getNumPartitions __repr__ name toDebugString "
    "getStorageLevel isCheckpointed isLocallyCheckpointed getCheckpointFile getResourceProfile "
    "cleanShuffleDependencies"
)
_lock = threading.Lock()


def _check() -> None:
    require_parameters({"rdd:RDD.partitionBy": "self numPartitions partitionFunc"})
    try:
        _dependencies_field()
    except Py4JError:
        raise Mismatch("the JVM's RDD has no dependencies_") from None


SHUFFLES = Feature(
    "the serializer's shuffles",
    "the serializer stays off",
    {**rdds.NEEDS, "rdd:PipelinedRDD._jrdd": "_jrdd_val"},
    check=_check,
)


class ShuffledRDD(RDD[Any]):
    """Like a PipelinedRDD, it writes with the serializer that it has when `_jrdd` is first read."""

    def __init__(self, handles: Any, keyed: Callable[[Any], Any]) -> None:
        """`keyed(serializer)` writes a key before each of that serializer's elements."""
        sc = handles.ctx
        self._handles, self._keyed, self._jrdd_val = handles, keyed, None
        # As after stock's partitionBy, the batch size is unknown, whatever the context's batchSize.
        pickles = AutoBatchedSerializer(sc._unbatched_serializer)
        vars(self).update(vars(handles), _jrdd_deserializer=pickles)

    @property
    def _jrdd(self) -> Any:
        with _lock:
            if self._jrdd_val is None:
                _replace_handles(self._handles, self._keyed(self._jrdd_deserializer))
                self._jrdd_val = self._handles._jrdd
        return self._jrdd_val

    def setName(self, name: str) -> Any:
        self._handles.setName(name)
        return self


def _on_handles(name: str) -> Any:
    @functools.wraps(getattr(RDD, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._handles.partitioner = self.partitioner
        return getattr(self._handles, name)(*args, **kwargs)

    return method


for _name in _SAFE_WITH_HANDLES.split():
    if hasattr(RDD, _name):
        setattr(ShuffledRDD, _name, _on_handles(_name))


def _dependencies_field() -> Any:
    jvm: Any = SparkContext._jvm
    field = jvm.java.lang.Class.forName("org.apache.spark.rdd.RDD").getDeclaredField(
        "dependencies_"
    )
    field.setAccessible(True)
    return field


def _replace_handles(handles: Any, serializer: Any) -> None:
    """Makes the JVM's RDD hold records in place of handles, without replacing that RDD.

    It is `pairs.values()` of the shuffle. It gets a new parent: a Python stage that reads the same
    shuffle, and writes (key, records) pairs. Later stages see the change, since Spark serializes an
    RDD again for each.
    """
    sc, values = handles.ctx, handles._jrdd.rdd()
    jvm = sc._jvm
    pairs = values.dependencies().head().rdd().toJavaRDD()
    again = jvm.PythonRDD.valueOfPair(jvm.org.apache.spark.api.java.JavaPairRDD.fromJavaRDD(pairs))
    stage: Any = RDD(again, sc, handles._jrdd_deserializer).mapPartitions(iter, True)
    parent = jvm.PairwiseRDD(rdds.build_extra_stage(stage, serializer).rdd())
    parent.partitions()  # computes its lazy dependencies, which only the driver can
    # PairwiseRDD reads the stage through a field of its own, so it can list the old parent's
    # dependencies. The lineage is then no deeper than stock's, and overflows the stack no sooner.
    field = _dependencies_field()
    field.set(parent, pairs.rdd().dependencies())
    field.set(values, jvm.PythonUtils.toSeq([jvm.org.apache.spark.OneToOneDependency(parent)]))
