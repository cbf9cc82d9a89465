"""Starts the plugin in an application, and sends its settings along with each function."""

import json
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from _spark_plugin import imports, requeue_server, settings, spark_conf, yarn
from _spark_plugin.counters import Sum
from _spark_plugin.host import context, profiles, task, worker_start
from _spark_plugin.settings import Settings
from _spark_plugin.version import use_drivers_python, with_version_check
from spark_itask.runtime.counters import Stats, TaskCounters
from spark_itask.spark.executor import NAMES
from spark_itask.spark.failures import FailedTasks, requeued_tasks


@dataclass(frozen=True)
class Application:
    counters: Any  # an Accumulator
    failed: FailedTasks
    for_tasks: dict[str, Any]


applications: weakref.WeakKeyDictionary[Any, Application] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_unordered_kinds: list[Callable[[Any], bool]] = []


def prepare(sc: Any) -> None:
    """Refuses bad settings before the application starts."""
    settings.check(context.settings(sc), "spark.itask.")


def start(sc: Any) -> None:
    sc.environment[task.ENVIRONMENT] = json.dumps(_application(sc).for_tasks)
    if sc.master == "yarn":
        profiles.on_create(_publish_profile)
    if (chosen := Settings.read(context.settings(sc))).operators:
        from spark_itask.spark import by_position, patch, rdd

        worker_start.request(chosen, sc.environment)
        patch.install(sc, rdd.REPLACEMENTS)
        if patch.is_on(sc):
            by_position.install()
        requeue_server.start(sc)


def _publish_profile(sc: Any, number: int, requests: dict[str, int]) -> None:
    """Lets the executors of a resource profile work out the size of their containers."""
    if sc in applications:
        directory = tempfile.mkdtemp(dir=profiles.temporary_directory(sc))
        with open(path := os.path.join(directory, yarn.PROFILE_FILE.format(number)), "w") as file:
            json.dump(requests, file)
        sc.addFile(path)


def _application(sc: Any) -> Application:
    with _lock:
        if sc not in applications:
            use_drivers_python(sc)
            conf, counters = context.settings(sc), sc.accumulator(TaskCounters(), Sum())
            for_tasks = {
                "conf": {name: text for name in NAMES if (text := spark_conf.text(conf, name))},
                "accumulator": counters.aid,
            }
            applications[sc] = Application(counters, FailedTasks(_attempts(conf)), for_tasks)
        return applications[sc]


def _attempts(conf: dict[str, str]) -> int:
    """How many Spark gives a task that fails."""
    if local := re.fullmatch(r"local(?:\[[\d*]+(?:\s*,\s*(\d+))?\])?", conf["spark.master"]):
        return int(local[1] or 1)
    return spark_conf.integer(conf, "spark.task.maxFailures", 4)


def stats(sc: Any) -> Stats:
    """The counters of finished and failed tasks. Takes a SparkContext or a SparkSession."""
    sc = context.of(
        sc,
        "SparkContext to bring counters back, so there are no stats. Spills show in the Spark UI, "
        "and the limit in the executor's log.",
    )
    total = TaskCounters()
    if application := applications.get(sc):
        requeued = requeued_tasks(requeue_server.requeued(sc))
        for part in application.counters.value, *application.failed.read(sc), *requeued:
            total.update(part)
    return replace(total.freeze(), failures=application.failed.stages() if application else ())


def expect_unordered(is_task: Callable[[Any], bool]) -> None:
    """`is_task(value)` knows a kind of task whose order depends on where it is interrupted.

    Call it on import, before `repartition` can meet such a task.
    """
    _unordered_kinds.append(is_task)
    imports.when_imported("pyspark", _expect_a_context)


def _expect_a_context(pyspark: Any) -> None:
    """Not at once, since a module that this needs may be what is importing PySpark."""
    if hasattr(pyspark, "RDD"):  # Spark Connect's client package has none
        context.when_running(_watch_for_unordered)


def _watch_for_unordered() -> None:
    from _spark_plugin.host import unordered
    from spark_itask.spark import by_position, references

    if by_position.install():
        unordered.watch_stages(lambda function: references.may_call(function, _is_unordered))


def _is_unordered(value: Any) -> bool:
    return any(is_task(value) for is_task in _unordered_kinds)


class TaskConfig:
    """Pickled with a function, it brings the application's settings and counters to the task.

    `ordered` is False if the order of the function's output depends on where it is interrupted.
    """

    def __init__(self, ordered: bool = True) -> None:
        self._ordered = ordered

    def __reduce__(self) -> tuple[Any, ...]:
        sc = context.active()
        if sc and not self._ordered:
            from _spark_plugin.host import unordered

            unordered.note_pickled()
        return with_version_check(_deliver, _application(sc).for_tasks if sc else {})


def _deliver(application: dict[str, Any]) -> TaskConfig:
    task.delivered.update(application)
    return TaskConfig()
