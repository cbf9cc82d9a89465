"""Copies the records of a generator that changes and yields the same object each time."""

import copy
import pickle
import tempfile
from collections.abc import Collection, Iterable
from itertools import chain, islice
from typing import IO, Any

import xxhash

from spark_itask.runtime.record_format import RecordFormat
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.spill.spill_file import BATCH, LocalPickler


def safe_to_hold(loop: ScaleLoop, records: Iterable[Any]) -> Iterable[Any]:
    """The same records, or copies of them if producing the second one changed the first.

    Only the first is watched: copying every record would slow all the producers that need none.
    If it is large, its pickle waits on disk, so the result never depends on free memory.
    """
    if isinstance(records, Collection):
        return records
    source = iter(records)
    head = list(islice(source, 1))
    kept: dict[int, Any] = {}
    with tempfile.SpooledTemporaryFile(BATCH, dir=loop.task.directories[0]) as saved:
        before = _Snapshot(saved).of(head, kept)
        head += islice(source, 1)
        if before is None or before == _Snapshot(None).of(head[:1], kept):
            return chain(iter(head), source)
        saved.seek(0)
        first = pickle.load(saved)
    return chain(iter(first), map(copy.deepcopy, chain(iter(head[1:]), source)))


class _Snapshot:
    def __init__(self, file: IO[bytes] | None) -> None:
        self._file, self._digest = file, xxhash.xxh3_128()

    def of(self, records: list[Any], kept: dict[int, Any]) -> bytes | None:
        """The digest of their pickle, which goes to the file."""
        try:
            LocalPickler(self, kept, RecordFormat()).dump(records)
        except (MemoryError, OSError):
            raise
        except Exception:  # records that are never spilled need not be picklable
            return None
        return self._digest.digest()

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        for start in range(0, len(view), BATCH):
            self._digest.update(view[start : start + BATCH])
            if self._file:
                self._file.write(view[start : start + BATCH])
