"""A segment's header, and the stamp that says which interpreters can use its image."""

import os
import struct
import sys
import zlib
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest as checksum

from zc_serializer.errors import DamagedError
from zc_serializer.image import extension

_LAYOUT = struct.Struct("<8s5QqQ")
_MAGIC = b"ZCOTseg1"
_MAX_ADDRESSES = 1 << 16
SIZE = _LAYOUT.size

_SIZES = [sample.__sizeof__() for sample in ((), b"", 0.5, 1 << 40)]
BUILD = checksum(
    repr((sys.implementation.cache_tag, sys.abiflags, os.uname().machine, _SIZES)).encode()
    if os.name == "posix"
    else b""
)
SEED = hash("zc")


class Header(NamedTuple):
    """All but `image_end` and `expanded` are 0 in the compact form."""

    address: int  # that the image is laid out for
    image_end: int  # where the program starts
    expanded: int  # the largest image that a compact program becomes
    build: int
    subspace: int  # checksum of the sender's class sub-space
    seed: int


def write(segment: bytearray, address: int, image_end: int, expanded: int) -> None:
    stamp = (BUILD, checksum(subspace()), SEED) if address else (0, 0, 0)
    _LAYOUT.pack_into(segment, 0, _MAGIC, address, image_end, expanded, *stamp, len(segment))


def parse(segment: Any, senders_subspace: bytes) -> Header:
    """Refuses a segment that does not fit this interpreter. Nothing past the header is read."""
    with memoryview(segment) as view:
        if len(view) < SIZE:
            raise DamagedError("the segment is shorter than its header")
        magic, *fields, length = _LAYOUT.unpack_from(view)
        header = Header(*fields)
        if magic != _MAGIC or length != len(view) or not SIZE <= header.image_end <= length:
            raise DamagedError("the segment's header does not describe it")
    if header.address and (header.build != BUILD or extension.MISSING):
        raise DamagedError(
            "the segment is an image from another interpreter build; give every executor the same "
            "Python and the C extension, or set spark.zc.route=inline"
        )
    if header.address and header.subspace != checksum(senders_subspace):
        raise DamagedError("the image does not belong to its handle")
    return header


@cache
def subspace() -> bytes:
    """This process's type and singleton addresses. Their steps are regular, and pack well."""
    steps = [b - a for a, b in pairwise([0, *memoryview(extension.native.ADDRESSES).cast("q")])]
    return zlib.compress(struct.pack(f"{len(steps)}q", *steps))


@lru_cache(maxsize=64)
def addresses(packed: bytes) -> bytes:
    """The inverse of `subspace`."""
    try:
        steps = memoryview(zlib.decompressobj().decompress(packed, _MAX_ADDRESSES)).cast("q")
        return struct.pack(f"{len(steps)}q", *accumulate(steps))
    except (zlib.error, TypeError, struct.error):
        raise DamagedError("the sender's addresses cannot be read") from None
