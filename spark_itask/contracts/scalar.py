"""Spark lets a UDF's batch end anywhere, so each slice of one is evaluated as a batch."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from spark_itask import kernel
from spark_itask.contracts.calls import Call
from spark_itask.contracts.frames import Batches, rows_between
from spark_itask.contracts.replay import attempt, output_of
from spark_itask.runtime.scale_loop import ScaleLoop

Narrow = Callable[[int, int], int]
"""Called with each slice's first row and length, before its use. Returns the length to use."""


def pieces(
    loop: ScaleLoop, batches: Iterable[Any], narrow: Narrow = lambda _, rows: rows
) -> Generator[Any, None, None]:
    """The slices, for a function that reads them. A call lasts until it asks for the next."""
    for piece, _ in _slices(loop, batches, narrow):
        with loop.whole(piece, loop.budget.require_fit) as iterator:
            yield from iterator
        piece.clear()


def replayed(
    loop: ScaleLoop,
    evaluate: Callable[[Iterable[Any]], Iterable[Any]],
    batches: Iterable[Any],
    narrow: Narrow = lambda _, rows: rows,
) -> Generator[list[Any], None, None]:
    """What `evaluate` gives for each slice, which it must not change. One that fails is halved."""
    call = Call(evaluate, (), (), {})
    outputs: list[Any] = []

    def work(iterator: Iterator[Any]) -> None:
        outputs.extend(output_of(call, iterator, []))

    for piece, rows in _slices(loop, batches, narrow):
        if attempt(loop, piece, work, rows > 1) is None:
            outputs.clear()
            loop.aborted(kernel.weigh(piece.pop()), rows)
            continue
        piece.clear()
        yield outputs
        outputs.clear()


def _slices(loop: ScaleLoop, batches: Iterable[Any], narrow: Narrow) -> Iterator[tuple[Any, int]]:
    """Each slice, in a list, and its length. The rows of an aborted call are given again."""
    loop.read_as(format := Batches(loop.name))
    for batch in batches:
        first, length, weight = loop.slice.offset, format.rows(batch), kernel.weigh(batch)
        while True:
            start, fits = loop.slice.offset - first, loop.rows_within_cap(length, weight)
            rows = narrow(first + start, min(length - start, fits, loop.forced_length() or fits))
            yield [rows_between(batch, start, start + rows)], rows
            if loop.slice.offset == first + length:
                break
            if loop.slice.offset > first + start:
                loop.interrupted("force" if loop.forced else "batch size")
        del batch
        narrow(first + length, 0)
