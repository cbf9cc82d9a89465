"""Holds a grouped function's small results, to convert and send many at once.

A result is held as a copy, since the function may change it in a later call. Only results of one
layout are joined: the same labels and dtypes, for which stock's conversion goes value by value.
Whatever cannot be held or joined goes through stock's conversion alone.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from spark_itask.spark.sql.column_copies import CannotCopy, ColumnCopier

LARGEST_RESULT = 256 << 10
MOST_HELD = 2 << 20
HOLD_SECONDS = 0.25
"""The longest that a result waits for others, so that a slow function's output keeps flowing."""

Conversion = Callable[[Any], list[pa.RecordBatch]]


class Copy(NamedTuple):
    layout: tuple[Any, ...]
    rows: int
    size: int
    parts: list[Any]


class Copier(Protocol):
    def copy(self, result: Any) -> Copy | None:
        """None for a result that is large, or that stock must check and convert alone."""

    def join(self, copies: list[Copy]) -> Any:
        """One result with the rows of these, which have one layout."""


class Results:
    """Gives out the rows, and raises the errors, that stock would, in the same order.

    `convert` is stock's. `convert_strictly` fails where that would round or try another way.
    With `apart`, each result leaves as a batch of its own. With `has_udt` none is held, since stock
    infers a dtype from all the values that a user-defined type's `serialize` returns.
    """

    def __init__(
        self,
        copier: Copier,
        convert: Conversion,
        convert_strictly: Conversion,
        count_joined: Callable[[int], None],
        has_udt: bool,
        apart: bool = False,
    ) -> None:
        self._copier, self._convert, self._convert_strictly = copier, convert, convert_strictly
        self._accepted: set[Hashable] = set()
        self._held: list[Copy] = []
        self._size = 0
        self._count_joined, self._has_udt, self._apart = count_joined, has_udt, apart

    def of_calls(self, run: list[Any], call: Callable[[int], Any]) -> Iterator[pa.RecordBatch]:
        """The rows that `call(position)` returns for each group of `run`, which is left empty."""
        due = time.monotonic() + HOLD_SECONDS
        failure: Exception | None = None
        for position in range(len(run)):
            try:
                result = call(position)
            except Exception as error:
                failure = error  # comes after the earlier groups' rows, and after their errors
                break
            yield from self._add(result)
            del result
            if time.monotonic() > due:
                yield from self._release()
                due = time.monotonic() + HOLD_SECONDS
        run.clear()
        yield from self._release()
        if failure is not None:
            raise failure

    def _add(self, result: Any) -> Iterator[pa.RecordBatch]:
        copy = None
        with suppress(MemoryError, RecursionError):
            copy = None if self._has_udt else self._copier.copy(result)
        if copy is None or copy.layout not in self._accepted:
            yield from self._release()
            yield from self._convert(result)
            if copy is not None:
                self._accepted.add(copy.layout)
        elif copy.rows:
            self._held.append(copy)
            self._size += copy.size
            if self._size > MOST_HELD:
                yield from self._release()

    def _release(self) -> Iterator[pa.RecordBatch]:
        held, self._held, self._size = self._held, [], 0
        batches = None
        if len(held) > 1:
            with suppress(Exception):  # converted alone, the faulty result raises stock's error
                batches = self._convert_together(held)
        if batches is None:
            for copy in held:
                yield from self._convert(self._copier.join([copy]))
        else:
            self._count_joined(len(held))
            yield from batches

    def _convert_together(self, held: list[Copy]) -> list[pa.RecordBatch]:
        alike = defaultdict(list)
        for copy in held:
            alike[copy.layout].append(copy)
        batches = {}
        for layout, copies in alike.items():
            (batches[layout],) = self._convert_strictly(self._copier.join(copies))
        first = batches[held[0].layout]
        if len(batches) == 1 and not self._apart:
            return [first]
        pieces, taken = [], dict.fromkeys(batches, 0)
        for layout, rows, _, _ in held:
            pieces.append(batches[layout].slice(taken[layout], rows))
            taken[layout] += rows
        if self._apart:
            return pieces
        joined = pa.concat_arrays([piece.column(0) for piece in pieces])
        return [pa.RecordBatch.from_arrays([joined], schema=first.schema)]


class TableCopier:
    """For applyInArrow. A layout is a position in the list of the schemas seen."""

    def __init__(self) -> None:
        self._schemas: list[pa.Schema] = []

    def copy(self, result: Any) -> Copy | None:
        if type(result) is not pa.Table or not result.num_columns:
            return None
        if result.get_total_buffer_size() > LARGEST_RESULT:
            return None
        try:
            layout = self._schemas.index(result.schema)
        except ValueError:
            layout = len(self._schemas)
            self._schemas.append(result.schema)
        # An Arrow array may be a view of a NumPy array.
        messages = [batch.serialize() for batch in result.to_batches()]
        rows = result.num_rows
        return Copy((layout, rows > 0), rows, sum(map(len, messages)), messages)

    def join(self, copies: list[Copy]) -> pa.Table:
        schema = self._schemas[copies[0].layout[0]]
        batches = [pa.ipc.read_record_batch(part, schema) for copy in copies for part in copy.parts]
        return pa.Table.from_batches(batches).combine_chunks()


def _labels(columns: Any) -> tuple[Any, ...]:
    values = columns._values
    in_arrow = type(values).__name__ == "ArrowStringArray"  # whose own `tolist` is slow
    return tuple(values.__arrow_array__().to_pylist() if in_arrow else columns.tolist())


class FrameCopier:
    """For applyInPandas."""

    def __init__(self) -> None:
        import pandas as pd

        self._pd, self._columns = pd, ColumnCopier(LARGEST_RESULT)

    def copy(self, result: Any) -> Copy | None:
        if type(result) is not self._pd.DataFrame:
            return None
        labels, rows = _labels(result.columns), len(result)
        if rows * len(labels) * 8 > LARGEST_RESULT or (rows and not labels):
            return None
        if not {str, int}.issuperset(map(type, labels)):
            return None
        layout, size, parts = [labels, rows > 0], 0, []
        try:
            for column in result._iter_column_arrays():
                kind, part, its_size = self._columns.copy(column)
                size += its_size + 200
                if size > LARGEST_RESULT:
                    return None
                layout.append(kind)
                parts.append(part)
        except CannotCopy:
            return None
        return Copy(tuple(layout), rows, size, parts)

    def join(self, copies: list[Copy]) -> Any:
        labels, _, *kinds = copies[0].layout
        by_column = zip(kinds, *(copy.parts for copy in copies), strict=True)
        columns = [self._columns.join(kind, parts) for kind, *parts in by_column]
        index = self._pd.RangeIndex(len(columns[0]))
        # The public constructors would infer new dtypes for columns of objects.
        return self._pd.DataFrame._from_arrays(columns, list(labels), index, verify_integrity=False)
