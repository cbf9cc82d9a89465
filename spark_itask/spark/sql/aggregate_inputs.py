"""Makes the Series that an aggregate pandas UDF is called with: a group's, or a window frame's.

Stock converts each group alone, so a column's dtype, and whether it can be written to, depend on
the group's nulls. Here each column is converted once for all the groups that are alike in this.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_itask.spark.sql.group_inputs import nulls_within

Bounds = Iterable[tuple[int, int]]


def together(
    groups: list[pa.RecordBatch], to_columns: Callable[[list[pa.RecordBatch]], list[Any]]
) -> Iterator[tuple[Any, ...]]:
    """Each group's columns. All are converted now, and each group is sliced when it is read."""
    table, columns = pa.Table.from_batches(groups), []
    for field, column in zip(table.schema, table.columns, strict=True):
        parts = column.chunks
        sources: dict[int, Iterator[Any]] = {}
        for alike in _by_nulls(column, parts):
            own = [parts[i] for i in alike]
            batch = pa.RecordBatch.from_arrays([pa.concat_arrays(own)], schema=pa.schema([field]))
            (series,) = to_columns([batch])
            bounds = pairwise(accumulate(map(len, own), initial=0))
            sources |= dict.fromkeys(alike, _groups_of(series, bounds))
        columns.append(map(next, [sources[i] for i in range(len(groups))]))
    return zip(*columns, strict=True)


def _by_nulls(column: pa.ChunkedArray, parts: list[pa.Array]) -> Iterable[Iterable[int]]:
    """The positions of the groups, sorted into sets whose parts stock converts in the same way."""
    if not (column.null_count or column.type.num_fields):
        return [range(len(parts))]
    alike: defaultdict[Hashable, list[int]] = defaultdict(list)
    for position, part in enumerate(parts):
        nulls = part.null_count
        alike[nulls > 0, nulls == len(part), tuple(nulls_within(part))].append(position)
    return alike.values()


def _groups_of(series: Any, bounds: Bounds) -> Iterator[Any]:
    if _can_cut():
        return _cuts(series, bounds, are_views=False)
    values, own = series._values, {"dtype": series.dtype, "name": series.name, "copy": False}
    return (pd.Series(values[begin:end], **own) for begin, end in bounds)


def frames(series: Any, bounds: Bounds) -> Iterator[Any]:
    """`series.iloc[begin:end]` for each of the bounds."""
    # A UDF over the whole partition may have had this Series before, and changed it.
    is_plain = type(series.index) is pd.RangeIndex and series.flags.allows_duplicate_labels
    if is_plain and not series.attrs and _can_cut():
        return _cuts(series, bounds, are_views=True)
    return (series.iloc[begin:end] for begin, end in bounds)


def _cuts(series: Any, bounds: Bounds, are_views: bool) -> Iterator[Any]:
    """Builds what `iloc` would, without its checks and its dispatch, which take most of its time.

    A view keeps its labels, and under copy-on-write is copied when it is written to. Any other cut
    is labelled from 0, and is the only holder of its values, as a converted column is.
    """
    manager, index, name = series._mgr, series.index, series.name
    (block,) = manager.blocks
    values, refs = block.values, block.refs if are_views else None
    labels, label_name = index._range, index.name
    new_manager, new_block, new_index = type(manager), type(block), pd.RangeIndex._simple_new
    new_series, placement, set_attribute = pd.Series._from_mgr, _placement, object.__setattr__
    for begin, end in bounds:
        own = labels[begin:end] if are_views else range(end - begin)
        part = new_block(values[begin:end], placement(len(own)), 1, refs)
        cut = new_series(new_manager(part, new_index(own, label_name)), None)
        set_attribute(cut, "_name", name)
        yield cut


@functools.lru_cache(maxsize=256)
def _placement(length: int) -> Any:
    return pd._libs.internals.BlockPlacement(slice(0, length))


@functools.cache
def _can_cut() -> bool:
    """Whether `_cuts` builds, field for field, what this pandas does. From 2.1 to 3.1 it does."""

    def fields(cut: Any) -> Any:
        manager, (block,) = cut._mgr, cut._mgr.blocks
        objects = [(type(own), sorted(getattr(own, "__dict__", ()))) for own in (cut, manager)]
        placed = type(block), block.ndim, block.mgr_locs.as_slice, block.refs is whole_refs
        return objects, placed, sorted(vars(cut.index)), repr(cut.index), cut.name, cut.tolist()

    try:
        whole = pd.Series(np.arange(5.0), name="whole")
        whole_refs = whole._mgr.blocks[0].refs
        (ours,) = _cuts(whole, [(1, 3)], are_views=True)
        return bool(fields(ours) == fields(whole.iloc[1:3]))
    except (AttributeError, TypeError, ValueError):
        return False
