"""A partition's large values. One that records may share is stored once; its reader holds it."""

import struct
from collections import Counter
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest as checksum

from zc_serializer.cache import frames
from zc_serializer.image import blob_forms

_REFERENCE = struct.Struct("<BQ")  # the form and the number


class _Held(NamedTuple):
    number: int
    data: bytes
    original: Any  # if it is immutable


class BlobWriter:
    """Tracks the values that the reader keeps: up to `max_held` bytes, or one larger value."""

    def __init__(self, emit: frames.Emit, counts: Counter[str], max_held: int) -> None:
        self._emit, self._counts, self._max_held = emit, counts, max_held
        self._held: dict[int, _Held] = {}  # by checksum; the latest used comes last
        self._held_bytes = self._number = 0
        self._too_large: set[int] = set()  # to be held only if they come again

    def store(self, value: Any, form: int, shared: bool) -> tuple[bytes, bool]:
        """The reference, and whether the value takes no new memory at either end."""
        view = blob_forms.bytes_of(value, form)
        original = value if type(value) in (bytes, str) else None
        key = checksum(view) if shared else 0
        if held := self._held.get(key) if shared else None:
            if len(held.data) == len(view) and held.data.startswith(view):
                self._held[key] = self._held.pop(key)
                self._counts["deduplicated_bytes"] += len(view)
                return _REFERENCE.pack(form, held.number), held.original is original
            shared = False
        elif shared and len(view) > self._max_held and key not in self._too_large:
            self._too_large.add(key)
            shared = False
        self._number += 1
        if shared:
            data = value if type(value) is bytes else bytes(view)
            self._emit(frames.HELD_BLOB, self._number, data)
            self._held[key] = _Held(self._number, data, original)
            self._held_bytes += len(data)
        else:
            self._emit(frames.BLOB, self._number, view)
        return _REFERENCE.pack(form, self._number), False

    def end_segment(self) -> None:
        while self._held_bytes > self._max_held and len(self._held) > 1:
            self._drop_oldest()

    def end_partition(self) -> None:
        """A reader may go on to another partition, as after `coalesce`."""
        while self._held:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        oldest = self._held.pop(next(iter(self._held)))
        self._held_bytes -= len(oldest.data)
        self._emit(frames.DROP, oldest.number, b"")


class BlobReader:
    def __init__(self) -> None:
        self.once: dict[int, bytes] = {}
        self.held: dict[int, bytes] = {}

    def fetch(self, reference: bytes) -> Any:
        form, number = _REFERENCE.unpack(reference)
        # A view, so that it is copied: NumPy writes into the bytes of its own state.
        data = self.once.pop(number) if number in self.once else memoryview(self.held[number])
        return blob_forms.value_of(data, form)
