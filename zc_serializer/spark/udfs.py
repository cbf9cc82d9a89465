"""Takes over the rows of a `udf` or a UDTF, in the worker."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from _spark_plugin import settings
from _spark_plugin.host.eval_types import kind_of
from _spark_plugin.host.rows import arrow_udfs, pickled_udfs
from _spark_plugin.host.worker import Step
from zc_serializer.fallback import Code, counter_of
from zc_serializer.rows import converters
from zc_serializer.spark.row_serializer import RowSerializer, counts_of

VARIABLE = "SPARK_ZC_ROWS"  # the counters' accumulator; the start-up hook knows this name too
_THROUGH_PANDAS = Code.THROUGH_PANDAS.because(
    "PySpark converts an Arrow-optimized UDF's rows through pandas."
)


def prepare(step: Step) -> None:
    """Call this before `step.read()`."""
    conf = {settings.ROWS: step.context.getLocalProperty(settings.ROWS) or ""}
    if not (settings.Settings.read(conf).rows and converters.is_available()):
        return
    accumulator = int(os.environ[VARIABLE]) if VARIABLE in os.environ else None
    counts = counts_of(accumulator)

    def to_internal(data_type: Any) -> Any:
        compiled = converters.compile_type(converters.TO_INTERNAL, data_type, counts)
        return compiled.converter().to_internal

    if kind_of(step.eval_type).frames == "arrow":
        arrow_udfs.convert_with(step, _Columns(counts))
    else:
        pickled_udfs.convert_with(step, RowSerializer(accumulator), to_internal)


class _Columns:
    """Imports pyarrow late, since its memory pool must be chosen before the first import."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts

    def from_arrow(self, types: list[Any], as_bytes: bool) -> Callable[[Any], list[list[Any]]]:
        from zc_serializer.rows import arrow

        each = [arrow.from_arrow(data_type, as_bytes, self._counts) for data_type in types]
        return lambda batch: [own(column) for column, own in zip(batch.columns, each, strict=False)]

    def to_arrow(self, data_type: Any, arrow_type: Any, int_to_decimal: bool) -> Any:
        from zc_serializer.rows import arrow

        return arrow.ToArrow(data_type, arrow_type, int_to_decimal, self._counts)

    def count(self, rows: int) -> None:
        self._counts[converters.ROWS] += rows

    def through_pandas(self) -> None:
        self._counts[counter_of(_THROUGH_PANDAS)] += 0
