"""A map task's side of the exchange space: it appends bytes to chunks that its agent leases."""

import os
import time
from contextlib import suppress
from functools import cached_property
from typing import Any

from zc_serializer.space import chunk_file, launch, route
from zc_serializer.space.channel import Request, Unavailable
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.plan import Plan
from zc_serializer.space.route import Route
from zc_serializer.space.table import Chunk, Extent, Owner, Table, page_up
from zc_serializer.space.worker import agent_start, unleased

RANGE_START, RANGE_SIZE = 0x2000_0000_0000, 0x2000_0000_0000
_AGENT_SECONDS = 10
_ASKING_SECONDS = 0.05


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
        self._forgone = 0  # bytes that went inline only for want of agents
        self._view: Request | None = None
        self._next_asking = 0.0

    @cached_property
    def route(self) -> Route:
        """Decided at the first use. Only `went_inline` changes it."""
        if decided := route.settled(self._plan):
            return decided
        try:
            if self._plan.route == "exchange":
                agent_start.insist(self._dirs)
            elif launch.has_daemon() and not launch.is_running(self._dirs):
                if not self._plan.has_agents:
                    return route.inline(route.NOT_STARTED)
                agent_start.ask(self._plan, self._dirs)  # the others may be waiting for this one
                return route.inline(route.STARTING)
            return self._chosen(Request(self._dirs, "view"))
        except Unavailable as error:
            return route.inline(error.reason)

    def _chosen(self, request: Request) -> Route:
        view, _ = request.answer(_AGENT_SECONDS)
        return route.choose(self._plan, route.View.unpack(view), self._reducers)

    def went_inline(self, size: int, is_blob: bool) -> None:
        """Counts bytes that went inline for a reason in route.FOR_NOW, and may change the route.

        Once enough have, it has the agent started, and then polls it without waiting.
        """
        best = route.at_best(self._plan, self._reducers)
        self._forgone += size if (is_blob and best.blobs) or not best.reason else 0
        if self._forgone < route.WORTH_AN_AGENT or time.monotonic() < self._next_asking:
            return
        self._next_asking = time.monotonic() + _ASKING_SECONDS
        try:
            if not launch.is_running(self._dirs):
                agent_start.ask(self._plan, self._dirs)
                self.route = route.inline(route.STARTING)
            elif not self._view:
                self._view = Request(self._dirs, "view")
            elif self._view.is_answered():
                request, self._view = self._view, None
                self.route = self._chosen(request)
        except Unavailable as error:
            self.route = route.inline(error.reason)

    def address(self, size: int) -> int:
        """The next image's address. A reader in which it is taken shifts the pointers."""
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
        """The encoded Table of this task's chunks, which goes into every handle."""
        if not self._table:
            self._table = Table(self._owner, self._attempt, tuple(self._chunks)).encode()
        return self._table

    def close(self, succeeded: bool) -> None:
        """Chunks that are not sealed here are taken back, as when the worker is killed."""
        self._failure = "The map task has ended."
        if self._view:
            self._view.close()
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
            chunk, fd, self._capacity = self._new_chunk(least)
        except Unavailable as error:
            self._failure = error.reason
            raise
        if self._first < 0:
            self._first = fd
        elif self._current != self._first:
            os.close(self._current)
        self._current, self._table = fd, b""
        self._chunks.append(chunk)
        self._lengths.append(0)
        # There are more chunk numbers than address ranges. The server hands out the lowest free
        # number, so two live chunks seldom share a range.
        self._slice_size, self._cursor = page_up(self._plan.chunk_size), 0
        slices = RANGE_SIZE // self._slice_size
        self._slice_start = RANGE_START + self._chunks[-1].number % slices * self._slice_size

    def _new_chunk(self, least: int) -> tuple[Chunk, int, int]:
        """With a locked descriptor, and how many bytes may be written to it."""
        plan, dirs = self._plan, self._dirs
        if unleased.are_possible(plan) and (
            made := unleased.create(plan, dirs, self._attempt, len(self._chunks), least)
        ):
            return made
        agent_start.require(plan, dirs)
        request = Request(dirs, "lease", attempt=self._attempt, least=least)
        (owner, chunk, capacity), fd = request.answer(_AGENT_SECONDS)
        self._owner = Owner(*owner)
        return Chunk(*chunk), fd, capacity
