"""Replay: a call that outgrows memory is aborted, and run again on half its input."""

import _signal as signal  # without `signal`'s slow enums
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from types import FrameType
from typing import Any, TypeVar

from spark_itask import kernel
from spark_itask.contracts.calls import Call, Calls
from spark_itask.contracts.records import Records
from spark_itask.contracts.reuse import safe_to_hold
from spark_itask.errors import causes, is_out_of_memory
from spark_itask.runtime.record_format import Boundary
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.spill.partition import Partition
from spark_itask.spill.spill_file import SpillFile

_PACKAGE = kernel.__name__.partition(".")[0] + "."
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Abort(BaseException):
    """Not an Exception, so that the function's own handlers let it through."""


class _Staged:
    """A call's input on disk, since the function may change the records that it is given."""

    def __init__(self, loop: ScaleLoop, records: Iterable[Any]) -> None:
        self._partition = Partition(SpillFile.of(loop))
        self._partition.extend(records)
        self._partition.serialize()
        self.count, self.weight = len(self._partition), self._partition.weight

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._partition.batches())


class ReplayedCalls(Calls):
    """Stores a call's input first, so that an abort is never raised inside upstream code."""

    def __init__(self, loop: ScaleLoop, call: Call, format: Records) -> None:
        super().__init__(loop, call)
        self._format = format

    def consecutive(self, records: Iterable[Any], boundary: Boundary | None) -> Iterator[Any]:
        loop, source = self._loop, iter(records)
        pending = list(islice(source, 1))
        waiting = [self._hold(loop.ahead(source, pending, boundary))]
        is_leftover = False  # part of an aborted slice, which may be too large for the present cap
        while waiting:
            staged = waiting.pop()
            middle = self._middle(staged, boundary)
            read_all = None
            if not (is_leftover and middle and staged.weight > 1.5 * loop.cap()):
                read_all = yield from self._run(staged, staged.weight, middle > 0)
            if read_all is None:
                halves = (middle, 1 << 62), (0, middle)
                waiting += [self._hold(self._format.between(staged, *half)) for half in halves]
                is_leftover = True
                continue
            if not read_all:
                return
            if not waiting and pending:
                waiting.append(self._hold(loop.ahead(source, pending, boundary)))
                is_leftover = False
            if waiting:
                loop.interrupted("force" if loop.forced else "slow start")

    def _hold(self, records: Iterable[Any]) -> _Staged:
        return _Staged(self._loop, records)

    def _middle(self, staged: _Staged, boundary: Boundary | None) -> int:
        """The cut nearest to the middle of a slice, or 0 if it has none."""
        length = self._format.length(staged, staged.count)
        if boundary is None:
            return length // 2
        best, previous = 0, None
        for position, value in enumerate(boundary.values(staged)):
            if position and value is not previous and value != previous:
                if position >= length // 2:
                    return best if best and length - 2 * best < 2 * position - length else position
                best = position
            previous = value
        return best

    def _run(
        self, records: Iterable[Any], weight: int, divisible: bool, last: bool = False
    ) -> Generator[Any, None, bool | None]:
        """The call runs to its end with its output held back."""
        loop = self._loop
        held = [Partition(SpillFile.of(loop))]
        returned: list[Any] = []

        def work(iterator: Iterator[Any]) -> None:
            held[0].extend(safe_to_hold(loop, output_of(self._call, iterator, returned)))

        if iterator := attempt(loop, records, work, divisible):
            yield returned.pop() if returned else held[0].drain()
            return iterator.ended
        held.clear()
        loop.aborted(weight, self._format.length(records, 0))
        return None


def attempt(
    loop: ScaleLoop, records: Iterable[Any], work: Callable[[Iterator[Any]], None], divisible: bool
) -> kernel.SliceIterator | None:
    """Runs one call, which `work` makes through `output_of`, and returns the call's iterator.

    None means that it was aborted: let go of its output, and then call `loop.aborted`.
    """
    caller = threading.get_ident()
    raised: list[BaseException] = []

    def check() -> None:
        if threading.get_ident() != caller:
            return  # an abort would kill a pool's thread, and the call would wait for ever
        try:
            if not divisible:
                loop.budget.require_fit()
            elif loop.is_past_hard_line():
                raise _Abort
        except BaseException as error:
            raised[:] = [error]
            raise

    restore_accumulators = loop.task.save_accumulators()
    try:
        with loop.whole(records, check) as iterator, _polling(check):
            work(iterator)
            if raised:
                raise raised.pop()  # a bare `except:` swallowed it, and perhaps a record too
    except (Exception, _Abort) as error:
        if not (divisible and any(map(_is_for_lack_of_memory, (error, *raised)))):
            raise
        kernel.release_reserve()
        traceback.clear_frames(error.__traceback__)
    else:
        return iterator
    raised.clear()
    restore_accumulators()
    return None


def _is_for_lack_of_memory(error: BaseException) -> bool:
    return is_out_of_memory(error) or any(isinstance(cause, _Abort) for cause in causes(error))


def output_of(call: Call, records: Iterator[Any], returned: list[Any]) -> Iterator[Any]:
    """Yields the call's output. A result that is not iterable is appended to `returned`."""
    output = call(records)
    try:
        output = iter(output)
    except TypeError:
        returned.append(output)
    else:
        yield from output


_abortable = {Call.__call__.__code__}


def abortable(function: _Function) -> _Function:
    """Marks a wrapper around the user's function, in which an abort may safely be raised."""
    _abortable.add(function.__code__)
    return function


def _in_the_function(frame: FrameType | None) -> bool:
    """Whether an exception here would unwind only the function, and none of the runtime.

    An import must finish, since many extension modules cannot be loaded a second time.
    """
    while frame and (
        frame.f_code in _abortable
        or not frame.f_globals.get("__name__", "").startswith((_PACKAGE, "importlib._bootstrap"))
    ):
        frame = frame.f_back
    return frame is not None and frame.f_code is output_of.__code__


@contextmanager
def _polling(check: Callable[[], None]) -> Iterator[None]:
    """Runs `check` on a timer of CPU time, to catch growth after the input has ended."""
    if threading.current_thread() is not threading.main_thread() or (
        signal.getsignal(signal.SIGPROF) != signal.SIG_DFL
    ):
        yield
        return

    def handler(number: int, frame: FrameType | None) -> None:
        if _in_the_function(frame):
            check()

    signal.signal(signal.SIGPROF, handler)
    signal.siginterrupt(signal.SIGPROF, False)
    signal.setitimer(signal.ITIMER_PROF, 0.002, 0.002)
    _, interval = signal.getitimer(signal.ITIMER_PROF)
    try:
        yield
    finally:
        if signal.getitimer(signal.ITIMER_PROF)[1] == interval:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if signal.getsignal(signal.SIGPROF) is handler:  # or the function has started a profiler
            signal.setitimer(signal.ITIMER_PROF, 0)
            # Ignoring discards a signal still on its way, which by default would end the process.
            signal.signal(signal.SIGPROF, signal.SIG_IGN)
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
