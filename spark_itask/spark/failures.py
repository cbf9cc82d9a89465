"""Brings back the counters of failed tasks, whose accumulators Spark drops.

The worker puts them on one line before its traceback, and the driver finds that line where Spark's
UI does: in the status store.
"""

import json
import re
from contextlib import suppress
from dataclasses import astuple
from itertools import dropwhile
from typing import Any

from _spark_plugin.host import context
from spark_itask.runtime.counters import Failure, Sample, Shortfall, TaskCounters
from spark_itask.runtime.limits import Limit

CRASHED = "crashed workers"
DIED = "Python worker exited unexpectedly"
OUT_OF_MEMORY = "out of memory"
"""A counter for the function that ran out of memory. The driver turns it into `requeues`."""
_PREFIX = "spark-itask counters: "
_LINE = re.compile(f"{_PREFIX}(.*)")


def line_of(counters: TaskCounters) -> str:
    fullest = sorted(counters.timeline, key=lambda sample: (sample.memory, sample.held))[-1:]
    limit = counters.limit and astuple(counters.limit)
    shortfalls = [(*astuple(own.limit), own.need) for own in counters.shortfalls.values()]
    fields = counters.counts, counters.peaks, limit, list(map(astuple, fullest)), shortfalls
    return f"{_PREFIX}{json.dumps(fields)}\n"


def _parse(error: str, failed: bool, retried: bool) -> TaskCounters:
    counters = TaskCounters()
    if line := _LINE.search(error):
        with suppress(ValueError, TypeError):  # a user's own message may quote a part of one
            counts, peaks, limit, samples, shortfalls = json.loads(line[1])
            counters.limit = limit and Limit(*limit)
            counters.timeline = [Sample(*sample) for sample in samples]
            counters.peaks.update(peaks)
            for size, source, need in shortfalls:
                counters.note_shortfall(Shortfall(Limit(size, source), need))
            for function, own in counts.items():
                requeues = own.pop(OUT_OF_MEMORY, 0) * retried
                counters.counts[function].update(own, failed_tasks=int(failed), requeues=requeues)
    died = DIED in error and "Traceback" not in error
    counters.unnamed[CRASHED] = int(died)
    if not counters.counts:
        counters.unnamed["requeues"] = int(retried and (died or not failed))
        counters.unnamed["failed_tasks"] = int(failed and (died or "PythonException" in error))
    return counters


def _message(error: str) -> str:
    """The error's text, without the line of counters or the stacks of Python and the JVM."""
    lines = _LINE.sub("", error.partition("\n\tat ")[0]).strip().splitlines()
    frames = [at for at, line in enumerate(lines) if line.startswith('  File "')]
    after = dropwhile(lambda line: line.startswith(" "), lines[frames[-1] :] if frames else lines)
    return " ".join(" ".join(after).split())[:1500]


def requeued_tasks(texts: list[str]) -> list[TaskCounters]:
    """The counters of attempts requeued on local[N], which Spark does not count as failed."""
    return [_parse(text, failed=False, retried=True) for text in texts]


class FailedTasks:
    def __init__(self, attempts: int) -> None:
        """`attempts` is how many Spark gives a task."""
        self._attempts = attempts
        self._seen: dict[Any, list[TaskCounters]] = {}
        self._stages: dict[Any, Failure] = {}

    def read(self, sc: Any) -> list[TaskCounters]:
        """The counters of each failed attempt that Spark lists now, or did at an earlier call."""
        for stage, tasks in context.failed_attempts(sc, lambda at: len(self._seen.get(at, ()))):
            self._seen[stage] = [
                _parse(error, True, number + 1 < self._attempts) for number, error in tasks
            ]
            if tasks:
                last = max(tasks, key=lambda task: task[0])[1]
                self._stages[stage] = Failure(stage[0], len(tasks), _message(last))
        return [counters for stage in list(self._seen.values()) for counters in stage]

    def stages(self) -> tuple[Failure, ...]:
        """The failed stages that `read` has found, whatever their errors were."""
        return tuple(sorted(self._stages.values()))
