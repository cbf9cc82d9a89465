"""The batches of a DataFrame, where a record is many rows.

A batch is a pandas or Arrow table. For an iterator UDF it is a column, or a tuple of columns.

This module is loaded only where such batches are, so pyarrow is in the process already.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress, count, groupby, repeat
from operator import itemgetter
from typing import Any

import pyarrow as pa

from spark_itask import kernel
from spark_itask.contracts.records import Key, Order, Records, Selector, columns
from spark_itask.runtime.record_format import Boundary, is_frame
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.runtime.sizing.sizer import FIRST

RUN_ROWS = 4096
RUN_BYTES = 256 << 10
"""The most that one batch of a sorted run has."""


class _NaN:
    """Stands for Arrow's NaN, which is one key, and sorts after numbers and before nulls."""


def _is_arrow(frame: Any) -> bool:
    return isinstance(frame, (pa.RecordBatch, pa.Table))


def _length(record: Any) -> int:
    return len(record[0] if isinstance(record, tuple) else record)


def rows_between(batch: Any, start: int, stop: int) -> Any:
    """Indexed from 0, as Spark's own batches are."""
    if start <= 0 and stop >= _length(batch):
        return batch
    if isinstance(batch, tuple):
        return tuple(rows_between(column, start, stop) for column in batch)
    if hasattr(type(batch), "iloc"):
        return batch.iloc[start:stop].reset_index(drop=True)
    return _own_children(batch.slice(start, min(stop, len(batch)) - start))


def _own_children(sliced: Any) -> Any:
    """Copies nested columns: a sliced list's `values` would still have the other rows' items."""
    if isinstance(sliced, pa.Array):
        return pa.concat_arrays([sliced]) if sliced.type.num_fields else sliced
    if isinstance(sliced, pa.RecordBatch) and any(kind.num_fields for kind in sliced.schema.types):
        columns = list(map(_own_children, sliced.columns))
        return pa.RecordBatch.from_arrays(columns, schema=sliced.schema)
    return sliced


def batches_of(frame: Any) -> list[Any]:
    """An Arrow table's batches, at least one so that its schema is checked; else `[frame]`."""
    if not isinstance(frame, pa.Table):
        return [frame]
    return frame.to_batches() or [pa.RecordBatch.from_pylist([], frame.schema)]


def joined(batches: list[Any], arrow: bool) -> Any:
    """One table, as a grouped function takes and returns."""
    batches = list(filter(len, batches)) or batches[:1]
    if arrow:
        return pa.Table.from_batches(batches) if batches else pa.table({})
    import pandas as pd

    return _in_one_chunk(_concat(batches)) if batches else pd.DataFrame()


def _take(frame: Any, rows: list[int]) -> Any:
    return frame.take(rows) if _is_arrow(frame) else frame.take(rows).reset_index(drop=True)


def _concat(frames: list[Any]) -> Any:
    if len(frames) == 1:
        return frames[0]
    if _is_arrow(frames[0]):
        return pa.Table.from_batches(frames).combine_chunks().to_batches()[0]
    import pandas as pd

    whole = pd.concat(frames, ignore_index=True)
    # Integers must not be rounded because a null has turned another batch's into floats.
    for name in whole.columns[(whole.dtypes == "float64") & whole.columns.is_unique]:
        if (whole[name].abs() >= 2**53).any() and any(f[name].dtype == "int64" for f in frames):
            with suppress(TypeError, OverflowError):  # the floats are not whole numbers
                parts = [frame[name].astype("Int64") for frame in frames]
                whole[name] = pd.concat(parts, ignore_index=True)
    return whole


def _schema(frame: Any) -> Any:
    return frame.schema if _is_arrow(frame) else list(frame.dtypes.items())


