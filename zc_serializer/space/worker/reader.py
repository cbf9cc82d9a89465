"""A reduce task's side of the exchange space: it turns a handle's extent into a file and offset."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NoReturn

from zc_serializer.space import chunk_file, map_outputs
from zc_serializer.space.channel import Request, Unavailable
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.plan import Plan
from zc_serializer.space.table import Chunk, Extent, Owner, Table
from zc_serializer.space.worker import agent_start, unleased
from zc_serializer.space.worker.prefetch import Prefetcher, answer_seconds

_OPEN_FILES = 16
_decode = lru_cache(maxsize=64)(Table.decode)


class ChunkLost(BaseException):
    """Ends this attempt of a reduce task, so that the next one makes Spark rerun the map.

    It passes through the user's function. Were it an Exception, a handler there for bad records
    would turn it into a result with records missing.
    """


class ChunkReader:
    """`on_loss` sees each ChunkLost before it is raised."""

    def __init__(self, plan: Plan, on_loss: Callable[[ChunkLost], None] = lambda _: None) -> None:
        self._plan, self._on_loss = plan, on_loss
        self._dirs, self._seconds = ExecutorDirs(plan), answer_seconds(plan.patience)
        self._directories = {self._dirs.member: self._dirs.chunk_dirs}
        self._files: dict[Chunk, int] = {}
        self._prefetcher = Prefetcher(self._dirs, plan.patience)

    @property
    def fetched_bytes(self) -> int:
        return self._prefetcher.fetched_bytes

    def prefetch(self, table: bytes, extents: Sequence[Extent]) -> None:
        """Says what will be opened soon, in that order."""
        if extents and not self._plan.local:
            decoded = _decode(bytes(table))
            if not self._locate(decoded):
                self._prefetcher.expect(decoded, extents)

    def open(self, table: bytes, extent: Extent) -> tuple[int, int]:
        """A descriptor, good until the next call, and the extent's offset in it.

        The file is long enough, and is not recycled while a mapping of it lasts. The caller checks
        the checksum.
        """
        decoded = _decode(bytes(table))
        if not 0 <= extent.chunk < len(decoded.chunks):
            self._give_up(decoded, "its handle names no chunk")
        try:
            if not (directories := self._locate(decoded)):
                return self._prefetcher.open(decoded, extent)
            fd = self._open_file(directories, decoded.chunks[extent.chunk])
            # Touching a mapping past the end of its file would be SIGBUS.
            if extent.length and os.fstat(fd).st_size < extent.offset + extent.length:
                raise Unavailable("the chunk's file is too short")
        except (OSError, Unavailable) as error:
            self._give_up(decoded, str(error))
        return fd, extent.offset

    def lost(self, table: bytes, why: str) -> NoReturn:
        """Has the owner discard that map's output, and raises ChunkLost."""
        self._give_up(_decode(bytes(table)), why)

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])
        self._prefetcher.close()
        # Later shuffles gain from the agent, and by now its start does not slow this one.
        plan, dirs = self._plan, self._dirs
        if plan.has_agents or (unleased.are_possible(plan) and unleased.are_worth_an_agent(dirs)):
            with suppress(Unavailable):
                agent_start.ask(plan, dirs)

    def _locate(self, table: Table) -> list[str]:
        """The owner's directories, or none if its files cannot be opened from here."""
        owner = table.owner
        if owner.member not in self._directories:
            agent_start.insist(self._dirs)
            try:
                request = Request(self._dirs, "locate", owner=owner)
                self._directories[owner.member], _ = request.answer(self._seconds)
            except Unavailable as error:
                self._give_up(table, error.reason)
        return self._directories[owner.member]

    def _open_file(self, directories: list[str], chunk: Chunk) -> int:
        fd = self._files.pop(chunk, None)
        if fd is None:
            if len(self._files) == _OPEN_FILES:
                os.close(self._files.pop(next(iter(self._files))))
            fd = chunk_file.open_shared(directories, chunk)
        self._files[chunk] = fd
        return fd

    def _give_up(self, table: Table, why: str) -> NoReturn:
        with suppress(OSError, Unavailable):
            if table.owner.member == self._dirs.member:
                map_outputs.discard(self._dirs.local_dirs, {table.attempt})
            else:
                request = Request(self._dirs, "lose", owner=table.owner, attempt=table.attempt)
                request.answer(self._seconds)
        error = ChunkLost(_message(table.owner, table.attempt, why, self._plan.local))
        self._on_loss(error)
        raise error from None


def _message(owner: Owner, attempt: int, why: str, local: bool) -> str:
    where = f" on {owner.host}" if owner.host else ""
    remedy = (
        "If the job has failed all the same, run the action again."
        if local
        else "If this keeps happening, check that executor's disk and port, "
        "or set spark.zc.route=inline."
    )
    return (
        f"A shuffle chunk of map task {attempt}{where} is lost: {why.rstrip('.')}. "
        f"Spark reruns that map when this task is tried again. {remedy}"
    )
