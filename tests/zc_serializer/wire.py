"""A shuffle's two ends with no Spark between them, over one plain file in place of chunks."""

import itertools
import os
import struct
import tempfile
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import cloudpickle

from zc_serializer.image import extension
from zc_serializer.shuffle.reader import ShuffleReader
from zc_serializer.shuffle.writer import ShuffleWriter
from zc_serializer.space.channel import Unavailable
from zc_serializer.space.route import Route
from zc_serializer.space.table import Extent
from zc_serializer.space.worker.reader import ChunkLost
from zc_serializer.space.worker.writer import RANGE_START

NATIVE_ROUTES = ["image", "shifted", "copied", "compact", "compact-copied", "compact-blobs", "auto"]
ROUTES = [*NATIVE_ROUTES, "full-disk", "decoder", "portable"]
_slots = itertools.count()


def portable_hash(key):
    """What PySpark's gives. test_spark_shuffle.py compares placement with the real one."""
    if not isinstance(key, tuple):
        return 0 if key is None else hash(key)
    mixed = 0x345678
    for part in key:
        mixed = (mixed ^ portable_hash(part)) * 1000003 % 2**63
    return mixed ^ len(key)


def without_extension():
    return mock.patch.object(extension, "MISSING", "No extension.")


class Wire:
    """Plays ChunkWriter and ChunkReader."""

    fetched_bytes = 0

    def __init__(self, route="image", room=None):
        self.name, self.counts, self.handles = route, Counter(), []
        inline = route.startswith(("compact", "decoder"))
        images = not inline and not route.startswith("auto")
        blobs = not inline or route == "compact-blobs"
        self.route = Route(images, blobs, "The test says so." * inline, 0 if images else 2)
        self.room = 0 if route == "full-disk" else room
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.size = 0

    def __del__(self):
        self.file.close()

    def address(self, size):
        if self.name == "shifted":
            return id(self) & ~0xFFFF  # taken
        return RANGE_START + next(_slots) * 4 * size

    def write(self, data, checksum, aligned=False):
        if self.room is not None and self.size + len(data) > self.room:
            raise Unavailable("The disk is full.")
        offset = self.size + (-self.size % os.sysconf("SC_PAGESIZE") if aligned else 0)
        self.size = offset + os.pwrite(self.file.fileno(), data, offset)
        return Extent(0, offset, len(data), checksum)

    def read(self, extent):
        return os.pread(self.file.fileno(), extent.length, extent.offset)

    def table(self):
        return b"table"

    def open(self, table, extent):
        assert table == b"table"
        return self.file.fileno(), extent.offset

    def lost(self, table, why):
        raise ChunkLost(why)

    def prefetch(self, table, extents):
        pass

    def close(self, succeeded=True):
        pass

    def send(self, records, reducers=1, function=portable_hash):
        with without_extension() if self.name == "portable" else nullcontext():
            self.writer = ShuffleWriter(self, reducers, cloudpickle, cloudpickle.dumps)
            for reducer, data in self.writer.write(records, function, function is portable_hash):
                struct.pack("!q", reducer)
                self.handles.append((reducer, data))
        self.counts.update(self.writer.counts)
        return self

    @contextmanager
    def reading(self, reducer=0):
        with without_extension() if self.name.endswith(("portable", "decoder")) else nullcontext():
            reader = ShuffleReader(self, self.counts.update)
            if self.name.endswith("copied"):
                extension.native.bound(0)
            yield reader.read(data for to, data in self.handles if to == reducer)

    def receive(self, reducer=0):
        with self.reading(reducer) as records:
            return list(records)


def cross(value, route="image"):
    [(_, received)] = Wire(route).send([(0, value)]).receive()
    return received
