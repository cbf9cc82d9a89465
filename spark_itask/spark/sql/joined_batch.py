"""Writes Arrow batches as one, with one at a time in memory. pyarrow would need them all.

It follows the IPC format: a message lists a node for each field, depth first, and their buffers.
"""

import io
import struct
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import pyarrow as pa

from _spark_plugin import arrow_stream
from _spark_plugin.arrow_stream import BODY_LENGTH, HEADER, follow

_LENGTH, _NODES, _BUFFERS = range(3)  # fields of the flatbuffer `RecordBatch`
_VALIDITY, _BITS, _OFFSETS, _BYTES = range(4)


@dataclass
class _Buffer:
    node: int
    role: int
    width: int = 0
    """The bytes of a value or of an offset. 0 for the bytes that offsets point into."""
    bits: int = 0
    last_offset: int = 0
    extents: list[tuple[int, int]] = field(default_factory=list)


def _fields(kind: pa.DataType) -> Iterator[pa.DataType]:
    yield kind
    for child in range(kind.num_fields):
        yield from _fields(kind.field(child).type)


def _buffers(node: int, kind: pa.DataType) -> list[_Buffer]:
    """For the types that Spark has."""
    if pa.types.is_null(kind):
        return []
    own = [_Buffer(node, _VALIDITY)]
    if pa.types.is_boolean(kind):
        own.append(_Buffer(node, _BITS))
    elif kind.num_buffers == 3 or (kind.num_fields and not pa.types.is_struct(kind)):
        own.append(_Buffer(node, _OFFSETS, 8 if str(kind).startswith("large_") else 4))
        own += [_Buffer(node, _BYTES)] * (kind.num_buffers == 3)
    elif not pa.types.is_struct(kind):
        own.append(_Buffer(node, _BYTES, kind.bit_width // 8))
    return own


class _Head:
    """A message up to its body, and the offsets of the lengths and counts in it."""

    def __init__(self, message: bytes) -> None:
        self.data = data = bytearray(arrow_stream.read_head(io.BytesIO(message)))
        root = follow(data, 8)
        batch = follow(data, arrow_stream.field(data, root, HEADER))
        self.body_length = arrow_stream.field(data, root, BODY_LENGTH)
        self.length = arrow_stream.field(data, batch, _LENGTH)
        self.nodes, self.buffers = (
            follow(data, arrow_stream.field(data, batch, own)) + 4 for own in (_NODES, _BUFFERS)
        )

    def pair(self, vector: int, index: int) -> tuple[int, int]:
        first, second = struct.unpack_from("<qq", self.data, vector + 16 * index)
        return first, second


def write_joined(
    schema: pa.Schema, messages: Iterable[bytes], scratch: IO[bytes], stream: IO[bytes]
) -> None:
    """`messages` are serialized batches that were not sliced, and not all empty."""
    kinds = [kind for column in schema.types for kind in _fields(column)]
    buffers = [buffer for node in enumerate(kinds) for buffer in _buffers(*node)]
    lengths, nulls = [0] * len(kinds), [0] * len(kinds)
    heads: list[_Head] = []  # the one to reuse. A flatbuffer has no field for a length of 0.

    def store(buffer: _Buffer, data: bytes | memoryview) -> None:
        buffer.extents.append((scratch.tell(), scratch.write(data)))

    for buffer in buffers:
        if buffer.role == _OFFSETS:
            store(buffer, bytes(buffer.width))
    for message in messages:
        head = _Head(message)
        heads.append(head)
        heads = [max(heads, key=lambda own: (bool(own.body_length), bool(own.length)))]
        body, data_length = memoryview(message)[len(head.data) :], 0
        for index, buffer in enumerate(buffers):
            start, size = head.pair(head.buffers, index)
            rows, _ = head.pair(head.nodes, buffer.node)
            data = body[start : start + size]
            if buffer.role == _BYTES:
                store(buffer, data[: rows * buffer.width if buffer.width else data_length])
            elif buffer.role == _OFFSETS:
                code: Any = "i" if buffer.width == 4 else "q"
                ends = data[buffer.width : buffer.width * (rows + 1)].cast(code) if rows else []
                store(buffer, array(code, [end + buffer.last_offset for end in ends]).tobytes())
                data_length = ends[-1] if rows else 0
                buffer.last_offset += data_length
            else:  # a validity bitmap is left out if nothing is null
                bits = int.from_bytes(data, "little") if size else -1
                buffer.bits |= (bits & ((1 << rows) - 1)) << lengths[buffer.node]
        for node in range(len(kinds)):
            rows, missing = head.pair(head.nodes, node)
            lengths[node], nulls[node] = lengths[node] + rows, nulls[node] + missing
    for buffer in buffers:
        if buffer.role == _BITS or (buffer.role == _VALIDITY and nulls[buffer.node]):
            store(buffer, buffer.bits.to_bytes((lengths[buffer.node] + 7) // 8, "little"))
    _write(heads[0], list(zip(lengths, nulls, strict=True)), buffers, scratch, stream)


def _write(
    head: _Head,
    nodes: list[tuple[int, int]],
    buffers: list[_Buffer],
    scratch: IO[bytes],
    stream: IO[bytes],
) -> None:
    sizes, at = [sum(size for _, size in buffer.extents) for buffer in buffers], 0
    for index, node in enumerate(nodes):
        struct.pack_into("<qq", head.data, head.nodes + 16 * index, *node)
    for index, size in enumerate(sizes):
        struct.pack_into("<qq", head.data, head.buffers + 16 * index, at, size)
        at += size + -size % 8
    struct.pack_into("<q", head.data, head.length, nodes[0][0])
    if at:
        struct.pack_into("<q", head.data, head.body_length, at)
    stream.write(head.data)
    for buffer, size in zip(buffers, sizes, strict=True):
        for start, length in buffer.extents:
            scratch.seek(start)
            stream.write(scratch.read(length))
        stream.write(bytes(-size % 8))
