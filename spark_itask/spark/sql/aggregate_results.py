"""Holds the values of aggregate and window UDFs, for `group_results` to convert many at once.

Stock makes each group's values into a column, whose type it infers, and converts that. A *plain*
value is immutable, and its class alone decides that type. So a list of those of one class stands
for its column, which is made later, for many groups at once.
"""

import datetime
import decimal
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa

from spark_itask.spark.sql.column_copies import CannotCopy, ColumnCopier
from spark_itask.spark.sql.group_results import LARGEST_RESULT, Copy

MOST_ROWS = 2000
LARGEST_COPY = 16 << 10
"""A larger column takes longer to copy than to convert alone."""
_PLAIN = {type(None), bool, int, float, str, bytes, datetime.date}
_INT64 = range(-(1 << 63), 1 << 63)

Result = list[Any]
"""The result of one group: from each UDF, a column or a list of plain values."""


class Values:
    """Builds each UDF's part of a `Result`, and is the `Copier` of those, for pandas or Arrow."""

    _plain: set[type]
    _longest_list: int
    """Up to so many rows, a list of one value is quicker than the library's `repeat`."""

    def of_rows(self, values: list[Any]) -> Any:
        """A UDF's part of a result, from its value for the group or from that for each row."""
        return values if self._are_plain(values) else self._column(values)

    def of_window(self, value: Any, rows: int) -> Any:
        """A UDF's part of a result, from its one value for a whole window of `rows` rows."""
        if 0 < rows <= self._longest_list and self._are_plain([value]):
            return [value] * rows
        return self._repeated(value, rows)

    def columns(self, result: Result) -> list[Any]:
        return [self._column(part) if type(part) is list else part for part in result]

    def copy(self, result: Result) -> Copy | None:
        rows, layout, size, parts = len(result[0]), [], 0, []
        for part in result:
            if len(part) != rows or not 0 < rows <= MOST_ROWS:
                return None
            if type(part) is list:
                kind: Any = type(part[0])
                size += sum(map(len, part)) if kind is str or kind is bytes else 32 * rows
            else:
                try:
                    kind, part, its_size = self._copy(part)
                except CannotCopy:
                    return None
                kind, size = (kind,), size + its_size
            layout.append(kind)
            parts.append(part)
        return Copy(tuple(layout), rows, size + 200, parts) if size <= LARGEST_RESULT else None

    def join(self, copies: list[Copy]) -> Result:
        by_udf = zip(copies[0].layout, *(copy.parts for copy in copies), strict=True)
        return [
            self._join(kind[0], parts) if type(kind) is tuple else list(chain.from_iterable(parts))
            for kind, *parts in by_udf
        ]

    def _are_plain(self, values: list[Any]) -> bool:
        if not 0 < len(values) <= MOST_ROWS or (kind := type(values[0])) not in self._plain:
            return False
        if len(values) > 1 and len(set(map(type, values))) > 1:
            return False
        return kind is not int or (min(values) in _INT64 and max(values) in _INT64)

    def _column(self, values: list[Any]) -> Any:
        raise NotImplementedError

    def _repeated(self, value: Any, rows: int) -> Any:
        raise NotImplementedError

    def _copy(self, column: Any) -> tuple[Hashable, Any, int]:
        """Its kind, its copy, and its size. Raises CannotCopy."""
        raise NotImplementedError

    def _join(self, kind: Any, parts: Sequence[Any]) -> Any:
        raise NotImplementedError


class PandasValues(Values):
    _longest_list = 400

    def __init__(self) -> None:
        import numpy as np
        import pandas as pd

        self._series, self._copier = pd.Series, ColumnCopier(LARGEST_COPY)
        numbers = (np.dtype(code).type for code in "?bhilBHILfd")
        self._plain = {*_PLAIN, decimal.Decimal, *numbers}

    def _column(self, values: list[Any]) -> Any:
        return self._series(values)

    def _repeated(self, value: Any, rows: int) -> Any:
        return self._series([value]).repeat(rows)

    def _copy(self, column: Any) -> tuple[Hashable, Any, int]:
        return self._copier.copy(column._values)

    def _join(self, kind: Any, parts: Sequence[Any]) -> Any:
        joined = self._copier.join(kind, parts)
        return self._series(joined, dtype=joined.dtype, copy=False)


class ArrowValues(Values):
    _longest_list = 16

    def __init__(self) -> None:
        names = "Boolean Int8 Int16 Int32 Int64 UInt64 Float Double Date32"
        self._plain = {*_PLAIN, *(getattr(pa, f"{name}Scalar") for name in names.split())}

    def _column(self, values: list[Any]) -> Any:
        return pa.array(values)

    def _repeated(self, value: Any, rows: int) -> Any:
        return pa.repeat(value, rows)

    def _copy(self, column: Any) -> tuple[Hashable, Any, int]:
        """Building the array has copied the values."""
        if not isinstance(column, pa.Array):  # over 2 GB, it comes in chunks
            raise CannotCopy
        return column.type, column, column.get_total_buffer_size()

    def _join(self, kind: Any, parts: Sequence[Any]) -> Any:
        return pa.concat_arrays(parts) if len(parts) > 1 else parts[0]
