"""A spill file: batches of records on local disk, for this process to read back."""

import io
import os
import pickle
import random
import struct
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

import xxhash

from spark_itask import kernel
from spark_itask.errors import SpillError
from spark_itask.runtime.record_format import RecordFormat
from spark_itask.runtime.task import Task
from spark_itask.spill.storage import StorageOwner

BATCH = 64 << 10
"""The weight of records that are written, and read back, together."""
SMALL_BATCH = 8 << 10
"""The bytes of a packed batch where hundreds are in memory at once, as in a merge."""
Place = tuple[int, int]
"""A batch's offset and length in its file."""

_HEADER = struct.Struct("QI?")  # checksum, bytes of positions, whether pickled
_by_identity: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_choose = random.Random().choice  # the global generator is the user's, and may be seeded


def _recall(identity: int) -> Any:
    return _by_identity[identity]


class LocalPickler(pickle.Pickler):
    """Pickles classes and functions by identity, so even those defined in a notebook come back.

    They are held in `kept`. The pickle loads only in this process, and only while `kept` lives.
    """

    def __init__(self, file: Any, kept: dict[int, Any], format: RecordFormat) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._kept, self._reduce = kept, format.reduce

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType)) and value is not _recall:
            self._kept[id(value)] = _by_identity[id(value)] = value
            return _recall, (id(value),)
        return self._reduce(value)


class SpillFile:
    """An unlinked file, so its space is freed with its last reference, or when the worker dies.

    Any number of runs and buckets share one, each with its own `Extents`.
    """

    def __init__(self, name: str, task: Task, format: RecordFormat) -> None:
        self._name, self._task, self._format = name, task, format
        self.directory = _choose(self._task.directories)
        self._descriptor = -1
        self.size = 0
        self.is_packed = True
        """Whether no batch needed pickle."""
        self._kept: dict[int, Any] = {}

    @classmethod
    def of(cls, owner: StorageOwner) -> "SpillFile":
        return cls(owner.name, owner.task, owner.format)

    def write(self, records: list[Any], weight: int, positions: bytes = b"") -> Place:
        """A failed write leaves earlier batches intact."""
        if (packed := kernel.pack(records)) is not None:
            return self.write_packed(packed, weight, positions)
        self.is_packed = False
        return self._write(self._pickle(records), True, weight, positions)

    def write_packed(self, batch: bytes, weight: int, positions: bytes = b"") -> Place:
        return self._write(batch, False, weight, positions)

    def _write(
        self, body: bytes | memoryview, is_pickle: bool, weight: int, positions: bytes
    ) -> Place:
        offset, length = self.size, _HEADER.size + len(positions) + len(body)
        fields = len(positions), is_pickle
        header = _HEADER.pack(_checksum(offset, *fields, positions, body), *fields)
        counts = self._task.counters.counts[self._name]
        try:
            if self._descriptor < 0:
                self._open()
                counts["spills"] += 1
            written = os.pwritev(self._descriptor, (header, positions, body), offset)
            while written < length:
                rest = b"".join((header, positions, body))[written:]
                written += os.pwrite(self._descriptor, rest, offset + written)
        except OSError as error:
            raise SpillError(
                f"{self._name} cannot spill to {self.directory}: {error.strerror}. Free some "
                "space there, or point spark.local.dir (SPARK_LOCAL_DIRS) at a larger disk."
            ) from error
        self.size += length
        counts["bytes_spilled"] += length
        self._task.report_spill(weight, length)
        return offset, length

    def read(self, offset: int, length: int) -> tuple[list[Any], bytes]:
        """The records and positions of one batch, as new objects."""
        body, is_pickle, positions = self._checked(offset, length)
        return _decode(body, is_pickle), positions

    def is_lazy(self, length: int) -> bool:
        """Whether `stream` is sure to build the records of a batch this long one by one."""
        return length <= BATCH and self.is_packed

    def stream(self, offset: int, length: int) -> Iterable[Any]:
        """A batch's records, built one by one if it is packed into BATCH bytes or fewer."""
        body, is_pickle, _ = self._checked(offset, length)
        if is_pickle or length > BATCH:
            return _decode(body, is_pickle)
        return kernel.unpack_lazily(bytes(body))

    def read_packed(self, offset: int, length: int) -> tuple[memoryview, bytes]:
        """The bytes and positions of one batch, in a file that `is_packed`."""
        body, _, positions = self._checked(offset, length)
        return body, positions

    def _checked(self, offset: int, length: int) -> tuple[memoryview, bool, bytes]:
        try:
            data = os.pread(self._descriptor, length, offset)
            while len(data) < length and (
                more := os.pread(self._descriptor, length - len(data), offset + len(data))
            ):
                data += more
        except OSError as error:
            raise self._damaged(str(error.strerror)) from error
        if len(data) < length:
            raise self._damaged("it is shorter than what was written")
        checksum, listed, is_pickle = _HEADER.unpack_from(data)
        positions = data[_HEADER.size : _HEADER.size + listed]
        body = memoryview(data)[_HEADER.size + listed :]
        if checksum != _checksum(offset, listed, is_pickle, positions, body):
            raise self._damaged("a checksum does not match")
        return body, is_pickle, positions

    def _open(self) -> None:
        with tempfile.TemporaryFile(prefix="itask-", dir=self.directory, buffering=0) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def _pickle(self, records: list[Any]) -> memoryview:
        try:
            LocalPickler(stream := io.BytesIO(), self._kept, self._format).dump(records)
            return stream.getbuffer()
        except (TypeError, pickle.PicklingError) as error:
            raise pickle.PicklingError(
                f"{self._name} must spill records that cannot be pickled: {error}. Turn them "
                "into plain values first, such as lists in place of generators."
            ) from error

    def _damaged(self, how: str) -> SpillError:
        return SpillError(
            f"A spill file of {self._name} in {self.directory} is damaged: {how}. Check that "
            "disk, or point spark.local.dir (SPARK_LOCAL_DIRS) at another."
        )


