"""Runs a UDF's function on a sample as a worker would, with no Spark, for `check`."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from _spark_plugin.host.eval_types import EvalType, Form
from _spark_plugin.host.udfs import declared_type, is_udf
from spark_itask import kernel
from spark_itask.api import udfs
from spark_itask.api.decorator import interruptible
from spark_itask.contracts.replay import abortable
from spark_itask.runtime.record_format import is_column, is_frame
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.runtime.sizing.batch_size import BatchSize
from spark_itask.spark.executor import current_task


def type_of(function: Any, sample: Any, grouped: bool, arrow: bool) -> EvalType | None:
    """The kind of UDF that it is, or None for a function of a partition."""
    if is_udf(function):
        return EvalType(declared_type(function))
    hinted = udfs.hinted_type(function)
    if grouped and not (hinted and hinted.is_grouped):
        arrow = arrow or type(sample).__module__.startswith("pyarrow")
        whole = EvalType.GROUPED_MAP_ARROW if arrow else EvalType.GROUPED_MAP_PANDAS
        return whole.as_iterator if _is_generator(function) else whole
    options = getattr(function, "_options", None)
    if hinted and hinted.form is Form.SCALAR and options and options.combine:
        in_pandas = hinted.frames == "pandas"
        return EvalType.GROUPED_AGG_PANDAS if in_pandas else EvalType.GROUPED_AGG_ARROW
    if hinted or not _columns_given(sample):
        return None if isinstance(sample, list) else hinted
    if options and (options.shapes_output() or options.indexed):
        return None  # a Series is also a list of records
    return None if _is_generator(function) else EvalType.SCALAR_PANDAS


def _is_generator(function: Any) -> bool:
    parts = udfs.parts_of(function)
    return inspect.isgeneratorfunction(parts[1] if parts else function)


def _columns_given(sample: Any) -> tuple[Any, ...]:
    columns = sample if isinstance(sample, tuple) else (sample,)
    return columns if all(map(is_column, columns)) else ()


def input_of(sample: Any, frames: Callable[[], list[Any]], eval_type: EvalType) -> Any:
    """One table for a grouped function, and else a tuple of the function's arguments."""
    from spark_itask.contracts.frames import joined

    if (columns := _columns_given(sample)) and not eval_type.is_grouped:
        return columns
    batches = frames()
    if not (batches and all(map(is_frame, batches))):
        raise TypeError(
            "A UDF's sample is a pandas, Arrow or Spark table. That of a scalar UDF may also be a "
            "column, or a tuple of columns."
        )
    arrow = type(batches[0]).__module__.startswith("pyarrow")
    table = joined(batches, arrow)
    if eval_type.is_grouped:
        return table
    if arrow:
        return tuple(column.combine_chunks() for column in table.columns)
    return tuple(column for _, column in table.reset_index(drop=True).items())


def runner(function: Any, eval_type: EvalType, by: Sequence[str]) -> Callable[[Any], Iterable[Any]]:
    """The function that gives the UDF's output batches for what `input_of` gave."""
    function = function.func if is_udf(function) else function
    own = udfs.udf_function(
        function if udfs.parts_of(function) else interruptible(function), eval_type
    )
    if eval_type.is_grouped:
        return partial(_by_group, own, by)
    if eval_type.form is Form.AGGREGATE:
        return lambda columns: [[own(*columns)]]
    if eval_type.form is Form.ITERATOR:
        return lambda columns: own(iter([columns if len(columns) > 1 else columns[0]]))
    return partial(_by_slice, own, eval_type == EvalType.ARROW_BATCHED)


def _by_slice(function: udfs.Scalar, by_row: bool, columns: tuple[Any, ...]) -> Iterator[Any]:
    from spark_itask.contracts.scalar import pieces, replayed

    def evaluate(batches: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        for piece in map(copy.deepcopy, batches):
            yield list(map(function, *map(values_of, piece))) if by_row else function(*piece)

    loop = ScaleLoop(
        function.__name__, current_task(), BatchSize(), max_records=function.max_records
    )
    with function.running(), loop:
        if function.replay:
            outputs = replayed(loop, abortable(evaluate), [columns])
            yield from kernel.OutputIterator(outputs, loop)
        else:
            yield from evaluate(pieces(loop, [columns]))


def _by_group(function: udfs.Grouped, by: Sequence[str], table: Any) -> Iterator[Any]:
    from spark_itask.contracts.frames import batches_of, groups_of

    with function.running():
        for key, group in groups_of(table, by):
            yield from function(key, iter(batches_of(group)))


def values_of(batch: Any) -> Any:
    """The rows of a table or the values of a column, with None for each null."""
    if hasattr(type(batch), "to_pylist"):
        return batch.to_pylist()
    if not hasattr(type(batch), "notna"):
        return list(batch)
    # Which of None, NaN and NA stands for a null depends on the other rows of the batch.
    plain = batch.astype(object).where(batch.notna(), None)
    return plain.to_dict("records") if is_frame(batch) else plain.tolist()
