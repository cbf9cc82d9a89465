"""Chunks that a worker makes by itself on local[N], where no agent is needed to read them.

Only an agent releases chunks, so there is a bound on these. It takes them over when it starts, as
it does a predecessor's. If it never starts, they go with Spark's directories.
"""

import os
import shutil
from contextlib import suppress

from zc_serializer.space import chunk_file, launch, route
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.plan import Plan
from zc_serializer.space.table import Chunk
from zc_serializer.space.worker import agent_start

_FEW_FILES = 64
_MAX_FILES, _MAX_BYTES = 256, 2 << 30  # while there is room for the agent that will release them


def are_possible(plan: Plan) -> bool:
    """Not with spark.zc.dir, which only a supervisor cleans up."""
    return plan.local and plan.route == "auto" and not plan.directories and launch.has_daemon()


def are_worth_an_agent(dirs: ExecutorDirs) -> bool:
    if launch.is_running(dirs):
        return False
    files, size = _held(dirs)
    return files >= _FEW_FILES or size >= route.WORTH_AN_AGENT


def create(
    plan: Plan, dirs: ExecutorDirs, attempt: int, ordinal: int, least: int
) -> tuple[Chunk, int, int] | None:
    """A chunk, a locked descriptor and its capacity, or None if the agent must lease one."""
    with suppress(OSError), launch.holding_off(dirs):
        files, size = _held(dirs)
        if files < _FEW_FILES and size + least <= route.WORTH_AN_AGENT:
            capacity = route.WORTH_AN_AGENT - size
        elif files < _MAX_FILES and size + least <= _MAX_BYTES and agent_start.has_room(plan):
            capacity = max(least, min(plan.chunk_size, _MAX_BYTES - size))
        else:
            return None
        directory = dirs.chunk_dirs[(attempt + ordinal) % len(dirs.chunk_dirs)]
        dirs.make_chunk_dir(directory)
        if shutil.disk_usage(directory).free < size + 8 * capacity:
            return None
        # Numbered down from the top, since the metadata server counts up from 0. Chunks with
        # different numbers get different addresses.
        chunk = Chunk(attempt, 2**32 - 1 - (8 * attempt + ordinal) % 2**31, ordinal)
        return chunk, chunk_file.create(os.path.join(directory, chunk.name)), capacity
    return None


def _held(dirs: ExecutorDirs) -> tuple[int, int]:
    """Files and bytes."""
    sizes: list[int] = []
    for directory in dirs.chunk_dirs:
        with suppress(OSError), os.scandir(directory) as entries:
            sizes += (own.stat().st_size for own in entries if own.name.endswith(".chunk"))
    return len(sizes), sum(sizes)
