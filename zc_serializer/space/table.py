"""The part of a handle that says where a map task's bytes are."""

import mmap
import struct
from collections.abc import Iterable
from typing import NamedTuple

_HEAD = struct.Struct("<QQHB")
_CHUNK = struct.Struct("<II")


class Extent(NamedTuple):
    chunk: int  # ordinal in the map task's table
    offset: int
    length: int
    checksum: int  # XXH3-64 of the bytes


class Chunk(NamedTuple):
    """Three numbers name a chunk's file, so an agent can start again from a directory listing."""

    attempt: int  # Spark's task attempt id, which also names that map's shuffle files
    number: int  # in the allocation bitmap
    generation: int  # differs each time the number is handed out

    @property
    def name(self) -> str:
        return f"{self.attempt:d}-{self.number:d}-{self.generation:d}.chunk"

    @classmethod
    def named(cls, name: str) -> "Chunk":
        return cls(*map(int, name.removesuffix(".chunk").split("-")))


class Owner(NamedTuple):
    member: int
    host: str
    port: int


class Table(NamedTuple):
    owner: Owner
    attempt: int
    chunks: tuple[Chunk, ...]

    def encode(self) -> bytes:
        host = self.owner.host.encode()
        head = _HEAD.pack(self.owner.member, self.attempt, self.owner.port, len(host))
        return b"".join([head, host, *(_CHUNK.pack(c.number, c.generation) for c in self.chunks)])

    @classmethod
    def decode(cls, data: bytes) -> "Table":
        """Raises ValueError if the bytes are not a table."""
        try:
            member, attempt, port, size = _HEAD.unpack_from(data)
            (host,) = struct.unpack_from(f"{size}s", data, _HEAD.size)
            chunks = _CHUNK.iter_unpack(data[_HEAD.size + size :])
        except struct.error as error:
            raise ValueError(f"A handle's chunk table is damaged: {error}") from None
        owner = Owner(member, host.decode(), port)
        return cls(owner, attempt, tuple(Chunk(attempt, *chunk) for chunk in chunks))


def page_up(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def places(ranges: Iterable[tuple[int, int]]) -> list[int]:
    """Where each (offset, length) lies in a fetched copy. Page-aligned ranges stay aligned."""
    starts, end = [], 0
    for offset, length in ranges:
        starts.append(end if offset % mmap.PAGESIZE else page_up(end))
        end = starts[-1] + length
    return starts
