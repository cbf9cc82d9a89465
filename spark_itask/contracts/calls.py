"""The ways to divide a partition among calls: consecutive slices, or whole keys."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

from spark_itask import kernel
from spark_itask.contracts.records import Key
from spark_itask.errors import brief
from spark_itask.runtime.record_format import Boundary
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.spill.buckets import Bucket, Buckets
from spark_itask.spill.spill_file import BATCH

_weight = attrgetter("weight")


@dataclass(frozen=True)
class Call:
    """The user's function, with all its arguments but the records."""

    function: Callable[..., Any]
    before: Sequence[Any]
    after: Sequence[Any]
    keywords: Mapping[str, Any]

    def __call__(self, records: Iterator[Any]) -> Any:
        return self.function(*self.before, records, *self.after, **self.keywords)


class Calls:
    """Both methods yield each call's output, which must be read before the next is asked for."""

    def __init__(self, loop: ScaleLoop, call: Call) -> None:
        self._loop, self._call = loop, call

    def consecutive(self, records: Iterable[Any], boundary: Boundary | None) -> Iterator[Any]:
        for iterator in self._loop.slices(records, boundary):
            yield self._call(iterator)

    def keyed(self, records: Iterable[Any], key: Key) -> Iterator[Any]:
        """No call starts until the input has ended, since any key may come again."""
        loop, source = self._loop, iter(records)
        batches, weight, ended = _read_head(loop, source)
        head = self._hold(chain.from_iterable(batches.popleft() for _ in range(len(batches))))
        if ended and (yield from self._run(head, weight, weight > 0, last=True)) is not None:
            return
        buckets = Buckets(loop, key.partitioner)
        buckets.extend(chain(head, source))
        del head
        waiting = buckets.finish()
        loop.budget.end_input()
        while waiting:
            loop.interrupted("key")
            chosen = _next_buckets(loop, buckets, waiting)
            weight = sum(bucket.weight for bucket in chosen)
            divisible = len(chosen) > 1 or chosen[0].divisible
            with loop.budget.naming(partial(_name_key, key, chosen)):
                read_all = yield from self._run(chain.from_iterable(chosen), weight, divisible)
            if read_all is None:
                waiting += chosen
            elif not read_all:
                return

    def _hold(self, records: Iterable[Any]) -> Iterable[Any]:
        """The records, to be read again if `_run` aborts a call on them."""
        return records

    def _run(
        self, records: Iterable[Any], weight: int, divisible: bool, last: bool = False
    ) -> Generator[Any, None, bool | None]:
        """Yields what one call returns. Returns whether it read all its input; None if aborted."""
        with self._loop.whole(records, self._loop.budget.require_fit, last) as iterator:
            yield self._call(iterator)
        return iterator.ended


def _name_key(key: Key, buckets: list[Bucket]) -> str:
    bucket = max(buckets, key=_weight)
    record, position = bucket.first()
    others = "the others of its call" if bucket.divisible else f"its {bucket.count} records"
    return f"the key {brief(key.of(record))}, first at position {position}, with {others},"


def _next_buckets(loop: ScaleLoop, buckets: Buckets, waiting: list[Bucket]) -> list[Bucket]:
    """Takes the buckets of one call off `waiting`, and splits as few as it can.

    The cap on a call's input grows only from the size of the last call. So the heaviest bucket that
    fits goes first, and while most buckets are above the cap, each call is filled up to it.
    """
    cap, length = loop.cap(), loop.forced_length() or 1 << 62

    def heaviest_within(most: int) -> int:
        return 0 if loop.forced else max(bisect_right(waiting, most, key=_weight) - 1, 0)

    while True:
        waiting.sort(key=_weight)
        at, fitting = heaviest_within(cap), bisect_right(waiting, cap, key=_weight)
        can_split = fitting < len(waiting) and waiting[fitting].divisible
        if can_split and sum(map(_weight, waiting[:fitting])) < cap:
            at = fitting
        elif waiting[at].count <= length or not waiting[at].divisible:
            break
        waiting += buckets.split(waiting.pop(at), cap)
    most = loop.best_weight() if 2 * fitting > len(waiting) else cap
    chosen = [waiting.pop(at)]
    most, length = most - chosen[0].weight, length - chosen[0].count
    while waiting:
        at = heaviest_within(most)
        if waiting[at].weight > most or waiting[at].count > length:
            break
        chosen.append(waiting.pop(at))
        most, length = most - chosen[-1].weight, length - chosen[-1].count
    return chosen


def _read_head(loop: ScaleLoop, source: Iterator[Any]) -> tuple[deque[list[Any]], int, bool]:
    """Reads the input of a first call. Returns it, its weight, and whether the source ended."""
    head: deque[list[Any]] = deque()
    total, cap = 0, 0 if loop.forced else loop.cap()
    while total <= cap:
        batch, weight = kernel.take(source, min(cap - total, BATCH))
        if not batch:
            return head, total, True
        head.append(batch)
        total += weight
        if len(head) % 16 == 0 and loop.budget.pressed():
            break
    return head, total, False
