"""The ways to divide a partition among calls: consecutive slices, or whole keys."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from spark_itask import kernel
from spark_itask.contracts.records import Key
from spark_itask.errors import brief
from spark_itask.runtime.scale_loop import Boundary, ScaleLoop
from spark_itask.spill.buckets import Bucket, Buckets
from spark_itask.spill.spill_file import BATCH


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
    """Both ways give what each call returns. It must be used up before the next is asked for."""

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
    bucket = max(buckets, key=lambda bucket: bucket.weight)
    record, position = bucket.first()
    others = "the others of its call" if bucket.divisible else f"its {bucket.count} records"
    return f"the key {brief(key.of(record))}, first at position {position}, with {others},"


def _next_buckets(loop: ScaleLoop, buckets: Buckets, waiting: list[Bucket]) -> list[Bucket]:
    """Takes the buckets of one call off `waiting`. One that is too large for a call is split."""
    cap, length = loop.cap(), loop.forced_length() or 1 << 62
    while waiting[-1].divisible and (waiting[-1].weight > cap or waiting[-1].count > length):
        waiting += buckets.split(waiting.pop(), cap)
    chosen = [waiting.pop()]
    weight, count = chosen[0].weight, chosen[0].count
    best = loop.best_weight()
    while waiting and weight + waiting[-1].weight <= best and count + waiting[-1].count <= length:
        chosen.append(waiting.pop())
        weight, count = weight + chosen[-1].weight, count + chosen[-1].count
    return chosen


def _read_head(loop: ScaleLoop, source: Iterator[Any]) -> tuple[deque[list[Any]], int, bool]:
    """As much as a first call may have, its weight, and whether that is the whole partition."""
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
