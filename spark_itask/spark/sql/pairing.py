"""Joins the results of a batch's slices into one batch again.

Where a scalar UDF's input is already in Arrow, as from Spark's Arrow cache, the JVM pairs each
result batch with one input batch, and fails the task if their lengths differ. A worker cannot see
whether it does. So results are joined, unless they are too large to hold.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from math import inf
from typing import Any

import pyarrow as pa
from pyspark import TaskContext

from _spark_plugin.host.udfs import Evaluate
from spark_itask.runtime.limits import address_space_limit
from spark_itask.runtime.worker import current_limit, current_worker
from spark_itask.spark.executor import current_task

LARGEST = 256 << 20


def one_for_each(evaluate: Evaluate, batches: Iterable[Any]) -> Iterator[Any]:
    lengths: deque[int] = deque()

    def noted(batch: Any) -> Any:
        lengths.append(len(batch))
        return batch

    outputs = evaluate(map(noted, batches))
    try:
        yield from regrouped(outputs, lengths, _most_held())
    finally:
        if hasattr(outputs, "close"):
            outputs.close()


def _most_held() -> Callable[[], float]:
    """The bytes of results that may wait. Joining doubles them, and the UDF needs memory too."""
    context = TaskContext.get()
    if context and "Arrow" in (context.getLocalProperty("spark.sql.cache.serializer") or ""):
        return lambda: inf
    most, own = min(current_limit(current_task()).bytes // 8, LARGEST), address_space_limit()
    return lambda: (
        min(most, (own.bytes - current_worker().monitor.address_space) // 4) if own else most
    )


def regrouped(
    outputs: Iterable[Any], lengths: deque[int], most: Callable[[], float]
) -> Iterator[Any]:
    """Cuts and joins outputs to the `lengths` of the input batches that have no result yet."""
    held: list[pa.RecordBatch] = []
    rows = size = 0  # of the present batch's results so far
    too_large = False
    for output in outputs:
        if not isinstance(output, pa.RecordBatch):  # up to 4.1, whose JVM pairs nothing
            yield output
            continue
        while lengths and rows + len(output) >= lengths[0]:
            last = lengths.popleft() - rows
            held.append(output if last == len(output) else output.slice(0, last))
            yield from _joined(held)
            output, rows, size, too_large = output.slice(last), 0, 0, False
            if not len(output):
                break
        if not len(output):
            continue
        rows += len(output)
        if too_large:
            yield output
            continue
        # A copy, since the function may refill the array that its result points into.
        message = output.serialize()
        held.append(pa.ipc.read_record_batch(message, output.schema))
        size += message.size
        if too_large := size > most():
            yield from held
            held.clear()
    yield from held


def _joined(held: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Leaves `held` empty."""
    batches = (
        held[:] if len(held) == 1 else pa.Table.from_batches(held).combine_chunks().to_batches()
    )
    held.clear()
    return batches
