"""Aggregate and window UDFs at less cost for each small group, and for each row's frame.

    the JVM -> runs of small groups -> aggregate_inputs -> the UDFs -> aggregate_results -> the JVM

The calls, and their order, are stock's. So is what the JVM gets: a batch for each group, since it
reads only the first row of an aggregate's batch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from typing import Any

import pyarrow as pa

from _spark_plugin.host.eval_types import EvalType
from _spark_plugin.host.features import Mismatch
from _spark_plugin.host.rows.aggregated import SMALL_AGGREGATES, AggregateSteps
from _spark_plugin.host.worker import Command
from spark_itask.runtime.task import Task
from spark_itask.spark.sql import groups as limits
from spark_itask.spark.sql.aggregate_results import ArrowValues, PandasValues, Result, Values
from spark_itask.spark.sql.group_positions import GroupInHand, watched
from spark_itask.spark.sql.group_results import Results
from spark_itask.spark.sql.groups import GROUPS_JOINED, RESULTS_JOINED, size_of

Columns = Sequence[Any]


def faster(command: Command, kind: EvalType, names: list[str], task: Task) -> Command:
    """The command to run in place of stock's. On an unknown PySpark it only notes each group."""
    if SMALL_AGGREGATES.install():
        try:
            stock = AggregateSteps(command, kind)
        except Mismatch as mismatch:
            SMALL_AGGREGATES.refuse(str(mismatch))
        else:
            if all(udf.arguments for udf in stock.udfs):  # versions differ on a UDF without any
                return Command(
                    lambda _, groups: _Aggregation(stock, names, task).run(groups),
                    command.profiler,
                    stock,
                    stock,
                )
    return watched(command, task)


class _Aggregation:
    def __init__(self, stock: AggregateSteps, names: list[str], task: Task) -> None:
        self._stock, self._names, self._task = stock, names, task
        self._in_hand = GroupInHand(task)
        self._frames: Callable[[Any, Iterable[tuple[int, int]]], Iterator[Any]] = _arrow_frames
        self._values: Values
        if stock.in_pandas:
            from spark_itask.spark.sql.aggregate_inputs import frames

            self._frames, self._values = frames, PandasValues()
        else:
            self._values = ArrowValues()
        columns = self._values.columns
        self._results = Results(
            self._values,
            lambda result: [stock.convert(columns(result))],
            lambda result: [stock.convert_strictly(columns(result))],
            lambda joined: task.count_each(names, RESULTS_JOINED, joined),
            stock.returns_udt,
            apart=True,
        )

    def run(self, groups: Iterator[Iterator[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
        run: list[pa.RecordBatch] = []
        # The first goes alone, since its call may set options of pandas that convert the others.
        size, most = 0.0, 1
        for position in count():
            self._in_hand.begin(position)
            if (batches := next(groups, None)) is None:
                break
            begun = _beginning(batches)
            if (its_size := size_of(begun)) > limits.LARGEST_GROUP:
                yield from self._apply(run, position)
                yield from self._apply_large(chain(_emptying(begun), batches), position)
                size = 0
                continue
            run += begun
            size += its_size
            if size > limits.RUN_BYTES or len(run) >= most:
                yield from self._apply(run, position + 1)
                size, most = 0, limits.RUN_GROUPS
        yield from self._apply(run, position)

    def _apply_large(
        self, batches: Iterator[pa.RecordBatch], position: int
    ) -> Iterator[pa.RecordBatch]:
        self._in_hand.begin(position)
        result = self._evaluate(self._stock.to_columns(self._in_hand.reading(batches)))
        yield self._stock.convert(self._values.columns(result))

    def _apply(self, run: list[pa.RecordBatch], end: int) -> Iterator[pa.RecordBatch]:
        """`end` is the position of the group after the run. Leaves `run` empty."""
        self._task.work_on(str)
        inputs = self._convert_together(run) or (self._stock.to_columns([own]) for own in run)
        first = end - len(run)

        def call(at: int) -> Result:
            self._in_hand.begin(first + at, whole=run[at])
            return self._evaluate(next(inputs))

        return self._results.of_calls(run, call)

    def _convert_together(self, run: list[pa.RecordBatch]) -> Iterator[Columns] | None:
        """None if that fails. Each group is then converted alone, and raises as on stock.

        Arrow's UDFs have no conversion to share, and a slice of a list would show other groups.
        """
        if len(run) > 1 and self._stock.in_pandas:
            from spark_itask.spark.sql.aggregate_inputs import together

            with suppress(Exception):
                inputs = together(run, self._stock.to_columns)
                self._task.count_each(self._names, GROUPS_JOINED, len(run))
                return inputs
        return None

    def _evaluate(self, columns: Columns) -> Result:
        if self._stock.is_window:
            return self._over_windows(columns)
        stock, of_rows, result = self._stock, self._values.of_rows, []
        for call, arguments, _ in stock.udfs:
            values = [call(*[columns[i] for i in arguments])]
            result.append(values if stock.calls_all_first else of_rows(values))
        return list(map(of_rows, result)) if stock.calls_all_first else result

    def _over_windows(self, columns: Columns) -> Result:
        stock, rows, result = self._stock, len(columns[0]), []
        for call, offsets, bounded_by in stock.udfs:
            arguments = [columns[i] for i in offsets]
            if not bounded_by:
                value = call(*arguments)
                length = len(arguments[0]) if stock.repeats_by_argument else rows
                result.append(self._values.of_window(value, length))
                continue
            # A memoryview gives Python's ints, one at a time.
            bounds = [memoryview(columns[i].to_numpy()) for i in bounded_by]
            frames = [self._frames(column, zip(*bounds, strict=True)) for column in arguments]
            values = []
            for frame in zip(*frames, strict=True):
                values.append(call(*frame))
            result.append(self._values.of_rows(values))
            if not stock.keeps_last_frame:
                frame = ()
        return result


def _beginning(batches: Iterator[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Reads a small group whole, and a large one only until it is known to be large."""
    begun = []
    for batch in batches:
        begun.append(batch)
        if size_of(begun) > limits.LARGEST_GROUP:
            break
    return begun


def _emptying(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    while batches:
        yield batches.pop(0)


def _arrow_frames(array: pa.Array, bounds: Iterable[tuple[int, int]]) -> Iterator[pa.Array]:
    return (array.slice(begin, end - begin) for begin, end in bounds)
