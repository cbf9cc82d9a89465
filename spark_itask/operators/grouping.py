"""groupByKey, cogroup and the joins. kernel/portable_operators.py describes pieces and rows."""

import io
import pickle
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from _spark_plugin import collector
from spark_itask import kernel
from spark_itask.kernel import Grouper, SliceIterator, join, results, tag
from spark_itask.kernel.portable_operators import Pair, Row
from spark_itask.operators.running import MapSideLoop, OperatorLoop, Outputs
from spark_itask.operators.stored_values import StoredValues, has_stored_ranges, store
from spark_itask.runtime.record_format import RecordFormat
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.runtime.task import Task
from spark_itask.spill.buckets import Bucket, Buckets, ByKey
from spark_itask.spill.merge_by_key import merge_by_key
from spark_itask.spill.sorted_runs import SortedRuns
from spark_itask.spill.spill_file import BATCH, LocalPickler, SpillFile

PROBE = 1 << 14
"""How many records a map task groups, to see whether their keys repeat enough to go on."""


@dataclass(frozen=True)
class Grouping:
    name: str
    sides: int
    joins: bool
    """Whether this is a join. A flag, since an executor without the C could not unpickle `join`."""
    options: tuple[Any, ...]
    default_placement: bool = True
    """False for a user's partitionFunc, which stock calls once a key and may be slow."""

    @property
    def stock_holds(self) -> bool:
        """Whether stock pickles records only at the partition's end. For a join it does at once."""
        return self.sides == 1

    def finish(self, rows: Iterator[Row]) -> Iterator[Pair]:
        return (join if self.joins else results)(rows, *self.options)


def label(grouping: Grouping, side: int, records: Iterable[Any]) -> Iterator[Pair]:
    return tag(iter(records), side, grouping.sides > 1)


def group_early(task: Task, grouping: Grouping, side: int, records: Iterable[Any]) -> Outputs:
    """Before a shuffle: sends a key once for many values, unless keys hardly ever repeat."""
    pieces = label(grouping, side, records)
    if not (yield from _hold(task, grouping, side, pieces, grouping.default_placement)):
        return
    if not grouping.stock_holds:
        yield pieces
        return
    # From the first mutable record on, all are grouped before they are sent, to keep their order.
    stopped: list[Pair] = []
    yield kernel.while_constant(pieces, stopped)
    if stopped:
        yield from _hold(task, grouping, side, chain(stopped, pieces), may_stream=False)


def _hold(
    task: Task, grouping: Grouping, side: int, pieces: Iterator[Pair], may_stream: bool
) -> Generator[Iterable[Pair], None, bool]:
    """Groups all the pieces, or returns True once the rest are better sent as they come."""
    with MapSideLoop(grouping.name, task) as loop:
        for piece in loop.slices(pieces):
            table = Grouper(grouping.sides)
            with collector.young_only():
                streams = may_stream and _probe(grouping, table, piece)
                if not streams:
                    table.fill(piece)
            yield kernel.pieces(table.rows(), side, BATCH, partial(_divide, grouping, side))
            if streams:
                loop.count("map tasks that streamed")
                return True
    return False


def _probe(grouping: Grouping, table: Grouper, pieces: SliceIterator) -> bool:
    """Adds the first pieces. True if their keys hardly repeat, and they may be sent now."""
    stopped: list[Pair] = []
    head = islice(pieces, PROBE)
    table.fill(kernel.while_constant(head, stopped) if grouping.stock_holds else head)
    table.fill(iter(stopped))
    return not stopped and len(table) > PROBE * 15 // 16 and pieces.count == PROBE


def _divide(grouping: Grouping, side: int, key: Any, values: list[Any]) -> Iterator[Pair]:
    """Splits a large group. Each piece of a key like NaN ends as a group, so those follow stock."""
    if not grouping.stock_holds and _has_nan(key):
        yield from ((_copy(key), (side, value)) for value in values)
        return
    source = iter(values)
    batch = kernel.take(source, BATCH)[0]
    if grouping.stock_holds and len(batch) < len(values) and not _equals_its_copy(key):
        batch += source
    while batch:
        yield key, (side, *batch)
        batch = kernel.take(source, BATCH)[0]


def _has_nan(key: Any) -> bool:
    if type(key) is float:
        return key != key
    return isinstance(key, tuple) and any(map(_has_nan, key))


def _copy(key: Any) -> Any:
    kept: dict[int, Any] = {}
    LocalPickler(stream := io.BytesIO(), kept, RecordFormat()).dump(key)
    return pickle.loads(stream.getvalue())


def _equals_its_copy(key: Any) -> bool:
    try:
        return _copy(key) in {key}
    except Exception:  # whether it can be sent is for Spark's pickler to say
        return False


def group(task: Task, grouping: Grouping, pieces: Iterable[Pair]) -> Outputs:
    """Keys in order of first appearance, and the values of each in the order that they came."""
    with OperatorLoop(grouping.name, task) as loop:
        spilled = _SpilledGroups(loop, grouping.sides)
        for piece in loop.slices(pieces):
            table = Grouper(grouping.sides)
            with collector.young_only():
                table.fill(piece)
            if loop.is_only_call():
                yield grouping.finish(table.rows())
                return
            spilled.add(table)
        yield grouping.finish(spilled.rows())


class _SpilledGroups:
    """Rows in hash buckets. The bulk of a large group is written once, beside the buckets."""

    def __init__(self, loop: ScaleLoop, sides: int) -> None:
        self._loop, self._sides = loop, sides
        self._buckets = Buckets(loop, ByKey())
        self._file = SpillFile.of(loop)
        self._stored = False

    def add(self, table: Grouper) -> None:
        self._buckets.extend(self._light_rows(table))

    def rows(self) -> Iterator[Row]:
        loop = self._loop
        merged = merge_by_key(loop, self._buckets, self._gather, lambda _: loop.budget.room // 4)
        rows = map(itemgetter(1), merged)
        return self._with_stored_values(rows) if self._stored else rows

    def _gather(self, bucket: Bucket, runs: SortedRuns) -> bool:
        """Adds the bucket's rows as a run by first position, unless it has to be split."""
        loop = self._loop
        if bucket.divisible and bucket.weight > loop.budget.room:
            return False
        table, firsts = Grouper(self._sides), bytearray()
        for rows, positions in bucket.batches:
            firsts += table.refill(rows, positions)
            if loop.budget.pressed():
                if bucket.divisible:
                    return False
                rows, table = list(self._light_rows(table)), Grouper(self._sides)
                table.refill(rows, b"")
                loop.budget.admit()
        runs.add(zip(memoryview(firsts).cast("q"), self._light_rows(table), strict=True))
        return True

    def _light_rows(self, table: Grouper) -> Iterator[Row]:
        return table.rows(self._store, BATCH // 64 if self._loop.forced else BATCH)

    def _store(self, values: list[Any], weight: int) -> Any:
        self._stored = True
        return store(self._file, values, weight)

    def _with_stored_values(self, rows: Iterator[Row]) -> Iterator[Row]:
        on_disk = partial(StoredValues, self._file)
        for key, groups in rows:
            if any(map(has_stored_ranges, groups)):
                self._loop.count("groups on disk")
                groups = tuple(on_disk(own) if has_stored_ranges(own) else own for own in groups)
            yield key, groups
