"""The ways to divide a partition among calls: consecutive slices, or whole keys."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from spark_itask import kernel
from spark_itask.buckets import Bucket, Buckets, Dealer
from spark_itask.errors import brief
from spark_itask.ledger import Rank
from spark_itask.scale_loop import Boundary, ScaleLoop
from spark_itask.spill_file import BATCH

Call = Callable[[Iterator[Any]], Any]


def consecutive(
    loop: ScaleLoop, call: Call, records: Iterable[Any], boundary: Boundary | None
) -> Iterator[Any]:
    """What each call returns. It must be used up before the next is asked for."""
    for gate in loop.slices(records, boundary):
        yield call(gate)


@dataclass(frozen=True)
class Key:
    dealer: Dealer
    of: Callable[[Any], Any]

    def name(self, bucket: Bucket) -> str:
        record, position = bucket.first()
        key = f"the key {brief(self.of(record))}, first at position {position},"
        if bucket.divisible:
            return f"{key} with the others of its call,"
        return f"{key} with its {bucket.count} records,"


def keyed(loop: ScaleLoop, call: Call, records: Iterable[Any], key: Key) -> Iterator[Any]:
    """No call starts until the input has ended, since any key may come again."""
    source = iter(records)
    head, ended = _read_head(loop, source)
    if ended:
        with loop.whole(_emptying(head), loop.insist, last=True) as gate:
            yield call(gate)
        return
    buckets = Buckets(loop, key.dealer)
    buckets.extend(chain(_emptying(head), source))
    waiting = buckets.finish()
    loop.rank = Rank.FINISHING
    while waiting:
        loop.interrupted("key")
        chosen = next_buckets(loop, buckets, waiting)
        loop.subject = partial(key.name, max(chosen, key=lambda bucket: bucket.weight))
        with loop.whole(chain.from_iterable(chosen), loop.insist) as gate:
            yield call(gate)
        if not gate.ended:
            return
    loop.subject = None


def next_buckets(loop: ScaleLoop, buckets: Buckets, waiting: list[Bucket]) -> list[Bucket]:
    """Takes the buckets of one call off `waiting`. One that is too large for a call is split."""
    cap, length = loop.cap(), loop.forced_length() or 1 << 62
    while waiting[-1].divisible and (waiting[-1].weight > cap or waiting[-1].count > length):
        waiting += buckets.split(waiting.pop(), cap)
    chosen = [waiting.pop()]
    weight, count = chosen[0].weight, chosen[0].count
    while waiting and weight + waiting[-1].weight <= cap and count + waiting[-1].count <= length:
        chosen.append(waiting.pop())
        weight, count = weight + chosen[-1].weight, count + chosen[-1].count
    return chosen


def _read_head(loop: ScaleLoop, source: Iterator[Any]) -> tuple[deque[list[Any]], bool]:
    """As much as a first call may have, and whether that is the whole partition."""
    head: deque[list[Any]] = deque()
    left = 0 if loop.forced else loop.cap()
    while left >= 0:
        batch, weight = kernel.take(source, min(left, BATCH))
        if not batch:
            return head, True
        head.append(batch)
        left -= weight
        if len(head) % 16 == 0 and loop.pressed():
            break
    return head, False


def _emptying(batches: deque[list[Any]]) -> Iterator[Any]:
    """Lets go of each batch once it has been read."""
    return chain.from_iterable(batches.popleft() for _ in range(len(batches)))
