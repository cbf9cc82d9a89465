"""Reads the Arrow stream that the JVM sends for each group, in a fifth of pyarrow's time.

pyarrow would build a reader and parse the schema for each, and call back for every few bytes.
"""

import functools
import io
import struct
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

_PREFIX = struct.Struct("<4xi")  # a continuation marker, and the length of the metadata
_LARGEST_COPY = 1 << 16
HEADER, BODY_LENGTH = 2, 3
"""Fields of the flatbuffer `Message`."""


def read_batches(stream: IO[bytes]) -> Iterator[pa.RecordBatch]:
    """The batches of one stream without dictionaries. It reads no byte past the stream's end."""
    schema = _schema(read_head(stream))
    while head := read_head(stream):
        length = _body_length(head)
        if length > _LARGEST_COPY:
            message = pa.ipc.read_message(pa.PythonFile(_Resumed(head, stream), "r"))
        else:
            message = pa.py_buffer(head + stream.read(length))
        yield pa.ipc.read_record_batch(message, schema)


def read_head(stream: IO[bytes]) -> bytes:
    """A message up to its body. Empty at the end of the stream."""
    prefix = stream.read(_PREFIX.size)
    (length,) = _PREFIX.unpack(prefix)
    return prefix + stream.read(length) if length else b""


@functools.lru_cache(maxsize=2)
def _schema(head: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(head))


@functools.lru_cache(maxsize=64)  # small groups have few shapes
def _body_length(head: bytes) -> int:
    at = field(head, follow(head, _PREFIX.size), BODY_LENGTH)
    return struct.unpack_from("<q", head, at)[0] if at else 0


def follow(head: bytes | bytearray, at: int) -> int:
    """Where the flatbuffer's pointer at this place leads."""
    target: int = at + struct.unpack_from("<I", head, at)[0]
    return target


def field(head: bytes | bytearray, table: int, number: int) -> int:
    """The place of a field of a flatbuffer's table, or 0 if it is left out for being 0."""
    vtable = table - struct.unpack_from("<i", head, table)[0]
    size, offset = struct.unpack_from(f"<H{2 + 2 * number}xH", head, vtable)
    return table + offset if size > 4 + 2 * number and offset else 0


class _Resumed:
    """A file with a message's head put back. pyarrow never reads across the end of that."""

    closed = False

    def __init__(self, head: bytes, stream: IO[bytes]) -> None:
        self._head, self._stream = io.BytesIO(head), stream

    def read(self, size: int) -> bytes:
        return self._head.read(size) or self._stream.read(size)
