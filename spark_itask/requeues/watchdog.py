"""Keeps an executor under its limits by ending one worker, where the cluster would end them all.

It runs in PySpark's daemon, on a timer's signal. So it adds no process to the container, and no
thread to a process that forks, and it can stop a worker that is inside one long native call.
"""

import fcntl
import json
import os
import signal
import sys
import time
from contextlib import suppress
from types import FrameType

from _spark_plugin import container, yarn
from _spark_plugin.container import CGROUP, SETTING, YARN, Limits, Room
from _spark_plugin.local_dirs import attempts_directory
from _spark_plugin.process_tree import LISTING_LIFE
from _spark_plugin.settings import format_bytes
from spark_itask.requeues import attempts
from spark_itask.requeues.attempts import SOURCES, Attempt, Outcome

WAKE = signal.SIGURG
"""Tells the daemon to read the limits, and an idle worker to drop what it holds. By default it is
ignored, so it harms no process that does not expect it."""
MARGINS = {YARN: 4 << 20, CGROUP: 16 << 20, SETTING: 0}
"""How far below each limit it acts. A cgroup kills at once, and YARN only when it next polls."""
FASTEST_GROWTH = 8 << 30
"""Bytes a second, for all workers. Checks are so frequent that even this cannot pass a limit."""
SHORTEST, LONGEST = 0.002, 0.1
URGENT = 0.0003
"""The seconds between checks while the present growth would reach a limit in AHEAD seconds."""
AHEAD = 0.01
LEAST_GROWTH = 32 << 20
"""For spark.itask.memory, only a worker that has grown this much is ended.

That setting may be less than idle workers take, and ending one would then not help.
"""
DORMANT = 20 << 20
"""An idle worker that holds less than this is not worth restarting."""
NEW_DAEMON = 160 << 20
"""What a new daemon and its workers take. With less to spare, processes are listed more often."""
PATIENCE = 0.1

_watchdog: "_Watchdog | None" = None


