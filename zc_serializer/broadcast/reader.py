"""Loads a broadcast value from its file.

Spark writes that file once, and only ever renames or unlinks it, so a mapping of it stays valid.
"""

import os
import pickle
from contextlib import suppress
from typing import IO, Any

from zc_serializer.broadcast import layout
from zc_serializer.errors import DamagedError
from zc_serializer.image import blob_forms, extension, header, segments
from zc_serializer.image.decoder import OPS
from zc_serializer.image.receiver import Receiver

_START = bytes(header.SIZE) + bytes([OPS.split().index("MORE")])


class BroadcastReader(Receiver):
    """In the driver it maps nothing, and makes ordinary objects."""

    def __init__(self, file: IO[bytes], in_driver: bool) -> None:
        super().__init__("broadcast")
        self._file, self._in_worker = file, not in_driver and not extension.MISSING
        self.mapped_bytes = 0
        self._size = file.seek(0, os.SEEK_END) - layout.OFFSET.size
        (offset,) = layout.OFFSET.unpack(self._read(self._size, layout.OFFSET.size))
        self._index = layout.Index(*pickle.loads(self._read(offset, self._size - offset)))
        self._maps = self._in_worker

    def load(self) -> Any:
        if self._in_worker:
            segments.bound_pinning()
        try:
            return self._load()
        except (AttributeError, TypeError, ValueError):
            if not self.mapped_bytes:
                raise
        # A class may have refused a memoryview for its buffer. Load again with copies.
        self._maps, self.mapped_bytes = False, 0
        return self._load()

    def _load(self) -> Any:
        self._pieces = iter(self._index.pieces)
        expanded = self._index.expanded if self._in_worker else 0
        (value,) = self._compact(_START, (), expanded)
        return value

    def more(self) -> bytes:
        return self._read(*next(self._pieces))

    def global_of(self, number: int) -> Any:
        return pickle.loads(self._index.globals[number])

    def fetch(self, reference: bytes) -> Any:
        form, offset, length = layout.REFERENCE.unpack(reference)
        self._check(offset, length)
        if self._maps and form in blob_forms.COPIED:
            with suppress(OSError):  # as with too many mappings; a copy will do, or will raise
                readonly = form == blob_forms.READONLY_MAPPING
                mapped = extension.native.Mapping(self._file.fileno(), offset, length, readonly)
                self.mapped_bytes += length
                return memoryview(mapped)
        if form not in blob_forms.WRITABLE:
            return blob_forms.value_of(self._read(offset, length), form)
        self._file.seek(offset)
        self._file.readinto(buffer := bytearray(length))  # type: ignore[attr-defined]
        return buffer

    def _read(self, offset: int, length: int) -> bytes:
        self._check(offset, length)
        self._file.seek(offset)
        return self._file.read(length)

    def _check(self, offset: int, length: int) -> None:
        """Reading a mapping past the end of its file would kill the worker with SIGBUS."""
        if not len(layout.MAGIC) <= offset <= offset + length <= self._size + layout.OFFSET.size:
            raise DamagedError("the broadcast's file is cut short or damaged; broadcast it again")
