"""The start of a SparkContext, and what the plugin asks of its JVM. For the driver."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol

from _spark_plugin.host.features import Feature, around, module

START = Feature(
    "switching on by a setting",
    "its settings have no effect",
    {
        "context:SparkContext.__init__": "_do_init",
        "context:SparkContext._do_init": (
            "_initialize_context _conf _jconf _unbatched_serializer _jsc _jvm"
        ),
        "context:SparkContext._active_spark_context": "",
        "context:SparkContext._initialize_context": "jconf",
    },
)
LATER_CONTEXTS = Feature("decorating before a context exists", "sort after key= or an ITask")
FAILED_ATTEMPTS = Feature(
    "the list of failed tasks",
    "stats and report leave out failed tasks",
    {"context:SparkContext._do_init": "_jsc _jvm", "context:SparkContext._gateway": ""},
)
JVM_ALONE = Feature(
    "starting the JVM first",
    "the applications of the demo and the benchmarks all keep the first one's settings",
    {"context:SparkContext._ensure_initialized": ""},
)


class Adapter(Protocol):
    def prepare(self, sc: Any) -> None:
        """Before the JVM sees the settings."""

    def start(self, sc: Any) -> None:
        """Once the application runs."""


def on_start(adapters: Callable[[Any], list[Adapter]]) -> None:
    """`adapters(sc)` gives those that a new context asks for."""
    prepared: weakref.WeakKeyDictionary[Any, list[Adapter]] = weakref.WeakKeyDictionary()

    def initialize_context(stock: Any, sc: Any, jconf: Any) -> Any:
        prepared[sc] = adapters(sc)
        for adapter in prepared[sc]:
            adapter.prepare(sc)
        return stock(sc, jconf)

    def do_init(stock: Any, sc: Any, *args: Any, **kwargs: Any) -> None:
        stock(sc, *args, **kwargs)
        # It was not prepared if someone else made the JVM's context, as in Zeppelin and Livy.
        for adapter in prepared.pop(sc) if sc in prepared else adapters(sc):
            adapter.start(sc)

    START.install(
        {
            "context:SparkContext._initialize_context": around(initialize_context),
            "context:SparkContext._do_init": around(do_init),
        }
    )


def when_running(call: Callable[[], None]) -> None:
    """Calls `call` now if a context runs, and whenever one has started. PySpark is imported."""

    def init(stock: Any, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        call()

    if LATER_CONTEXTS.install({"context:SparkContext._do_init": around(init)}) and active():
        call()


def start_jvm() -> None:
    """Without a context, and so without its settings."""
    if JVM_ALONE.install():
        module("context").SparkContext._ensure_initialized()


def active() -> Any:
    """The running SparkContext, if PySpark has been imported and has one."""
    kind = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    return getattr(kind, "_active_spark_context", None)


def of(spark: Any, under_connect: str) -> Any:
    """The SparkContext of a SparkSession, or itself. Raises TypeError with the cause."""
    if type(spark).__module__.startswith("pyspark.sql.connect"):
        raise TypeError(f"Spark Connect has no {under_connect}")
    if not hasattr(sc := getattr(spark, "sparkContext", spark), "getConf"):
        raise TypeError(f"Pass a SparkSession or a SparkContext, not {type(spark).__name__}.")
    return sc


def settings(sc: Any) -> dict[str, str]:
    """`getConf` makes a copy, one call to the JVM for each setting."""
    return dict((sc._conf if START.is_on else sc.getConf()).getAll())


def rename_setting(sc: Any, old: str, new: str, value: str) -> None:
    """Before the JVM's context is made. From spark-submit a setting is also a Java property."""
    sc._conf._jconf.remove(old)
    sc._conf.set(new, value)
    if sc._jvm.System.getProperty(old, "").strip().lower() == value.lower():
        sc._jvm.System.clearProperty(old)
        sc._jvm.System.setProperty(new, value)


def pickler(sc: Any) -> Any:
    """The context's serializer, without its batching."""
    return sc._unbatched_serializer


def is_stopped(sc: Any) -> bool:
    return getattr(sc, "_jsc", True) is None


def collect_garbage(sc: Any) -> None:
    sc._jvm.System.gc()


def executor_hosts(sc: Any) -> list[str]:
    hosts = [info.host() for info in sc._jsc.sc().statusTracker().getExecutorInfos()]
    if (driver := sc._conf.get("spark.driver.host")) in hosts:
        hosts.remove(driver)
    return hosts


def failed_attempts(sc: Any, known: Callable[[Any], int]) -> Iterator[tuple[Any, list[Any]]]:
    """Each stage attempt that Spark lists with more failed tasks than are `known` of it.

    With it come the attempt number and the error of each such task.
    """
    if not FAILED_ATTEMPTS.install() or is_stopped(sc):
        return
    jvm, context = sc._jvm, sc._jsc.sc()
    with suppress(Exception):  # a busy bus times out, and the rest is read next time
        context.listenerBus().waitUntilEmpty(2000)
    store, failed = context.statusStore(), jvm.java.util.ArrayList()
    failed.add(jvm.org.apache.spark.status.api.v1.TaskStatus.FAILED)
    no_quantiles = sc._gateway.new_array(jvm.double, 0)
    stages = store.stageList(None, False, False, no_quantiles, failed).toVector()
    for stage in map(stages.apply, range(stages.size())):
        if (count := stage.numFailedTasks()) and count > known(
            attempt := (stage.stageId(), stage.attemptId())
        ):
            listed = store.taskList(*attempt, 0, count, jvm.scala.Option.empty(), True, failed)
            tasks = map(listed.apply, range(listed.size()))
            yield attempt, [(task.attempt(), task.errorMessage().toString()[:-1]) for task in tasks]


def kill_attempt(sc: Any, attempt: int, reason: str) -> bool:
    """Marks a task attempt on a local master as killed, so that Spark requeues it when it ends.

    The mark is set by a message. Returns whether that is known to have arrived.
    """
    context = sc._jsc.sc()
    context.killTaskAttempt(attempt, False, reason)
    if sc.version.startswith("3."):
        return False
    context.getTaskThreadDump(attempt, "driver")  # answered in order, by the same endpoint
    return True
