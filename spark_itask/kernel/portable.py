"""The per-record loops in Python: what runs without the C extension, and its specification."""

import heapq
import resource
import sys
import threading
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import reduce
from itertools import chain, count, islice
from operator import itemgetter
from typing import Any

import psutil

from spark_itask.kernel.weights import weigh

Partitioned = tuple[int, list[Any], bytes, int, int | None]
Write = Callable[[int, bytes, bytes, int, int | None], None]

FAILED_BEFORE = "records were lost to an earlier error"
_OUT_OF_MEMORY = MemoryError, SystemError  # CPython may lose the first as it unwinds
_WORD = (1 << 64) - 1
_running = threading.local()
_highest = [0]


def watch(address_limit: int, /) -> None:
    """Starts sampling memory in the background and sets a reserve aside. Only C can."""


def unwatch() -> None:
    """Undoes one `watch`."""


def release_reserve() -> None:
    """Frees some address space, so that a MemoryError can be reported."""


def trim() -> None:
    """Returns what malloc keeps of freed memory, which would count against the limit."""


def usage() -> tuple[int, int, int, int]:
    """Address space and private resident bytes now, then their peaks since the last call."""
    info = psutil.Process().memory_info()
    highest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    highest *= 1 if sys.platform == "darwin" else 1024
    missed = max(highest - info.rss, 0) if 0 < _highest[0] < highest else 0
    _highest[0] = highest
    resident = info.rss - getattr(info, "shared", 0)
    return info.vms, resident, info.vms + missed, resident + missed


def staying_failed(records: Iterable[Any]) -> Iterator[Any]:
    """After an error every read fails, where a generator would seem to have ended."""
    ended = False

    def read() -> Iterator[Any]:
        nonlocal ended
        yield from records
        ended = True

    def check() -> None:
        if not ended:
            raise RuntimeError(FAILED_BEFORE)

    return chain(read(), iter(check, None))


def take(source: Iterator[Any], most: int, /) -> tuple[list[Any], int]:
    """The next records and their weight, up to the one that brings it to `most`."""
    batch, weight = [], 0
    for record in source:
        batch.append(record)
        weight += weigh(record)
        if weight >= most:
            break
    return batch, weight


class SliceIterator:
    """The iterator that a function reads one slice through.

    It calls `check(iterator, record, weight)` each millisecond, and before a record that would
    bring `weight` past `due`. The C leaves out seven in eight of the first kind while memory does
    not grow. If `check` returns True the slice is `cut`, and the record waits in `pending`.
    `ended` means that the reader saw the end of the source. `error` is the first MemoryError that
    the reader was given, or else the first error. It may have swallowed it.
    """

    def __init__(
        self, source: Iterator[Any], check: Callable[[Any, Any, int], bool], pending: list[Any], /
    ) -> None:
        self._source, self._check, self._pending = source, check, pending
        self._next_check = 0.0
        self.count = self.weight = self.due = 0
        self.cut = self.ended = False
        self.error: BaseException | None = None

    def __iter__(self) -> "SliceIterator":
        return self

    def __next__(self) -> Any:
        try:
            return self._next()
        except BaseException as error:
            graver = isinstance(error, MemoryError) and not isinstance(self.error, MemoryError)
            if graver or (self.error is None and not isinstance(error, StopIteration)):
                self.error = error
            raise

    def _next(self) -> Any:
        if self.cut or self.ended:
            raise StopIteration
        if not self._pending:
            self._pending.extend(islice(self._source, 1))
        if not self._pending:
            self.ended = True
            raise StopIteration
        weight = weigh(self._pending[0])
        if self.weight + weight > self.due or time.monotonic() > self._next_check:
            try:
                self.cut = self._check(self, self._pending[0], weight)
            except StopIteration as error:
                raise RuntimeError("a key function or a comparison raised StopIteration") from error
            self._next_check = time.monotonic() + 0.001
            if self.cut:
                raise StopIteration
        self.count += 1
        self.weight += weight
        return self._pending.pop()


