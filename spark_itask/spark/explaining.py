"""The error of a task attempt that has run out of memory, or lost its worker."""

import traceback

from _spark_plugin.container import CGROUP
from _spark_plugin.host.eval_types import Cut, EvalType, Form
from _spark_plugin.host.rows.grouped import streams_groups
from _spark_plugin.local_dirs import is_in_memory
from _spark_plugin.settings import format_bytes
from spark_itask.errors import (
    HOLD_LESS,
    LOWER_BATCH_SIZE,
    MAKE_IT_SMALLER,
    ONE_BATCH,
    REPLAY,
    CannotFitError,
    cannot_fit,
    rows_at,
)
from spark_itask.requeues.attempts import SOURCES, Attempt, Outcome
from spark_itask.requeues.current import status
from spark_itask.runtime.limits import Limit
from spark_itask.runtime.task import Task
from spark_itask.runtime.worker import current_limit, refusing_limit
from spark_itask.spark import function_names
from spark_itask.spark.function_names import PANDAS_ON_SPARK, Found

_SMALLER_GROUPS = "Group by more columns"
_TAKE_A_PARTITION = (
    "",
    "mapPartitions",
    "mapPartitionsWithIndex",
    "mapPartitionsWithSplit",
    "foreachPartition",
)
_SUBJECTS = {
    Form.GROUPED: "a group",
    Form.GROUPED_ITERATOR: "what it holds of a group",
    Form.COGROUPED: "a group",
    Form.AGGREGATE: "a group",
    Form.AGGREGATE_ITERATOR: "what it holds of a group",
    Form.WINDOW: "a window's partition",
}


def explanation(
    found: list[Found], task: Task, kind: EvalType, attempt: Attempt, error: BaseException | None
) -> CannotFitError:
    """`attempt` is this one, with its `error`, or an earlier one whose worker is dead."""
    if kind.form is Form.PARTITION:
        found = function_names.at_fault(error, found)
    name = function_names.joined(found, "or" if kind.form is Form.PARTITION else "and")
    noted = task.subject() if error else attempt.subject.decode(errors="ignore")
    subject, _, hint = noted.partition("\n")
    subject = subject or _subject(found, kind, attempt)
    limit, peak = _limit_and_peak(task, attempt, error)
    message = cannot_fit(name, task.label, subject, limit, _advice(found, kind, attempt))
    text = " ".join(filter(None, (message, peak, hint)))
    if attempt.outcome == Outcome.DIED:
        return CannotFitError(
            f"Python worker exited unexpectedly (crashed) more than once. If memory is the cause: "
            f"{text} Otherwise spark.python.worker.faulthandler.enabled=true shows where."
        )
    if error:
        cause = " ".join("".join(traceback.format_exception_only(error)).split())
        text += f" It failed with {cause[:500]}"
    return CannotFitError(text)


def _limit_and_peak(task: Task, attempt: Attempt, error: BaseException | None) -> tuple[Limit, str]:
    if error:
        peak = format_bytes(status("VmHWM"))
        return refusing_limit(task), f"Its worker's peak was {peak} resident."
    if attempt.outcome == Outcome.DIED:
        held = f"held {format_bytes(attempt.base)} at the start, and " * attempt.has_loaded
        return current_limit(task), f"Its worker {held}left no record of its peak."
    limit = Limit(attempt.limit, SOURCES[attempt.source])
    peak = f"Its worker was ended at {format_bytes(attempt.peak)}."
    if limit.source == CGROUP and all(map(is_in_memory, task.directories)):
        peak += " Spark's local dirs are a tmpfs, where a spill frees nothing. Use a disk."
    return limit, peak


def _subject(found: list[Found], kind: EvalType, attempt: Attempt) -> str:
    start, rows = attempt.start, attempt.rows
    if not found and not attempt.has_loaded:
        return "what it refers to, which is unpickled before any call,"
    if rows:
        return rows_at(start, rows)
    if attempt.sliced:
        return f"what it has loaded, with the batch at position {start},"
    if kind.form is not Form.PARTITION:
        return _SUBJECTS.get(kind.form, "one call")
    if found and all(own.decorated for own in found):
        return "one call on a slice of its partition"
    return "one call on a record" if found and not _of_partitions(found) else "its partition"


def _advice(found: list[Found], kind: EvalType, attempt: Attempt) -> str:
    if not found and not attempt.has_loaded:
        return "Make it refer to less"
    if kind.form is Form.PARTITION:
        return _for_rdd(found)
    if kind.form is Form.WINDOW:
        return "A window's partition must fit whole. Partition the window by more columns"
    if kind.form is Form.AGGREGATE:
        return _for_aggregate(found)
    if kind.is_grouped:
        return _for_grouped(found[0])
    if kind.form in _SUBJECTS:
        return f"{HOLD_LESS}, {_SMALLER_GROUPS.lower()}"
    if kind.cut not in (Cut.INPUT, Cut.PAIRED_INPUT):
        return MAKE_IT_SMALLER if attempt.rows == 1 else HOLD_LESS
    if attempt.rows == 1:
        return MAKE_IT_SMALLER
    if all(own.decorated for own in found):
        return _for_decorated(found[0])
    # If slices have failed too, a lower batch size would not help.
    return HOLD_LESS if attempt.sliced and attempt.rows else LOWER_BATCH_SIZE


def _of_partitions(found: list[Found]) -> list[Found]:
    return [own for own in found if own.through in _TAKE_A_PARTITION]


def _for_rdd(found: list[Found]) -> str:
    whole = _of_partitions(found)
    if plain := [own for own in whole if not (own.decorated or own.calls_decorated)]:
        return f"Add @interruptible to {function_names.joined(plain)}, use more partitions"
    if decorated := [own for own in whole if own.decorated]:
        return _for_decorated(decorated[0])
    return f"{HOLD_LESS}, use more partitions" if whole or not found else HOLD_LESS


def _for_decorated(own: Found) -> str:
    options, ways = own.decorated._options, []
    if options.key is not None or options.boundary is not None:
        ways.append(f"Choose a finer {'boundary' if options.key is None else 'key'}=")
    elif options.max_records != 1:
        ways.append(f"{'Lower' if options.max_records else 'Set'} max_records=")
    if not options.replay and getattr(own.function, "deterministic", True):
        ways.append(REPLAY)
    first, *others = *ways, HOLD_LESS
    return ", ".join([first, *(way[0].lower() + way[1:] for way in others)])


def _for_grouped(own: Found) -> str:
    if own.through == PANDAS_ON_SPARK:
        return (
            "pyspark.pandas gives a function its whole group, whether or not it is decorated. "
            f"{_SMALLER_GROUPS}, call it through to_spark() and applyInPandas with a contract"
        )
    if own.decorated:
        advice = _for_decorated(own)
    elif own.calls_decorated:
        advice = "Pass the decorated function to Spark itself, since a direct call is not sliced"
    else:
        advice = (
            "Add @interruptible if a group's rows do not affect each other, add "
            f"@interruptible(combine=...) if it returns a summary, {_SMALLER_GROUPS.lower()}"
        )
    return advice if streams_groups() else f"{advice}. {ONE_BATCH}"


def _for_aggregate(found: list[Found]) -> str:
    if plain := [own for own in found if not own.decorated]:
        names = function_names.joined(plain, "and")
        advice = (
            f"Add @interruptible(combine=...) to {names} if two results can be joined into one, "
            f"{_SMALLER_GROUPS.lower()}"
        )
    else:
        advice = _for_decorated(found[0])
    return advice if streams_groups() else f"{advice}. {ONE_BATCH}"
