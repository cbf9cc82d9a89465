"""Gives a cached RDD another serializer before its JVM side is built. For the driver.

Spark stores, checkpoints and cleans the RDD that the user holds. PySpark compares serializers
wherever it needs pickles, and adds a stage that converts. The other wraps here are for the few
places where it does not compare them, or where its stage would read past the cache.
"""

import copy
import enum
import functools
from collections.abc import Callable
from typing import Any

from pyspark import RDD

from _spark_plugin.host import rdds
from _spark_plugin.host.features import Feature, around, module, require_parameters

CACHES = Feature(
    "the serializer's caches",
    "caches stay as they are",
    {
        **rdds.NEEDS,
        "rdd:RDD.persist": "_jrdd persist",
        "rdd:RDD.union": "_jrdd_deserializer _reserialize",
        "rdd:RDD.cartesian": "_jrdd _jrdd_deserializer",
        "rdd:RDD._reserialize": "_jrdd_deserializer",
        "rdd:PipelinedRDD._jrdd": "_jrdd_val _jrdd_deserializer",
        "context:SparkContext.union": "_jrdd_deserializer",
        "streaming.context:StreamingContext._transformerSerializer": "",
        "streaming.context:StreamingContext.queueStream": "",
        "streaming.util:TransformFunction.call": "func ctx failure",
    },
    check=lambda: require_parameters(
        {
            "rdd:RDD._reserialize": "self serializer",
            "rdd:RDD.cartesian": "self other",
            "rdd:RDD.union": "self other",
            "context:SparkContext.union": "self rdds",
        }
    ),
)


class Obstacle(enum.Enum):
    """Why an RDD must keep its serializer."""

    DSTREAMS = enum.auto()  # a DStream assumes that every RDD holds pickles
    FROM_THE_JVM = enum.auto()
    BUILT = enum.auto()
    CHECKPOINTED = enum.auto()


Choose = Callable[[Any, Obstacle | None, Callable[[], bool]], Any]
"""Takes an RDD that is being persisted, its obstacle, and a function that says whether it is
persisted already. Returns its new serializer, or None to keep the old one."""


def install(frames: type, choose: Choose) -> None:
    """`frames` is the class of the serializers that `choose` gives."""
    caches = _Caches(frames, choose)
    CACHES.install(
        {
            "rdd:RDD.persist": around(caches.persist),
            "rdd:RDD._reserialize": around(caches.reserialize),
            "rdd:RDD.cartesian": around(caches.cartesian),
            "rdd:RDD.union": around(caches.union),
            "context:SparkContext.union": around(caches.union_of_many),
            "streaming.context:StreamingContext.queueStream": around(caches.queue_stream),
            "streaming.util:TransformFunction.call": around(caches.transform),
        }
    )


def _obstacle(rdd: Any) -> Obstacle | None:
    streams = module("streaming.context").StreamingContext._transformerSerializer
    if getattr(streams, "ctx", None) is rdd.ctx:
        return Obstacle.DSTREAMS
    if (
        not hasattr(rdd, "_jrdd_val")
        or rdd._jrdd_deserializer != rdd.ctx.serializer
        or getattr(rdd, "_bypass_serializer", False)
    ):
        return Obstacle.FROM_THE_JVM
    if rdd._jrdd_val is not None:
        return Obstacle.CHECKPOINTED if rdd.is_checkpointed else Obstacle.BUILT
    return None


def _read_as(rdd: Any, deserializer: Any) -> Any:
    """Another Python handle on the JVM's RDD. PySpark cannot pipeline it, so children read it."""
    same: Any = RDD(rdd._jrdd, rdd.ctx, deserializer)
    same.partitioner = rdd.partitioner
    return same


class _Caches:
    def __init__(self, frames: type, choose: Choose) -> None:
        self._frames, self._choose = frames, choose

    def persist(self, stock: Any, rdd: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._holds_frames(rdd):
            chosen = self._choose(
                rdd, _obstacle(rdd), lambda: rdd._jrdd.getStorageLevel().isValid()
            )
            if chosen is not None:
                rdd._jrdd_deserializer = chosen
        return stock(rdd, *args, **kwargs)

    def reserialize(self, stock: Any, rdd: Any, serializer: Any = None) -> Any:
        if self._holds_frames(rdd) and (serializer or rdd.ctx.serializer) == rdd.ctx.serializer:
            return self._in_pickles(rdd)
        return stock(rdd, serializer)

    def cartesian(self, stock: Any, rdd: Any, other: Any) -> Any:
        """The JVM pairs elements, and a frame cannot be read without those before it."""
        return stock(self._in_pickles(rdd), self._in_pickles(other))

    def union(self, stock: Any, rdd: Any, other: Any) -> Any:
        return self._unite(lambda pair: stock(*pair), [rdd, other])

    def union_of_many(self, stock: Any, sc: Any, rdds: Any) -> Any:
        return self._unite(functools.partial(stock, sc), rdds)

    def queue_stream(self, stock: Any, streams: Any, rdds: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(rdds, (list, tuple)):
            rdds = list(map(self._in_pickles, rdds))
        return stock(streams, rdds, *args, **kwargs)

    def transform(self, stock: Any, function: Any, *args: Any) -> Any:
        # On a copy, since the function is saved in the stream's checkpoint.
        converting = copy.copy(function)
        converting.func = lambda *arguments: self._in_pickles(function.func(*arguments))
        try:
            return stock(converting, *args)
        finally:
            function.ctx, function.failure = converting.ctx, converting.failure

    def _holds_frames(self, rdd: Any) -> bool:
        return isinstance(rdd, RDD) and isinstance(rdd._jrdd_deserializer, self._frames)

    def _in_pickles(self, rdd: Any) -> Any:
        """Converts a cache's frames, for a reader that expects pickles in the JVM."""
        if not self._holds_frames(rdd):
            return rdd
        stage = _read_as(rdd, rdd._jrdd_deserializer).mapPartitions(iter, True)
        rdds.build_extra_stage(stage, rdd.ctx.serializer)
        return stage

    def _unite(self, stock: Callable[[Any], Any], rdds: Any) -> Any:
        """Stock's union without its converting stages. A cache's deserializer reads pickles too."""
        cached = list(filter(self._holds_frames, rdds)) if isinstance(rdds, (list, tuple)) else []
        if not cached:
            return stock(rdds)
        union = stock([_read_as(it, it.ctx.serializer) if it in cached else it for it in rdds])
        union._jrdd_deserializer = cached[0]._jrdd_deserializer
        return union
