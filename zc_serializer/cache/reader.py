"""A pass over a cache: frames go in, and the records come out."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from _spark_plugin.stored_group import StoredGroup
from zc_serializer.cache import frames
from zc_serializer.cache.blobs import BlobReader
from zc_serializer.cache.group_file import GroupFile, Stored
from zc_serializer.image import header, segments
from zc_serializer.image.receiver import Receiver


class CacheReader(Receiver):
    """`loads` is Spark's. In the driver it makes ordinary objects, and a group is a list."""

    def __init__(
        self, loads: Callable[[bytes], Any], report: Callable[[Counter[str]], None] | None
    ) -> None:
        """`report` is None in the driver. It runs for each segment, as a pass may end early."""
        super().__init__("cache")
        self._loads, self._report = loads, report
        self._blobs = BlobReader()
        self.fetch = self._blobs.fetch
        self._globals: dict[int, Any] = {}
        self._file = GroupFile(in_memory=report is None)
        self._groups: defaultdict[int, list[Stored]] = defaultdict(list)
        if report:
            segments.bound_pinning()

    def read(self, source: Iterable[frames.Frame]) -> Iterator[Any]:
        return self._records(self._loaders(source))

    def global_of(self, number: int) -> Any:
        if number < frames.FIRST_GROUP:
            return self._globals[number]
        values = _Values(self._file, self._groups[number], self._loads, self._report)
        return partial(_CachedGroup, values) if self._report else lambda *_: list(values.read())

    def _loaders(self, source: Iterable[frames.Frame]) -> Iterator[Iterable[Any]]:
        deferred = b""
        try:
            for tag, number, data in self._to_the_end(source):
                if tag == frames.SEGMENT:
                    batch, deferred = self._loads(deferred) if deferred else (), b""
                    loader = self._load(data, batch)
                    del data, batch
                    yield loader
                    if loader.failed:
                        return
                    self._blobs.once.clear()
                    self._groups.clear()
                    continue
                if tag == frames.PICKLED:
                    data = self._loads(data)
                    yield data
                elif tag == frames.DEFERRED:
                    deferred = data
                else:
                    self._note(tag, number, data)
                del data
        except Exception as error:
            self.error = error
            raise

    def _to_the_end(self, source: Iterable[frames.Frame]) -> Iterator[frames.Frame]:
        yield from source
        # Not after the caller's loop, which Python 3.10 can end silently on a MemoryError here.
        self._complete = True

    def _load(self, segment: bytes, deferred: Iterable[Any]) -> Any:
        expanded = header.parse(segment, b"").expanded
        if not self._report:
            return self._compact(segment, deferred, 0)
        self._report(Counter(cache_segments_read=1))
        return self._compact(segment, deferred, expanded)

    def _note(self, tag: int, number: int, data: bytes) -> None:
        if tag == frames.GLOBAL:
            self._globals[number] = pickle.loads(data)
        elif tag == frames.BLOB:
            self._blobs.once[number] = data
        elif tag == frames.HELD_BLOB:
            self._blobs.held[number] = data
        elif tag == frames.DROP:
            del self._blobs.held[number]
        elif tag == frames.GROUP:
            self._groups[number].append(self._file.write(data))


@dataclass
class _Values:
    file: GroupFile
    stored: list[Stored]
    loads: Callable[[bytes], Any]
    report: Callable[[Counter[str]], None] | None

    def read(self) -> Iterator[Any]:
        source = map(frames.parse, map(self.file.read, self.stored))
        return CacheReader(self.loads, self.report).read(source)


class _CachedGroup(StoredGroup):
    def __init__(self, values: _Values, length: int, nbytes: int) -> None:
        super().__init__(length, nbytes)
        self._values = values

    def __iter__(self) -> Iterator[Any]:
        return self._values.read()
