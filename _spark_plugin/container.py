"""The limits on an executor's processes together, each counted as its enforcer counts.

YARN adds up the resident memory of every process, so a mapped file counts in each that has it. A
cgroup counts a shared page once.
"""

import functools
import os
from collections.abc import Mapping
from typing import NamedTuple

from _spark_plugin import cgroups, yarn
from _spark_plugin.process_tree import ProcessTree

SETTING = "spark.itask.memory"
YARN = "what the JVM leaves of the YARN container"
CGROUP = "the container's limit (cgroup)"


class Limits(NamedTuple):
    """The limits that come from settings: spark.itask.memory, and the YARN container's size."""

    setting: int | None = None
    yarn: "yarn.Size | None" = None


class Room(NamedTuple):
    source: str
    size: int
    spare: int
    """Negative once the limit has been passed."""
    python: int
    """What the daemons, the workers and the plugin's processes hold of it."""
    is_enforced: bool


def yarn_size(conf: Mapping[str, str]) -> yarn.Size | None:
    """In a worker. `conf` has yarn.NAMES."""
    if not yarn.is_container():
        return None
    from pyspark import SparkFiles

    return yarn.size(conf, tree().command(tree().jvm), SparkFiles.getRootDirectory())


def tree() -> ProcessTree:
    return _tree(os.getpid())


@functools.cache
def _tree(pid: int) -> ProcessTree:
    return ProcessTree()


def rooms(limits: Limits) -> list[Room]:
    """What each limit has left now."""
    levels = cgroups.levels()
    if not (levels or limits.setting or limits.yarn):
        return []
    processes = tree()
    held = processes.read()
    python = [process for pid, process in held.items() if pid not in processes.not_python]
    resident, private = (sum(own[at] for own in python) for at in range(2))
    found = [Room(CGROUP, own.limit, own.spare, private, own.kills) for own in levels]
    if limits.yarn:
        size, is_enforced = limits.yarn
        total = sum(process.resident for process in held.values())
        found.append(Room(YARN, size, size - total, resident, is_enforced))
    if size := limits.setting or 0:
        counted = resident if yarn.is_container() else private
        found.append(Room(SETTING, size, size - counted, counted, True))
    return found
