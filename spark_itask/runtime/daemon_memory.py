"""The memory of PySpark's daemon and of the workers that it has forked, ITasks or not."""

import mmap
import os
from contextlib import suppress
from pathlib import Path


def daemon_memory(proc: Path = Path("/proc")) -> dict[int, int]:
    """Private resident bytes by process id. Empty unless this process is a fork of its parent.

    Linux may omit a child while another exits, so read it again from time to time. psutil would
    find the children by reading every process of the machine.
    """
    daemon = os.getppid()
    try:
        if (proc / f"{daemon}/cmdline").read_bytes() != (proc / "self/cmdline").read_bytes():
            return {}  # without spark.python.use.daemon, the parent is the JVM
        workers = (proc / f"{daemon}/task/{daemon}/children").read_bytes().split()
    except OSError:
        return {}
    held = {}
    for pid in (daemon, *map(int, workers)):
        with suppress(OSError):
            _, resident, file_backed, *_ = (proc / f"{pid}/statm").read_bytes().split()
            held[pid] = (int(resident) - int(file_backed)) * mmap.PAGESIZE
    return held
