"""The Spark adapter, and the one module of this package that touches PySpark's private names.

It takes over `RDD.partitionBy`, which every keyed shuffle goes through. Handles must not outlive
their chunks, so the RDD that it returns holds ordinary pickles: that is what gets cached,
checkpointed, collected or joined in the JVM. A Python stage that follows an RDD which is none of
those reads the handles itself, and the pickles are never made.
"""

import functools
import gc
import sys
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

from pyspark import RDD, SparkContext
from pyspark.serializers import AutoBatchedSerializer, CloudPickleSerializer
from pyspark.traceback_utils import SCCallSiteSync

from zc_serializer import counters, task_cost
from zc_serializer.config import Config
from zc_serializer.counters import Stats
from zc_serializer.requirement import lend_python
from zc_serializer.serializer import ZCSerializer
from zc_serializer.settings import PluginWarning, SettingError
from zc_serializer.shuffle import MapSide, ReduceSide
from zc_serializer.space import Plan
from zc_serializer.space.driver import ExchangeSpace

SETTING = "spark.python.serializer"
NAME = "zc_serializer.ZCSerializer"
_JVM_SETTING = "spark.serializer"

_rdd: Any = sys.modules[RDD.__module__]  # pyspark.rdd in 3.5, pyspark.core.rdd in 4.x


@dataclass(frozen=True)
class _Application:
    space: ExchangeSpace
    counts: Any  # an Accumulator


def enable(spark: Any) -> None:
    """Routes the shuffles that a running SparkSession or SparkContext defines from now on."""
    sc = _context(spark)
    if sc._jsc is None:
        raise RuntimeError("This SparkContext has been stopped. Start a new one, then enable it.")
    Config.parse(dict(sc._conf.getAll()))
    _switch_on(sc)


def stats(sc: Any) -> Stats:
    """The counters of a SparkContext or SparkSession so far; zero if the serializer is off."""
    application = _application(_context(sc))
    return Stats.of(application.counts.value if application else {})


def is_on(sc: Any) -> bool:
    """Also of a context that has stopped."""
    return _application(sc) is not None


def plan(sc: Any) -> Plan | None:
    """What a shuffle defined now would tell its tasks."""
    application = _application(sc)
    return application.space.plan if application else None


def prepare(sc: Any) -> None:
    """Checks the settings before the JVM's context is made."""
    if _names_us(sc._conf.get(_JVM_SETTING, ""), _JVM_SETTING):
        # The JVM would look for a class of that name. From spark-submit it is also a property.
        sc._conf._jconf.remove(_JVM_SETTING)
        sc._conf.set(SETTING, NAME)
        if sc._jvm.System.getProperty(_JVM_SETTING, "").strip().lower() == NAME.lower():
            sc._jvm.System.clearProperty(_JVM_SETTING)
            sc._jvm.System.setProperty(SETTING, NAME)
    _is_wanted(sc)
    Config.parse(dict(sc._conf.getAll()))


def start(sc: Any) -> None:
    if _is_wanted(sc):
        _switch_on(sc)


def _names_us(value: str, setting: str) -> bool:
    typed = value.strip().lower()
    if typed != NAME.lower() and (typed if setting == SETTING else "zc_serializer" in typed):
        raise SettingError(setting, value, f"{NAME}, or nothing")
    return typed == NAME.lower()


def _is_wanted(sc: Any) -> bool:
    named = _names_us(sc._conf.get(SETTING, ""), SETTING)
    return named or isinstance(sc._unbatched_serializer, ZCSerializer)


def _context(spark: Any) -> Any:
    if isinstance(spark, SparkContext):
        return spark
    if type(spark).__module__.startswith("pyspark.sql.connect"):
        raise TypeError(
            "Spark Connect has no RDDs, so zc_serializer has no shuffle to route there."
        )
    if not isinstance(getattr(spark, "sparkContext", None), SparkContext):
        raise TypeError(f"Pass a SparkSession or a SparkContext, not {type(spark).__name__}.")
    return spark.sparkContext


def _application(sc: Any) -> _Application | None:
    return getattr(sc, "_zc_application", None)


def _switch_on(sc: Any) -> None:
    if _application(sc) or not _patch():
        return
    context = weakref.proxy(sc)

    def collect_garbage() -> None:
        gc.collect()
        context._jvm.System.gc()

    def executor_hosts() -> list[str]:
        hosts = [info.host() for info in context._jsc.sc().statusTracker().getExecutorInfos()]
        if (driver := context._conf.get("spark.driver.host")) in hosts:
            hosts.remove(driver)
        return hosts

    space = ExchangeSpace(dict(sc._conf.getAll()), collect_garbage, executor_hosts)
    sc.environment.update(space.environment)
    task_cost.request(dict(sc._conf.getAll()), sc.environment)
    lend_python(sc)
    sc._zc_application = _Application(space, sc.accumulator(Counter(), counters.Sum(True)))


