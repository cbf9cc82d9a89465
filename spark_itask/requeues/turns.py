"""Lets a task run alone on its executor, after it was ended beside another."""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from _spark_plugin import container
from _spark_plugin.local_dirs import attempts_directory
from spark_itask.requeues import attempts
from spark_itask.requeues.attempts import Attempt, AttemptFiles, Outcome

POLL = 0.05
STALL = 10.0
"""Seconds. Tasks that use no CPU for so long may be waiting for this one."""


def must_wait(own: Attempt, live: Collection[Attempt]) -> bool:
    """Tasks that want to be alone go first, oldest first. One task may have several workers."""
    others = [attempt for attempt in live if attempt.task != own.task]
    if not own.alone:
        begun = (
            a for a in live if a.task == own.task and (a.alone or a.outcome == Outcome.RUNNING)
        )
        return any(other.alone for other in others) and not any(begun)
    waiting = {other.task for other in others if other.outcome == Outcome.WAITING}
    return any(
        other.task not in waiting or (other.alone and other.task < own.task) for other in others
    )


def wait(own: Attempt, records: AttemptFiles, patience: float) -> float:
    """Gives the seconds that it has waited, which are at most `patience`."""
    began = progressed = time.monotonic()
    with suppress(OSError):
        # Until some task asks to run alone, no task needs to read the others' records.
        wanted = Path(attempts_directory(), "alone")
        if own.alone:
            wanted.touch()
        if own.barrier or not os.path.exists(wanted):
            return 0
        own.outcome, ticks = Outcome.WAITING, 0
        records.write(own)
        while must_wait(own, live := attempts.live().values()):
            running = (other.pid for other in live if other.outcome == Outcome.RUNNING)
            before, ticks = ticks, sum(map(container.tree().cpu_ticks, running))
            now = time.monotonic()
            progressed = now if ticks != before else progressed
            if now - progressed > STALL or now - began > patience:
                break
            time.sleep(POLL)
    own.outcome = Outcome.RUNNING
    waited = time.monotonic() - began
    return waited if waited > POLL else 0
