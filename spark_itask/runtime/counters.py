"""What the runtime counts in a task, and the frozen totals that users see."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from spark_itask.runtime.limits import Limit

TIMELINE_LENGTH = 2000


@dataclass(frozen=True)
class Sample:
    """One worker's memory since its previous sample, in the measure that its limit counts."""

    time: float
    memory: int
    limit: int
    interrupted: bool
    function: str
    worker: str
    resident: int | None = None
    """Its resident memory, if `memory` is address space."""

    @property
    def held(self) -> int:
        """Its resident memory, whatever `memory` measures."""
        return self.memory if self.resident is None else self.resident


class Shortfall(NamedTuple):
    """A worker needed at least `need` bytes, and could not get them under `limit`."""

    limit: Limit
    need: int


class Failure(NamedTuple):
    """The task attempts of one stage that ended with an error."""

    stage: int
    attempts: int
    error: str
    """The message of the last attempt."""


@dataclass(frozen=True)
class FunctionStats:
    """Totals over the tasks. `peak_memory` is the most that one worker had resident."""

    tasks: int = 0
    calls: int = 0
    records: int = 0
    interrupts: int = 0
    replays: int = 0
    spills: int = 0
    bytes_spilled: int = 0
    parks: int = 0
    seconds_parked: float = 0.0
    peak_memory: int = 0
    counters: Mapping[str, float] = field(default_factory=dict)
    """Everything else that was counted, such as the interrupts by their cause."""
    failed_tasks: int = field(default=0, kw_only=True)
    """The attempts that ended with an error in a Python worker, or with its death."""
    requeues: int = field(default=0, kw_only=True)
    """The attempts that ran out of memory or lost their worker, and were followed by another."""


@dataclass(frozen=True)
class Stats(FunctionStats):
    """The totals of an application, and the same for each function."""

    functions: Mapping[str, FunctionStats] = field(default_factory=dict)
    limit: Limit | None = None
    """The tightest that any task ran under."""
    timeline: tuple[Sample, ...] = field(default=(), repr=False)
    failures: tuple[Failure, ...] = field(default=(), repr=False)
    shortfalls: tuple[Shortfall, ...] = field(default=(), repr=False)
    """For each source of a limit, the need that exceeded it by the largest factor."""


class TaskCounters:
    """The counters of one task while it runs, and their sum on the driver."""

    def __init__(self) -> None:
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.peaks: Counter[str] = Counter()
        self.unnamed: Counter[str] = Counter()  # counts that belong to no known function
        self.limit: Limit | None = None
        self.timeline: list[Sample] = []
        self.shortfalls: dict[str, Shortfall] = {}

    def note_limit(self, limit: Limit | None) -> None:
        if limit and (self.limit is None or limit.bytes < self.limit.bytes):
            self.limit = limit

    def note_shortfall(self, new: Shortfall) -> None:
        old = self.shortfalls.get(new.limit.source, new)
        if new.need * old.limit.bytes >= old.need * new.limit.bytes:
            self.shortfalls[new.limit.source] = new

    def note_sample(self, sample: Sample) -> None:
        self.timeline.append(sample)
        if len(self.timeline) > TIMELINE_LENGTH:
            self.timeline = _thinned(self.timeline)

    def share(self, together: str, functions: list[str]) -> None:
        """Copies the counts of UDFs that ran as one ITask, named `together`, to each of them."""
        counts, peak = self.counts.pop(together, Counter()), self.peaks.pop(together, 0)
        for function in functions:
            self.counts[function].update(counts)
            self.peaks[function] = max(self.peaks[function], peak)

    def update(self, other: "TaskCounters") -> None:
        for function, counts in list(other.counts.items()):  # Spark may be adding to them
            self.counts[function].update(dict(counts))
        self.peaks |= other.peaks.copy()
        self.unnamed += other.unnamed
        self.note_limit(other.limit)
        for shortfall in list(other.shortfalls.values()):
            self.note_shortfall(shortfall)
        for sample in other.timeline:
            self.note_sample(sample)

    def freeze(self) -> Stats:
        counts = {function: Counter(own) for function, own in list(self.counts.items())}
        functions = {
            function: FunctionStats(**_arguments(own, self.peaks[function]))
            for function, own in counts.items()
        }
        return Stats(
            **_arguments(sum(counts.values(), self.unnamed), max(self.peaks.values(), default=0)),
            functions=functions,
            limit=self.limit,
            timeline=tuple(sorted(self.timeline, key=lambda sample: sample.time)),
            shortfalls=tuple(self.shortfalls.values()),
        )


def _thinned(timeline: list[Sample]) -> list[Sample]:
    """Half as many samples or fewer, evenly in time. Peaks and the marks of interrupts survive."""
    times = [sample.time for sample in timeline]
    workers = len({sample.worker for sample in timeline})
    apart = workers <= TIMELINE_LENGTH // 40  # else keep the fullest worker of each moment
    start, span = min(times), max(times) - min(times) or 1
    bins = TIMELINE_LENGTH // 2 // (workers if apart else 1) - 1
    groups = defaultdict(list)
    for sample in timeline:
        groups[apart and sample.worker, int((sample.time - start) / span * bins)].append(sample)
    return [_fullest(group) for group in groups.values()]


def _fullest(samples: list[Sample]) -> Sample:
    top = max(samples, key=lambda sample: sample.memory)
    resident = None if top.resident is None else max(sample.held for sample in samples)
    return replace(top, interrupted=any(own.interrupted for own in samples), resident=resident)


def _arguments(counts: Mapping[str, float], peak: int) -> dict[str, Any]:
    named = {field.name for field in fields(FunctionStats)}
    others = {name: count for name, count in counts.items() if name not in named}
    known = {name: count for name, count in counts.items() if name in named}
    return {**known, "peak_memory": peak, "counters": others}
