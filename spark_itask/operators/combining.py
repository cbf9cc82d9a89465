"""combineByKey, and so reduceByKey, aggregateByKey, foldByKey and distinct."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from _spark_plugin import collector
from spark_itask.contracts.merging import MergeTable
from spark_itask.errors import brief
from spark_itask.kernel import Combiner
from spark_itask.operators.running import MapSideLoop, OperatorLoop, Outputs
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.runtime.task import Task


@dataclass(frozen=True)
class Aggregator:
    """The user's three functions. None keeps the first value as it is, without a call."""

    name: str
    create: Callable[[Any], Any] | None
    merge_value: Callable[[Any, Any], Any] | None
    merge_combiners: Callable[[Any, Any], Any] | None
    guard: Callable[[Any], Any]
    """Wraps a function so that its StopIteration becomes the error that stock raises."""

    def after_shuffle(self) -> "Aggregator":
        return Aggregator(self.name, None, self.merge_combiners, self.merge_combiners, self.guard)


def combine_early(task: Task, aggregator: Aggregator, records: Iterable[Any]) -> Outputs:
    """Before a shuffle. A key may come out once for each slice."""
    with MapSideLoop(aggregator.name, task) as loop:
        for piece in loop.slices(records):
            yield _filled(loop, aggregator, piece).pairs()


def combine(task: Task, aggregator: Aggregator, records: Iterable[Any]) -> Outputs:
    """One pair a key, in order of first appearance."""
    with OperatorLoop(aggregator.name, task) as loop:
        merge = aggregator.merge_combiners
        spilled = MergeTable(loop, _first if merge is None else aggregator.guard(merge))
        for piece in loop.slices(records):
            table = _filled(loop, aggregator, piece)
            if loop.is_only_call():
                yield table.pairs()
                return
            with loop.budget.naming(partial(_first, _name_suspect(loop, table), None)):
                spilled.spill(table.pairs())
        yield spilled.merged()


def _filled(loop: ScaleLoop, aggregator: Aggregator, piece: Iterable[Any]) -> Combiner:
    table = Combiner(aggregator.create, aggregator.merge_value)
    with loop.budget.naming(partial(_name_suspect, loop, table)), collector.young_only():
        aggregator.guard(table.fill)(piece)
    return table


def _name_suspect(loop: ScaleLoop, table: Combiner) -> str | None:
    """None leaves the blame with the record that was being read."""
    keys = table.suspect(loop.budget.room // 8)
    return f"the combined value of the key {brief(keys[0])}" if keys else None


def _first(kept: Any, other: Any) -> Any:
    return kept
