"""One step of a task attempt under spark.itask.operators.

The first attempt runs as on stock. If it runs out of memory, its worker ends and Spark runs the
task again, so no function ever sees what a failed call has left. A task that fits pays only for
this file's imports, so those stay few.
"""

import os
import resource
import traceback
import zlib
from types import SimpleNamespace
from typing import Any

from _spark_plugin.host import eval_types, restart, udfs
from _spark_plugin.host.eval_types import Cut, Form
from _spark_plugin.host.worker import Command, Step
from _spark_plugin.requeue import Requeue
from spark_itask.errors import CannotFitError, causes, is_out_of_memory
from spark_itask.requeues import watchdog
from spark_itask.requeues.attempts import Attempt, AttemptFiles, Outcome
from spark_itask.requeues.current import CurrentAttempt, status
from spark_itask.runtime.counters import TaskCounters
from spark_itask.spark import failures, function_names, peaks
from spark_itask.spark.executor import current_task
from spark_itask.spark.sql.undecorated import Undecorated
from spark_itask.spark.sql.worker import adapt, decorated

ARROW_POOL = "ARROW_DEFAULT_MEMORY_POOL"
_LAST_BYTES = 2 << 20  # with less address space left, even small allocations fail
_HUNG_UP = EOFError, BrokenPipeError, ConnectionResetError  # the JVM hangs up after a `limit`


def supervise(step: Step) -> Command:
    if not current_task().settings.enabled:
        return adapt(step, step.read())
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        os.environ.setdefault(ARROW_POOL, "system")  # Arrow's own reserves 1 GB of address space
    if step.context.attemptNumber() and not step.is_fresh:
        restart.restart()
    restart.prepare()
    watchdog.ask(current_task().limits)
    return _Supervised(step).command()


