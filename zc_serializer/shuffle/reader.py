"""A reduce task: handles go in, and the senders' records come out."""

import pickle
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from zc_serializer.image import extension, header, segments
from zc_serializer.image.blobs import BlobReader
from zc_serializer.image.receiver import Receiver
from zc_serializer.shuffle import handle
from zc_serializer.space.table import Extent
from zc_serializer.space.worker.reader import ChunkLost, ChunkReader

_AHEAD_HANDLES = 16
_AHEAD_BYTES = 1 << 20


class ShuffleReader(Receiver):
    """Reports its counters after each handle, since its consumer may stop at any record."""

    def __init__(self, chunks: ChunkReader, report: Callable[[Counter[str]], None]) -> None:
        super().__init__("shuffle")
        self._chunks, self._report = chunks, report
        self._counts: Counter[str] = Counter()
        self._blobs = BlobReader(chunks, self._counts, segments.max_staged() // 4)
        self.fetch = self._blobs.fetch
        self._globals: dict[int, tuple[bytes, Any]] = {}  # number -> its pickle, its value
        self._fetched = 0
        segments.bound_pinning()

    def read(self, handles: Iterable[bytes]) -> Iterator[Any]:
        return self._records(self._segments(handles))

    def global_of(self, number: int) -> Any:
        return self._globals[number][1]

    def _segments(self, handles: Iterable[bytes]) -> Iterator[Iterable[Any]]:
        try:
            for current in self._announced(handles):
                self._blobs.start(current.table)
                for piece in current.pieces:
                    yield (records := self._load(piece, current.subspace))
                    if not isinstance(records, list):
                        if records.failed:
                            return
                        self._counts["copied_segments"] += records.copied
                    del records
                self._report_counts()
        except (Exception, ChunkLost) as error:
            self.error = error
            raise
        finally:
            self._chunks.close()

    def _announced(self, handles: Iterable[bytes]) -> Iterator[handle.Handle]:
        """Reads a little ahead, so that remote segments arrive while earlier ones are used."""
        ahead: deque[tuple[handle.Handle, int]] = deque()
        for data in handles:
            parsed = handle.parse(data)
            self._chunks.prefetch(parsed.table, parsed.extents)
            ahead.append((parsed, len(data)))
            del data, parsed
            while len(ahead) > _AHEAD_HANDLES or sum(size for _, size in ahead) > _AHEAD_BYTES:
                yield ahead.popleft()[0]
        while ahead:
            yield ahead.popleft()[0]
        # Not after the caller's loop, which Python 3.10 can end silently on a MemoryError here.
        self._complete = True

    def _load(self, piece: handle.Piece, subspace: bytes) -> Any:
        segment: Any = piece.segment
        if isinstance(segment, Extent):
            if subspace and not extension.MISSING:  # it may be an image
                segment = self._blobs.read_into(extension.native.Pages, segment)
            else:
                segment = self._blobs.read(segment)
        head = header.parse(segment, subspace)
        # Loading a class that came by value resets its attributes. The batch's objects may be
        # among those, so it comes last.
        self._load_globals(piece)
        batch = self._unpickle(piece)
        if not head.address and len(memoryview(segment)) == header.SIZE:
            return batch
        if extension.MISSING:
            return self._compact(segment, batch, 0)
        if head.address and isinstance(segment, memoryview):  # staged before its chunk failed
            inline, segment = segment, extension.native.Pages(len(segment))
            memoryview(segment)[:] = inline
        addresses = header.addresses(subspace) if head.address else b""
        loader = extension.native.Loader(
            self, segment, batch, *head[:3], addresses, head.seed != header.SEED
        )
        self._counts["segments"] += 1
        self._counts["patched_segments"] += loader.patched
        return loader

    def _load_globals(self, piece: handle.Piece) -> None:
        before, self._globals = self._globals, {}
        for number, (is_reference, data) in piece.globals.items():
            data = self.fetch(data) if is_reference else data
            same = number in before and before[number][0] == data
            self._globals[number] = before[number] if same else (data, pickle.loads(data))

    def _unpickle(self, piece: handle.Piece) -> list[Any]:
        if piece.batch is None:
            return []
        data = self._blobs.read(piece.batch) if isinstance(piece.batch, Extent) else piece.batch
        batch: list[Any] = pickle.loads(data, buffers=map(self.fetch, piece.buffers))
        return batch

    def _report_counts(self) -> None:
        self._counts["fetched_bytes"] += self._chunks.fetched_bytes - self._fetched
        self._fetched = self._chunks.fetched_bytes
        self._report(self._counts)
        self._counts.clear()