def _decode(body: memoryview, is_pickle: bool) -> list[Any]:
    records: list[Any] = pickle.loads(body) if is_pickle else kernel.unpack(body)
    return records


def _checksum(
    offset: int, listed: int, is_pickle: bool, positions: bytes, body: bytes | memoryview
) -> int:
    seed = xxhash.xxh3_64_intdigest(positions, offset + 2 * listed + is_pickle)
    return xxhash.xxh3_64_intdigest(body, seed)


class Extents:
    """A sequence of batches in a spill file, at 16 bytes of memory each."""

    def __init__(self, file: SpillFile) -> None:
        self.file = file
        self._places = array("q")

    def __len__(self) -> int:
        return len(self._places) // 2

    def __getitem__(self, index: int) -> tuple[list[Any], bytes]:
        return self.file.read(self._places[2 * index], self._places[2 * index + 1])

    def __iter__(self) -> Iterator[tuple[list[Any], bytes]]:
        return map(self.__getitem__, range(len(self)))

    def stream(self, index: int) -> Iterable[Any]:
        return self.file.stream(self._places[2 * index], self._places[2 * index + 1])

    @property
    def size(self) -> int:
        return sum(self._places[1::2])

    def packed(self) -> Iterator[bytes]:
        """The bytes of each batch, in a file that `is_packed`."""
        for at in range(0, len(self._places), 2):
            yield bytes(self.file.read_packed(self._places[at], self._places[at + 1])[0])

    def read_packed(self) -> tuple[bytes, bytes]:
        """The bytes of all the batches, and all their positions."""
        bodies, positions = io.BytesIO(), io.BytesIO()
        for place in zip(self._places[::2], self._places[1::2], strict=True):
            body, places = self.file.read_packed(*place)
            bodies.write(body)
            positions.write(places)
        return bodies.getvalue(), positions.getvalue()

    def append(self, place: Place) -> None:
        """Adds a batch that has been written: wholly, or on a MemoryError not at all."""
        self._places += array("q", place)