def current_owner() -> Any:
    """The owner of the innermost OutputIterator that this thread is reading, or None."""
    return getattr(_running, "owner", None)


class OutputIterator:
    """The records of the outputs that a generator yields. Their errors are thrown into it.

    An error that comes out ends it, as it does a generator. After a MemoryError every read fails.
    """

    def __init__(self, outputs: Generator[Iterable[Any], None, None], owner: Any, /) -> None:
        self._output: Iterator[Any] | None = None
        self._outputs, self._owner = outputs, owner
        self._turn = threading.RLock()
        self._failed = False

    def __iter__(self) -> "OutputIterator":
        return self

    def __next__(self) -> Any:
        outer, _running.owner = current_owner(), self._owner
        self._turn.acquire()
        try:
            while self._output is not None or self.prime():
                try:
                    return next(self._output)  # type: ignore[arg-type]
                except StopIteration:
                    self._output = None
                except BaseException as error:
                    self._output = None
                    self._output = iter(self._outputs.throw(error))
            raise StopIteration
        except _OUT_OF_MEMORY:
            self._output, self._failed = None, True
            raise
        finally:
            self._turn.release()
            _running.owner = outer

    def prime(self) -> bool:
        """Runs the generator up to its next output. False if there is none."""
        outer, _running.owner = current_owner(), self._owner
        try:
            if self._failed:
                raise RuntimeError(FAILED_BEFORE)
            if self._output is None:
                self._output = next(map(iter, self._outputs), None)
            return self._output is not None
        except _OUT_OF_MEMORY:
            self._failed = True
            raise
        finally:
            _running.owner = outer

    def close(self) -> None:
        self._output = None
        self._outputs.close()


