"""Replay: a call that outgrows memory is aborted, and run again on half its input."""

import signal
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from types import FrameType
from typing import Any

from spark_itask import kernel
from spark_itask.buckets import Buckets
from spark_itask.calls import Call, Key, next_buckets
from spark_itask.data_partition import DataPartition
from spark_itask.reuse import safe_to_hold
from spark_itask.scale_loop import Boundary, ScaleLoop
from spark_itask.spill_file import SpillFile

HARD_LINE = 0.8
"""The part of the headroom at which a call is aborted."""


class _Abort(BaseException):
    """Not an Exception, so that the function's own handlers let it through."""


def consecutive(
    loop: ScaleLoop, call: Call, records: Iterable[Any], boundary: Boundary | None
) -> Iterator[Any]:
    source = iter(records)
    pending = list(islice(source, 1))
    waiting = [_stage(loop, source, pending, boundary)]
    while waiting:
        staged = waiting.pop()
        middle = _middle(loop, staged, boundary)
        output, ended = _attempt(loop, call, _read(staged), staged.weight, middle is not None)
        if output is None:
            waiting += _halves(loop, staged, middle or 0)[::-1]
            continue
        yield output.pop()
        if not ended:
            return
        if not waiting and pending:
            waiting.append(_stage(loop, source, pending, boundary))
        if waiting:
            loop.interrupted("force" if loop.forced else "slow start")


def keyed(loop: ScaleLoop, call: Call, records: Iterable[Any], key: Key) -> Iterator[Any]:
    source = iter(records)
    pending = list(islice(source, 1))
    staged = _stage(loop, source, pending, None)
    if not pending:
        output, _ = _attempt(loop, call, _read(staged), staged.weight, len(staged) > 0)
        if output is not None:
            yield output.pop()
            return
    buckets = Buckets(loop, key.dealer)
    buckets.extend(chain(staged.drain(), pending, source))
    waiting = buckets.finish()
    while waiting:
        loop.interrupted("key")
        chosen = next_buckets(loop, buckets, waiting)
        weight = sum(bucket.weight for bucket in chosen)
        loop.subject = partial(key.name, chosen[0])
        divisible = len(chosen) > 1 or chosen[0].divisible
        output, ended = _attempt(loop, call, chain.from_iterable(chosen), weight, divisible)
        if output is None:
            waiting += chosen
            continue
        yield output.pop()
        if not ended:
            return
    loop.subject = None


def _stored(loop: ScaleLoop, records: Iterable[Any]) -> DataPartition:
    """Serialized, since the function may change the records that it is given."""
    partition = DataPartition.in_file(SpillFile(loop))
    partition.extend(records)
    partition.serialize()
    return partition


def _read(partition: DataPartition) -> Iterator[Any]:
    return chain.from_iterable(partition.batches())


def _stage(
    loop: ScaleLoop, source: Iterator[Any], pending: list[Any], boundary: Boundary | None
) -> DataPartition:
    """Reads the next slice before its call, so that an abort never strikes upstream."""
    return _stored(loop, loop.ahead(source, pending, boundary))


def _middle(loop: ScaleLoop, staged: DataPartition, boundary: Boundary | None) -> int | None:
    """The cut nearest to the middle of a slice, in rows or records, or None if it has none."""
    if boundary is None and not loop.rows:
        return len(staged) // 2 or None
    values = _read(staged)
    if loop.rows:
        from spark_itask.frames import boundary_values

        values = boundary_values(values, boundary)
    elif boundary:
        values = map(boundary.first, values)
    length = sum(map(loop.rows, _read(staged))) if loop.rows else len(staged)
    best, previous = None, None
    for position, value in enumerate(values):
        if position and value is not previous and value != previous:
            if position >= length // 2:
                return best if best and length - 2 * best < 2 * position - length else position
            best = position
        previous = value
    return best


def _halves(loop: ScaleLoop, staged: DataPartition, middle: int) -> list[DataPartition]:
    if loop.rows:
        from spark_itask.frames import between

        ranges = (0, middle), (middle, 1 << 62)
        return [_stored(loop, between(_read(staged), *rows)) for rows in ranges]
    records = staged.drain()
    return [_stored(loop, islice(records, middle)), _stored(loop, records)]


def _attempt(
    loop: ScaleLoop, call: Call, records: Iterator[Any], weight: int, divisible: bool
) -> tuple[list[Any] | None, bool]:
    """Runs one call to its end with its output held back.

    Returns that output in a list, or None after an abort, and whether it read all its input.
    """
    raised: list[BaseException] = []
    caller = threading.get_ident()

    def check() -> None:
        if threading.get_ident() != caller:
            return  # an abort would kill a pool's thread, and the call would wait for it for ever
        try:
            if not divisible:
                loop.insist()
            elif loop.pressed() and loop.growth > max(loop.headroom * HARD_LINE, loop.room):
                raise _Abort
        except BaseException as error:
            raised[:] = [error]
            raise

    restore_accumulators = loop.task.save_accumulators()
    held = DataPartition.in_file(SpillFile(loop))
    returned: list[Any] = []
    try:
        with loop.whole(records, check) as gate, _polling(check):
            held.extend(safe_to_hold(loop, _run(call, gate, returned)))
            if raised:
                raise raised.pop()  # a bare `except:` swallowed it, and perhaps a record with it
    except (MemoryError, _Abort) as error:
        if not divisible:
            raise
        kernel.release_reserve()
        traceback.clear_frames(error.__traceback__)
    else:
        return returned or [held.drain()], gate.ended
    del held
    raised.clear()
    restore_accumulators()
    loop.aborted(weight)
    return None, False


def _run(call: Call, records: Iterator[Any], returned: list[Any]) -> Iterator[Any]:
    output = call(records)
    try:
        output = iter(output)
    except TypeError:
        returned.append(output)
    else:
        yield from output


def _in_the_function(frame: FrameType | None) -> bool:
    """Whether an exception here would unwind only the function, and none of the runtime."""
    while frame and not frame.f_globals.get("__name__", "").startswith("spark_itask."):
        frame = frame.f_back
    if frame and frame.f_code.co_name == "call_function":
        frame = frame.f_back
    return frame is not None and frame.f_code is _run.__code__


@contextmanager
def _polling(check: Callable[[], None]) -> Iterator[None]:
    """Runs `check` on a timer of CPU time, to catch growth after the input has ended."""
    if threading.current_thread() is not threading.main_thread() or (
        signal.getsignal(signal.SIGPROF) is not signal.SIG_DFL
    ):
        yield
        return
    signal.signal(signal.SIGPROF, lambda _, frame: check() if _in_the_function(frame) else None)
    signal.siginterrupt(signal.SIGPROF, False)
    signal.setitimer(signal.ITIMER_PROF, 0.002, 0.002)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        # Ignoring discards a signal still on its way, which by default would end the process.
        signal.signal(signal.SIGPROF, signal.SIG_IGN)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
