"""The task that fills a cache: records go in, and frames come out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from _spark_plugin.stored_group import StoredGroup
from zc_serializer.cache import frames
from zc_serializer.cache.blobs import BlobWriter
from zc_serializer.image import classes, extension, header, portable, reductions, segments

_BEST_BATCH = 64 << 10  # AutoBatchedSerializer's
_MAX_UNDERESTIMATE = 8  # how many times larger than its program a value's pickle can be
_UNBOUNDED = 1 << 62
_SPILLED_BY_STOCK = "pyspark.shuffle.ExternalListOfList"


@dataclass
class _Group:
    """Stands in a program for the reader's function that makes this group."""

    number: int

    def __call__(self) -> None:
        """A reduce value must start with a callable."""


class CacheWriter:
    """`cloudpickle` and `dumps` are Spark's: the second raises Spark's error for a bad value.

    If records share a mutable value, each gets its own copy, until the copies cost far more than on
    stock. Later records are then pickled together, and share the value. That is right only for
    records that stock's AutoBatchedSerializer would put in one batch. So the writer follows stock's
    batch size in two ways: `length` in `write` is an estimate, used to judge the cost, and
    `_sure_length` is a lower bound, used to decide where a pickle ends.
    """

    array_maker = staticmethod(classes.array_maker)

    def __init__(
        self,
        emit: frames.Emit,
        counts: Counter[str],
        cloudpickle: Any,
        dumps: Callable[[Any], bytes],
    ) -> None:
        self._emit, self._counts, self._cloudpickle, self._dumps = emit, counts, cloudpickle, dumps
        self._max_staged = segments.max_staged()
        self._blobs = BlobWriter(emit, counts, self._max_staged)
        self._classes = classes.Classes(cloudpickle)
        self.keep_reductions = self._classes.reductions.keep
        self._used: set[int] = set()  # the globals of the segment that is being filled
        self._sent: dict[int, bytes] = {}
        self._sure_length = 1  # stock's batches have at least so many records
        self._pickled_to = 0  # the index of the record after the last batch that was pickled
        self._groups = count(frames.FIRST_GROUP)
        self._bytes_apart = 0  # of this batch's classes, groups and pickles

    def write(self, records: Iterable[Any]) -> int:
        """Gives the number of records."""
        partitioner, records, length = self._partitioner(), iter(records), 1
        while True:
            before = partitioner.records
            size = self._write_batch(partitioner, islice(records, length))
            if partitioner.records - before < length:
                return self._finish(partitioner)
            if size * _MAX_UNDERESTIMATE < _BEST_BATCH:
                self._sure_length = 2 * length
            if size < _BEST_BATCH:
                length *= 2
            elif size > 10 * _BEST_BATCH and length > 1:
                length //= 2
            self._sure_length = min(self._sure_length, length)

    def address(self) -> int:
        return 0

    def blob(self, reducer: int, value: Any, form: int, shared: bool) -> tuple[bytes, bool]:
        return self._blobs.store(value, form, shared)

    def classify(self, cls: type) -> tuple[int, Callable[[Any], Any] | None]:
        if issubclass(cls, StoredGroup) or classes.name_of(cls) == _SPILLED_BY_STOCK:
            return classes.PLAIN, self._reduce_group
        return (classes.GLOBAL, None) if cls is _Group else self._classes.classify(cls)

    def number(self, reducer: int, value: Any) -> int:
        if type(value) is _Group:
            return value.number
        self._used.add(number := self._classes.number(value))
        self._bytes_apart += len(self._classes.pickle(number))
        return number

    def _partitioner(self) -> Any:
        partitioner = extension.native.Partitioner(self, 1, None, False, self._max_staged)
        partitioner.deferred_bound, partitioner.reductions = 0, self._classes.reductions.latest
        return partitioner

    def _write_batch(self, partitioner: Any, records: Iterator[Any]) -> int:
        """Gives about the size of stock's pickle of it."""
        partitioner.batch += 1
        partitioner.batch_bytes = self._bytes_apart = 0
        while partitioner.fill(records) != portable.INPUT_ENDED:
            if partitioner.deferred:
                self._write_deferred(partitioner, records)
            else:
                self._write_segment(partitioner)
        return int(partitioner.batch_bytes) + self._bytes_apart

    def _write_deferred(self, partitioner: Any, records: Iterator[Any]) -> None:
        """Goes on from a deferred record to the first place where stock's batch may end.

        Stock's batches have 1, 2, 4... records, so a batch of n starts at an index k * n - 1.
        """
        length, before = self._sure_length, self._bytes_apart
        start = partitioner.records - 1 - partitioner.records % length
        rest = islice(records, start + length - partitioner.records)
        partitioner.deferred_bound = _UNBOUNDED
        while partitioner.fill(rest) != portable.INPUT_ENDED:
            self._write_segment(partitioner)
        partitioner.deferred_bound = 0
        self._write_segment(partitioner)
        if start >= self._pickled_to and self._bytes_apart - before < _BEST_BATCH:
            self._sure_length *= 2
        self._pickled_to = partitioner.records

    def _finish(self, partitioner: Any) -> int:
        self._write_segment(partitioner)
        self._blobs.end_partition()
        self._counts["reduced_values"] += partitioner.reduced
        return int(partitioner.records)

    def _write_segment(self, partitioner: Any) -> None:
        if not (taken := partitioner.take(0, partitioner.staged > self._max_staged // 2)):
            return
        segment, _, _, expanded, _, _, deferred = taken
        self._classes.refresh()
        for number in sorted(self._used):
            if (data := self._classes.pickle(number)) != self._sent.get(number):
                self._emit(frames.GLOBAL, number, data)
                self._sent[number] = data
        self._used.clear()
        if deferred:
            pickler = self._classes.reductions.pickler(0, self._cloudpickle.CloudPickler)
            self._emit(frames.DEFERRED, 0, data := reductions.dumps(pickler, deferred, self._dumps))
            self._bytes_apart += len(data)
            self._counts["pickled_records"] += len(deferred)
        header.write(segment, 0, header.SIZE, expanded)
        self._emit(frames.SEGMENT, 0, segment)
        self._blobs.end_segment()

    def _reduce_group(self, group: Any) -> Any:
        """Writes a group that is on disk as frames of its own, so that nothing holds it whole."""
        if not isinstance(group, StoredGroup) and group._file is None:
            return group.__reduce_ex__(5)
        number, before = next(self._groups), self._bytes_apart

        def emit(tag: int, inner_number: int, data: Any) -> None:
            self._emit(frames.GROUP, number, frames.HEAD.pack(tag, inner_number) + data)
            self._bytes_apart += len(data)

        length = CacheWriter(emit, self._counts, self._cloudpickle, self._dumps).write(group)
        nbytes = getattr(group, "nbytes", self._bytes_apart - before)
        return _Group(number), (length, nbytes)
