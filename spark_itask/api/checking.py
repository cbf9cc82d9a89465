"""`check`: finds a wrong promise on a sample, before memory pressure does."""

import copy
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat, zip_longest
from typing import Any, Literal

from _spark_plugin.settings import Settings
from spark_itask.api import checking_udfs
from spark_itask.api.decorator import interruptible
from spark_itask.contracts.records import columns
from spark_itask.errors import brief
from spark_itask.runtime.counters import Stats
from spark_itask.runtime.record_format import is_frame
from spark_itask.runtime.task import Task, forced_lengths, simulate

SAMPLE_SIZE = 1000


class _Nothing:
    def __repr__(self) -> str:
        return "nothing"


_NOTHING = _Nothing()


@dataclasses.dataclass(frozen=True)
class Checked:
    """What `check` tried without finding a difference."""

    records: int
    runs: int
    interrupts: int


def check(
    function: Callable[..., Any],
    sample: Any,
    *,
    tolerance: float = 1e-9,
    ignore_order: bool = False,
    batches: Literal["pandas", "arrow"] = "pandas",
    by: str | Sequence[str] | None = None,
) -> Checked:
    """Runs a function whole and under forced interrupts, here, and compares the outputs.

    Raises AssertionError with the first difference. The function runs several times, and so do
    its side effects. One that is not decorated is checked as if it had a plain @interruptible.

    sample: a list of records, a pandas or Arrow table or a list of such batches, or an RDD or a
        Spark DataFrame, whose first 1,000 records are used. A scalar UDF gets the columns as its
        arguments, and its sample may also be a column or a tuple of them.
    tolerance: how far floats may differ, relatively or absolutely.
    ignore_order: compare the outputs as bags. A function with key= always is.
    batches: what the function takes, if the sample is a Spark DataFrame.
    by: the columns to group by, for a function of applyInPandas or applyInArrow.
    """
    if not tolerance >= 0:
        raise ValueError(f"tolerance= takes a number that is 0 or more, not {tolerance!r}.")
    if batches not in ("pandas", "arrow"):
        raise ValueError(f'batches= takes "pandas" or "arrow", not {batches!r}.')
    eval_type = checking_udfs.type_of(function, sample, by is not None, batches == "arrow")
    if eval_type is None:
        records = _records_of(sample, batches)
        tabular = bool(records) and all(map(is_frame, records))
        length = sum(map(len, records)) if tabular else len(records)
        run = functools.partial(_run, function, records)
    else:
        kind = eval_type.frames
        given = checking_udfs.input_of(sample, lambda: _records_of(sample, kind), eval_type)
        tabular, length = True, len(given[0] if isinstance(given, tuple) else given)
        udf = checking_udfs.runner(function, eval_type, columns(by))
        run = functools.partial(_run_udf, udf, given)
    if length < 2:
        raise ValueError(f"A sample needs two records or more to be cut, and this has {length}.")

    whole, stats = run(Task(tabular=tabular, cuts=False))
    if not stats.tasks:
        function = interruptible(function)
        run = functools.partial(_run, function, records)
    cuts: dict[str, Callable[[], Iterator[int]]] = {
        "in the middle": lambda: repeat(length // 2),
        "at every record": lambda: repeat(1),
        **{f"at random (seed {n})": functools.partial(forced_lengths, n) for n in (1, 2, 3)},
    }
    interrupts = 0
    for where, lengths in cuts.items():
        task = Task(Settings(force_interrupts=True), tabular=tabular, forced_lengths=lengths)
        name = getattr(function, "__name__", type(function).__name__)
        failure = f"{name} does not keep its promise when its input is cut {where}"
        try:
            cut, stats = run(task)
        except Exception as error:
            raise AssertionError(f"{failure}: it raises {error!r}.") from error
        unordered = ignore_order or "interrupts by key" in stats.counters
        difference = (_bag_difference if unordered else _difference)(whole, cut, tolerance)
        if difference:
            if not unordered and not _bag_difference(whole, cut, tolerance):
                difference += ". Only the order differs, which ignore_order=True accepts"
            raise AssertionError(f"{failure}: {difference}.")
        interrupts += stats.interrupts
    return Checked(length, len(cuts), interrupts)


def _records_of(sample: Any, batches: str) -> list[Any]:
    if hasattr(type(sample), "mapInPandas"):
        sample = sample.limit(SAMPLE_SIZE)
        if batches == "pandas":
            return [sample.toPandas()]
        import pyarrow as pa
        from pyspark.sql.pandas.types import to_arrow_schema

        rows = [row.asDict(recursive=True) for row in sample.collect()]
        return [pa.RecordBatch.from_pylist(rows, to_arrow_schema(sample.schema))]
    if hasattr(type(sample), "mapPartitions"):
        return list(sample.take(SAMPLE_SIZE))
    if is_frame(sample):
        return list(sample.to_batches()) if hasattr(type(sample), "to_batches") else [sample]
    if isinstance(sample, (str, bytes)) or not isinstance(sample, Iterable):
        raise TypeError(f"A sample is a list, an RDD or a DataFrame, not {brief(sample)}.")
    return list(sample)


def _run(function: Callable[..., Any], records: list[Any], task: Task) -> tuple[list[Any], Stats]:
    inner: Any = function
    while isinstance(inner, functools.partial) and not inner.args:
        inner = inner.func
    index = [0] if getattr(getattr(inner, "_options", None), "indexed", False) else []
    with simulate(task):
        returned = function(*index, iter(copy.deepcopy(records)))
        given = returned if isinstance(returned, Iterable) else [returned]
        output = list(chain.from_iterable(map(_rows_of, given)) if task.tabular else given)
    return output, task.counters.freeze()


def _run_udf(
    udf: Callable[[Any], Iterable[Any]], given: Any, task: Task
) -> tuple[list[Any], Stats]:
    with simulate(task):
        batches = udf(copy.deepcopy(given))
        output = list(chain.from_iterable(map(checking_udfs.values_of, batches)))
    return output, task.counters.freeze()


def _rows_of(frame: Any) -> Any:
    return checking_udfs.values_of(frame) if is_frame(frame) else [frame]


def _difference(whole: list[Any], cut: list[Any], tolerance: float) -> str:
    for position, (one, other) in enumerate(zip_longest(whole, cut, fillvalue=_NOTHING)):
        if not _same(one, other, tolerance):
            return (
                f"output {position} is {brief(one)} from one call, and {brief(other)} from several"
            )
    return ""


def _bag_difference(whole: list[Any], cut: list[Any], tolerance: float) -> str:
    def roughly(record: Any) -> str:  # brings likely matches together, so the search is short
        return re.sub(r"\d+\.\d+", "", repr(record))

    unmatched = sorted(cut, key=roughly)
    for record in sorted(whole, key=roughly):
        matches = (at for at, other in enumerate(unmatched) if _same(record, other, tolerance))
        if (at := next(matches, None)) is None:
            return f"one call gives {brief(record)}, and several do not"
        del unmatched[at]
    return f"several calls give {brief(unmatched[0])}, and one does not" if unmatched else ""


def _same(one: Any, other: Any, tolerance: float) -> bool:
    if one is other:
        return True
    one, other = _comparable(one), _comparable(other)
    if isinstance(one, (int, float)) and isinstance(other, (int, float)):
        if isinstance(one, int) and isinstance(other, int):
            return one == other
        close = math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance)
        return close or (math.isnan(one) and math.isnan(other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_same(one[k], other[k], tolerance) for k in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        pairs = zip_longest(one, other, fillvalue=_NOTHING)
        return all(_same(a, b, tolerance) for a, b in pairs)
    return bool(one == other)


def _comparable(value: Any) -> Any:
    """Turns tables, arrays and plain objects into lists and dicts, to compare them by content."""
    if is_frame(value):
        return _rows_of(value)
    if hasattr(type(value), "tolist"):
        return value.tolist()
    by_identity = not any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])
    if (by_identity or dataclasses.is_dataclass(value)) and getattr(value, "__dict__", None):
        return value if callable(value) else (type(value), vars(value))
    return value
