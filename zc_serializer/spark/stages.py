"""The two ends of one shuffle, as they travel to Spark's workers."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from pyspark import TaskContext, cloudpickle
from pyspark.serializers import CloudPickleSerializer, NoOpSerializer, Serializer, pack_long

from _spark_plugin.version import with_version_check
from zc_serializer.shuffle.reader import ShuffleReader
from zc_serializer.shuffle.writer import ShuffleWriter
from zc_serializer.space.plan import Plan
from zc_serializer.space.worker.reader import ChunkLost, ChunkReader
from zc_serializer.space.worker.writer import ChunkWriter

_UNWIND_SECONDS = 3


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
            yield pack_long(reducer)
            yield handle
            del handle
        self.counts.add(writer.counts)


class ReduceSide(Serializer):
    """Stands where the stage's input deserializer would."""

    def __init__(self, plan: Plan, counts: Any) -> None:
        self.plan, self.counts = plan, counts

    def __reduce__(self) -> tuple[Any, ...]:
        return with_version_check(ReduceSide, self.plan, self.counts)

    def load_stream(self, stream: Any) -> Iterator[Any]:
        reader = ShuffleReader(ChunkReader(self.plan, self._fail_task), self.counts.add)
        return reader.read(NoOpSerializer().load_stream(stream))

    def _fail_task(self, error: ChunkLost) -> None:
        """As a fetch failure does, whatever the user's function makes of the error.

        After a bare `except:` the task would succeed with records missing, but it cannot without
        sending its accumulators. RDD.pipe reads in a thread, and would wait for ever.
        """
        self.counts.add({_Unsendable(error): 1})
        signal.alarm(_UNWIND_SECONDS)


class _Unsendable:
    def __init__(self, error: ChunkLost) -> None:
        self._error = error

    def __reduce__(self) -> NoReturn:
        raise self._error
