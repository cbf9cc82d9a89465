"""Times the writing and the reading of every keyed shuffle, in the same way for any serializer."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any
from unittest import mock

from pyspark import RDD
from pyspark.rdd import Partitioner, portable_hash

_BATCH = 500  # records between two looks at the clock


class _Clock:
    """A task's seconds. The last write outlasts the input, so it is stopped by the task's end.

    That is when PySpark pickles the task's accumulators, of which this is one.
    """

    def __init__(self, seconds: Counter[str] | None = None) -> None:
        self.seconds = seconds or Counter()
        self.input_ended: float | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        tail = time.perf_counter() - self.input_ended if self.input_ended else 0
        return _Clock, (self.seconds + Counter(write=tail),)  # type: ignore[arg-type]


class _Sum:
    def zero(self, clock: _Clock) -> _Clock:
        return _Clock()

    def addInPlace(self, clock: _Clock, more: Any) -> _Clock:
        if more == "input ended":
            clock.input_ended = time.perf_counter()
        else:
            clock.seconds.update(getattr(more, "seconds", more))
        return clock


def _written(clock: Any, records: Iterable[Any]) -> Iterator[Any]:
    records = iter(records)
    while batch := list(islice(records, _BATCH)):
        start = time.perf_counter()
        yield from batch
        clock.add({"write": time.perf_counter() - start})
    clock.add("input ended")


def _read(clock: Any, records: Iterable[Any]) -> Iterator[Any]:
    records = iter(records)
    while True:
        start = time.perf_counter()
        batch = list(islice(records, _BATCH))
        clock.add({"read": time.perf_counter() - start})
        if not batch:
            return
        yield from batch


@contextmanager
def shuffle_clock(sc: Any) -> Iterator[Counter[str]]:
    """After the block: "write" and "read", in seconds summed over the Python workers.

    Writing is partitioning, serializing and handing over. Reading is waiting and deserializing.
    """
    clock, partition_by, seconds = sc.accumulator(_Clock(), _Sum()), RDD.partitionBy, Counter[str]()

    def timed(rdd: Any, numPartitions: Any, partitionFunc: Any = portable_hash) -> Any:
        numPartitions = numPartitions or rdd._defaultReducePartitions()
        if rdd.partitioner == Partitioner(numPartitions, partitionFunc):
            return rdd
        fed = rdd.mapPartitions(partial(_written, clock))
        shuffled = partition_by(fed, numPartitions, partitionFunc)
        return shuffled.mapPartitions(partial(_read, clock), preservesPartitioning=True)

    with mock.patch.object(RDD, "partitionBy", timed):
        yield seconds
    seconds.update(clock.value.seconds)