def _column(frame: Any, name: str) -> list[Any]:
    """Python values, with None for whatever is missing."""
    names = frame.schema.names if _is_arrow(frame) else list(frame.columns)
    if name not in names:
        raise KeyError(f"There is no column {name!r}. The batch has {names}.")
    if _is_arrow(frame):
        floating = pa.types.is_floating(frame.schema.field(name).type)
        listed: list[Any] = frame.column(name).to_pylist()
        return [_NaN if value != value else value for value in listed] if floating else listed
    column = frame[name]
    values: list[Any] = column.tolist()
    for row in column.isna().to_numpy().nonzero()[0]:
        values[row] = None
    return values


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset(map(_hashable, value.items()))
    if isinstance(value, (list, tuple)):
        return tuple(map(_hashable, value))
    if hasattr(value, "tolist"):
        return _hashable(value.tolist())
    if isinstance(value, bytearray):
        return bytes(value)
    return None if value != value else value


def _keys(names: Sequence[str], frame: Any) -> list[Any]:
    parts = []
    for values in (_column(frame, name) for name in names):
        if not set(map(type, values)) <= {int, float, str, bool, type(None)}:
            values = list(map(_hashable, values))
        # pandas turns a batch's integers into floats if one is null, so some come rounded.
        if not _is_arrow(frame):
            values = [float(v) if type(v) is int and abs(v) > 1 << 53 else v for v in values]
        parts.append(values)
    return parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))


def _in_one_chunk(batch: Any) -> Any:
    """`pd.concat` leaves a column that Arrow backs in several chunks, which PySpark refuses."""
    if not hasattr(type(batch), "iloc"):
        return batch
    if batch.ndim == 1:
        values = batch.array
        if _is_in_arrow(batch.dtype) and values.__arrow_array__().num_chunks > 1:
            return type(batch)(values.take(range(len(batch))), batch.index, name=batch.name)
        return batch
    for at in compress(count(), map(_is_in_arrow, batch.dtypes)):
        if (whole := _in_one_chunk(column := batch.iloc[:, at])) is not column:
            batch = batch.copy(deep=False)
            batch.isetitem(at, whole.array)
    return batch


def _is_in_arrow(dtype: Any) -> bool:
    return str(getattr(dtype, "storage", "")).startswith("pyarrow")


