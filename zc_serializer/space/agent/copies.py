"""The files that fetched ranges land in. They have no name, so a dead agent leaves none behind."""

import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from zc_serializer.space import chunk_file
from zc_serializer.space.channel import GROUP_BYTES
from zc_serializer.space.table import Chunk

MAX_FILES = 256
IDLE_SECONDS = 5


@dataclass(eq=False)
class _Copy:
    file: BinaryIO
    chunks: Collection[Chunk]
    since: float


class Copies:
    def __init__(self, directories: Sequence[str]) -> None:
        self._directories = directories
        self._lock = threading.Lock()
        self._copies: list[_Copy] = []

    def make(self, chunks: Collection[Chunk], fill: Callable[[int], None]) -> int:
        """A locked descriptor of a file that `fill` has written: in memory, if the disk is full."""
        try:
            return self._make(self._recycled() or self._new(), chunks, fill)
        except OSError:
            return self._make(os.fdopen(os.memfd_create("zc-copy"), "r+b", 0), chunks, fill)

    def held(self) -> set[Chunk]:
        """The chunks that there are copies from, after dropping the files that have lain idle."""
        with self._lock:
            now = time.monotonic()
            while self._copies and now - self._copies[0].since > IDLE_SECONDS:
                self._copies.pop(0).file.close()
            return {chunk for copy in self._copies for chunk in copy.chunks}

    def _make(self, file: BinaryIO, chunks: Collection[Chunk], fill: Callable[[int], None]) -> int:
        try:
            fill(file.fileno())
            # Opened anew, because a lock belongs to one opening of a file.
            fd = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)
            fcntl.flock(fd, fcntl.LOCK_SH)
        except BaseException:
            file.close()
            raise
        with self._lock:
            self._copies.append(_Copy(file, chunks, time.monotonic()))
            if len(self._copies) > MAX_FILES:
                self._copies.pop(0).file.close()
        return fd

    def _recycled(self) -> BinaryIO | None:
        with self._lock:
            for copy in self._copies:
                fd = copy.file.fileno()
                if os.fstat(fd).st_size <= 2 * GROUP_BYTES and chunk_file.lock_if_unused(fd):
                    fcntl.flock(fd, fcntl.LOCK_UN)
                    self._copies.remove(copy)
                    return copy.file
        return None

    def _new(self) -> BinaryIO:
        directory = self._directories[len(self._copies) % len(self._directories)]
        return tempfile.TemporaryFile(dir=directory, buffering=0)
