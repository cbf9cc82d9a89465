"""Copies of pandas' columns that no later call of a function can change."""

import datetime
import decimal
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import pyarrow as pa


class CannotCopy(Exception):
    """The column is large, or has a value that may change and that we do not know how to copy."""


class ColumnCopier:
    def __init__(self, largest: int) -> None:
        import numpy as np
        import pandas as pd

        self._np, self._pd, self._largest = np, pd, largest
        self._immutable = {
            *(type(None), bool, int, float, str, bytes, decimal.Decimal),
            *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
            *(pd.Timestamp, pd.Timedelta, type(pd.NaT), type(pd.NA)),
            *(np.dtype(code).type for code in "?bhilqBHILQfdMmU"),
        }
        self._in_numpy = {
            getattr(pd.arrays, f"{name}Array", None)
            for name in ("Datetime", "Timedelta", "Integer", "Floating", "Boolean", "String")
        }

    def join(self, kind: Any, parts: Sequence[Any]) -> Any:
        """One array of these copies, which are of one kind."""
        if isinstance(parts[0], self._np.ndarray):
            return self._np.concatenate(parts)
        if isinstance(parts[0], pa.Array):
            return kind[0].__from_arrow__(pa.concat_arrays(parts))
        return parts[0]._concat_same_type(parts)

    def copy(self, column: Any) -> tuple[Hashable, Any, int]:
        """Its kind, its copy, and its size."""
        if type(column) is self._np.ndarray:
            return column.dtype, *self._copy_array(column)
        if type(column) in self._in_numpy:
            strings = isinstance(column, self._pd.arrays.StringArray)
            size = sum(map(sys.getsizeof, column._ndarray)) if strings else column.nbytes
            return column.dtype, column.copy(), size
        if type(column).__name__ in ("ArrowStringArray", "ArrowExtensionArray"):
            chunked = column.__arrow_array__()
            if (size := chunked.nbytes) <= self._largest and chunked.num_chunks:
                kind = column.dtype, chunked.num_chunks > 1  # stock may refuse several chunks
                # Concatenating copies, so a slice no longer keeps its whole array alive.
                return kind, pa.concat_arrays(chunked.chunks), size
        raise CannotCopy

    def _copy_array(self, array: Any) -> tuple[Any, int]:
        if array.nbytes > self._largest or array.dtype.kind not in "biufmMUO":
            raise CannotCopy
        if array.dtype.kind != "O":
            return array.copy(), array.nbytes
        if array.ndim != 1:
            raise CannotCopy
        values, size = self._copy_values(array.tolist())
        copy = array.copy()
        if not self._immutable.issuperset(map(type, values)):
            # One at a time, or NumPy looks into sequences. `fromiter` takes objects only from 1.23.
            for i, value in enumerate(values):
                copy[i] = value
        return copy, size

    def _copy_values(self, values: list[Any]) -> tuple[list[Any], int]:
        """Replaces each container in the list with a deep copy."""
        if len(values) * sys.getsizeof(None) > self._largest:
            raise CannotCopy
        size = sum(map(sys.getsizeof, values))
        if self._immutable.issuperset(map(type, values)):
            return values, size
        for i, value in enumerate(values):
            kind, inside = type(value), 0
            if size > self._largest:
                raise CannotCopy
            if kind is self._np.ndarray:
                values[i], inside = self._copy_array(value)
            elif kind is list or kind is tuple:
                items, inside = self._copy_values(list(value))
                values[i] = kind(items)
            elif kind is dict and self._immutable.issuperset(map(type, value)):
                items, inside = self._copy_values([*value, *value.values()])
                values[i] = dict(zip(value, items[len(value) :], strict=True))
            elif kind not in self._immutable:
                raise CannotCopy
            size += inside
        return values, size