def ask(limits: Limits) -> None:
    """In a worker, before its step: has the daemon watch these limits."""
    with suppress(OSError):
        path, text = _limits_file(), json.dumps(limits)
        is_limited = limits != Limits() or bool(container.rooms(limits))
        if not (is_limited or os.path.exists(path)):
            return
        with open(path, "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if file.seek(0) or file.read() != text:
                file.truncate(0)
                file.write(text)
        if sys.orig_argv[1:3] == ["-m", "pyspark.daemon"]:
            os.kill(os.getppid(), WAKE)


def wake() -> None:
    """In the daemon, on WAKE."""
    global _watchdog
    _watchdog = _watchdog or _Watchdog()
    with open(_limits_file()) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        setting, size = json.load(file)
    _watchdog.limits = Limits(setting, size and yarn.Size(*size))
    _look_in(SHORTEST)


def _look_in(seconds: float) -> None:
    """Sets a timer that repeats, since Python misses a signal just before the daemon's `poll`."""
    signal.setitimer(signal.ITIMER_REAL, seconds, min(seconds, SHORTEST))


def _limits_file() -> str:
    return os.path.join(attempts_directory(), "limits")


class _Watchdog:
    def __init__(self) -> None:
        self.limits = Limits()
        self._tree, self._is_looking = container.tree(), False
        self._last = 0.0, 0  # the time of the last look, and what was spare
        self._turn = os.open(f"{_limits_file()}.lock", os.O_WRONLY | os.O_CREAT, 0o600)
        signal.signal(signal.SIGALRM, self._on_timer)
        os.register_at_fork(after_in_child=self._in_worker)

    def _in_worker(self) -> None:
        if self._turn >= 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            os.close(self._turn)
            self._turn = -1

    def _on_timer(self, number: int, frame: FrameType | None) -> None:
        if self._is_looking:
            return
        self._is_looking, seconds = True, LONGEST
        with suppress(Exception):  # nothing may reach the daemon's own code
            seconds = self._look()
        self._is_looking = False
        _look_in(seconds)

    def _look(self) -> float:
        """Gives the seconds until the next look, or 0 if there is nothing to watch."""
        if (room := self._tightest()) is None:
            return 0
        self._tree.listing_life = LONGEST / 2 if room.spare < NEW_DAEMON else LISTING_LIFE
        (then, spare), now = self._last, time.monotonic()
        coming = max(int((spare - room.spare) * AHEAD / (now - then)), 0)
        self._last = now, room.spare
        if room.spare >= coming:
            return min(max(room.spare / FASTEST_GROWTH, SHORTEST), LONGEST)
        fcntl.lockf(self._turn, fcntl.LOCK_EX)  # an executor has a daemon for each environment
        try:
            if not self._make_room(room, coming):
                return 5 * SHORTEST
            self._last = time.monotonic(), room.spare  # the workers were stopped meanwhile
            return URGENT if coming else SHORTEST
        finally:
            fcntl.lockf(self._turn, fcntl.LOCK_UN)

    def _tightest(self) -> Room | None:
        """The limit with least to spare, less its margin. A full container always comes first."""
        rooms = [
            room._replace(spare=room.spare - MARGINS[room.source])
            for room in container.rooms(self.limits)
            if room.is_enforced
        ]
        full = [room for room in rooms if room.spare < 0 and room.source != SETTING]
        return min(full or rooms, key=lambda room: room.spare, default=None)

    def _make_room(self, room: Room, coming: int) -> bool:
        """Restarts idle workers to free the `coming` bytes. Past the limit, ends the largest."""
        live = attempts.live()
        running = {path: own for path, own in live.items() if own.outcome == Outcome.RUNNING}
        idle = set(self._tree.workers()) - {own.pid for own in live.values()}
        least = LEAST_GROWTH if room.source == SETTING else -(1 << 62)
        suspects = [
            path for path, own in running.items() if self._held(own.pid) - own.base >= least
        ]
        if room.source == SETTING and not suspects:
            return False
        _signal([own.pid for own in running.values()], signal.SIGSTOP)
        try:
            self._drop(idle, coming)
            if (still := self._tightest()) and still.spare < 0 and suspects:
                path = max(
                    suspects, key=lambda at: (not live[at].barrier, self._held(live[at].pid))
                )
                crowded = any(own.task != live[path].task for own in running.values())
                self._end(path, crowded, still._replace(spare=still.spare + MARGINS[still.source]))
        finally:
            _signal([own.pid for own in running.values()], signal.SIGCONT)
        return bool(suspects)

    def _drop(self, idle: set[int], wanted: int) -> None:
        deadline = time.monotonic() + PATIENCE
        while holding := [pid for pid in idle if self._held(pid) > DORMANT]:
            room = self._tightest()
            if time.monotonic() > deadline or room is None or room.spare >= wanted:
                return
            _signal([max(holding, key=self._held)], WAKE)
            time.sleep(SHORTEST)

    def _end(self, path: str, crowded: bool, room: Room) -> None:
        attempt: Attempt | None = attempts.read(path)  # as it is now that its worker has stopped
        if attempt is None or attempt.outcome != Outcome.RUNNING:
            return
        attempt.outcome, attempt.crowded = Outcome.ENDED, crowded
        attempt.peak = self._held(attempt.pid)
        attempt.source, attempt.limit = SOURCES.index(room.source), max(room.python + room.spare, 0)
        attempts.write(path, attempt)
        os.kill(attempt.pid, signal.SIGKILL)
        print(
            f"spark-itask: ended the worker of task attempt {attempt.task} at "
            f"{format_bytes(attempt.peak)}, since Python's processes had filled "
            f"{format_bytes(attempt.limit)}, from {room.source}.",
            file=sys.stderr,
            flush=True,
        )
        deadline = time.monotonic() + 20 * PATIENCE
        while self._tree.process(attempt.pid) and time.monotonic() < deadline:
            time.sleep(SHORTEST)  # a cgroup counts its pages until they are freed

    def _held(self, pid: int) -> int:
        process = self._tree.process(pid)
        return process.resident if process else 0


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
