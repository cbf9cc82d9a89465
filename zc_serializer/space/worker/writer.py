"""A map task's side of the exchange space: it appends bytes to chunks that its agent leases."""

import os
from contextlib import suppress
from functools import cached_property
from typing import Any

from zc_serializer.space import chunk_file, route
from zc_serializer.space.channel import Request, Unavailable
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.plan import Plan
from zc_serializer.space.table import Chunk, Extent, Owner, Table, page_up

RANGE_START, RANGE_SIZE = 0x2000_0000_0000, 0x2000_0000_0000
_AGENT_SECONDS = 10


class ChunkWriter:
    """After one write has failed all do, and what was written before can still be read."""

    def __init__(self, plan: Plan, task_attempt_id: int, reducers: int) -> None:
        self._plan, self._attempt, self._reducers = plan, task_attempt_id, reducers
        self._dirs = ExecutorDirs(plan)
        self._owner = Owner(self._dirs.member, "", 0)
        self._chunks: list[Chunk] = []
        self._lengths: list[int] = []
        self._table = b""
        self._first = self._current = -1  # the lock on the first file shows that the task lives
        self._capacity = 0
        self._slice_start, self._slice_size, self._cursor = RANGE_START, 1 << 30, 0
        self._failure = plan.obstacle

    @cached_property
    def _route(self) -> route.Route:
        if decided := route.settled(self._plan):
            return decided
        try:
            view, _ = Request(self._dirs, "view").answer(_AGENT_SECONDS)
        except Unavailable as error:
            return route.inline(error.reason)
        return route.choose(self._plan, route.View.unpack(view), self._reducers)

    @property
    def blobs(self) -> bool:
        """Whether large values go into chunks."""
        return self._route.blobs

    @property
    def reason(self) -> str:
        """Why segments go inline."""
        return self._route.reason

    @property
    def images(self) -> bool:
        """Whether every segment must be an image."""
        return self._route.images

    @property
    def ratio(self) -> float:
        """By which a large value must shrink to be compressed; 0 if none is."""
        return self._route.ratio

    def address(self, size: int) -> int:
        """Where the next segment is laid out for. A clash only costs its reader a pointer shift."""
        if not self._chunks:
            with suppress(Unavailable):
                self._lease(size)
        if self._cursor + size > self._slice_size:
            self._cursor = 0
        address = self._slice_start + self._cursor
        self._cursor += page_up(size)
        return address

    def write(self, data: Any, checksum: int, aligned: bool = False) -> Extent:
        """Appends a buffer of bytes, from a page's start if `aligned`."""
        if self._failure:
            raise Unavailable(self._failure)
        length = len(data)
        offset = self._lengths[-1] if self._chunks else 0
        if aligned:
            offset = page_up(offset)
        if not self._chunks or offset + length > self._capacity:
            self._lease(length)
            offset = 0
        try:
            chunk_file.write_all(self._current, data, offset)
        except OSError as error:
            self._failure = chunk_file.unwritable(error)
            raise Unavailable(self._failure) from None
        self._lengths[-1] = offset + length
        return Extent(len(self._chunks) - 1, offset, length, checksum)

    def read(self, extent: Extent) -> bytes:
        """The extent's bytes, or fewer if they are gone."""
        try:
            fd = chunk_file.open_shared(self._dirs.chunk_dirs, self._chunks[extent.chunk])
            try:
                return os.pread(fd, extent.length, extent.offset)
            finally:
                os.close(fd)
        except OSError:
            return b""

    def table(self) -> bytes:
        """Every handle has it."""
        if not self._table:
            self._table = Table(self._owner, self._attempt, tuple(self._chunks)).encode()
        return self._table

    def close(self, succeeded: bool) -> None:
        """Chunks that are not sealed here are taken back, as when the worker is killed."""
        self._failure = "The map task has ended."
        if self._first < 0:
            return
        try:
            if succeeded:
                chunk_file.seal(self._first)
        finally:
            for fd in {self._first, self._current}:
                os.close(fd)
            self._first = self._current = -1
        lengths = list(zip(self._chunks, self._lengths, strict=True))[-1000:]
        Request(self._dirs, "finish", lengths=lengths).close()

    def _lease(self, least: int) -> None:
        if self._failure:
            raise Unavailable(self._failure)
        try:
            request = Request(self._dirs, "lease", attempt=self._attempt, least=least)
            (owner, chunk, self._capacity, chunk_size), fd = request.answer(_AGENT_SECONDS)
        except Unavailable as error:
            self._failure = error.reason
            raise
        if self._first < 0:
            self._first = fd
        elif self._current != self._first:
            os.close(self._current)
        self._current, self._owner, self._table = fd, Owner(*owner), b""
        self._chunks.append(Chunk(*chunk))
        self._lengths.append(0)
        # There are more chunk numbers than slices. First fit keeps two from sharing one.
        self._slice_size, self._cursor = page_up(chunk_size), 0
        slices = RANGE_SIZE // self._slice_size
        self._slice_start = RANGE_START + self._chunks[-1].number % slices * self._slice_size
