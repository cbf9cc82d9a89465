"""Every source of a memory limit, and which of them is the tightest."""

import resource
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from _spark_plugin import container
from _spark_plugin.container import CGROUP, SETTING, YARN, Limits, Room
from _spark_plugin.settings import format_bytes

ADDRESS_SPACE = "the address-space limit (spark.executor.pyspark.memory)"
FREE_MEMORY = "the machine's free memory"
USABLE = 0.9
"""The fraction of a shared limit that is handed out. The rest absorbs growth between readings."""
ROOMY = 0.72
"""While the container is less full than this fraction, a first attempt is not interrupted."""
_REMEDIES = {
    ADDRESS_SPACE: "raise spark.executor.pyspark.memory (an executor's running tasks share it)",
    SETTING: "raise spark.itask.memory",
    FREE_MEMORY: "run on a machine with more free memory",
}


@dataclass(frozen=True)
class Limit:
    """The bytes that one worker (address space) or all of an executor's (the rest) may hold."""

    bytes: int
    source: str

    @property
    def remedy(self) -> str:
        return _REMEDIES.get(self.source, "raise spark.executor.memoryOverhead")

    @classmethod
    def of(cls, room: Room) -> "Limit":
        return cls(max(room.python + room.spare, 0), room.source)

    def __str__(self) -> str:
        return f"{format_bytes(self.bytes)}, from {self.source}"


class Shared(NamedTuple):
    limit: Limit
    budget: int
    """What the workers that run ITasks may hold, beside the executor's other processes."""
    is_roomy: bool


def address_space_limit() -> Limit | None:
    soft, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if soft == resource.RLIM_INFINITY else Limit(soft, ADDRESS_SPACE)


def shared_limit(limits: Limits, held: int) -> Shared:
    """The tightest limit on an executor's workers. Those that run ITasks hold `held` bytes now."""
    free = psutil.virtual_memory().available
    rooms = [Room(FREE_MEMORY, held + free, free, held, False), *container.rooms(limits)]

    def budget(room: Room) -> int:
        return held + room.spare - int((1 - USABLE) * Limit.of(room).bytes)

    tightest = min(rooms, key=budget)
    is_roomy = tightest.source in (YARN, CGROUP) and all(
        room.spare > (1 - ROOMY) * room.size for room in rooms
    )
    return Shared(Limit.of(tightest), budget(tightest), is_roomy)