@functools.cache
def _patch() -> bool:
    """Once a process. The patches do nothing for a context that has not been switched on."""
    pipelined = getattr(_rdd, "PipelinedRDD", None)
    build = getattr(getattr(pipelined, "_jrdd", None), "fget", None)
    uses = {"_jrdd_val", "_prev_jrdd", "_prev_jrdd_deserializer", "_bypass_serializer"}
    if not (build and uses <= set(build.__code__.co_names) and hasattr(_rdd, "Partitioner")):
        message = "zc_serializer does not know this version of PySpark; shuffles stay as they are."
        warnings.warn(message, PluginWarning, stacklevel=2)
        return False
    stock_partition_by, stock_stop = RDD.partitionBy, SparkContext.stop

    @functools.wraps(stock_partition_by)
    def partitionBy(self: Any, numPartitions: Any, partitionFunc: Any = _rdd.portable_hash) -> Any:
        application = _application(self.ctx)
        if application and numPartitions is None:
            numPartitions = self._defaultReducePartitions()
        if (
            application
            and type(numPartitions) is int
            and numPartitions > 0
            and self.partitioner != _rdd.Partitioner(numPartitions, partitionFunc)
        ):
            serializer = self.ctx._unbatched_serializer
            if type(serializer) in (CloudPickleSerializer, ZCSerializer):
                return _shuffle(self, application, numPartitions, partitionFunc)
            reason = f"The context has its own serializer, {serializer!r}; drop it to use ours."
            application.counts.add({"stock_shuffles": 1, counters.FALLBACK + reason: 0})
        return stock_partition_by(self, numPartitions, partitionFunc)

    @functools.wraps(stock_stop)
    def stop(self: Any) -> None:
        try:
            stock_stop(self)
        finally:
            if application := _application(self):
                application.space.stop()

    RDD.partitionBy, SparkContext.stop = partitionBy, stop  # type: ignore[method-assign]
    pipelined._jrdd = property(functools.partial(_build_stage, build))  # type: ignore[union-attr]
    return True


def _shuffle(rdd: Any, application: _Application, reducers: int, function: Any) -> Any:
    sc, shuffle = rdd.ctx, (application.space.plan, application.counts)
    map_side = MapSide(*shuffle, reducers, function, function is _rdd.portable_hash)
    keyed = rdd.mapPartitionsWithIndex(map_side, preservesPartitioning=True)
    keyed._bypass_serializer = True
    with SCCallSiteSync(sc):
        pairs = sc._jvm.PairwiseRDD(keyed._jrdd.rdd()).asJavaPairRDD()
        # The JVM tells partitioners apart by this id, so the result is co-partitioned with stock's.
        placed = pairs.partitionBy(sc._jvm.PythonPartitioner(reducers, id(function)))
    handles: Any = RDD(sc._jvm.PythonRDD.valueOfPair(placed), sc, ReduceSide(*shuffle))
    pickling = handles.mapPartitionsWithIndex(_unchanged, preservesPartitioning=True)
    # Like stock's, these frames promise no length, whatever batchSize the context has.
    pickling._jrdd_deserializer = AutoBatchedSerializer(sc._unbatched_serializer)
    pickles = pickling._jrdd
    # Not on the Python RDD: the stages that follow keep only the JVM's.
    vars(pickles)["_zc_handles"] = handles
    result: Any = RDD(pickles, sc, pickling._jrdd_deserializer)
    result.partitioner = _rdd.Partitioner(reducers, function)
    return result


def _unchanged(index: int, records: Any) -> Any:
    return records


def _input_of(stage: Any) -> tuple[Any, Any]:
    """The JVM's RDD that a PipelinedRDD would read now, and the deserializer for it."""
    handles = vars(stage._prev_jrdd).get("_zc_handles")
    if handles is None or _is_wanted_whole(stage._prev_jrdd.rdd()):
        return stage._prev_jrdd, stage._prev_jrdd_deserializer
    return handles._jrdd, handles._jrdd_deserializer


def _build_stage(build: Any, stage: Any) -> Any:
    """PipelinedRDD._jrdd. It is asked for when a job needs it, so a late `cache()` is seen."""
    if stage._jrdd_val or "_zc_handles" not in vars(stage._prev_jrdd):
        return build(stage)
    # On a twin, because stages that are defined later copy these two fields.
    twin = object.__new__(type(stage))
    vars(twin).update(vars(stage))
    twin._prev_jrdd, twin._prev_jrdd_deserializer = _input_of(stage)
    build(twin)
    stage._jrdd_deserializer, stage._id = twin._jrdd_deserializer, twin._id
    stage._jrdd_val = twin._jrdd_val
    return stage._jrdd_val


def _is_wanted_whole(jvm_rdd: Any) -> bool:
    return bool(
        jvm_rdd.getStorageLevel().isValid()
        or jvm_rdd.checkpointData().isDefined()
        or jvm_rdd.getResourceProfile() is not None
    )