def Merge(
    runs: tuple[Iterable[Any], ...],
    key: Callable[[Any], Any] | None,
    reverse: bool,
    broken: Callable[[Any, Any], None] | None = None,
    /,
) -> Iterator[Any]:
    """A stable merge of sorted runs. `broken(previous, record)` hears of a run out of order."""

    def ranked(run: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        last: Any = None
        for record in run:
            rank = record if key is None else key(record)
            if broken and last and (last[0] < rank if reverse else rank < last[0]):
                broken(last[1], record)
            yield (last := (rank, record))

    merged = heapq.merge(*map(ranked, runs), key=lambda row: _Rank(row[0]), reverse=reverse)
    return staying_failed(record for _, record in merged)


class _Rank:
    """heapq breaks ties with ==, where `sorted` uses only <."""

    __slots__ = ("key",)

    def __init__(self, key: Any) -> None:
        self.key = key

    def __lt__(self, other: "_Rank") -> Any:
        return self.key < other.key

    def __eq__(self, other: Any) -> bool:
        return not (self.key < other.key or other.key < self.key)


def hash_partition(
    records: list[Any],
    positions: bytes | int,
    key: Callable[[Any], Any] | None,
    salt: int,
    fanout: int,
    /,
) -> list[Partitioned]:
    """Assigns records to buckets by the hash of their key, which for None is a pair's first item.

    `positions` is one int64 a record, or the first of consecutive ones. Each bucket that got any
    gives its index, records, positions, weight, and the hash if all its records share one.
    """
    places = count(positions) if isinstance(positions, int) else array("q", positions)
    buckets: dict[int, list[tuple[Any, int, int]]] = defaultdict(list)
    for record, place in zip(records, places, strict=False):
        hashed = hash(record[0] if key is None else key(record))
        x = (hashed + (salt + 1) * 0x9E3779B97F4A7C15) & _WORD
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
        x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
        buckets[(x >> 32) * fanout >> 32].append((record, place, hashed))
    placed = []
    for index in sorted(buckets):
        own, own_places, hashes = zip(*buckets[index], strict=True)
        only = hashes[0] if len(set(hashes)) == 1 else None
        placed.append(
            (index, list(own), array("q", own_places).tobytes(), sum(map(weigh, own)), only)
        )
    return placed


def fold(
    table: dict[Any, Any],
    pairs: list[Any],
    merge: Callable[[Any, Any], Any],
    positions: bytes = b"",
    /,
) -> tuple[int, int, bytes]:
    """Merges pairs into the table, and stops before a record that is not one.

    Returns how many it merged, the weight they added, and the positions of the new keys.
    """
    weight, firsts = 0, bytearray()
    for index, pair in enumerate(pairs):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            return index, weight, bytes(firsts)
        key, value = pair
        if key in table:
            table[key] = merged = merge(table[key], value)
            weight += 0 if type(merged) in (int, float) else weigh(value)
        else:
            table[key] = value
            weight += 64 + weigh(key) + weigh(value)
            firsts += positions[8 * index : 8 * index + 8]
    return len(pairs), weight, bytes(firsts)


def pack(batch: list[Any], /) -> bytes | None:
    """A quick encoding of a batch of built-in values, or None to leave the batch to pickle."""
    return None


def unpack(data: memoryview, /) -> list[Any]:
    raise ValueError("these bytes did not come from pack()")


def unpack_lazily(data: bytes, /) -> Iterator[Any]:
    """The records of `unpack`, each built only when it is asked for."""
    return iter(unpack(memoryview(data)))


class BucketBuffers:
    """`hash_partition` with salt 0 and `pack` in one, through a buffer of `size` bytes a bucket.

    `write` is given the rows of `hash_partition`, with their records packed. Any number of records
    may wait for `flush`, which also frees the buffers. After an error every call fails.
    """

    def __init__(self, fanout: int, size: int, /) -> None:
        self._fanout, self._unusable = fanout, False

    def add(
        self, source: Iterator[Any], at: int, key: Callable[[Any], Any] | None, write: Write, /
    ) -> tuple[int, list[Any]]:
        """Takes records, from position `at`, until one cannot be packed or its key is a TypeError.

        Returns the next position, and that record in a list.
        """
        self.flush(write)
        self._unusable, left = True, []
        for record in source:
            rows = []
            with suppress(TypeError):
                rows = hash_partition([record], at, key, 0, self._fanout)
            if not rows or (packed := pack([record])) is None:
                left = [record]
                break
            write(rows[0][0], packed, *rows[0][2:])
            at += 1
        result, self._unusable = (at, left), False
        return result

    def flush(self, write: Write, /) -> None:
        if self._unusable:
            raise RuntimeError(FAILED_BEFORE)


def fold_packed(
    data: bytes, positions: bytes, merge: Callable[[Any, Any], Any], most: int, /
) -> tuple[Iterator[bytes], Iterator[tuple[int, Any, Any]], int] | None:
    """Groups packed batches of pairs, under 2 GB in all, with 28 more bytes of memory a pair.

    A key whose pairs have up to `most` bytes becomes the group (first position, key, value, ...),
    in packed batches that end once they have `most` bytes. Any other key becomes the row (first
    position, key, merged value). Returns the batches and the rows, each in order and made when
    asked for, and the most bytes that one key's pairs have. None if keys cannot be compared by
    their bytes.
    """
    return None


def merge_packed(
    runs: tuple[Iterator[bytes | tuple[int, Any, Any]], ...],
    merge: Callable[[Any, Any], Any],
    positions: bool,
    /,
) -> Iterator[tuple[Any, ...]]:
    """Merges runs of the batches and rows of `fold_packed` by position, and each group's values.

    It gives (key, merged value), or with `positions` rows.
    """

    def groups(run: Iterator[Any]) -> Iterator[tuple[Any, ...]]:
        for item in run:
            yield from unpack(memoryview(item)) if isinstance(item, bytes) else [item]

    merged = heapq.merge(*map(groups, runs), key=itemgetter(0))
    start = 0 if positions else 1
    return staying_failed((*group[start:2], reduce(merge, group[2:])) for group in merged)
