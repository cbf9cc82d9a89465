"""Large values, stored apart from the segments: once a map task, however many reducers get them."""

import os
import struct
from collections import Counter
from typing import Any

from xxhash import xxh3_64_intdigest as checksum

from zc_serializer.errors import DamagedError
from zc_serializer.image import compression, extension
from zc_serializer.image.blob_forms import (
    BYTES,
    LARGE,
    MAPPING,
    MIN_MAPPED,
    READONLY_MAPPING,
    STR,
    WRITABLE,
    bytes_of,
    value_of,
)
from zc_serializer.space.table import Extent
from zc_serializer.space.worker.reader import ChunkReader
from zc_serializer.space.worker.writer import ChunkWriter

# The form, whether it is compressed, whether records may share one object, and the extent.
_REFERENCE = struct.Struct("<B??IQQQ")
_ENCLOSED = 0x80  # added to the form: the compressed bytes follow, in place of all the rest
_MAX_ENCLOSED = 1 << 10  # an extent of its own would cost more than these bytes do
_REMEMBERED = 1 << 15
_COMPARED_AT_ONCE = 1 << 20


def is_enclosed(reference: bytes) -> bool:
    return bool(reference) and reference[0] >= _ENCLOSED


class BlobWriter:
    """Stores equal bytes once. Buffers are compared by content, since they may have changed."""

    def __init__(self, chunks: ChunkWriter, counts: Counter[str], max_held: int) -> None:
        self._chunks, self._counts, self._max_held = chunks, counts, max_held
        self.follow_route()
        self._max_compressed = 8 * max_held  # LZ4 needs as much again, at both ends
        self._stored: dict[int, Extent] = {}
        # Immutable values that came twice. Holding them spares reading them again.
        self._held: dict[int, tuple[Any, bool, Extent, int]] = {}
        self._held_bytes = 0

    def follow_route(self) -> None:
        self.to_chunks = not extension.MISSING and self._chunks.route.blobs
        self._ratio = 0 if extension.MISSING else self._chunks.route.ratio

    def store(self, value: Any, form: int) -> tuple[bytes, Extent | None, bool] | None:
        """The reference, its extent, and whether the value is held. Raises Unavailable.

        None leaves the value to its segment. A buffer that compresses to little has no extent.
        """
        immutable = type(value) in (bytes, str)
        if immutable and not self.to_chunks:
            return None
        if known := self._held.get(id(value)):
            _, compressed, extent, size = known
            self._counts["deduplicated_bytes"] += size
            return _REFERENCE.pack(form, compressed, form in (BYTES, STR), *extent), extent, True
        view = bytes_of(value, form)
        size, packed = len(view), None
        if self._ratio and LARGE <= size <= self._max_compressed:
            packed = compression.compress(view, self._ratio)
        if packed and not immutable and (len(packed) <= _MAX_ENCLOSED or not self.to_chunks):
            return bytes([_ENCLOSED + form]) + packed, None, False
        if not self.to_chunks:
            return None
        extent, again = self._write(memoryview(packed) if packed else view, not packed)
        if again:
            self._counts["deduplicated_bytes"] += size
            if immutable:
                self._hold(value, bool(packed), extent, size)
        return _REFERENCE.pack(form, bool(packed), False, *extent), extent, again and immutable

    def _write(self, view: memoryview, may_be_mapped: bool) -> tuple[Extent, bool]:
        """Also says whether these bytes were there already."""
        key = checksum(view)
        extent = self._stored.get(key)
        if extent and self._holds(extent, view):
            return extent, True
        extent = self._chunks.write(view, key, aligned=may_be_mapped and len(view) >= MIN_MAPPED)
        self._counts["exchange_bytes"] += len(view)
        if len(self._stored) == _REMEMBERED:
            self._stored.clear()
        self._stored[key] = extent
        return extent, False

    def _holds(self, extent: Extent, view: memoryview) -> bool:
        """Compares the bytes themselves, since checksums can collide."""
        for at in range(0, len(view), _COMPARED_AT_ONCE):
            part = view[at : at + _COMPARED_AT_ONCE]
            stored = self._chunks.read(Extent(extent.chunk, extent.offset + at, len(part), 0))
            if not stored.startswith(part):
                return False
        return extent.length == len(view)

    def _hold(self, value: Any, compressed: bool, extent: Extent, size: int) -> None:
        if self._held_bytes > self._max_held:
            self._held, self._held_bytes = {}, 0
        self._held[id(value)] = value, compressed, extent, size
        self._held_bytes += size


class BlobReader:
    """Reads and checks the extents of the handle whose `table` it was last given."""

    def __init__(self, chunks: ChunkReader, counts: Counter[str], max_held: int) -> None:
        self._chunks, self._counts, self._max_held = chunks, counts, max_held
        self.table = b""
        self._held: dict[bytes, Any] = {}
        self._held_bytes = 0

    def start(self, table: bytes) -> None:
        if table != self.table:
            self.table, self._held, self._held_bytes = table, {}, 0

    def fetch(self, reference: bytes) -> Any:
        if reference in self._held:
            return self._held[reference]
        if is_enclosed(reference):
            return compression.expand(reference[1:], reference[0] - _ENCLOSED in WRITABLE)
        if len(reference) != _REFERENCE.size:
            raise DamagedError("that is no blob reference")
        form, compressed, shared, *where = _REFERENCE.unpack(reference)
        extent = Extent(*where)
        if compressed:
            data = compression.expand(self.read(extent), form in WRITABLE)
        elif form in (MAPPING, READONLY_MAPPING) and (mapped := self._map(extent, form)):
            return mapped
        elif form in WRITABLE:
            return self.read_into(bytearray, extent)
        else:
            data = self.read(extent)
        value = value_of(data, form) if form == STR else data
        # Records share a value only if they did in the sender. NumPy writes into such bytes.
        if shared:
            if self._held_bytes > self._max_held:
                self._held, self._held_bytes = {}, 0
            self._held[reference] = value
            self._held_bytes += len(data)
        return value

    def read(self, extent: Extent) -> bytes:
        fd, offset = self._chunks.open(self.table, extent)
        try:
            data = os.pread(fd, extent.length, offset)
        except OSError as error:
            self._chunks.lost(self.table, str(error))
        if len(data) < extent.length:  # Linux reads 2 GB at most in one call
            return bytes(self.read_into(bytearray, extent))
        self._check(data, extent)
        return data

    def read_into(self, make: Any, extent: Extent) -> Any:
        """A new `make(length)`, filled."""
        fd, offset = self._chunks.open(self.table, extent)
        buffer, done = make(extent.length), 0
        with memoryview(buffer) as view:
            try:
                while done < len(view) and (read := os.preadv(fd, [view[done:]], offset + done)):
                    done += read
            except OSError as error:
                self._chunks.lost(self.table, str(error))
            self._check(view[:done], extent)
        return buffer

    def _map(self, extent: Extent, form: int) -> Any:
        if extent.length < MIN_MAPPED or extension.MISSING:
            return None
        fd, offset = self._chunks.open(self.table, extent)
        try:
            mapped = extension.native.Mapping(fd, offset, extent.length, form == READONLY_MAPPING)
        except OSError:  # as with too many mappings; a copy will do, or will raise its own error
            return None
        self._check(mapped, extent)
        self._counts["mapped_bytes"] += extent.length
        return mapped

    def _check(self, data: Any, extent: Extent) -> None:
        if checksum(data) != extent.checksum:
            self._chunks.lost(self.table, "its bytes fail their checksum")
