"""What a partition holds, as the contracts see it. `frames.Batches` is the other implementation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

from spark_itask import kernel
from spark_itask.runtime.record_format import Boundary, RecordFormat
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.spill.buckets import ByKey, HashPartitioner
from spark_itask.spill.sorted_runs import Merger, by_key

Selector = Callable[[Any], Any] | str | Sequence[str]
"""A function of a record, or the names of columns."""


def columns(selector: Any) -> list[str]:
    names = [selector] if isinstance(selector, str) else selector
    named = isinstance(names, (list, tuple)) and all(isinstance(name, str) for name in names)
    return list(names) if named else []


@dataclass(frozen=True)
class Key:
    partitioner: HashPartitioner
    of: Callable[[Any], Any]


@dataclass(frozen=True)
class Order:
    merger: Merger
    verified: Callable[[Iterable[Any], Callable[[Any, Any], None]], Iterator[Any]]
    """Iterates over an output, and calls its second argument with any neighbours out of order."""


class Records(RecordFormat):
    """Plain records. Column names select the fields of a Row or a dict."""

    def key(self, selector: Selector) -> Key:
        return Key(ByKey(_getter(selector)), _getter(selector))

    def boundary(self, selector: Selector) -> Boundary:
        return Boundary(value := _getter(selector), value, partial(map, value))

    def order(self, selector: Selector, reverse: bool) -> Order:
        key = _getter(selector)
        return Order(
            by_key(key, reverse),
            lambda output, broken: kernel.Merge((output,), key, reverse, broken),
        )

    def pieces(
        self, loop: ScaleLoop, records: Iterable[Any], boundary: Boundary | None
    ) -> Iterable[Any]:
        """The input, split into records that are small enough for a call."""
        return records

    def finished(self, outputs: Iterator[Iterable[Any]]) -> Iterator[Iterable[Any]]:
        """The outputs, in a form that PySpark accepts."""
        return outputs

    def length(self, records: Iterable[Any], count: int) -> int:
        """The rows in `records`. Plain records are one row each, so that is their `count`."""
        return count

    def between(self, records: Iterable[Any], start: int, stop: int) -> Iterator[Any]:
        return islice(records, start, stop)


def _getter(selector: Selector) -> Callable[[Any], Any]:
    return selector if callable(selector) else itemgetter(*columns(selector))
