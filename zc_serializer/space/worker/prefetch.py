"""Group-based prefetching: a reducer's next remote extents travel while it computes.

A group is one request, and arrives as one file. It waits, is in flight, then is kept for a while.
One that the reader passes over gives up its place in the window, and is fetched if it is opened.
"""

import os
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from zc_serializer.space.channel import (
    GROUP_BYTES,
    GROUP_EXTENTS,
    QUEUE_SECONDS,
    SLOWEST_LINK,
    Request,
)
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.table import Chunk, Extent, Owner, Table, places

WINDOW_BYTES, WINDOW_GROUPS = 32 << 20, 8  # in flight, and as much again kept
_MAX_OVERTAKEN = 3

_Range = tuple[Chunk, int, int]


def answer_seconds(patience: float) -> float:
    """Longer than the agent itself tries, so that its account of a failure is the one reported."""
    return 4 * patience + 30


@dataclass(eq=False)
class _Group:
    owner: Owner
    ranges: list[_Range] = field(default_factory=list)
    size: int = 0
    request: Request | None = None
    overtaken: int = 0
    fd: int = -1
    offsets: dict[_Range, int] = field(default_factory=dict)


class Prefetcher:
    def __init__(self, dirs: ExecutorDirs, patience: float) -> None:
        self._dirs, self._patience = dirs, patience
        self._groups: dict[_Range, _Group] = {}
        self._waiting: deque[_Group] = deque()
        self._flying: deque[_Group] = deque()
        self._kept: deque[_Group] = deque()
        self.fetched_bytes = 0

    def expect(self, table: Table, extents: Iterable[Extent]) -> None:
        group = None
        for extent in extents:
            if extent.chunk >= len(table.chunks):
                continue
            wanted = table.chunks[extent.chunk], extent.offset, extent.length
            if wanted in self._groups:
                continue
            if (
                not group
                or group.size + extent.length > GROUP_BYTES
                or len(group.ranges) == GROUP_EXTENTS
            ):
                self._waiting.append(group := _Group(table.owner))
            group.ranges.append(wanted)
            group.size += extent.length
            self._groups[wanted] = group
        self._fill_window()

    def open(self, table: Table, extent: Extent) -> tuple[int, int]:
        """Any extent may be opened at any time. One out of the expected order only waits longer."""
        wanted = table.chunks[extent.chunk], extent.offset, extent.length
        if wanted not in self._groups:
            self.expect(table, [extent])
        group = self._groups[wanted]
        if group.fd < 0:
            self._land(group)
        elif group is not self._kept[-1]:
            self._kept.remove(group)
            self._kept.append(group)
        return group.fd, group.offsets[wanted]

    def close(self) -> None:
        for group in set(self._groups.values()):
            self._forget(group)
        for queue in (self._waiting, self._flying, self._kept):
            queue.clear()

    def _fill_window(self) -> None:
        while self._waiting and _fits([*self._flying, self._waiting[0]]):
            self._flying.append(group := self._waiting.popleft())
            group.request = self._ask(group)

    def _ask(self, group: _Group) -> Request:
        return Request(self._dirs, "fetch", owner=group.owner, ranges=group.ranges)

    def _land(self, group: _Group) -> None:
        for earlier in list(takewhile(lambda other: other is not group, self._flying)):
            earlier.overtaken += 1
            if earlier.overtaken == _MAX_OVERTAKEN and earlier.request:
                earlier.request.close()
                earlier.request = None
                self._flying.remove(earlier)
        with suppress(ValueError):
            (self._flying if group.request else self._waiting).remove(group)
        request = group.request or self._ask(group)
        seconds = answer_seconds(self._patience) + QUEUE_SECONDS + group.size / SLOWEST_LINK
        try:
            _, group.fd = request.answer(seconds)
        except BaseException:
            self._forget(group)
            raise
        starts = places(wanted[1:] for wanted in group.ranges)
        group.offsets = dict(zip(group.ranges, starts, strict=True))
        self.fetched_bytes += group.size
        self._kept.append(group)
        while not _fits(self._kept):
            self._forget(self._kept.popleft())
        self._fill_window()

    def _forget(self, group: _Group) -> None:
        for wanted in group.ranges:
            del self._groups[wanted]
        if group.request:
            group.request.close()
        if group.fd >= 0:
            os.close(group.fd)


def _fits(groups: Collection[_Group]) -> bool:
    """One group always fits, however large its only extent is."""
    size = sum(group.size for group in groups)
    return len(groups) == 1 or (len(groups) <= WINDOW_GROUPS and size <= WINDOW_BYTES)
