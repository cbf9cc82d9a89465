"""PySpark infers a list's schema from every row. Rows of a shape that it has seen add nothing."""

import datetime
import decimal
from collections import Counter
from typing import Any

from pyspark.sql import Row

_BY_CLASS = {type(None), bool, int, float, str, bytes, bytearray, decimal.Decimal}
_BY_CLASS |= {datetime.date, datetime.timedelta}
_MOST_SHAPES = 10_000


def representatives(rows: list[Any]) -> list[Any]:
    """The first two rows of each shape, in order.

    PySpark merges each later row's type into the first row's. Merging a type with itself can change
    it or raise, so one row would not always do.
    """
    seen: Counter[Any] = Counter()
    kept: list[Any] = []
    for position, row in enumerate(rows):
        if len(seen) > _MOST_SHAPES:
            return kept + rows[position:]
        try:
            shape = _shape(tuple(row) if type(row) is list else row)  # typed by position
        except (LookupError, RecursionError):
            kept.append(row)
            continue
        if seen[shape] < 2:
            seen[shape] += 1
            kept.append(row)
    return kept


def _shape(value: Any) -> Any:
    """Equal for two values only if their inferred types are. Raises LookupError if unsure."""
    kind = type(value)
    if kind in _BY_CLASS:
        return kind
    if kind is datetime.datetime:
        return kind, value.tzinfo is None
    if kind is list:
        return kind, *dict.fromkeys(map(_shape, value))
    if kind is dict:
        keys = tuple(key if type(key) is str else _shape(key) for key in value)
        return kind, keys, *map(_shape, value.values())
    if kind is Row:
        names = tuple(vars(value)["__fields__"])
        if len(set(names)) == len(names):
            return kind, names, *map(_shape, value)
    elif isinstance(value, tuple) and not hasattr(value, "__dict__"):  # such as a named tuple
        return kind, *map(_shape, value)
    raise LookupError
