"""What the runtime knows of the task attempt that it runs in."""

import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import inf

from _spark_plugin.container import Limits
from _spark_plugin.settings import Settings
from _spark_plugin.yarn import Size
from spark_itask.runtime.counters import TaskCounters


def forced_lengths(seed: int = 0) -> Iterator[int]:
    """Slices of one record at first, then of about an eighth of what has gone before."""
    lengths, total = random.Random(seed), 0
    while True:
        length = lengths.randint(1, 1 + total // 4 + seed % 4)
        total += length
        yield length


@dataclass
class Task:
    """The defaults describe a call outside Spark."""

    settings: Settings = field(default_factory=Settings)
    counters: TaskCounters = field(default_factory=TaskCounters)
    attempt: int | None = None
    label: str = "this call"
    barrier: bool = False
    tabular: bool = False
    """The records are the batches of a DataFrame, which may be split by rows."""
    cuts: bool = True
    """False runs each function once on all its input, which `check` takes as the right result."""
    is_retry: bool = False
    yarn: Size | None = None
    patience: float = inf
    """The seconds that it may still spend waiting, before Spark would kill its worker as idle."""
    directories: tuple[str, ...] = field(default_factory=lambda: (tempfile.gettempdir(),))
    forced_lengths: Callable[[], Iterator[int]] = forced_lengths
    report_spill: Callable[[int, int], None] = lambda in_memory, on_disk: None
    save_accumulators: Callable[[], Callable[[], None]] = lambda: lambda: None
    subject: Callable[[], str] = str
    """Describes the rows being processed, for an error. A second line may say how to find them."""
    write_subject: Callable[[str], None] | None = None
    """Set on a retry. It saves a subject on disk, for the next attempt if this worker dies."""

    @property
    def limits(self) -> Limits:
        return Limits(self.settings.memory, self.yarn)

    def count(self, function: str, counter: str, amount: float = 1) -> None:
        """Adds to one of a function's counters in `stats(sc)`."""
        self.counters.counts[function][counter] += amount  # type: ignore[assignment]

    def count_each(self, functions: list[str], counter: str, amount: float = 1) -> None:
        for function in functions:
            self.count(function, counter, amount)

    def work_on(self, subject: Callable[[], str]) -> None:
        """Names the rows that the task is starting on, for any later error."""
        self.subject = subject
        self.write_down(subject)

    def write_down(self, subject: Callable[[], str | None]) -> None:
        """On a retry, saves a subject for the next attempt. Otherwise `subject` is not called."""
        if self.write_subject:
            self.write_subject(subject() or "")

    def log(self, message: str) -> None:
        """Writes to the executor's log. Outside a Spark task it writes nothing."""
        if self.attempt is not None:
            print(f"spark-itask: {message}", file=sys.stderr, flush=True)


_simulated: ContextVar[Task | None] = ContextVar("simulated", default=None)


def simulated_task() -> Task | None:
    return _simulated.get()


@contextmanager
def simulate(task: Task) -> Iterator[Task]:
    """Makes the ITasks that start in this block run as part of `task`."""
    token = _simulated.set(task)
    try:
        yield task
    finally:
        _simulated.reset(token)
