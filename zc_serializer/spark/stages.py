"""The two ends of one shuffle, as they travel to Spark's workers."""

import os
import signal
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any

from pyspark import BarrierTaskContext, TaskContext, cloudpickle
from pyspark.serializers import CloudPickleSerializer, NoOpSerializer, Serializer

from _spark_plugin.requeue import Requeue
from _spark_plugin.version import with_version_check
from zc_serializer.cache import frames
from zc_serializer.image.reductions import Raising
from zc_serializer.shuffle.handle import MARK
from zc_serializer.shuffle.reader import ShuffleReader
from zc_serializer.shuffle.writer import ShuffleWriter
from zc_serializer.space.plan import Plan
from zc_serializer.space.worker.reader import ChunkLost, ChunkReader
from zc_serializer.space.worker.writer import ChunkWriter
from zc_serializer.spark.cache_serializer import CacheSerializer

_UNWIND_SECONDS = 3
_KEY = struct.Struct("!q")  # a reducer's number, as the JVM reads it
_ZERO_KEY = struct.pack("!iq", _KEY.size, 0)  # with its length


@dataclass
class MapSide:
    """Yields what the JVM expects of a keyed stage: a reducer's number, then bytes for it."""

    plan: Plan
    counts: Any  # an Accumulator
    reducers: int
    function: Callable[[Any], Any]
    is_portable_hash: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return with_version_check(MapSide, *vars(self).values())

    def __call__(self, index: int, records: Iterable[Any]) -> Iterator[bytes]:
        task = TaskContext.get()
        assert task is not None
        chunks = ChunkWriter(self.plan, task.taskAttemptId(), self.reducers)
        writer = ShuffleWriter(chunks, self.reducers, cloudpickle, CloudPickleSerializer().dumps)
        # Without a hash seed, portable_hash has an error to raise.
        in_c = self.is_portable_hash and "PYTHONHASHSEED" in os.environ
        for reducer, handle in writer.write(records, self.function, in_c):
            yield _KEY.pack(reducer)
            yield handle
            del handle
        self.counts.add(writer.counts)


class ReduceSide(Serializer):
    """Stands where the stage's input deserializer would.

    It gets frames or pickles in place of handles once the shuffle's result has been cached, say.
    """

    def __init__(self, plan: Plan, counts: Any) -> None:
        self.plan, self.counts = plan, counts

    def __reduce__(self) -> tuple[Any, ...]:
        return with_version_check(ReduceSide, self.plan, self.counts)

    def load_stream(self, stream: Any) -> Iterator[Any]:
        elements = NoOpSerializer().load_stream(stream)
        if (first := next(elements, None)) is None:
            return iter(())
        if not first.startswith(MARK):
            source = chain(iter([frames.parse(first)]), frames.read(stream))
            return CacheSerializer(self.counts, in_worker=True).load_frames(source)
        reader = ShuffleReader(ChunkReader(self.plan, self._fail_task), self.counts.add)
        return reader.read(chain(iter([first]), elements))

    def _fail_task(self, error: ChunkLost) -> None:
        """Fails the task, as on a fetch failure, even if the user's function catches the error.

        After a bare `except:` the task would succeed with records missing. So a value that raises
        when pickled goes into an accumulator, which the task must send before it can succeed. The
        alarm ends a worker that hangs, as under RDD.pipe, which reads in another thread.
        """
        self.counts.add({Raising(error): 1})
        if task := TaskContext.get():
            Requeue(task, isinstance(task, BarrierTaskContext)).now(str(error))
        signal.alarm(_UNWIND_SECONDS)


class Keyed(Serializer):
    """Writes a key before each element of another serializer, for the JVM to make pairs of."""

    def __init__(self, serializer: Serializer) -> None:
        self.serializer = serializer

    def __reduce__(self) -> tuple[Any, ...]:
        return with_version_check(Keyed, self.serializer)

    def dump_stream(self, iterator: Iterable[Any], stream: IO[bytes]) -> None:
        self.serializer.dump_stream(iterator, _KeyedStream(stream))


class _KeyedStream:
    """The first write of each element must start with the whole of its length."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._unwritten = stream, 0

    def write(self, data: Any) -> None:
        if len(data) and not self._unwritten:
            self._stream.write(_ZERO_KEY)
            self._unwritten = 4 + int.from_bytes(data[:4], "big")
        self._unwritten -= len(data)
        self._stream.write(data)
