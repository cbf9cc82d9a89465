"""One worker's monitor, partition manager and scheduler, shared by the ITasks of its stage."""

import os
import threading
from typing import TYPE_CHECKING

from spark_itask.limits import Limit, shared_limit
from spark_itask.monitor import Monitor
from spark_itask.partition_manager import IDLE_ALLOWANCE, PartitionManager
from spark_itask.scheduler import Scheduler
from spark_itask.task import Task, current_task

if TYPE_CHECKING:
    from spark_itask.scale_loop import ScaleLoop

_local = threading.local()


class Runtime:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.monitor = Monitor()
        self.manager = PartitionManager()
        self.scheduler = Scheduler(shared=threading.current_thread() is threading.main_thread())
        self.loops: list[ScaleLoop] = []
        self._logged = ""

    def enter(self, loop: "ScaleLoop") -> None:
        if not self.loops or self.loops[-1].task.attempt != loop.task.attempt:
            self.scheduler.enter(loop.task)
        if not self.loops:
            self.monitor.start()
        self.loops.append(loop)

    def leave(self, loop: "ScaleLoop") -> None:
        self.loops.remove(loop)
        if not self.loops:
            self.monitor.stop()
            self.monitor.read()
            self.manager.allowance = IDLE_ALLOWANCE
            self.scheduler.leave(self.monitor.resident)

    def limit(self) -> Limit:
        """The limit that leaves this worker less."""
        own, shared = self.monitor.address_limit, self.scheduler.limit
        if own and own.bytes - self.monitor.address_space < shared.bytes - self.monitor.resident:
            return own
        return shared

    def announce(self, task: Task) -> None:
        limit = self.limit()
        task.tally.note_limit(limit)
        if limit.source != self._logged:
            self._logged = limit.source
            task.log(f"the memory limit is {limit}.")


def runtime() -> Runtime:
    """This thread's runtime. A forked child gets its own."""
    own: Runtime | None = getattr(_local, "runtime", None)
    if own is None or own.pid != os.getpid():
        own = _local.runtime = Runtime()
    return own


def current_limit() -> Limit:
    """The limit that an ITask would run under, here and now."""
    task, probe = current_task(), Runtime()
    probe.monitor.read()
    held = probe.monitor.resident
    probe.scheduler.limit = shared_limit(task.settings.memory, task.overhead, held)
    return probe.limit()
