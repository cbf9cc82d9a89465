"""Producers that refill one object for every record, which works until someone holds two."""

import copy
import pickle
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from spark_itask import kernel
from spark_itask.scale_loop import ScaleLoop
from spark_itask.spill_file import pickled


def safe_to_hold(loop: ScaleLoop, records: Iterable[Any]) -> Iterable[Any]:
    """The same records, or copies of them if making the second one changed the first.

    Only the first is watched: copying every record would slow all the producers that need none.
    """
    if isinstance(records, Collection):
        return records
    source = iter(records)
    head = list(islice(source, 1))
    kept: dict[int, Any] = {}
    before = _snapshot(head, kept) if head and kernel.weigh(head[0]) < loop.room // 8 else None
    head += islice(source, 1)
    if before is None or before == _snapshot(head[:1], kept):
        return chain(iter(head), source)
    return chain(iter(pickle.loads(before)), map(copy.deepcopy, chain(iter(head[1:]), source)))


def _snapshot(records: list[Any], kept: dict[int, Any]) -> bytes | None:
    with suppress(Exception):  # records that are never spilled need not be picklable
        return bytes(pickled(records, kept))
    return None
