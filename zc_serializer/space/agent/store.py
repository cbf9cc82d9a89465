"""An executor's chunk files: leased to map tasks, released with their shuffle, then recycled."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from glob import glob

import psutil

from zc_serializer.fallback import Code
from zc_serializer.space import chunk_file, map_outputs
from zc_serializer.space.channel import Unavailable
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.table import Chunk

COMMIT_SECONDS = 600  # for the JVM to write a finished map's index; cancelled maps never do
SPARE_SECONDS = 60
CROWDED_BYTES = 1 << 30
FULL = Code.CHUNK_DIRECTORY.because(
    "The chunk directory's disk is too full; free it or change spark.zc.dir."
)


@dataclass
class _File:
    path: str
    size: int  # while it is being written, the most that it may grow to
    since: float = 0


@dataclass
class _Attempt:
    files: dict[Chunk, _File] = field(default_factory=dict)
    sealed: float | None = None
    committed: bool = False


class Store:
    """Takes over the files of an earlier agent. `released` is called with the chunks that end."""

    def __init__(
        self,
        dirs: ExecutorDirs,
        chunk_size: int,
        released: Callable[[Collection[Chunk]], None],
        crowded: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._dirs, self._chunk_size, self._clock = dirs, chunk_size, clock
        self._released, self._crowded = released, crowded
        self._lock = threading.RLock()
        self._attempts: dict[int, _Attempt] = {}
        self._spares: list[_File] = []
        self._crowded_at = CROWDED_BYTES
        self._next_sweep = 0.0
        for directory in dirs.chunk_dirs:
            for name in glob("*.*", root_dir=directory):
                with suppress(OSError, ValueError):
                    path = os.path.join(directory, name)
                    if name.endswith(".chunk"):
                        self._add(Chunk.named(name), _File(path, os.path.getsize(path)))
                    elif name.endswith(".spare"):
                        self._spares.append(_File(path, os.path.getsize(path), clock()))

    def lease(self, chunk: Chunk, least: int) -> tuple[int, int]:
        """A locked descriptor for the chunk, and how many bytes may be written to it."""
        with self._lock:
            if not self._spares and self._clock() >= self._next_sweep:
                self.sweep()
            directory, room = self._roomiest(least, turn=chunk.generation)
            capacity = max(least, min(self._chunk_size, room // 2))
            file = _File(os.path.join(directory, chunk.name), capacity)
            try:
                fd = self._create(file.path)
            except OSError as error:
                raise Unavailable(chunk_file.unwritable(error)) from None
            self._add(chunk, file)
            if (held := self._held()) > min(self._crowded_at, room):
                self._crowded_at = 2 * held
                self._crowded()
            return fd, file.size

    def problem(self) -> str:
        """Why there would be no room for a lease, or an empty string."""
        try:
            with self._lock:
                self.sweep()
                self._roomiest(0, turn=0)
        except Unavailable as error:
            return error.reason
        return ""

    def trim(self, chunk: Chunk, length: int) -> None:
        """Drops what a recycled file still has beyond its writer's last byte."""
        with self._lock, suppress(KeyError, OSError):
            file = self._attempts[chunk.attempt].files[chunk]
            file.size = length
            if (status := os.stat(file.path)).st_size > length:
                os.chmod(file.path, 0o600)
                os.truncate(file.path, length)
                os.chmod(file.path, status.st_mode)

    def sweep(self) -> float:
        """Releases the chunks that no handle can lead to. Returns the seconds until it is due."""
        with self._lock:
            start = self._clock()
            with suppress(OSError):  # without a whole listing, nothing is known to have ended
                committed = map_outputs.committed(self._dirs.local_dirs) if self._attempts else ()
                for number, attempt in list(self._attempts.items()):
                    if number in committed:
                        attempt.committed = True
                    elif attempt.committed or self._abandoned(attempt):
                        self._release(self._attempts.pop(number))
            self._crowded_at = max(CROWDED_BYTES, min(self._crowded_at, 2 * self._held()))
            surplus = self._surplus()
            now = self._clock()
            rest = 20 * (now - start)  # a large directory is listed less often
            self._next_sweep = now + rest
            # If an index came and went between two sweeps, its chunks would stay until a timeout.
            awaited = any(
                not attempt.committed and attempt.sealed is not None and now - attempt.sealed < 5
                for attempt in self._attempts.values()
            )
        for file in surplus:
            with suppress(OSError):
                os.unlink(file.path)
        return max(rest, 0.02 if awaited else 0.5)

    def _add(self, chunk: Chunk, file: _File) -> None:
        self._attempts.setdefault(chunk.attempt, _Attempt()).files[chunk] = file

    def _held(self, directory: str = "") -> int:
        files = (file for attempt in self._attempts.values() for file in attempt.files.values())
        return sum(file.size for file in files if file.path.startswith(directory))

    def _roomiest(self, least: int, turn: int) -> tuple[str, int]:
        """The directory for a new chunk, and the bytes that it has room for.

        Chunks may use half of the space that would be free without them. Directories with enough
        room take turns.
        """
        rooms, failure = {}, OSError()
        directories = self._dirs.chunk_dirs
        turn %= len(directories)
        for directory in directories[turn:] + directories[:turn]:
            try:
                self._dirs.make_chunk_dir(directory)
                spare = sum(file.size for file in self._spares if file.path.startswith(directory))
                free = shutil.disk_usage(directory).free + spare
            except OSError as error:
                failure = error
            else:
                rooms[directory] = (free - self._held(directory)) // 2
        if not rooms:
            raise Unavailable(chunk_file.unwritable(failure))
        best = max(rooms, key=lambda directory: min(rooms[directory], 4 * self._chunk_size))
        if rooms[best] < max(least, 1 << 20):
            self._crowded()
            raise Unavailable(FULL)
        return best, rooms[best]

    def _create(self, path: str) -> int:
        """Reuses the largest released file if there is one, since its pages are already cached."""
        beside = [file for file in self._spares if file.path.startswith(os.path.dirname(path))]
        if spare := max(beside, key=lambda file: file.size, default=None):
            self._spares.remove(spare)
            with suppress(FileNotFoundError):
                os.chmod(spare.path, 0o600)
                os.rename(spare.path, path)
        return chunk_file.create(path)

    def _abandoned(self, attempt: _Attempt) -> bool:
        """Whether a map that has no index will never have one."""
        if attempt.sealed is None:
            for file in attempt.files.values():
                with suppress(FileNotFoundError), open(file.path, "rb", 0) as opened:
                    # Try the lock first, since a writer seals its file before it unlocks it.
                    unused = chunk_file.lock_if_unused(opened.fileno())
                    if chunk_file.is_sealed(opened.fileno()):
                        attempt.sealed = self._clock()
                        return False
                    if not unused:
                        return False
            return True
        return self._clock() - attempt.sealed > COMMIT_SECONDS

    def _release(self, attempt: _Attempt) -> None:
        for file in attempt.files.values():
            with suppress(OSError), open(file.path, "rb", 0) as opened:
                if chunk_file.lock_if_unused(opened.fileno()):
                    spare = file.path.removesuffix(".chunk") + ".spare"
                    os.rename(file.path, spare)
                    self._spares.append(_File(spare, os.path.getsize(spare), self._clock()))
                else:
                    os.unlink(file.path)  # a reader has it mapped, and keeps it for itself
        self._released(attempt.files)

    def _surplus(self) -> list[_File]:
        """Takes out the spares that are old, or that memory or the disk has better use for."""
        if not self._spares:
            return []
        left = psutil.virtual_memory().available // 4
        with suppress(OSError):
            left = min(left, shutil.disk_usage(self._spares[0].path).free // 4)
        spares, self._spares, surplus = self._spares, [], []
        for file in sorted(spares, key=lambda file: -file.size):
            if file.size <= left and self._clock() - file.since < SPARE_SECONDS:
                left -= file.size
                self._spares.append(file)
            else:
                surplus.append(file)
        return surplus
