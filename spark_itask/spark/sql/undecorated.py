"""Runs a step whose functions have no decorator: as on stock, or smaller after a failure."""

from typing import Any

from _spark_plugin.host import udfs
from _spark_plugin.host.eval_types import Cut, EvalType, Form
from _spark_plugin.host.worker import Command, Step
from spark_itask.requeues.current import CurrentAttempt
from spark_itask.runtime.task import Task


class Undecorated:
    def __init__(self, step: Step, kind: EvalType, task: Task, attempt: CurrentAttempt) -> None:
        """Create it before the step's functions are unpickled."""
        self._kind, self._task, self._attempt = kind, task, attempt
        # Only the death of a retry is ever explained, so a first attempt writes nothing more.
        task.subject, task.write_subject = str, attempt.write_subject if task.is_retry else None
        if attempt.record.sliced and kind.cut is Cut.EVAL_ROWS:
            from spark_itask.spark.sql.udtfs import SpooledUdtf

            self._udtf = SpooledUdtf(task, attempt.narrow)
            step.replace = self._udtf.handler

    def adapt(self, command: Command, names: list[str]) -> Command:
        kind, attempt = self._kind, self._attempt
        has_batches = kind.cut in (Cut.INPUT, Cut.PAIRED_INPUT)
        if kind.form in (Form.GROUPED, Form.COGROUPED):
            from spark_itask.spark.sql import groups

            return groups.faster(command, kind, names[0], self._task)
        if not (attempt.record.sliced and has_batches):  # otherwise the scale loop counts the task
            self._task.count_each(names, "tasks")
        if kind.form in (Form.AGGREGATE, Form.WINDOW):
            from spark_itask.spark.sql import small_aggregates

            return small_aggregates.faster(command, kind, names, self._task)
        if kind.form in (Form.AGGREGATE_ITERATOR, Form.GROUPED_ITERATOR):
            from spark_itask.spark.sql.group_positions import watched

            return watched(command, self._task)
        if not attempt.record.sliced:
            return self._counted(command, names) if has_batches else command
        from spark_itask.spark.sql import slicing

        if has_batches:
            attempt.size = attempt.size or slicing.new_size()
            return slicing.in_slices(command, kind, names, attempt.size, attempt.narrow)
        if kind.cut is Cut.RESULTS:
            return slicing.in_small_frames(command, attempt.narrow)
        return self._udtf.command(command, kind)

    def _counted(self, command: Command, names: list[str]) -> Command:
        record = self._attempt.record

        def counted(batch: Any) -> Any:
            self._attempt.narrow(record.start + record.rows, udfs.rows_in(batch))
            self._task.count_each(names, "calls")
            self._task.count_each(names, "records", record.rows)
            return batch

        return command._replace(
            function=lambda index, batches: command.function(index, map(counted, batches))
        )
