"""The paper's programming model: ITask, MITask, and chains of them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from _spark_plugin.version import with_version_check
from spark_itask import kernel
from spark_itask.api.data_partition import DataPartition
from spark_itask.errors import BrokenPromiseError, brief
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.runtime.sizing.sizer import Sizer
from spark_itask.spark.driver import TaskConfig, expect_unordered
from spark_itask.spark.executor import current_task
from spark_itask.spill.spill_file import BATCH

Partitions = Generator[DataPartition, None, None]


class _Outbox:
    """What a task has given and the next has not yet taken. It spills like any partition."""

    def __init__(self) -> None:
        self.ready = False
        self._partitions: list[DataPartition] = []
        self._records: list[Any] = []
        self._weight = 0

    def emit(self, record: Any) -> None:
        self._records.append(record)
        self._weight += kernel.weigh(record)
        if self._weight >= BATCH:
            self._seal()

    def push(self, partition: DataPartition) -> None:
        self._seal()
        self._partitions.append(partition)
        self.ready = True

    def take(self) -> Iterator[DataPartition]:
        self._seal()
        self.ready = False
        self._partitions.reverse()
        while self._partitions:
            yield self._partitions.pop()

    def _seal(self) -> None:
        if self._records:
            if not self._partitions or self._partitions[-1].tag is not None:
                self._partitions.append(DataPartition())
            self._partitions[-1].extend(self._records)
            self._records, self._weight, self.ready = [], 0, True


class ITask(ABC):
    """A task that can be interrupted between any two records. Pass an instance to mapPartitions.

    The scale loop calls `initialize`, then `process` for each record, then `interrupt` if more
    input is to come or `cleanup` if not. After an interrupt it starts again with `initialize`.
    """

    _outbox: _Outbox | None = None

    @abstractmethod
    def initialize(self) -> None:
        """Creates the state of one slice."""

    @abstractmethod
    def process(self, record: Any) -> None:
        """Takes in one record. Each comes exactly once."""

    @abstractmethod
    def interrupt(self) -> None:
        """Gives out what the state holds, with `emit` or `push`, and lets go of it."""

    @abstractmethod
    def cleanup(self) -> None:
        """Gives out what is left after the last record."""

    def emit(self, record: Any) -> None:
        """Sends one record on. An MITask that follows finds it under the tag None."""
        self._open_outbox().emit(record)

    def push(self, partition: DataPartition) -> None:
        """Sends a finished partition on. An MITask that follows gets it with others of its tag."""
        if not isinstance(partition, DataPartition):
            raise TypeError(f"push() takes a DataPartition, not {brief(partition)}. See emit().")
        self._open_outbox().push(partition)

    def then(self, task: "ITask") -> "Chain":
        """This task followed by another, which takes its output as input."""
        return Chain([self]).then(task)

    def __call__(self, records: Iterable[Any]) -> Iterator[Any]:
        return Chain([self])(records)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        reduced: Any = super().__reduce_ex__(max(protocol, 2))
        rebuild, args, *state = reduced
        return *with_version_check(rebuild, *args, after=TaskConfig(ordered=False)), *state

    def _open_outbox(self) -> _Outbox:
        if self._outbox is None:
            raise RuntimeError(f"{type(self).__name__} can give output only while it runs.")
        return self._outbox


class MITask(ITask):
    """A task that merges the partitions that share a tag, one tag after another.

    It starts when all its input has come. What `interrupt` gives out is not final: it comes back
    to `process`, so it must look like the input. Records keep the present `tag`, and a pushed
    partition may have a new one, which splits a group that is too large. What `cleanup` gives
    out is final, and it runs once for a tag, when one slice has seen all that the tag has.
    """

    tag: Hashable = None
    """The tag that is being merged."""


class Chain:
    """ITasks in a row, as one function of an iterator."""

    def __init__(self, tasks: Sequence[ITask]) -> None:
        self._tasks = tuple(tasks)

    def then(self, task: ITask) -> "Chain":
        if not isinstance(task, ITask):
            raise TypeError(f"then() takes an instance of an ITask, not {brief(task)}.")
        return Chain([*self._tasks, task])

    def __reduce__(self) -> tuple[Any, ...]:
        return with_version_check(Chain, self._tasks)

    def __call__(self, records: Iterable[Any]) -> Iterator[Any]:
        groups: Iterator[tuple[Hashable, Iterable[Any]]] = iter([(None, records)])
        for task in self._tasks:
            merges, attempt = isinstance(task, MITask), current_task()
            sizer = Sizer(ceiling=False) if merges else None  # its last call takes all the input
            loop = ScaleLoop(type(task).__name__, attempt, sizer, cuts=attempt.settings.enabled)
            run = _merge if merges else _scale
            partitions = kernel.OutputIterator(_once(run(loop, task, groups)), loop)  # type: ignore[arg-type]
            groups = ((partition.tag, partition.drain()) for partition in partitions)
        return chain.from_iterable(records for _, records in groups)


def _once(partitions: Partitions) -> Generator[Partitions, None, None]:
    yield partitions


@contextmanager
def _running(task: Any) -> Iterator[tuple[Any, _Outbox]]:
    """An instance that is used twice in one stage runs as a copy the second time."""
    own = task if task._outbox is None else copy.copy(task)
    own._outbox = _Outbox()
    try:
        yield own, own._outbox
    finally:
        del own._outbox


def _process(task: ITask, outbox: _Outbox, records: Iterable[Any]) -> Partitions:
    task.initialize()
    process = task.process
    for record in records:
        process(record)
        if outbox.ready:
            yield from outbox.take()


def _scale(
    loop: ScaleLoop, shared: ITask, groups: Iterator[tuple[Hashable, Iterable[Any]]]
) -> Partitions:
    with loop, _running(shared) as (task, outbox):
        for iterator in loop.slices(chain.from_iterable(records for _, records in groups)):
            yield from _process(task, outbox, iterator)
            if iterator.cut:
                task.interrupt()
            else:
                task.cleanup()
            yield from outbox.take()


def _merge(
    loop: ScaleLoop, shared: MITask, groups: Iterator[tuple[Hashable, Iterable[Any]]]
) -> Partitions:
    with loop, _running(shared) as (task, outbox):
        waiting: dict[Hashable, DataPartition] = {}
        for tag, records in groups:
            _group(waiting, tag).extend(records)
            loop.budget.pressed()
        loop.budget.begin_merging()
        finished: set[Hashable] = set()
        indivisible: set[Hashable] = set()
        while waiting:
            tag = task.tag = next(iter(waiting))
            partition, again = waiting.pop(tag), {}  # type: ignore[var-annotated]
            loop.budget.admit()
            if tag in indivisible:
                with (
                    loop.budget.naming(lambda: f"the merged state of the tag {brief(task.tag)}"),
                    loop.whole(partition.drain(), loop.budget.require_fit) as iterator,
                ):
                    yield from _process(task, outbox, iterator)
                    task.cleanup()
            else:
                yield from _merge_round(loop, task, outbox, partition, again)
            yield from outbox.take()
            if not again:
                finished.add(tag)
            for new_tag, results in again.items():
                if new_tag in finished:
                    raise BrokenPromiseError(
                        f"{loop.name}.interrupt() pushed a partition with the tag "
                        f"{brief(new_tag)}, which is already merged. Use self.tag or a new tag."
                    )
                # This round hardly shrank the tag's records, so more rounds would never end.
                if len(results) > 0.9 * len(partition):
                    indivisible.add(new_tag)
                _group(waiting, new_tag).extend(results.drain())


def _merge_round(
    loop: ScaleLoop,
    task: MITask,
    outbox: _Outbox,
    partition: DataPartition,
    again: dict[Hashable, DataPartition],
) -> Partitions:
    """Runs over one tag. If that takes several slices, their results are left in `again`."""
    interrupted = False
    for iterator in loop.slices(partition.drain()):
        yield from _process(task, outbox, iterator)
        yield from outbox.take()
        interrupted |= iterator.cut
        if not interrupted:
            task.cleanup()
            continue
        task.interrupt()
        for results in outbox.take():
            _group(again, task.tag if results.tag is None else results.tag).extend(results.drain())


def _group(groups: dict[Hashable, DataPartition], tag: Hashable) -> DataPartition:
    if tag not in groups:
        groups[tag] = DataPartition(tag=tag)
    return groups[tag]


def _is_task_class(value: Any) -> bool:
    """An instance refers to its class. `issubclass` would run the hooks of a user's metaclass."""
    return issubclass(type(value), type) and type.__subclasscheck__(ITask, value)


expect_unordered(_is_task_class)
