"""applyInPandas and applyInArrow, and their cogrouped forms, at less cost for each small group.

    the JVM -> runs of small groups -> group_inputs -> the function -> group_results -> the JVM

The query's plan, and what the JVM sends, stay stock's. The function is still called once for each
group, in order.
"""

import functools
from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from math import inf
from typing import Any

import pyarrow as pa

from _spark_plugin.host.eval_types import EvalType
from _spark_plugin.host.features import Mismatch
from _spark_plugin.host.rows.grouped import SMALL_GROUPS, GroupedSteps
from _spark_plugin.host.worker import Command
from spark_itask.errors import brief
from spark_itask.runtime.task import Task
from spark_itask.spark.sql.group_inputs import Frames, GroupRows, Input, Tables
from spark_itask.spark.sql.group_results import FrameCopier, Results, TableCopier

LARGEST_GROUP = 256 << 10
"""In Arrow's bytes. A larger one is converted alone."""
RUN_BYTES = 1 << 20
RUN_GROUPS = 1000
GROUPS_JOINED = "groups joined"
RESULTS_JOINED = "results joined"

Group = tuple[GroupRows, ...]
"""The rows of one group: one list of batches, or two for a cogroup."""


def faster(command: Command, kind: EvalType, name: str, task: Task) -> Command:
    """The command to run in place of stock's, or stock's own on an unknown PySpark."""
    if not SMALL_GROUPS.install():
        return command
    try:
        stock = GroupedSteps(command, kind)
    except Mismatch as mismatch:
        SMALL_GROUPS.refuse(str(mismatch))
        return command
    if stock.arguments - len(stock.sides) not in (0, 1):
        return command  # so that stock raises its own error for the wrong signature
    return Command(
        lambda _, groups: _GroupedMap(stock, name, task).run(groups), command.profiler, stock, stock
    )


class _GroupedMap:
    def __init__(self, stock: GroupedSteps, name: str, task: Task) -> None:
        self._stock, self._name, self._task = stock, name, task
        stock.after_batch = self._note_reading
        self._count = functools.partial(task.count, name)
        self._takes_key = stock.arguments > len(stock.sides)
        self._sides = [
            Frames(keys * self._takes_key, values, stock.to_series)
            if stock.in_pandas
            else Tables(keys * self._takes_key, values, stock.in_struct)
            for keys, values in stock.sides
        ]
        self._results = Results(
            FrameCopier() if stock.in_pandas else TableCopier(),
            stock.convert,
            stock.convert_strictly,
            functools.partial(self._count, RESULTS_JOINED),
            stock.returns_udt,
        )

    def run(self, groups: Iterator[Group]) -> Iterator[pa.RecordBatch]:
        self._count("tasks")
        run: list[Group] = []
        # The first goes alone, since its call may set options of pandas that convert the others.
        size, most = 0.0, 1
        while group := self._read(groups):
            its_size = sum(map(size_of, group))
            if its_size > LARGEST_GROUP:
                yield from self._apply(run)
                self._work_on(group)
                yield from self._apply([group], large=True)
                size = 0
                continue
            run.append(group)
            size += its_size
            if size > RUN_BYTES or len(run) >= most:
                yield from self._apply(run)
                size, most = 0, RUN_GROUPS
        yield from self._apply(run)

    def _read(self, groups: Iterator[Group]) -> Group | None:
        self._task.work_on(_next_group)
        try:
            return next(groups, None)
        except MemoryError:
            if _rows(begun := self._stock.reading):
                self._work_on(begun, "over ")
            for side in begun:
                side.clear()
            raise

    def _note_reading(self) -> None:
        if self._task.write_subject:
            self._work_on(self._stock.reading, "over ")

    def _apply(self, run: list[Group], large: bool = False) -> Iterator[pa.RecordBatch]:
        """Leaves `run` empty."""
        lengths = list(map(_rows, run))
        if not large:
            self._task.work_on(str)
        inputs = self._convert_together(run) or map(self._convert_alone, run, repeat(large))
        counts = self._task.counters.counts[self._name]
        is_written = self._task.write_subject and not large

        def call(at: int) -> Any:
            counts["calls"] += 1
            counts["records"] += lengths[at]
            if is_written:
                self._work_on(run[at])
            try:
                return self._call(next(inputs))
            except Exception:
                if not large:
                    self._work_on(run[at])
                raise

        return self._results.of_calls(run, call)

    def _convert_together(self, run: list[Group]) -> Iterator[tuple[Input, ...]] | None:
        """None if that fails. Each group is then converted alone, and raises as on stock."""
        if len(run) > 1:
            with suppress(Exception):
                sides = [
                    side.together([g[i][0] for g in run]) for i, side in enumerate(self._sides)
                ]
                self._count(GROUPS_JOINED, len(run))
                return zip(*sides, strict=True)
        return None

    def _convert_alone(self, group: Group, large: bool) -> tuple[Input, ...]:
        inputs = tuple(side.alone(rows) for side, rows in zip(self._sides, group, strict=True))
        for rows in group if large else ():
            rows.clear()  # a large group's batches must not outlive its call
        return inputs

    def _call(self, inputs: tuple[Input, ...]) -> Any:
        rows = [side.rows for side in inputs]
        if not self._takes_key:
            return self._stock.call(*rows)
        return self._stock.call(inputs[-1].key if inputs[0].key is None else inputs[0].key, *rows)

    def _work_on(self, group: Group, over: str = "") -> None:
        """Names it for an error, and keeps none of its rows."""
        subject = f"a group of {over}{_rows(group):,} rows"
        with suppress(Exception):  # Python has no value for some of Spark's
            subject += f", with the key {brief(self._key(group))},"
        self._task.work_on(lambda: subject)

    def _key(self, group: Group) -> tuple[Any, ...]:
        side = 0 if _rows(group[:1]) else 1
        batch = group[side][0]
        columns = batch.column(0).flatten() if self._stock.in_struct else batch.columns
        return tuple(columns[i][0].as_py() for i in self._stock.sides[side][0])


def _next_group() -> str:
    return "the next group"


def size_of(side: GroupRows) -> float:
    """Its bytes, with 200 for each column. Several batches count as too large to join."""
    return side[0].get_total_buffer_size() + 200 * side[0].num_columns if len(side) == 1 else inf


def _rows(group: Group) -> int:
    return sum([len(batch) for side in group for batch in side])