class _Supervised:
    """A context manager around each part of the step. It decides whether an error is requeued."""

    def __init__(self, step: Step) -> None:
        self._step, self._task, self._pid = step, current_task(), os.getpid()
        self._kind = eval_types.kind_of(step.eval_type)
        self._attempt: CurrentAttempt | None = None
        self._undecorated: Undecorated | None = None
        self._death: Attempt | None = None  # the last attempt, if it died and this one would too
        self._names: list[str] = []
        self._functions: list[Any] = []  # the UDFs, or an RDD's one pipelined function
        self._peak_before, self._peak = status("VmHWM"), 0
        self._requeue = Requeue(step.context, self._task.barrier)
        self._requeue.on_death(failures.DIED, step.stream.fileno())

    def command(self) -> Command:
        with self:
            command = self._adapted(self._step.read(self._begin))

        def load_stream(stream: Any) -> Any:
            with self:
                return command.deserializer.load_stream(stream)

        def function(index: int, records: Any) -> Any:
            with self:
                return command.function(index, records)

        def write(outputs: Any, stream: Any) -> None:
            with self:
                command.serializer.dump_stream(outputs, stream)
            self._note_peak()
            if self._attempt:
                alone = 0 if self._attempt.record.sliced else self._peak
                peaks.note_ended(self._task.counters, "", self._attempt.last, alone)
                self._attempt.succeed()
            self._requeue.close()

        reader = SimpleNamespace(load_stream=load_stream)
        return udfs.written_by(command._replace(function=function, deserializer=reader), write)

    def _begin(self, pickled: Any) -> None:
        """Runs before the user's code. The pickle's checksum tells a task's steps apart."""
        step, task, context = self._step, self._task, self._step.context
        records = AttemptFiles(
            context.stageId(), zlib.crc32(pickled), context.partitionId(), context.attemptNumber()
        )
        can_slice = self._kind.cut is not Cut.NOTHING and not task.barrier
        attempt = self._attempt = CurrentAttempt(task, records, step.is_fresh, can_slice)
        self._peak = attempt.last.peak if attempt.last else 0
        if self._would_die_again(attempt):
            self._death = attempt.last
            if self._death and not self._death.has_loaded:
                raise self._explanation(self._death)
        else:
            attempt.start()
            self._undecorated = Undecorated(step, self._kind, task, attempt)

    def _would_die_again(self, attempt: CurrentAttempt) -> bool:
        """If so, this attempt does not run, and raises the error that the dead one could not."""
        last = attempt.last
        if not (last and attempt.would_fail_again(last)):
            return False
        if last.outcome != Outcome.DIED:
            return last.outcome == Outcome.ENDED
        if "PYTHON_FAULTHANDLER_DIR" in os.environ:
            self._requeue.close()  # so that the user gets the crash, with its stack
            return False
        # On a cluster, Spark's own retries may outlast whatever else kills workers.
        return self._requeue.is_local or (last.sliced and last.rows == 1 and attempt.number >= 3)

    def _adapted(self, command: Command) -> Command:
        step, attempt = self._step, self._attempt
        self._names = function_names.of(step.functions)
        self._functions = step.functions or [command.function]
        if self._death:
            step.has_failed = True
            raise self._explanation(self._death)
        assert attempt and self._undecorated
        self._requeue.on_death(self._text_of_death(), step.stream.fileno())
        if decorated(step):
            # A decorated scalar UDF is sliced here from the start. The others slice themselves.
            attempt.can_slice = attempt.can_slice and self._kind.form is Form.SCALAR
            attempt.record.sliced = attempt.can_slice
            command = adapt(step, command, attempt.narrow)
        else:
            command = self._undecorated.adapt(command, self._names)
        attempt.has_loaded()
        return command

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: Any) -> None:
        if error is None or os.getpid() != self._pid:
            return
        error.__traceback__ = trace.tb_next  # leaves this file's frame out of the traceback
        try:
            explained = self._judge(error)
        except MemoryError:
            if self._requeue.is_local:
                os._exit(1)  # exiting needs no memory, and the driver requeues a dead worker's task
            return
        if self._attempt and isinstance(error, _HUNG_UP):
            self._attempt.abandon()
        elif self._attempt:
            self._attempt.fail(self._death)
        self._requeue.close()
        if explained:
            self._step.has_failed = True
            raise explained.with_traceback(error.__traceback__) from error

    def _judge(self, error: BaseException) -> CannotFitError | None:
        """Has the task requeued if that can help. Gives the error to raise in place of this."""
        attempt, refused = self._attempt, is_out_of_memory(error)
        if not attempt or not (refused or _has_met_its_limit(error)):
            self._note_peak()
            return None
        for cause in causes(error):
            traceback.clear_frames(cause.__traceback__)
        attempt.run_out(is_certain=refused)
        self._names = self._names or [function_names.blamed(error, self._found())]
        self._note_peak()
        peaks.note_ended(self._task.counters, self._names[0], attempt.last)
        if not self._death:
            peaks.note_refusal(self._task.counters, self._names[0], error, self._peak)
        counts = self._task.counters.counts
        for name in self._names:
            counts[name]["tasks"] = counts[name]["tasks"] or 1
        counts[self._names[0]][failures.OUT_OF_MEMORY] = 1
        if not (self._death or attempt.would_fail_again(attempt.record)):
            self._requeue.now(failures.line_of(self._task.counters))
        if refused and not any(isinstance(cause, CannotFitError) for cause in causes(error)):
            return self._explanation(attempt.record, error)
        return None

    def _note_peak(self) -> None:
        """VmHWM covers the worker's whole life, so it counts only if this task has raised it."""
        mark, most = status("VmHWM"), self._task.counters.peaks
        self._peak = max(self._peak, mark if mark > self._peak_before else status("VmRSS"))
        for name in self._names or [""]:
            most[name] = max(most[name], self._peak)

    def _text_of_death(self) -> str:
        counters = TaskCounters()
        for name in self._names[:1]:
            counters.counts[name].update({"tasks": 1, failures.OUT_OF_MEMORY: 1})
        counters.peaks.update(dict.fromkeys(self._names or [""], self._peak))
        return failures.line_of(counters) + failures.DIED

    def _found(self) -> list[function_names.Found]:
        find = (
            function_names.within if self._kind.form is Form.PARTITION else function_names.in_udfs
        )
        return find(self._functions)

    def _explanation(self, attempt: Attempt, error: BaseException | None = None) -> CannotFitError:
        from spark_itask.spark.explaining import explanation

        return explanation(self._found(), self._task, self._kind, attempt, error)


def _has_met_its_limit(error: BaseException) -> bool:
    """Whether the worker's address space has been full, whatever error the library raised."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY or isinstance(error, _HUNG_UP):
        return False
    return status("VmPeak") > limit - _LAST_BYTES
