"""Switches the serializer on, and takes over `RDD.partitionBy`, which keyed shuffles all use."""

import gc
import weakref
from collections import Counter
from typing import Any

from _spark_plugin import requeue_server, settings
from _spark_plugin.counters import Sum
from _spark_plugin.host import context, rdds, worker_start
from _spark_plugin.host.features import around
from _spark_plugin.host.shuffled import SHUFFLES, ShuffledRDD
from _spark_plugin.settings import SettingError, Settings
from _spark_plugin.version import use_drivers_python
from zc_serializer.fallback import Code
from zc_serializer.shuffle import counters
from zc_serializer.shuffle.counters import Stats
from zc_serializer.space.driver.exchange_space import ExchangeSpace
from zc_serializer.space.plan import Plan
from zc_serializer.spark import broadcasting, caching, dataframes, udfs
from zc_serializer.spark.application import (
    Application,
    RoutingSerializer,
    applications,
    is_plain_pickle,
    reuse_obstacle,
)
from zc_serializer.spark.stages import Keyed, MapSide, ReduceSide

SETTING = "spark.python.serializer"
NAME = "zc_serializer.ZCSerializer"
_JVM_SETTING = "spark.serializer"


def enable(spark: Any) -> None:
    """Takes over the shuffles, caches, broadcasts and rows that a running SparkSession or
    SparkContext defines from now on."""
    sc = _context(spark)
    if context.is_stopped(sc):
        raise RuntimeError("This SparkContext has been stopped. Start a new one, then enable it.")
    settings.check(context.settings(sc), "spark.zc.")
    _switch_on(sc)


def stats(sc: Any) -> Stats:
    """The counters of a SparkContext or SparkSession so far; zero if the serializer is off."""
    application = applications.get(_context(sc))
    return Stats.of(application.counts.value if application else {})


def is_on(sc: Any) -> bool:
    """Whether the serializer was switched on for this context, which may have stopped since."""
    return sc in applications


def plan(sc: Any) -> Plan | None:
    """What a shuffle defined now would tell its tasks."""
    application = applications.get(sc)
    return application.space.plan if application else None


def prepare(sc: Any) -> None:
    """Checks the settings before the JVM's context is made."""
    if _names_us(context.settings(sc).get(_JVM_SETTING, ""), _JVM_SETTING):
        context.rename_setting(sc, _JVM_SETTING, SETTING, NAME)  # or the JVM looks for that class
    _is_wanted(sc)
    settings.check(context.settings(sc), "spark.zc.")


def start(sc: Any) -> None:
    if _is_wanted(sc):
        _switch_on(sc)


def _names_us(value: str, setting: str) -> bool:
    typed = value.strip().lower()
    if typed != NAME.lower() and (typed if setting == SETTING else "zc_serializer" in typed):
        raise SettingError(setting, value, f"{NAME}, or nothing")
    return typed == NAME.lower()


def _is_wanted(sc: Any) -> bool:
    named = _names_us(context.settings(sc).get(SETTING, ""), SETTING)
    return named or isinstance(context.pickler(sc), RoutingSerializer)


def _context(spark: Any) -> Any:
    return context.of(spark, "RDDs, so zc_serializer has no shuffle to route there.")


def _switch_on(sc: Any) -> None:
    if sc in applications or not _install():
        return
    proxy, conf = weakref.proxy(sc), context.settings(sc)

    def collect_garbage() -> None:
        gc.collect()
        context.collect_garbage(proxy)

    space = ExchangeSpace(conf, collect_garbage, lambda: context.executor_hosts(proxy))
    sc.environment.update(space.environment)
    worker_start.request(chosen := Settings.read(conf), sc.environment)
    use_drivers_python(sc)
    requeue_server.start(sc)  # for a lost chunk
    applications[sc] = Application(
        space,
        sc.accumulator(Counter(), Sum(counters.warn_once)),
        reuse_obstacle(conf, settings.CACHE, chosen.cache),
        reuse_obstacle(conf, settings.BROADCAST, chosen.broadcast),
    )
    if chosen.rows:
        sc.environment[udfs.VARIABLE] = str(applications[sc].counts.aid)


def _install() -> bool:
    """For the whole process. In a context that is not switched on, the wrappers call PySpark."""
    wraps = {
        "rdd:RDD.partitionBy": around(_partition_by),
        "context:SparkContext.stop": around(_stop),
    }
    if is_on := SHUFFLES.install(wraps):
        caching.install()
        broadcasting.install()
        dataframes.install()
    return is_on


def _stop(stock: Any, sc: Any, *args: Any, **kwargs: Any) -> None:
    try:
        stock(sc, *args, **kwargs)
    finally:
        if application := applications.get(sc):
            application.space.stop()


def _partition_by(
    stock: Any, rdd: Any, numPartitions: Any, partitionFunc: Any = rdds.portable_hash
) -> Any:
    if application := applications.get(rdd.ctx):
        count = rdds.default_reducers(rdd) if numPartitions is None else numPartitions
        if (
            type(count) is int
            and count > 0
            and rdd.partitioner != rdds.Partitioner(count, partitionFunc)
        ):
            if is_plain_pickle(serializer := context.pickler(rdd.ctx)):
                return _shuffle(rdd, application, count, partitionFunc)
            reason = f"The context has its own serializer, {serializer!r}; drop it to use ours."
            application.leave_to_stock("shuffles", Code.OWN_SERIALIZER.because(reason))
    return stock(rdd, numPartitions, partitionFunc)


def _shuffle(rdd: Any, application: Application, reducers: int, function: Any) -> Any:
    shared = application.space.plan, application.counts
    map_side = MapSide(*shared, reducers, function, function is rdds.portable_hash)
    handles = rdds.partition_by(rdd, reducers, function, map_side, ReduceSide(*shared))
    return ShuffledRDD(handles, Keyed)
