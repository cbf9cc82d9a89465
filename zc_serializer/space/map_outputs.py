"""Spark's own shuffle files, which decide how long a chunk lives and make Spark rerun a map."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

_FILE = re.compile(r"shuffle_\d+_(\d+)_0\.(.+)")
_SUBDIRECTORY = re.compile(r"[0-9a-f]{2,}")


def _files(local_dirs: Collection[str]) -> Iterator[tuple[int, str, str]]:
    """Task attempt, suffix and path of each."""
    for root in local_dirs:
        for subdirectory in filter(_SUBDIRECTORY.fullmatch, os.listdir(root)):
            for name in os.listdir(f"{root}/{subdirectory}"):
                if match := _FILE.match(name):
                    yield int(match[1]), match[2], f"{root}/{subdirectory}/{name}"


def committed(local_dirs: Collection[str]) -> set[int]:
    """The task attempts whose output Spark holds. Raises OSError rather than miss one."""
    return {attempt for attempt, suffix, _ in _files(local_dirs) if suffix == "index"}


def discard(local_dirs: Collection[str], attempts: Collection[int]) -> None:
    """The next reducer to ask for these outputs gets a fetch failure, and Spark reruns the maps."""
    for root in local_dirs:
        with suppress(FileNotFoundError):
            for attempt, _, path in _files([root]):
                if attempt in attempts:
                    with suppress(FileNotFoundError):
                        os.unlink(path)
