"""A reduce task: handles go in, and the senders' records come out."""

import pickle
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from zc_serializer import extension, handle, header, segments
from zc_serializer.blobs import BlobReader
from zc_serializer.space import ChunkReader, Extent

_AHEAD_HANDLES = 16
_AHEAD_BYTES = 1 << 20


class ShuffleReader:
    """Reports its counters after each handle, since its consumer may stop at any record."""

    def __init__(self, chunks: ChunkReader, report: Callable[[Counter[str]], None]) -> None:
        self._chunks, self._report = chunks, report
        self._counts: Counter[str] = Counter()
        allowance = segments.allowance()
        self._blobs = BlobReader(chunks, self._counts, allowance // 4)
        self.fetch = self._blobs.fetch
        self._globals: dict[int, tuple[bytes, Any]] = {}  # number -> its pickle, its value
        self._fetched = 0
        if not extension.MISSING:
            extension.native.bound_waste(2 * allowance)

    def read(self, handles: Iterable[bytes]) -> Iterator[Any]:
        return chain.from_iterable(self._segments(handles))

    def global_of(self, number: int) -> Any:
        return self._globals[number][1]

    def _segments(self, handles: Iterable[bytes]) -> Iterator[Iterable[Any]]:
        try:
            for current in self._announced(handles):
                self._blobs.start(current.table)
                for piece in current.pieces:
                    yield self._load(piece, current.subspace)
                self._report_counts()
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

    def _load(self, piece: handle.Piece, subspace: bytes) -> Iterable[Any]:
        segment: Any = piece.segment
        if isinstance(segment, Extent):
            room = bytearray if extension.MISSING else extension.native.Pages
            segment = self._blobs.read_into(room, segment)
        head = header.parse(segment, subspace)
        # Loading a class that came by value resets its attributes. The batch's objects may be
        # among those, so it comes last.
        self._load_globals(piece)
        batch = self._unpickle(piece)
        if not head.address and len(memoryview(segment)) == header.SIZE:
            return batch
        if extension.MISSING:
            from zc_serializer.decoder import Decoder

            return Decoder(self, batch).records(segment[header.SIZE :])
        if head.address and isinstance(segment, memoryview):  # staged before its chunk failed
            inline, segment = segment, extension.native.Pages(len(segment))
            memoryview(segment)[:] = inline
        addresses = header.addresses(subspace) if head.address else b""
        loader = extension.native.Loader(
            self, segment, batch, *head[:3], addresses, head.seed != header.SEED
        )
        self._counts["segments"] += 1
        self._counts["patched_segments"] += loader.patched
        self._counts["copied_segments"] += loader.copied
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
