"""A map task: records go in; segments go to chunks, and handles come out for Spark to shuffle."""

import operator
import pickle
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from xxhash import xxh3_64_intdigest as checksum

from zc_serializer.fallback import Code, counter_of
from zc_serializer.image import blob_forms, blobs, extension, header, portable, reductions, segments
from zc_serializer.image.classes import Classes, array_maker
from zc_serializer.shuffle import counters, handle
from zc_serializer.shuffle.forms import Forms
from zc_serializer.space import route
from zc_serializer.space.channel import Unavailable
from zc_serializer.space.worker.writer import ChunkWriter

_SEGMENT_STRIDE = 256 << 10
_MAX_ITEMS = 100_000  # waiting to be sent, over all reducers
_MAX_DEFERRED = 50_000
_MAX_GLOBAL_INLINE = 256
_PICKLED = Code.PICKLED.because(
    "Records were pickled whole. Either many share one large value (broadcast it), or their class "
    "is defined in the script and refers to mutable data (move it to a module), or they are nested "
    "over 128 deep, or they hold a list or dict whose class has pickle hooks of its own."
)


class ShuffleWriter:
    """`cloudpickle` and `dumps` are Spark's: the second raises Spark's error for a bad value."""

    array_maker = staticmethod(array_maker)

    def __init__(
        self, chunks: ChunkWriter, reducers: int, cloudpickle: Any, dumps: Callable[[Any], bytes]
    ) -> None:
        self.counts: Counter[str] = Counter()
        self._chunks, self._reducers = chunks, reducers
        self._cloudpickle, self._dumps = cloudpickle, dumps
        self._max_staged = segments.max_staged()
        self._blobs = blobs.BlobWriter(chunks, self.counts, self._max_staged // 4)
        self._classes = Classes(cloudpickle)
        self.classify, self.keep_reductions = self._classes.classify, self._classes.reductions.keep
        self._globals: defaultdict[int, set[int]] = defaultdict(set)  # that each segment uses
        self._reason = extension.MISSING or chunks.route.reason  # why segments go inline
        self._forms = Forms()
        self._unsent: defaultdict[int, list[handle.Item]] = defaultdict(list)
        self._unsent_items = 0
        self._largest_batch = 0
        if extension.MISSING:
            self.counts[counters.WARNING + extension.MISSING] += 1

    def write(
        self, records: Iterable[Any], function: Callable[[Any], Any], is_portable_hash: bool
    ) -> Iterator[tuple[int, bytes]]:
        """Yields (reducer, handle). Each reducer's records stay in their order."""
        succeeded = False
        try:
            make = portable.Partitioner if extension.MISSING else extension.native.Partitioner
            partitioner = make(self, self._reducers, function, is_portable_hash, self._max_staged)
            partitioner.reductions = self._classes.reductions.latest
            partitioner.deferred_bound = min(10 * self._reducers, 1000)
            records, due = iter(records), 0
            while due != portable.INPUT_ENDED:
                due = partitioner.fill(records)
                self._classes.refresh()
                for reducer in [due] if due >= 0 else partitioner.waiting():
                    taken = partitioner.take(reducer, due < 0)
                    if taken and self._store(reducer, *taken):
                        del taken
                        yield reducer, self._handle(reducer)
                if due == portable.ALL_DUE:
                    partitioner.deferred_bound = self._next_bound(partitioner.deferred_bound)
                if due == portable.INPUT_ENDED or self._unsent_items > _MAX_ITEMS:
                    yield from ((reducer, self._handle(reducer)) for reducer in list(self._unsent))
            self.counts["reduced_values"] += partitioner.reduced
            succeeded = True
        finally:
            self._chunks.close(succeeded)

    def address(self) -> int:
        if self._reason or not (self._chunks.route.images or self._forms.next_is_image()):
            return 0
        return self._chunks.address(_SEGMENT_STRIDE)

    def blob(
        self, reducer: int, value: Any, form: int, shared: bool = False
    ) -> tuple[bytes, bool] | None:
        if self._reason in route.FOR_NOW:
            self._reconsider(len(value) if type(value) is str else memoryview(value).nbytes, True)
        try:
            stored = self._blobs.store(value, form)
        except Unavailable as error:
            self._go_inline(error)
            return None
        if not stored:
            return None
        reference, extent, held = stored
        if extent:
            self._add(reducer, handle.BLOB, handle.EXTENT.pack(*extent))
        return reference, held

    def number(self, reducer: int, value: Any) -> int:
        number = self._classes.number(value)
        self._globals[reducer].add(number)
        return number

    def place(self, result: Any) -> int:
        split = result % self._reducers
        struct.pack("!q", split)  # raises what stock raises
        return operator.index(split)

    @staticmethod
    def unpack(record: Any) -> tuple[Any, Any]:
        key, value = record
        return key, value

    def _store(
        self,
        reducer: int,
        segment: bytearray,
        address: int,
        image_end: int,
        expanded: int,
        costs: tuple[int, int],
        records: int,
        deferred: list[Any] | None,
    ) -> bool:
        """True if any of its bytes are in the handle, which should then be sent at once."""
        header.write(segment, address, image_end, expanded)
        if not address:
            self._forms.observe(len(segment), *costs)
        for number in sorted(self._globals.pop(reducer, ())):
            self._add_global(reducer, number)
        stored = True
        if deferred:
            batch, encloses = self._pickle(reducer, deferred)
            stored = self._put(reducer, handle.BATCH, batch) and not encloses
            del batch
            self.counts["pickled_records"] += len(deferred)
            if not extension.MISSING:
                self.counts[counter_of(_PICKLED)] += len(deferred)
        if address and not any(tag == handle.SUBSPACE for tag, _ in self._unsent[reducer][:1]):
            self._unsent[reducer].insert(0, (handle.SUBSPACE, header.subspace()))
        if self._put(reducer, handle.SEGMENT, segment):
            self.counts["exchange_records"] += records
            return not stored
        self.counts["inline_records"] += records
        self.counts[counter_of(self._reason)] += records
        return True

    def _put(self, reducer: int, tag: int, data: bytes | bytearray) -> bool:
        """Writes a segment or batch to a chunk, or else leaves it in the handle."""
        if self._reason in route.FOR_NOW:
            self._reconsider(len(data), False)
        if not self._reason:
            try:
                extent = self._chunks.write(data, checksum(data))
            except Unavailable as error:
                self._go_inline(error)
            else:
                self._add(reducer, handle.IN_A_CHUNK[tag], handle.EXTENT.pack(*extent))
                self.counts["exchange_bytes"] += len(data)
                return True
        self._add(reducer, tag, data)
        self.counts["inline_bytes"] += len(data)
        return False

    def _add_global(self, reducer: int, number: int) -> None:
        tag, data = handle.GLOBAL, self._classes.pickle(number)
        if len(data) > _MAX_GLOBAL_INLINE and (
            stored := self.blob(reducer, data, blob_forms.BYTES)
        ):
            tag, data = handle.GLOBAL_AT, stored[0]
        self._add(reducer, tag, handle.NUMBER.pack(number) + data)

    def _pickle(self, reducer: int, batch: list[Any]) -> tuple[bytes, bool]:
        """Also says whether the handle was given a buffer's compressed bytes."""
        references: list[bytes] = []
        enclosed = 0  # bytes that the batch holds, though its pickle does not show them

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            nonlocal enclosed
            view = buffer.raw()
            form = blob_forms.BYTES if view.readonly else blob_forms.BYTEARRAY
            stored = self.blob(reducer, buffer, form) if len(view) >= blob_forms.LARGE else None
            if stored:
                references.append(stored[0])
                enclosed += len(view) if blobs.is_enclosed(stored[0]) else 0
            return not stored

        pickler = self._classes.reductions.pickler(reducer, self._cloudpickle.CloudPickler)
        data = reductions.dumps(pickler, batch, self._dumps, buffer_callback=in_band)
        for reference in references:
            self._add(reducer, handle.BUFFER, reference)
        self._largest_batch = max(self._largest_batch, len(data) + enclosed)
        return data, enclosed > 0

    def _next_bound(self, bound: int) -> int:
        """How many records may wait to be pickled: fewer after large pickles, more after small."""
        size, self._largest_batch = self._largest_batch, 0
        if size > 10 << 20:
            return bound * 2 // 3
        return min(bound * 3 // 2 + 1, _MAX_DEFERRED) if 0 < size < 1 << 20 else bound

    def _reconsider(self, size: int, is_blob: bool) -> None:
        self._chunks.went_inline(size, is_blob)
        self._reason = self._chunks.route.reason
        self._blobs.follow_route()

    def _go_inline(self, error: Unavailable) -> None:
        self._reason, self._blobs.to_chunks = self._reason or error.reason, False
        self.counts[counters.WARNING + error.reason] += 1

    def _add(self, reducer: int, tag: int, data: Any) -> None:
        self._unsent[reducer].append((tag, data))
        self._unsent_items += 1

    def _handle(self, reducer: int) -> bytes:
        items = self._unsent.pop(reducer)
        self._unsent_items -= sum(tag != handle.SUBSPACE for tag, _ in items)
        if self.counts["exchange_bytes"]:
            items.append((handle.TABLE, self._chunks.table()))
        return handle.encode(items)
