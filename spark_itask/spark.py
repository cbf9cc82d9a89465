"""The Spark adapter: the runtime's one use of PySpark's private names."""

import copy
import json
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from spark_itask.counters import Stats, Tally
from spark_itask.overhead import overhead_allowance
from spark_itask.settings import NAMES, PREFIX, Settings
from spark_itask.task import Task
from zc_serializer import task_cost
from zc_serializer.requirement import guarded, lend_python
from zc_serializer.settings import warn_of_unknown

_ENVIRONMENT = "SPARK_ITASK_APPLICATION"
_lock = threading.Lock()
_delivered: dict[str, Any] = {}
_task: Task | None = None


class _TallyParam:
    def zero(self, tally: Tally) -> Tally:
        return Tally()

    def addInPlace(self, total: Tally, tally: Tally) -> Tally:
        return total.add(tally)


def start_jvm() -> None:
    """Without a context, and so without its settings."""
    from pyspark import SparkContext

    SparkContext._ensure_initialized()


def prepare(sc: Any) -> None:
    """Refuses bad settings before the application starts."""
    conf = dict(sc._conf.getAll())
    warn_of_unknown(conf, PREFIX, NAMES)
    Settings.read(conf)
    task_cost.request(conf, {})


def start(sc: Any) -> None:
    # For functions that a worker imports by itself, which no courier comes with.
    sc.environment[_ENVIRONMENT] = json.dumps(_application(sc))
    if Settings.read(_application(sc)["conf"]).operators:
        from spark_itask.operators import patch

        patch.install(sc)


def _application(sc: Any) -> dict[str, Any]:
    """What workers must know of this application."""
    with _lock:
        if not hasattr(sc, "_itask_application"):
            lend_python(sc)
            conf = dict(sc._conf.getAll())
            sc._itask_tally = sc.accumulator(Tally(), _TallyParam())
            sc._itask_application = {
                "conf": {name: conf[name] for name in NAMES if name in conf},
                "overhead": overhead_allowance(conf),
                "accumulator": sc._itask_tally.aid,
            }
    application: dict[str, Any] = sc._itask_application
    return application


def stats(sc: Any) -> Stats:
    """The counters of the application's finished tasks. Takes a SparkContext or a SparkSession."""
    if type(sc).__module__.startswith("pyspark.sql.connect"):
        raise TypeError(
            "Spark Connect has no SparkContext to bring counters back, so there are no stats. "
            "Spills show in the Spark UI, and the limit in the executor's log."
        )
    sc = getattr(sc, "sparkContext", sc)
    if not hasattr(sc, "_conf"):
        raise TypeError(f"stats() takes a SparkContext or a SparkSession, not {sc!r:.80}.")
    tally: Tally = sc._itask_tally.value if hasattr(sc, "_itask_tally") else Tally()
    return tally.freeze()


def expect_unordered() -> None:
    """For when such a function is defined: `repartition` itself may be the first to pickle it."""
    if "pyspark" in sys.modules:
        from spark_itask.unordered import patch_coalesce

        patch_coalesce()


class Courier:
    """Pickled with a function, it brings the application's settings and counters to the task.

    `ordered` is False if the order of the function's output depends on where it is interrupted.
    """

    def __init__(self, ordered: bool = True) -> None:
        self._ordered = ordered

    def __reduce__(self) -> tuple[Any, ...]:
        context = getattr(sys.modules.get("pyspark"), "SparkContext", None)
        sc = getattr(context, "_active_spark_context", None)
        if sc and not self._ordered:
            expect_unordered()
            sc._itask_unordered = True
        return guarded(_deliver, _application(sc) if sc else {})


def _deliver(application: dict[str, Any]) -> Courier:
    _delivered.update(application)
    return Courier()


def current_task() -> Task | None:
    """The task attempt that this worker is running, or None if this is not a worker."""
    from pyspark import TaskContext

    global _task
    context = TaskContext.get()
    if context is None:
        return None
    if _task is None or _task.attempt != context.taskAttemptId() or _is_stale(_task.tally):
        _task = _describe(context)
    return _task


def _is_stale(tally: Tally) -> bool:
    """One attempt can use a worker twice, and each use starts with no accumulators."""
    from pyspark.accumulators import _accumulatorRegistry

    return all(known._value is not tally for known in _accumulatorRegistry.values())


def _describe(context: Any) -> Task:
    from pyspark import BarrierTaskContext
    from pyspark.accumulators import _deserialize_accumulator

    application = {**json.loads(os.environ.get(_ENVIRONMENT, "{}")), **_delivered}
    # A SparkSession's settings reach its tasks as local properties, under Spark Connect too.
    local = {name: value for name in NAMES if (value := context.getLocalProperty(name))}
    tally = Tally()
    if "accumulator" in application:
        param: Any = _TallyParam()
        tally = _deserialize_accumulator(application["accumulator"], tally, param)._value
    task = Task(
        settings=Settings.read({**application.get("conf", {}), **local}),
        tally=tally,
        attempt=context.taskAttemptId(),
        label=f"partition {context.partitionId()} of stage {context.stageId()}",
        barrier=isinstance(context, BarrierTaskContext),
        tabular=_runs_a_dataframe_function(),
        overhead=application.get("overhead"),
        report_spill=_report_spill,
        save_accumulators=_save_accumulators,
    )
    if directories := os.environ.get("SPARK_LOCAL_DIRS"):
        task.directories = tuple(directories.split(","))
    return task


def _runs_a_dataframe_function() -> bool:
    """Only the worker's main function knows. An RDD's records may be frames too, but stay whole."""
    from pyspark.rdd import PythonEvalType

    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code.co_filename.endswith("worker.py") and code.co_name in ("main", "invoke_udf"):
            return frame.f_locals.get("eval_type") in (
                PythonEvalType.SQL_MAP_PANDAS_ITER_UDF,
                PythonEvalType.SQL_MAP_ARROW_ITER_UDF,
            )
        frame = frame.f_back
    return False


def _report_spill(in_memory: int, on_disk: int) -> None:
    from pyspark import shuffle

    shuffle.MemoryBytesSpilled += in_memory
    shuffle.DiskBytesSpilled += on_disk


def _save_accumulators() -> Callable[[], None]:
    """Returns the function that puts the user's accumulators back to their present values."""
    from pyspark.accumulators import _accumulatorRegistry

    saved = [
        (accumulator, copy.deepcopy(accumulator._value))
        for accumulator in _accumulatorRegistry.values()
        if not isinstance(accumulator._value, Tally)
    ]

    def restore() -> None:
        for accumulator, value in saved:
            accumulator._value = value

    return restore
