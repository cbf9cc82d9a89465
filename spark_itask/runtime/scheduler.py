"""The scheduler: shares one budget among an executor's workers, and parks and resumes tasks."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from _spark_plugin.settings import format_bytes
from spark_itask.runtime.limits import Limit, shared_limit
from spark_itask.runtime.task import Task
from spark_itask.runtime.worker_table import Rank, Row, State, WorkerTable

STALL = 10.0
POLL = 0.05
LOG_EVERY = 10.0
LIMIT_LIFE = 0.1


@dataclass(frozen=True)
class Decision:
    run: bool
    available: int
    """The bytes that the worker may hold above `Row.base`."""


def decide(own: Row, others: Sequence[Row], budget: int, now: float) -> Decision:
    """Admits task attempts in order of rank and age while their needs fit, and shares the rest."""
    rows = [own, *others]
    attempts: dict[int, list[Row]] = {}
    for row in sorted(rows, key=lambda row: (row.rank, row.began, row.attempt)):
        if row.state != State.IDLE:
            attempts.setdefault(row.attempt, []).append(row)
    free = budget - sum(row.base for row in rows)
    admitted: list[Row] = []
    for chain in attempts.values():
        need = sum(row.need for row in chain)
        # A parked task needs extra memory to resume, or it would be parked again at once.
        margin = need // 4 if all(row.state == State.PARKED for row in chain) else 0
        if not admitted or chain[0].rank == Rank.BARRIER or need + margin <= free:
            admitted += chain
            free -= need
    share = own.need + free // max(len(admitted), 1)
    unreserved = budget - own.base - sum(max(row.reserved, row.resident) for row in others)
    available = max(min(share, unreserved), 0)

    rivals = [row for row in others if row.state == State.RUNNING and row.attempt != own.attempt]
    if own.rank == Rank.BARRIER:
        return Decision(True, available)
    if rivals and all(now - row.progressed > STALL for row in rivals):
        return Decision(True, available)
    is_admitted = any(row is own for row in admitted)
    return Decision(is_admitted and (not rivals or available >= own.need // 2), available)


class Scheduler:
    """Each worker has one. There is no central process: all apply `decide` to the same table."""

    def __init__(self, shared: bool) -> None:
        self.row = Row()
        self.limit = Limit(0, "")
        self._shared = shared
        self._task = Task()
        self._table: WorkerTable | None = None
        self._directory = ""
        self._limit_read = 0.0
        self._budget, self.is_roomy = 0, False

    def enter(self, task: Task) -> None:
        self._task, self._limit_read = task, 0.0
        attempt = os.getpid() if task.attempt is None else task.attempt
        self.row = Row(attempt, State.RUNNING, began=time.monotonic())
        if self._shared and task.attempt is not None and self._directory != task.directories[0]:
            if self._table:
                self._table.close()
            self._table, self._directory = None, task.directories[0]
            try:
                self._table = WorkerTable(self._directory)
            except OSError as error:
                task.log(
                    f"cannot share the budget through {self._directory} ({error.strerror}), so "
                    "this worker counts only its own memory."
                )

    def leave(self, resident: int) -> None:
        self.row = Row(resident=resident, base=resident)
        with self._others():
            pass

    def consult(self, reserve: Callable[[Decision], int]) -> Decision:
        """Decides for this worker, and publishes its row with what it then reserves."""
        now = self.row.progressed = time.monotonic()
        with self._others() as others:
            if now - self._limit_read > LIMIT_LIFE:
                held = self.row.resident + sum(row.resident for row in others)
                self.limit, self._budget, self.is_roomy = shared_limit(self._task.limits, held)
                self._limit_read = now
            self.row.need = max(self.row.need, min(self.limit.bytes // 16, 64 << 20))
            decision = decide(self.row, others, self._budget, now)
            if self._task.patience <= 0:
                decision = Decision(True, decision.available)
            if decision.run:
                self.row.state = State.RUNNING
            self.row.reserved = reserve(decision)
        return decision

    def park(self, name: str, reserve: Callable[[Decision], int]) -> None:
        """Sleeps until the task may run. Spark cancels a parked task as any other: by a kill."""
        self.row.state = State.PARKED
        began, logged = time.monotonic(), 0
        while not self.consult(reserve).run:
            waited = time.monotonic() - began
            if waited >= 1 + logged * LOG_EVERY:
                logged += 1
                self._task.log(
                    f"{name} in {self._task.label} has been parked for {waited:.0f} s. It waits "
                    f"for {format_bytes(self.row.need)} of this executor's {self.limit}."
                )
            time.sleep(POLL)
            self._task.patience -= POLL

    def _others(self) -> AbstractContextManager[list[Row]]:
        # The table stays open after its task has ended, and work outside a task must not use it.
        if self._table and self._task.attempt is not None:
            return self._table.exchange(self.row)
        return nullcontext([])