def groups_of(table: Any, names: Sequence[str]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The key and the rows of each group, as a grouped function gets them."""
    groups: dict[Any, list[int]] = {}
    for row, key in enumerate(_keys(names, table) if names else [()] * len(table)):
        groups.setdefault(key, []).append(row)
    for group in (_take(table, rows) for rows in groups.values()):
        yield tuple(group[name][0] for name in names), group


def _key_at(names: Sequence[str], row: int, frame: Any) -> Any:
    row += len(frame) if row < 0 else 0
    return _keys(names, rows_between(frame, row, row + 1))[0]


class Batches(Records):
    """Positions count rows, and a batch that is too large for one call is split."""

    has_rows = True
    check_every = 0
    max_buckets = 16  # more would make small batches, and each has a fixed cost
    max_runs = 32
    rows = staticmethod(_length)

    def __init__(self, function: str) -> None:
        self._function, self._keyed = function, False
        self._pieces: _Pieces | None = None

    def put_back(self, pending: list[Any]) -> None:
        """Takes back the piece that waits for the next call, to cut it to that call's size."""
        if pending and self._pieces:
            pending.clear()
            self._pieces.rewind()

    def reduce(self, value: Any) -> Any:
        """Spills a batch as Arrow, unless it is a pandas frame that Arrow would change."""
        if isinstance(value, pa.RecordBatch):
            return _from_arrow, (_to_ipc(value), False)
        if isinstance(value, pa.Array):  # the pickle of a slice would have the whole array
            return _only_column, (_to_ipc(pa.record_batch([value], ["column"])),)
        if is_frame(value) and not _is_arrow(value) and _survives_arrow(value):
            return _from_arrow, (_to_ipc(pa.Table.from_pandas(value, nthreads=1)), True)
        return NotImplemented

    def key(self, selector: Selector) -> Key:
        names, self._keyed = self._names("key", selector), True
        return Key(partial(_partition_rows, names), partial(_key_at, names, 0))

    def boundary(self, selector: Selector) -> Boundary:
        names = self._names("boundary", selector)
        first, last = partial(_key_at, names, 0), partial(_key_at, names, -1)
        return Boundary(first, last, lambda frames: (k for f in frames for k in _keys(names, f)))

    def order(self, selector: Selector, reverse: bool) -> Order:
        names = self._names("sorted_by", selector)
        return Order(partial(_merge, names, reverse), partial(_verified, names, reverse))

    def pieces(
        self, loop: ScaleLoop, records: Iterable[Any], boundary: Boundary | None
    ) -> Iterable[Any]:
        self._pieces = _Pieces(loop, iter(records), boundary, self._keyed)
        return self._pieces

    def finished(self, outputs: Iterator[Iterable[Any]]) -> Iterator[Iterable[Any]]:
        return map(partial(map, _in_one_chunk), outputs)

    def length(self, records: Iterable[Any], count: int) -> int:
        return sum(map(_length, records))

    def between(self, records: Iterable[Any], start: int, stop: int) -> Iterator[Any]:
        for frame in records:
            if start < _length(frame) and stop > 0:
                yield rows_between(frame, max(start, 0), stop)
            start, stop = start - _length(frame), stop - _length(frame)

    def _names(self, option: str, selector: Selector) -> list[str]:
        if callable(selector):
            raise TypeError(
                f"{self._function} runs on a DataFrame, where {option}= takes column names, such "
                'as "user" or ["user", "day"], and not a function.'
            )
        return columns(selector)


class _Pieces(Iterator[Any]):
    """Splits batches into pieces that fit one call, and that end where `boundary=` allows."""

    def __init__(
        self, loop: ScaleLoop, batches: Iterator[Any], boundary: Boundary | None, keyed: bool
    ) -> None:
        self._loop, self._boundary, self._keyed = loop, boundary, keyed
        self._batches = filter(_length, batches) if boundary else batches
        self._forced = loop.task.forced_lengths() if loop.forced else iter(())
        self._batch: list[Any] = []  # the batch being split, which `rewind` may need again
        self._rows = self._weight = 0  # of that batch
        self._start = self._stop = self._given = self._forced_rows = 0
        self._rewound = False
        self._last: list[Any] = []  # the boundary value of the last row given

    def __next__(self) -> Any:
        if not (self._rewound or self._stop < self._rows):
            self._batch.clear()
            self._batch.append(next(self._batches))
            self._stop, self._rows = 0, _length(self._batch[0])
            self._weight = kernel.weigh(self._batch[0])
        batch, start = self._batch[0], self._stop
        fits = self._loop.rows_within_cap(self._rows, self._weight)
        if self._keyed:  # these go to buckets, and not to calls
            fits = max(int(self._rows * self._loop.budget.room * FIRST / self._weight), 1)
        if not self._rewound:
            self._forced_rows = next(self._forced, 0)
        piece = rows_between(batch, start, start + min(fits, self._forced_rows or fits))
        if self._boundary:
            piece = self._to_boundary(self._boundary, piece, start)
        self._start, self._stop, self._rewound = start, start + _length(piece), False
        self._given += _length(piece)
        return piece

    def rewind(self) -> None:
        """Takes back the last piece, which a call will start with."""
        self._stop, self._rewound, self._given, self._last = self._start, True, 0, []

    def _to_boundary(self, boundary: Boundary, piece: Any, start: int) -> Any:
        """Rows with one boundary value stay in one call. Ends the piece where the value changes."""
        if self._last and boundary.first(piece) == self._last[0]:
            # The call cannot end here anyway, so each piece doubles the rows that it has had.
            if self._given > len(piece) and not self._loop.forced:
                piece = rows_between(self._batch[0], start, start + self._given)
            keys = list(boundary.values([piece]))
            same = next((row for row, key in enumerate(keys) if key != self._last[0]), len(keys))
            piece = rows_between(piece, 0, same)
        self._last = [boundary.last(piece)]
        return piece


def _partition_rows(
    names: list[str], frames: list[Any], positions: bytes | int, salt: int, fanout: int
) -> Iterator[tuple[int, list[Any], bytes, int, int | None]]:
    for _, alike in groupby(filter(len, frames), _schema):
        frame = _concat(list(alike))
        rows = list(zip(_keys(names, frame), count()))
        if isinstance(positions, int):
            own, positions = positions, positions + len(rows)
        else:
            own, positions = positions[: 8 * len(rows)], positions[8 * len(rows) :]  # type: ignore[assignment]
        for index, placed, places, _, only_hash in kernel.hash_partition(
            rows, own, None, salt, fanout
        ):
            piece = _take(frame, list(map(itemgetter(1), placed)))
            yield index, [piece], places, kernel.weigh(piece), only_hash


def _ranks(names: list[str], reverse: bool, frame: Any) -> list[tuple[Any, ...]]:
    """Sort keys that put missing values last in either direction, as pandas and Arrow do."""
    sign, parts = -1 if reverse else 1, []
    for values in (_column(frame, name) for name in names):
        parts.append([2 * sign if v is None else sign if v is _NaN else 0 for v in values])
        parts.append(values)
    return list(zip(*parts, strict=True))


def _verified(
    names: list[str], reverse: bool, frames: Iterable[Any], broken: Callable[[Any, Any], None]
) -> Iterator[Any]:
    def report(*ranks: tuple[Any, ...]) -> None:
        broken(*(dict(zip(names, rank[1::2], strict=True)) for rank in ranks))

    ranks: list[tuple[Any, ...]] = []
    for frame in filter(len, frames):
        step = min(max(len(frame) * RUN_BYTES // kernel.weigh(frame), 1), RUN_ROWS)
        for start in range(0, len(frame), step):
            piece = rows_between(frame, start, start + step)
            ranks = ranks[-1:] + _ranks(names, reverse, piece)
            ranks = list(kernel.Merge((ranks,), None, reverse, report))
            yield piece


def _merge(names: list[str], reverse: bool, runs: tuple[Iterator[Any], ...]) -> Iterator[Any]:
    def rows_of(frame: Any) -> Iterator[tuple[Any, Any, int, int]]:
        weight = kernel.weigh(frame) // len(frame)
        # The list gives each use of a frame its own identity: a function may yield one twice.
        return zip(_ranks(names, reverse, frame), repeat([frame]), count(), repeat(weight))

    rows = tuple(chain.from_iterable(map(rows_of, run)) for run in runs)
    chosen: list[tuple[Any, int]] = []
    total = 0
    for _, box, row, weight in kernel.Merge(rows, itemgetter(0), reverse):
        chosen.append((box, row))
        total += weight
        if total >= RUN_BYTES or len(chosen) >= RUN_ROWS:
            yield _gather(chosen)
            chosen, total = [], 0
    if chosen:
        yield _gather(chosen)


def _gather(chosen: list[tuple[Any, int]]) -> Any:
    """One frame of these rows. The rows that come from any one frame are consecutive in it."""
    spans: dict[int, list[Any]] = {}
    for box, row in chosen:
        spans.setdefault(id(box), [box[0], row, row])[2] = row + 1
    shifts, length = {}, 0
    for identity, (_, start, stop) in spans.items():
        shifts[identity] = length - start
        length += stop - start
    whole = _concat([rows_between(*span) for span in spans.values()])
    return _take(whole, [shifts[id(box)] + row for box, row in chosen])


def _survives_arrow(frame: Any) -> bool:
    import numpy as np
    import pandas as pd

    return (
        type(frame) is pd.DataFrame
        and isinstance(frame.index, pd.RangeIndex)
        and frame.columns.is_unique
        and frame.columns.inferred_type == "string"
        and all(
            kind.kind in "biufM" if isinstance(kind, np.dtype) else kind.name == "str"
            for kind in frame.dtypes
        )
    )


def _to_ipc(data: Any) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, data.schema) as writer:
        writer.write(data)
    stream: bytes = sink.getvalue().to_pybytes()
    return stream


def _from_arrow(stream: bytes, to_pandas: bool) -> Any:
    reader = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
    return reader.read_all().to_pandas(use_threads=False) if to_pandas else reader.read_next_batch()


def _only_column(stream: bytes) -> Any:
    return _from_arrow(stream, False).column(0)
