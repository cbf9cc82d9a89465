"""Where one pass keeps the frames of the groups that were on disk when they were cached."""

import os
import tempfile
import weakref
from contextlib import suppress
from typing import IO

Stored = tuple[int, int] | bytes  # a length and an offset, or the frame itself


class GroupFile:
    """A temporary file, closed once no group uses it. On a full disk, frames stay in memory."""

    def __init__(self, in_memory: bool) -> None:
        self._in_memory, self._end = in_memory, 0
        self._file: IO[bytes] | None = None

    def write(self, frame: bytes) -> Stored:
        if not self._in_memory:
            with suppress(OSError):
                if os.pwrite(self._descriptor(), frame, self._end) == len(frame):
                    self._end += len(frame)
                    return len(frame), self._end - len(frame)
        return frame

    def read(self, stored: Stored) -> bytes:
        if isinstance(stored, bytes):
            return stored
        if len(frame := os.pread(self._descriptor(), *stored)) < stored[0]:
            raise EOFError("the file of a cached group is shorter than what was written to it")
        return frame

    def _descriptor(self) -> int:
        if not self._file:
            directory = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or None
            self._file = tempfile.TemporaryFile(prefix="zc-", dir=directory)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        return self._file.fileno()
