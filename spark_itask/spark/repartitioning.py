"""Stock's frames for `repartition`, written and read without holding a large one whole.

The JVM deals frames to the partitions in turn, so a frame's ten records decide placement, and `zip`
and a second `repartition` rely on them too. Sizes decide only how a frame is encoded: a large one
is a pickle of several parts, which stock's reader loads as one list.
"""

import pickle
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import IO, Any

from pyspark import cloudpickle
from pyspark.serializers import BatchedSerializer, SpecialLengths, write_int, write_with_length

from _spark_plugin.version import with_version_check
from spark_itask import kernel
from spark_itask.kernel import release
from spark_itask.spark.executor import current_task

MAX_PART = 4 << 20
# The pickle of list(chain.from_iterable(map(loads, (part, part, ...)))).
_START = (
    b"\x80\x04cbuiltins\nlist\ncitertools\nchain.from_iterable\ncbuiltins\nmap\ncpickle\nloads\n"
    + pickle.MARK
)
_PART = struct.Struct("<cQ")
_END = pickle.TUPLE + pickle.TUPLE2 + pickle.REDUCE + (pickle.TUPLE1 + pickle.REDUCE) * 2 + b"."


class FrameSerializer(BatchedSerializer):
    """Equal to stock's with the same fields, so that `union` and `zip` treat it as that."""

    def __eq__(self, other: Any) -> bool:
        return type(other) in (BatchedSerializer, FrameSerializer) and vars(other) == vars(self)

    __hash__ = BatchedSerializer.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return with_version_check(FrameSerializer, self.serializer, self.batchSize)

    def dump_stream(self, iterator: Iterable[Any], stream: IO[bytes]) -> None:
        source, dumps = iter(iterator), self.serializer.dumps
        while True:
            rest = islice(source, self.batchSize)
            records, weight = kernel.take(rest, MAX_PART)
            if not records:
                return
            if weight < MAX_PART:
                write_with_length(dumps(records), stream)
            else:
                _write_parts(map(dumps, _parts(chain(release(records), rest))), stream)

    def load_stream(self, stream: IO[bytes]) -> Iterator[Any]:
        return chain.from_iterable(map(self.serializer.loads, _read_parts(stream)))


class _Meter:
    """Measures what each record adds to the pickle of those before it."""

    def __init__(self) -> None:
        self._size = 0
        self._pickler = cloudpickle.CloudPickler(self, pickle.HIGHEST_PROTOCOL)

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes

    def add(self, record: Any) -> int:
        self._size = 0
        try:
            self._pickler.dump(record)
        except Exception:  # it gets a part of its own, whose pickling raises what stock raises
            return MAX_PART
        return self._size

    def close(self) -> None:
        del self._pickler  # which refers back to this, and holds the records


def _parts(records: Iterator[Any]) -> Iterator[list[Any]]:
    """Records that share one large value stay together, so it is sent once, as in stock."""
    part = list(islice(records, 1))
    while part:
        following, added = [], 0
        with closing(_Meter()) as meter:
            meter.add(part[0])
            for record in records:
                if (added := added + meter.add(record)) >= MAX_PART:
                    following.append(record)
                    break
                part.append(record)
        yield part
        part = following


def _write_parts(parts: Iterator[bytes], stream: IO[bytes]) -> None:
    """Writes to a temporary file first, since a frame starts with its length."""
    with tempfile.TemporaryFile(prefix="itask-", dir=current_task().directories[0]) as file:
        file.write(_START)
        for part in parts:
            file.write(_PART.pack(pickle.BINBYTES8, len(part)))
            file.write(part)
            del part
        file.write(_END)
        if file.tell() >= 1 << 31:
            raise ValueError("can not serialize object larger than 2G")
        write_int(file.tell(), stream)
        file.seek(0)
        shutil.copyfileobj(file, stream)


def _read_parts(stream: IO[bytes]) -> Iterator[bytes]:
    """Pickles of lists: a frame, or one part of a large one."""
    while header := stream.read(4):  # on the driver, the stream just ends
        length = int.from_bytes(header, "big", signed=True)
        if length == SpecialLengths.END_OF_DATA_SECTION:
            return
        if length < MAX_PART:
            yield stream.read(length)
        elif (start := stream.read(len(_START))) != _START:
            yield start + stream.read(length - len(start))
        else:
            length -= len(_START) + len(_END)
            while length:
                _, size = _PART.unpack(stream.read(_PART.size))
                yield stream.read(size)
                length -= _PART.size + size
            stream.read(len(_END))
