"""What every decorated function's run has in common: its setup, and its contract."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from spark_itask.api.options import Options
from spark_itask.contracts.calls import Call, Calls
from spark_itask.contracts.outputs import Outputs, combined, in_order, merged
from spark_itask.contracts.records import Records
from spark_itask.contracts.replay import ReplayedCalls, abortable
from spark_itask.contracts.reuse import safe_to_hold
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.runtime.sizing.batch_size import BatchSize

_worker_values: dict[str, Any] = {}
_worker_exits = ExitStack()


def set_up(options: Options, identity: str, exits: ExitStack) -> list[Any]:
    """The arguments that setup= adds. `identity` is unique to each use of the decorator."""
    if options.setup is None:
        return []
    if options.setup_scope == "task":
        return [_entered(options.setup(), exits)]
    if identity not in _worker_values:
        _worker_values[identity] = _entered(options.setup(), _worker_exits)
    return [_worker_values[identity]]


def _entered(value: Any, exits: ExitStack) -> Any:
    """Enters a context manager. It may not swallow an error, or the task would lose records."""
    if not hasattr(type(value), "__enter__") or not hasattr(type(value), "__exit__"):
        return value
    entered = value.__enter__()
    exits.push(lambda *error: bool(value.__exit__(*error)) and False)
    return value if entered is None else entered


def batch_size(options: Options) -> BatchSize:
    """No search for smaller calls with sorted_by= or key=: they would mean more runs or splits."""
    return BatchSize(search=options.sorted_by is None and options.key is None)


@abortable
def _noted(loop: ScaleLoop, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    subject = f"the call of {loop.name} that began at position {loop.slice.offset}"
    loop.task.work_on(lambda: subject)
    return function(*args, **kwargs)


def under_contract(
    loop: ScaleLoop,
    options: Options,
    call: Call,
    format: Records,
    records: Iterable[Any],
    iterables: Callable[[Iterator[Any]], Outputs] = iter,
) -> Outputs:
    """`iterables` turns what the calls return into their outputs."""
    key = None if options.key is None else format.key(options.key)
    boundary = None if options.boundary is None else format.boundary(options.boundary)
    order = None if options.sorted_by is None else format.order(options.sorted_by, options.reverse)
    records = format.pieces(loop, records, boundary)
    if key and not order:  # each call's output would be one more run to merge
        loop.search_for_size()
    if loop.task.write_subject and not key:
        call = dataclasses.replace(call, function=functools.partial(_noted, loop, call.function))
    calls = ReplayedCalls(loop, call, format) if options.replay else Calls(loop, call)
    outputs = iterables(calls.keyed(records, key) if key else calls.consecutive(records, boundary))
    if options.merge is not None or options.combine is not None or order:
        outputs = map(functools.partial(safe_to_hold, loop), outputs)
    if options.merge is not None:
        return merged(loop, outputs, options.merge)
    if options.combine is not None:
        outputs = combined(loop, outputs, options.combine)
    return format.finished(in_order(loop, outputs, order) if order else outputs)
