"""Describes the current group, for an error. The JVM does not send an aggregate its key."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count
from typing import Any

from _spark_plugin.host.worker import Command
from spark_itask.errors import brief
from spark_itask.runtime.task import Task

FIRST_VALUES = 3
_FEW_ROWS = 1000
_QUERY = 'df.groupBy(keys).count().where("count {} {}")'
_LARGEST = 'df.groupBy(keys).count().orderBy("count", ascending=False)'


def watched(command: Command, task: Task) -> Command:
    return command._replace(
        function=lambda index, groups: command.function(index, WatchedGroups(groups, task))
    )


class WatchedGroups(Iterator[Any]):
    """Notes each group as it passes. By version, one is a batch, its columns, or an iterator."""

    def __init__(self, groups: Iterable[Any], task: Task) -> None:
        self._groups, self._in_hand, self._positions = iter(groups), GroupInHand(task), count()

    def __next__(self) -> Any:
        self._in_hand.begin(next(self._positions))
        group = next(self._groups)
        if hasattr(group, "__next__"):
            return self._in_hand.reading(group)
        self._in_hand.see(group)
        self._in_hand.end()
        return group


class GroupInHand:
    """The current group's position, length and first values.

    Values are formatted only after an error, or for a large group at once, so as not to hold it.
    """

    def __init__(self, task: Task) -> None:
        self._task, self._position = task, 0
        self._rows, self._is_whole, self._values = 0, False, ""
        self._first: Any = None

    def begin(self, position: int, whole: Any = None) -> None:
        """`whole` is the one batch of a small group that has been read before."""
        self._position, self._values, self._first = position, "", whole
        self._rows, self._is_whole = (0, False) if whole is None else (len(whole), True)
        self._task.work_on(self._described)

    def reading(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The same batches, which are the rest of the group."""
        return chain(map(self.see, batches), iter(self.end, None))

    def see(self, batch: Any) -> Any:
        if not self._rows:
            self._first = batch
        try:
            self._rows += len(batch[0] if type(batch) in (list, tuple) else batch)
        except (TypeError, IndexError):  # it has no columns, or comes in another shape
            self._first = None
        if self._first is not None and (self._rows > _FEW_ROWS or self._first is not batch):
            self._values, self._first = _first_values(self._first), None
        self._task.work_on(self._described)
        return batch

    def end(self) -> None:
        self._is_whole = True
        self._task.work_on(self._described)

    def _described(self) -> str:
        subject, query = f"the group at position {self._position}", _LARGEST
        if self._rows:
            values = self._values or _first_values(self._first)
            subject += f", of {'' if self._is_whole else 'at least '}{self._rows:,} rows"
            subject += f", whose columns start with {values}," if values else ","
            query = _QUERY.format("=" if self._is_whole else ">=", self._rows)
        return f"{subject}\nTo find its key, run {query}."


def _first_values(batch: Any) -> str:
    with suppress(Exception):  # Python has no value for some of Spark's
        columns = batch if type(batch) in (list, tuple) else batch.columns
        heads = (getattr(column, "iloc", column)[:FIRST_VALUES] for column in columns)
        return ", ".join(brief(head.tolist()) for head in heads)[:300]
    return ""
