"""Spills by the hash of a key, so that all records of a key come back together and in order."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from spark_itask import kernel
from spark_itask.spill.spill_file import BATCH, SMALL_BATCH, Extents, Place, SpillFile
from spark_itask.spill.storage import StorageOwner

FANOUT = 128
"""The most buckets for records that are partitioned as lists, and so in short batches."""
_WORTH_A_WRITE = 256  # records
HashPartitioner = Callable[
    [list[Any], bytes | int, int, int], Iterable[tuple[int, list[Any], bytes, int, int | None]]
]


@dataclass(frozen=True)
class ByKey:
    """Partitions by the hash of `key(record)`, or without a `key` of a pair's first item.

    What `key` returns may hold lists, dicts and sets, as the fields of a Row do.
    """

    key: Callable[[Any], Any] | None = None

    def __call__(self, records: list[Any], positions: bytes | int, salt: int, fanout: int) -> Any:
        try:
            return kernel.hash_partition(records, positions, self.key, salt, fanout)
        except TypeError:
            if (key := self.key) is None:
                raise
        return kernel.hash_partition(
            records, positions, lambda record: _frozen(key(record)), salt, fanout
        )


def _frozen(key: Any) -> Any:
    """A hashable equivalent. A hashable key stays as it is, so its bucket never changes."""
    with suppress(TypeError):
        hash(key)
        return key
    if isinstance(key, (list, tuple)):
        return tuple(map(_frozen, key))
    if isinstance(key, (dict, set)):
        return frozenset(map(_frozen, key.items() if isinstance(key, dict) else key))
    return bytes(key) if isinstance(key, bytearray) else key


class Bucket:
    """Records on disk, each with its position among all that were added. Reads can be repeated."""

    def __init__(self, file: SpillFile, depth: int, only_hash: int | None) -> None:
        self.batches = Extents(file)
        """Gives (records, positions as int64 bytes)."""
        self.depth = depth
        self.only_hash = only_hash
        self.count = self.weight = 0

    @property
    def divisible(self) -> bool:
        """False if all its keys have the same hash, so that splitting would not make it smaller."""
        return self.only_hash is None

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(records for records, _ in self.batches)

    def first(self) -> tuple[Any, int]:
        """The first record and its position."""
        records, positions = self.batches[0]
        return records[0], array("q", positions[:8])[0]


class Buckets:
    """A set of buckets that share one spill file. Only their write buffers stay in memory."""

    def __init__(
        self,
        owner: StorageOwner,
        partitioner: HashPartitioner,
        fanout: int = FANOUT,
        depth: int = 0,
    ) -> None:
        self._owner, self._partitioner, self._depth = owner, partitioner, depth
        most = 4 if owner.forced else max(self._step() >> 14, 8)
        self._fanout = min(fanout, most, owner.format.max_buckets)
        self._buffers: kernel.BucketBuffers | None = None
        self._file = SpillFile.of(owner)
        self._buckets: dict[int, Bucket] = {}
        self._position = self._unchecked = 0

    def extend(self, records: Iterable[Any]) -> None:
        before = self._position
        source = iter(records) if before else self._sized_for(iter(records))
        while batch := self._next_list(source):
            self._position += self.add(batch, self._position)
            del batch
            self._owner.budget.pressed()
        if self._position - before > self._fanout * _WORTH_A_WRITE:
            self._flush()  # the next slice may be as large, and needs the memory

    def add(self, records: list[Any], positions: bytes | int) -> int:
        """Writes one batch, and returns its number of records, or of rows for a DataFrame."""
        added = 0
        for index, own, places, weight, only_hash in self._partitioner(
            records, positions, self._depth, self._fanout
        ):
            self._note(index, self._file.write(own, weight, places), places, weight, only_hash)
            added += len(places) // 8
        return added

    def _sized_for(self, source: Iterator[Any]) -> Iterator[Any]:
        """Chooses the number of buckets from the first records, and gives all the records again.

        The input's size is unknown, and a bucket that outgrows the room must be split again. So
        records that can be packed get as many buckets as an eighth of the room has buffers for.
        """
        owner, head = self._owner, kernel.take(source, BATCH)[0]
        if head and isinstance(self._partitioner, ByKey) and kernel.pack(head) is not None:
            if not owner.forced:
                self._fanout = min(owner.budget.room // 8 // SMALL_BATCH, owner.format.max_buckets)
            self._buffers = kernel.BucketBuffers(self._fanout, SMALL_BATCH)
        return chain(iter(head), source)

    def _next_list(self, source: Iterator[Any]) -> list[Any]:
        """Buffers records until one cannot be packed. Returns a batch that starts with that one."""
        if self._buffers and isinstance(self._partitioner, ByKey):
            key = self._partitioner.key
            self._position, left = self._buffers.add(source, self._position, key, self._write)
            if not left:
                return []
            self._flush()
            source = chain(left, source)
        return kernel.take(source, self._step())[0]

    def _flush(self) -> None:
        if self._buffers:
            self._buffers.flush(self._write)

    def _write(
        self, index: int, batch: bytes, places: bytes, weight: int, only_hash: int | None
    ) -> None:
        self._note(index, self._file.write_packed(batch, weight, places), places, weight, only_hash)
        self._unchecked += weight
        if self._unchecked >= self._step():
            self._unchecked = 0
            self._owner.budget.pressed()

    def _note(
        self, index: int, place: Place, places: bytes, weight: int, only_hash: int | None
    ) -> None:
        bucket = self._buckets.get(index)
        if bucket is None:
            bucket = self._buckets[index] = Bucket(self._file, self._depth, only_hash)
        elif bucket.only_hash != only_hash:
            bucket.only_hash = None
        bucket.batches.append(place)
        bucket.weight += weight
        bucket.count += len(places) // 8

    def finish(self) -> list[Bucket]:
        """The buckets that have records. The file lasts as long as any of them."""
        self._flush()
        buckets, self._buckets = self._buckets, {}
        self._file = SpillFile.of(self._owner)
        return [buckets[index] for index in sorted(buckets)]

    def split(self, bucket: Bucket, weight: int) -> list[Bucket]:
        """Splits a bucket with another salt, into parts that should weigh under `weight`."""
        self._owner.count("splits")
        fanout = min(max(2 * bucket.weight // max(weight, 1), 4), FANOUT)
        parts = Buckets(self._owner, self._partitioner, fanout, bucket.depth + 1)
        batches = iter(bucket.batches)
        while True:
            records: list[Any] = []
            positions, gathered = bytearray(), 0
            for more, places in batches:
                records += more
                positions += places
                gathered += kernel.weigh(more)
                if gathered >= self._step():
                    break
            if not records:
                return parts.finish()
            parts.add(records, bytes(positions))
            self._owner.budget.pressed()

    def _step(self) -> int:
        """The weight that is partitioned at a time."""
        return min(self._owner.budget.room // 6, 4 << 20)
