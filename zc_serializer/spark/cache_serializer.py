"""The two ends of a cache, as they travel to Spark's workers."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any

from pyspark import cloudpickle
from pyspark.serializers import AutoBatchedSerializer, BatchedSerializer, CloudPickleSerializer

from _spark_plugin.version import with_version_check
from zc_serializer.cache import frames
from zc_serializer.cache.reader import CacheReader
from zc_serializer.cache.writer import CacheWriter
from zc_serializer.fallback import counter_of
from zc_serializer.image import extension

_PICKLE = CloudPickleSerializer()


class CacheSerializer(BatchedSerializer):
    """Reads stock's batches too. `counts` is an Accumulator.

    Its batch size is unknown, as AutoBatchedSerializer's is, so `zip` and `repartition` rebatch.
    """

    def __init__(self, counts: Any, in_worker: bool = False) -> None:
        super().__init__(_PICKLE, self.UNKNOWN_BATCH_SIZE)
        self.counts, self.in_worker = counts, in_worker

    def __reduce__(self) -> tuple[Any, ...]:
        return with_version_check(CacheSerializer, self.counts, True)

    def __repr__(self) -> str:
        return "CacheSerializer()"

    def dump_stream(self, iterator: Iterable[Any], stream: IO[bytes]) -> None:
        if extension.MISSING:
            AutoBatchedSerializer(_PICKLE).dump_stream(iterator, stream)
            self.counts.add({counter_of(extension.MISSING): 0})
            return
        counts: Counter[str] = Counter()

        def emit(tag: int, number: int, data: Any) -> None:
            frames.write(stream, tag, number, data)
            counts["cached_bytes"] += len(data)

        writer = CacheWriter(emit, counts, cloudpickle, _PICKLE.dumps)
        counts["cached_records"] = writer.write(iterator)
        self.counts.add(counts)

    def load_stream(self, stream: IO[bytes]) -> Iterator[Any]:
        return self.load_frames(frames.read(stream))

    def load_frames(self, source: Iterable[frames.Frame]) -> Iterator[Any]:
        return CacheReader(_PICKLE.loads, self.counts.add if self.in_worker else None).read(source)
