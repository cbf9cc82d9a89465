"""Converts Arrow columns to lists of Python's objects, and back. Only a UDF's worker imports it."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import pyarrow as pa

from _spark_plugin import collector
from _spark_plugin.host.rows import row_types
from zc_serializer.rows.converters import Conversion, compile_type, kind_of, parts_of, reason_for


def _arrow_kind(data_type: Any, kind: str) -> str:
    """Leaves a struct to PySpark if it has no fields, or two of one name."""
    is_odd = kind == "STRUCT" and not 0 < len(data_type.names) == len(set(data_type.names))
    return "OTHER" if is_odd else kind


def _unknown_part(data_type: Any) -> Any:
    kind = _arrow_kind(data_type, kind_of(data_type))
    parts = parts_of(data_type, kind)
    unknown = (found for part, _ in parts if (found := _unknown_part(part)) is not None)
    return data_type if kind == "OTHER" else next(unknown, None)


def _reason(data_type: Any) -> str:
    unknown = _unknown_part(data_type)
    return reason_for(data_type, "") if unknown is None else reason_for(unknown, "OTHER")


def from_arrow(data_type: Any, as_bytes: bool, counts: Counter[str]) -> Callable[[Any], list[Any]]:
    def kind(own: Any, usual: str) -> str:
        return "BYTEARRAY" if usual == "BINARY" and not as_bytes else _arrow_kind(own, usual)

    # PySpark converts a whole column or none of it, so no function for one value is needed.
    conversion = Conversion(lambda *_: NotImplemented, kind, lambda *_: True)
    converter = compile_type(conversion, data_type, counts).converter()
    stock, reason = row_types.from_arrow(data_type, as_bytes), _reason(data_type)

    def convert(column: Any) -> list[Any]:
        with collector.paused():
            values: list[Any] | None = converter.from_arrow(*column.__arrow_c_array__())
        if values is None:
            counts[reason] += len(column)
            return stock(column)
        return values

    return convert


class ToArrow:
    """Builds an Arrow array. PySpark converts any child array that holds a value the C cannot."""

    def __init__(
        self,
        data_type: Any,
        arrow_type: Any,
        int_to_decimal: bool,
        counts: Counter[str],
        nullable: bool = True,
    ) -> None:
        # The C calls this for no None: the parent checks whether a part may be null.
        def stock(own: Any, _: bool) -> row_types.Convert:
            return row_types.for_arrow(own, True, int_to_decimal) or (lambda value: value)

        kind = _arrow_kind(data_type, kind_of(data_type))
        self._stock = cache(partial(row_types.for_arrow, data_type, nullable, int_to_decimal))
        self._type, self._counts, self._is_map = arrow_type, counts, kind == "MAP"
        self._is_large = arrow_type in (pa.large_string(), pa.large_binary())
        self._reason = reason_for(data_type, "OTHER" if kind in ("OTHER", "DECIMAL") else "")
        fields = arrow_type.field(0).type if self._is_map else arrow_type
        self._children: list[ToArrow] = [
            ToArrow(part, fields.field(at).type, int_to_decimal, counts, may_be_null)
            for at, (part, may_be_null) in enumerate(parts_of(data_type, kind))
        ]
        conversion = Conversion(stock, _arrow_kind, lambda _, may_be_null: may_be_null)
        children = [child._converter for child in self._children]
        compiled = compile_type(conversion, data_type, counts, nullable, children=children)
        self._converter: Any = compiled.converter()

    def __call__(self, values: list[Any]) -> Any:
        """None if PySpark must convert the whole column, and perhaps raise its error."""
        try:
            array = self._build(values)
        except MemoryError:
            raise
        except Exception:
            array = None
        if array is None:
            self._counts[self._reason] += len(values)
        return array

    def _build(self, values: list[Any]) -> Any:
        if (level := self._converter.to_arrow(values, self._is_large)) is None:
            return None
        nulls, buffers, parts = level
        children = [own._part(part) for own, part in zip(self._children, parts, strict=True)]
        if self._is_map:
            entries = self._type.field(0).type
            children = [pa.Array.from_buffers(entries, len(parts[0]), [None], 0, 0, children)]
        buffers = [*map(pa.py_buffer, buffers)]
        return pa.Array.from_buffers(self._type, len(values), buffers, nulls, 0, children or None)

    def _part(self, values: list[Any]) -> Any:
        if (array := self._build(values)) is None:
            self._counts[self._reason] += len(values)
            if convert := self._stock():
                values = [None if value is None else convert(value) for value in values]
            array = pa.array(values, type=self._type)
        return array
