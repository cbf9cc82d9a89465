"""What a task raises when it cannot go on. Each message names the cause and the way out."""

import errno
import re
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from _spark_plugin.settings import format_bytes

MAKE_IT_SMALLER = "Make it smaller"
HOLD_LESS = "Make it hold less"
REPLAY = "Use replay=True if the function has no side effects"
BATCH_SETTING = "spark.sql.execution.arrow.maxRecordsPerBatch"
LOWER_BATCH_SIZE = f"Lower {BATCH_SETTING}"
REPLAY_OR_HOLD_LESS = f"{REPLAY}, make it hold less"
ONE_BATCH = (
    "This PySpark sends a group as one batch, which must fit whole. Upgrade to 4.1 or later, use "
    "mapInPandas with a contract"
)
_LONGEST_CHAIN = 16  # of causes, which may form a cycle
# How native libraries word a refused allocation: C++, torch, ONNX Runtime, TensorFlow, XLA, Arrow,
# the dynamic loader, and libraries that fail to start a thread for lack of a stack.
_REFUSED = (
    r"bad[_ ]alloc|out of memory|memoryerror|\boom when"
    r"|(cannot|can't|could not|couldn't|unable to|failed to) allocate"
    r"|(not enough|insufficient) memory|(malloc|realloc|memory allocation) [^\n]{0,40}failed"
    r"|unknown error: wrapping .* failed|failed to map segment|cannot map zero-fill"
    r"|can't start new thread|pthread_create failed"
    r"|failed to (spawn|launch|create)( a)?( worker)? thread|ThreadPoolBuildError"
)
# As NumPy, torch, Arrow and ONNX Runtime give it.
_REFUSED_SIZE = r"(?:to allocate|alloc of size|buffer of size) (\d+\.?\d*) ?(?:([KMGTPE])iB)?"

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


class Advice(NamedTuple):
    """What to do if a DataFrame's rows do not fit: during a `call`, or as a `batch` is read."""

    call: str
    batch: str = LOWER_BATCH_SIZE


FOR_FUNCTION = Advice(f"{REPLAY}, lower {BATCH_SETTING}")
FOR_NONDETERMINISTIC = Advice(LOWER_BATCH_SIZE)
FOR_GROUP_IN_ONE_BATCH = Advice(
    f"{ONE_BATCH}, use replay=True if the function is the cause", ONE_BATCH
)
FOR_PLAIN_UDF = Advice(HOLD_LESS)
FOR_UDF = Advice("Set max_records=")
FOR_AGGREGATE = Advice(f"{REPLAY}, set max_records=", HOLD_LESS)
FOR_UDF_THAT_COULD_REPLAY = Advice(
    "Set max_records=, use replay=True on each UDF of the query that has no side effects"
)


def brief(value: Any) -> str:
    """A user's record or key, short enough for a message."""
    return _brief.repr(value)


def rows_at(start: int, rows: int) -> str:
    """The rows of one call, for a message."""
    if rows == 1:
        return f"the row at position {start}"
    return f"one call on rows {start} to {start + rows - 1}"


class CannotFitError(MemoryError):
    """One record, one key or one call needs more memory than the limit allows."""


class BrokenPromiseError(ValueError):
    """A function's output is not what its contract promises."""


class SpillError(OSError):
    """A spill could not be written, or did not come back as it was written."""


class _Limit(Protocol):
    @property
    def remedy(self) -> str: ...


def cannot_fit(name: str, task: str, subject: object, limit: _Limit, advice: str) -> str:
    return (
        f"{name} ran out of memory in {task}: {subject} cannot fit in {limit}. {advice}, or "
        f"{limit.remedy}."
    )


def too_small(size: int, jvm: int, python: int) -> CannotFitError:
    return CannotFitError(
        f"The YARN container of {format_bytes(size)} is too small for one Python worker: the JVM "
        f"holds {format_bytes(jvm)}, and a worker with its daemon takes {format_bytes(python)} "
        "before any data. Raise spark.executor.memoryOverhead."
    )


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised from."""
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def refused_bytes(error: BaseException) -> int:
    """The size of the allocation that was refused, or 0 if the library does not say."""
    for cause in causes(error):
        if _is_refusal(cause) and (size := re.search(_REFUSED_SIZE, str(cause)[:2000])):
            return int(float(size[1]) * 1024 ** " KMGTPE".index(size[2] or " "))
    return 0


def is_out_of_memory(error: BaseException) -> bool:
    """Whether it tells of a refused allocation, in any library's words, or was raised from one."""
    return any(map(_is_refusal, causes(error)))


def _is_refusal(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__.startswith("OutOfMemory"):
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    if isinstance(error, (AssertionError, LookupError, TypeError, ValueError)):
        return False  # their messages may quote the user's data
    texts = (text[:2000] for text in error.args if type(text) is str)
    return any(re.search(_REFUSED, text, re.IGNORECASE | re.DOTALL) for text in texts)
