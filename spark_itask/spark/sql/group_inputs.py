"""Makes the key and the rows that a grouped function is called with, for one side of a cogroup.

Stock converts each group to pandas alone, so its dtypes depend on where its nulls are. Here groups
that are alike in this go through stock's conversion together, and each gets a slice of the frame.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import pyarrow as pa

GroupRows = list[pa.RecordBatch]


class Input(NamedTuple):
    key: tuple[Any, ...] | None
    """None if the function takes none, or if there are no rows."""
    rows: Any
    source: Any = None
    """Keeps the columns referred to. Otherwise pandas 3 would write to Arrow's read-only memory."""


class Tables:
    """For applyInArrow. No slices: a sliced list's `values` would show other groups' rows."""

    def __init__(self, keys: Sequence[int], values: Sequence[int], in_struct: bool) -> None:
        self._keys, self._values, self._in_struct = keys, values, in_struct
        self._schema: pa.Schema | None = None

    def alone(self, batches: GroupRows) -> Input:
        key, chunks = None, []
        for batch in batches:
            columns = batch.column(0).flatten() if self._in_struct else batch.columns
            if self._schema is None:
                fields = batch.schema[0].type if self._in_struct else batch.schema
                self._schema = pa.schema([(fields[i].name, fields[i].type) for i in self._values])
            if key is None and batch.num_rows:
                key = tuple([columns[i][0] for i in self._keys])
            values = [columns[i] for i in self._values]
            chunks.append(pa.RecordBatch.from_arrays(values, schema=self._schema))
        return Input(key, pa.Table.from_batches(chunks))

    def together(self, groups: list[pa.RecordBatch]) -> Iterator[Input]:
        return (self.alone([batch]) for batch in groups)


class Frames:
    """For applyInPandas. `to_series` is stock's conversion of a table's columns."""

    def __init__(
        self, keys: Sequence[int], values: Sequence[int], to_series: Callable[[pa.Table], list[Any]]
    ) -> None:
        self._keys, self._values, self._to_series = keys, values, to_series

    def alone(self, batches: GroupRows) -> Input:
        series, frame = self._convert(pa.Table.from_batches(batches))
        key = tuple(series[i].iloc[0] for i in self._keys) if len(frame) else None
        return Input(key, frame, series)

    def together(self, groups: list[pa.RecordBatch]) -> Iterator[Input]:
        """Converts now, and slices lazily, since each live slice slows pandas' writes down."""
        sources: dict[int, Iterator[Input]] = {}
        for alike in _by_nulls(groups):
            batches = [groups[i] for i in alike]
            series, frame = self._convert(pa.Table.from_batches(batches).combine_chunks())
            cut = _slicer(frame)
            cut(0, 0)  # a pandas that cannot be sliced in this way fails here, before any call
            sources |= dict.fromkeys(alike, self._slices(series, cut, list(map(len, batches))))
        return (next(sources[i]) for i in range(len(groups)))

    def _slices(
        self, series: list[Any], cut: Callable[[int, int], Any], lengths: list[int]
    ) -> Iterator[Input]:
        keys = [series[i].array for i in self._keys]
        for start, stop in pairwise(accumulate(lengths, initial=0)):
            key = tuple([column[start] for column in keys]) if start < stop else None
            yield Input(key, cut(start, stop), series)

    def _convert(self, table: pa.Table) -> tuple[list[Any], Any]:
        import pandas as pd

        series = self._to_series(table)
        return series, pd.concat([series[i] for i in self._values], axis=1)


def _by_nulls(groups: list[pa.RecordBatch]) -> list[list[int]]:
    """The positions of the groups, sorted into sets that stock converts to the same dtypes."""
    table = pa.Table.from_batches(groups)
    tests = [(i, test) for i, column in enumerate(table.columns) if (test := _test_for(column))]
    alike: defaultdict[Hashable, list[int]] = defaultdict(list)
    for position, batch in enumerate(groups):
        alike[len(batch) > 0, tuple([test(batch[i]) for i, test in tests])].append(position)
    return list(alike.values())


def _test_for(column: pa.ChunkedArray) -> Callable[[pa.Array], Hashable] | None:
    """A test for the nulls that change a group's dtype in this column, or None if none can."""
    kind = column.type
    if kind.num_fields:
        return lambda array: tuple(nulls_within(array))
    if not column.null_count:
        return None
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return lambda array: array.null_count > 0
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        # With pyarrow before 19, pandas 3 infers `str` from the values.
        return lambda array: array.null_count == len(array)
    return None


def nulls_within(array: pa.Array) -> Iterator[bool]:
    """Whether each nested level has a null, which changes its dtype or makes it writable."""
    if isinstance(array, pa.StructArray):
        children = [array.field(i) for i in range(array.type.num_fields)]
    else:
        children = [array.values] if array.type.num_fields else []
    for child in children:
        yield child.null_count > 0
        yield from nulls_within(child)


def _slicer(frame: Any) -> Callable[[int, int], Any]:
    """Returns the function that makes a range of rows into a frame such as stock would make.

    It has the same blocks, which decide what is a view and in what order a sum adds. Slices do not
    overlap, so writing to one leaves the others alone.
    """
    import pandas as pd

    whole, columns, index = frame._mgr, frame.columns, frame.index
    # Older pandas lets a function rename a column with `frame.columns.values[0] = name`.
    read_only = getattr(columns.values, "_readonly", False)
    wide = [i for i, block in enumerate(whole.blocks) if block.shape[0] > 1]
    from_blocks = hasattr(pd.DataFrame, "_constructor_from_mgr")  # pandas 2.1

    def cut(start: int, stop: int) -> Any:
        part = whole.get_slice(slice(start, stop), axis=1)
        for i in wide:
            part.blocks[i].values = part.blocks[i].values.copy()  # contiguous again
        part.axes = [
            columns.view() if read_only else columns.copy(deep=True),
            index[: stop - start],
        ]
        return pd.DataFrame._from_mgr(part, part.axes) if from_blocks else pd.DataFrame(part)

    return cut
