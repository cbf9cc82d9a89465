"""The merge= contract: one pair a key, in order of first appearance, however much is spilled."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any

from _spark_plugin import collector
from spark_itask import kernel
from spark_itask.errors import BrokenPromiseError, brief
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.spill.buckets import Bucket, Buckets, ByKey
from spark_itask.spill.merge_by_key import merge_by_key
from spark_itask.spill.packed_runs import PackedRuns, Row
from spark_itask.spill.sorted_runs import SortedRuns
from spark_itask.spill.spill_file import BATCH, SMALL_BATCH, SpillFile

DICT_ITEMS: type = type({}.items())
_INDEX_ENTRY = 28  # bytes a pair, in `fold_packed`
_PACKED_ROOM = 1.5  # times the room, since no dict will double
_UNPACKED = 8  # bytes of objects for a packed byte, in a list of numbers


class _DeclinedError(Exception):
    """The bucket must be merged in a dict."""


class MergeTable:
    """The intermediate results of one task: a dict in front of hash buckets on disk."""

    def __init__(self, loop: ScaleLoop, merge: Callable[[Any, Any], Any]) -> None:
        self.held = 0
        self._loop, self._merge = loop, merge
        self._table: dict[Any, Any] = {}
        self._buckets: Buckets | None = None
        self._packed_runs = PackedRuns(loop, merge)
        self._keys_are_comparable = True  # until `fold_packed` cannot compare some by their bytes
        self._failure: BaseException | None = None
        self._misfits: dict[int, int] = {}  # by depth, the first weight that did not fit
        # A merge holds one pair of each run in memory, so large pairs get a file of their own.
        self._heavy_file = SpillFile.of(loop)
        self._heavy: list[tuple[int, int, int]] = []

    def update(self, output: Iterable[Any]) -> None:
        manager = self._loop.budget.worker.manager
        if type(output) is DICT_ITEMS and (
            self._buckets is not None or kernel.weigh(output) > manager.max_held
        ):
            # Its keys are distinct, and would be spilled anyway, so they skip the dict.
            self.serialize()
            began = time.perf_counter()
            self.spill(output)
            # Smaller calls spill more pairs, and merging one takes about as long as spilling it.
            self._loop.search_for_size(seconds_owed=time.perf_counter() - began)
            return
        source = iter(output)
        while pairs := kernel.take(source, BATCH)[0]:
            folded, weight, _ = kernel.fold(self._table, pairs, self._merge)
            if folded < len(pairs):
                raise BrokenPromiseError(
                    f"{self._loop.name} has merge=, so it must give (key, value) pairs, but it "
                    f"gave {brief(pairs[folded])}. For a dict, return its .items()."
                )
            self.held += weight
            manager.grew(self, weight)

    def serialize(self) -> None:
        table, self._table, self.held = self._table, {}, 0
        try:
            if table:
                self.spill(table.items())
        except BaseException as error:
            self._failure = error  # it may surface in a function that catches it
            raise

    def spill(self, pairs: Iterable[Any]) -> None:
        """Puts pairs straight on disk, after any that are there."""
        if self._failure:
            raise self._failure
        self._buckets = self._buckets or Buckets(self._loop, ByKey())
        with collector.paused():
            self._buckets.extend(pairs)

    def merged(self) -> Iterator[tuple[Any, Any]]:
        self._loop.budget.worker.manager.forget(self)
        if self._failure:
            raise self._failure
        if self._buckets is None:
            return iter(self._table.items())
        self.serialize()
        rows = merge_by_key(self._loop, self._buckets, self._merge_bucket, self._part_weight)
        heavy = (self._heavy_file.read(*place)[0][0] for _, *place in sorted(self._heavy))
        return self._packed_runs.pairs(rows, heavy)

    def _merge_bucket(self, bucket: Bucket, runs: SortedRuns) -> bool:
        if self._packed_runs.is_full:
            runs.add(chain.from_iterable(self._light_batches(self._packed_runs.rows())))
        # If a bucket of this depth and about this weight did not fit, this one will not either.
        misfit = self._misfits.get(bucket.depth, math.inf)
        alike = bucket.divisible and bucket.weight > 0.9 * misfit
        if self._merge_packed(bucket, runs) or (not alike and self._merge_in_dict(bucket, runs)):
            return True
        self._misfits.setdefault(bucket.depth, bucket.weight)
        return False

    def _packed_need(self, bucket: Bucket) -> float:
        """The fraction of `_packed_room` that merging the bucket as bytes needs."""
        if not (self._keys_are_comparable and bucket.batches.file.is_packed):
            return math.inf
        need = bucket.batches.size * 9 // 8 + _INDEX_ENTRY * bucket.count
        return need / self._packed_room

    @property
    def _packed_room(self) -> float:
        return min(self._loop.budget.room * _PACKED_ROOM, 1 << 30)

    def _part_weight(self, bucket: Bucket) -> int:
        """Parts that can be merged packed may be larger, which makes fewer runs."""
        return max(int(bucket.weight / self._packed_need(bucket)), self._loop.budget.room // 4)

    def _merge_packed(self, bucket: Bucket, runs: SortedRuns) -> bool:
        """Merges a bucket as bytes and adds it to the runs. False if that cannot be done.

        It declines a key that may not fit, since only `_merge_in_dict` can watch a value grow.
        """
        if (need := self._packed_need(bucket)) > 1:
            return False
        try:
            folded = kernel.fold_packed(*bucket.batches.read_packed(), self._merge, SMALL_BATCH)
        except MemoryError:
            return False
        self._keys_are_comparable = folded is not None
        if folded is None:
            return False
        groups, rows, largest = folded
        if largest > max(self._packed_room * (1 - need) / _UNPACKED, self._loop.budget.room / 32):
            return False
        heavy_before = len(self._heavy)
        try:
            if largest > SMALL_BATCH:
                runs.add(chain.from_iterable(_declining(self._light_batches(rows))))
        except _DeclinedError:
            del self._heavy[heavy_before:]
            return False
        self._packed_runs.add(groups)
        return True

    def _merge_in_dict(self, bucket: Bucket, runs: SortedRuns) -> bool:
        """Like `_merge_packed`, for any keys and any number of pairs whose merged values fit."""
        budget = self._loop.budget
        table: dict[Any, Any] = {}
        firsts, weight = bytearray(), 0
        with budget.naming(lambda: _name_heaviest(table, firsts)):
            for pairs, positions in bucket.batches:
                _, added, new = kernel.fold(table, pairs, self._merge, positions)
                firsts += new
                weight += added
                if len(table) == 1 or not bucket.divisible:
                    budget.require_fit()
                elif weight > budget.room or budget.pressed():
                    return False
            rows = zip(memoryview(firsts).cast("q"), table, table.values(), strict=True)
            runs.add(chain.from_iterable(self._light_batches(rows)))
        return True

    def _light_batches(self, rows: Iterator[Row]) -> Iterator[list[Row]]:
        while batch := kernel.take(rows, BATCH)[0]:
            has_heavy = max(map(kernel.weigh, map(itemgetter(2), batch))) > BATCH
            yield list(filter(self._is_light, batch)) if has_heavy else batch
            del batch

    def _is_light(self, row: Row) -> bool:
        """Writes a large row to `_heavy_file`, and then returns False."""
        if (weight := kernel.weigh(row[2])) > BATCH:
            self._heavy.append((row[0], *self._heavy_file.write([row], weight)))
        return weight <= BATCH


def _declining(batches: Iterator[list[Row]]) -> Iterator[list[Row]]:
    with suppress(MemoryError):
        yield from batches
        return
    raise _DeclinedError


def _name_heaviest(table: dict[Any, Any], firsts: bytearray) -> str:
    if not table:
        return "a merged value"
    index, key = max(enumerate(table), key=lambda entry: kernel.weigh(table[entry[1]]))
    position = int.from_bytes(firsts[8 * index : 8 * index + 8], "little")
    return f"the merged value of the key {brief(key)}, at position {position} of the spilled pairs,"
