"""Frames for Spark's own shuffle, bounded by bytes. Stock's are bounded by a count of records."""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from spark_itask.kernel import scatter

Dumps = Callable[[list[Any]], bytes]
FRAME = 256 << 10
_REDUCER = struct.Struct("!q")


def keyed_frames(
    dumps: Dumps,
    place: Callable[[Any], Any],
    is_default: bool,
    reducers: int,
    index: int,
    pairs: Iterable[Any],
) -> Iterator[bytes]:
    """A reducer's number, then a batch for it, and so on: for when the serializer is off."""
    source, most = iter(pairs), min(max(reducers * FRAME // 8, 2 << 20), 16 << 20)
    while batches := scatter(source, place, is_default, reducers, most):
        for reducer in list(batches):
            yield _REDUCER.pack(reducer)
            yield dumps(batches.pop(reducer))
